"""Adjusts compiled rules to what a campaign can still achieve, after withdrawals or unplanned responses."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from fewruns.allocation.participation.rules import ParticipantRestriction
from fewruns.allocation.restrictions import Limits, Restriction, get_cell_indices
from fewruns.numerics import Bools, Floats

# A limit that is moved to a sum allows for that sum's rounding error.
_RELATIVE_TOLERANCE = 1e-12

type LimitAdjustment = Callable[[Limits, Floats, Limits], Limits]
"""Maps the limits on some sums, their planned values and their reachable range to new limits."""


def raise_exceeded_maximums(limits: Limits, activity: Floats, reachable: Limits) -> Limits:
    """Raise each maximum that the planned runs already exceed, so that it only forbids further runs."""
    floor = reachable.lower
    is_exceeded = floor > limits.upper
    return replace(limits, upper=np.where(is_exceeded, floor + _compute_slack(floor), limits.upper))


def clip_to_reachable(limits: Limits, activity: Floats, reachable: Limits) -> Limits:
    """Also lower each minimum that exceeds what the remaining cells can supply."""
    ceiling = reachable.upper
    lower = np.where(ceiling < limits.lower, ceiling - _compute_slack(ceiling), limits.lower)
    return replace(raise_exceeded_maximums(limits, activity, reachable), lower=lower)


def scale_shortfalls(fraction: float, limits: Limits, activity: Floats, reachable: Limits) -> Limits:
    """Require only `fraction` of the distance from the planned runs to each limit that they do not meet."""
    shortfall, excess = (np.maximum(gap, 0) for gap in (limits.lower - activity, activity - limits.upper))
    return Limits(
        np.where(
            shortfall > 0, activity + np.floor(fraction * shortfall) - _compute_slack(activity), limits.lower
        ),
        np.where(excess > 0, activity - np.floor(fraction * excess) + _compute_slack(activity), limits.upper),
    )


def adjust_restriction(
    restriction: Restriction,
    adjust_limits: LimitAdjustment,
    planned: Bools,
    candidates: Bools,
    selected_axes: Collection[int],
) -> Restriction:
    """Apply `adjust_limits` to each kind of limit in `restriction`. The masks have the study's shape.

    On `selected_axes` a rule chooses the participants, so an entity without a run has no limit to meet.
    """
    reachable_cells = planned | candidates
    for axis, name in enumerate(("per_user", "per_task")):
        if (limits := getattr(restriction, name)) is not None:
            counts = planned.sum(axis=1 - axis, dtype=float)
            adjusted = adjust_limits(
                limits, counts, Limits(counts, reachable_cells.sum(1 - axis, dtype=float))
            )
            lower = np.where((counts == 0) & (axis in selected_axes), limits.lower, adjusted.lower)
            restriction = replace(restriction, **{name: Limits(lower, adjusted.upper)})  # type: ignore[arg-type]
    if (rows := restriction.rows) is not None:
        activity, free_cells = rows @ planned.ravel().astype(float), candidates.ravel().astype(float)
        increase = sp.csr_array(rows.maximum(0)) @ free_cells
        decrease = sp.csr_array(rows.minimum(0)) @ free_cells
        limits = adjust_limits(
            restriction.row_limits, activity, Limits(activity + decrease, activity + increase)
        )
        restriction = replace(restriction, row_limits=limits)
    if isinstance(restriction, ParticipantRestriction):
        current, maximum = (
            np.array([(mask.any(axis=1 - restriction.axis) & restriction.members).sum()], dtype=float)
            for mask in (planned, reachable_cells)
        )
        limits = adjust_limits(restriction.participant_limits, current, Limits(current, maximum))
        restriction = replace(restriction, participant_limits=limits)
    if len(required := get_cell_indices(restriction.required)):
        activity, maximum = (mask.flat[required].astype(float) for mask in (planned, reachable_cells))
        ones = np.ones(len(required))
        limits = adjust_limits(Limits(ones, ones), activity, Limits(activity, maximum))
        restriction = replace(restriction, required=required[limits.lower > 0])
    return restriction


def _compute_slack(sums: Floats) -> Floats:
    """Return the rounding error of `sums`, which is 0 for counts."""
    return np.where(sums % 1 == 0, 0.0, _RELATIVE_TOLERANCE * np.abs(sums))
