"""Deterministic selection of the response family from the responses' distribution."""

from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from fewruns.errors import InputError
from fewruns.numerics import Floats
from fewruns.recommenders.models.mixed.families.base import Family
from fewruns.recommenders.models.mixed.families.bounded import Bounded
from fewruns.recommenders.models.mixed.families.counts import Counts
from fewruns.recommenders.models.mixed.families.ordinal import Binary, Ordinal
from fewruns.recommenders.models.mixed.families.scale import MAX_LEVEL_COUNT, ResponseScale
from fewruns.recommenders.models.mixed.families.transformed import (
    MIN_CONTINUOUS_LEVELS,
    ResponseTransform,
    compute_skewness,
)

_MAX_RATING_LEVELS = 11
_CONVENTIONAL_UPPER_LIMITS = (1.0, 10.0, 100.0)
_MIN_LARGEST_PROPORTION = 0.25
_MARGINS = (0.005, 0.08, 2.0)
# Ratios of the long tail to the short one at which a logarithm is a candidate.
_SKEW_RATIO, _POSITIVE_SKEW_RATIO = 1.6, 1.3
# Penalties in log-likelihood: for estimating an origin, and for giving mass to impossible responses.
_ORIGIN_PENALTY, _SIGN_PENALTY = 3.0, 10.0
_MIN_RESPONSES_TO_INFER_SIGN = 30


class Candidate(NamedTuple):
    """A family, and the log-likelihood by which it must exceed the other candidates."""

    family: Family
    penalty: float = 0.0


def is_zero_inflated(responses: Floats, scale: ResponseScale) -> bool:
    """Return whether zeros and positive responses are modelled separately."""
    zero_count = np.count_nonzero(responses == 0)
    if scale.family == "zero-inflated" and zero_count == len(responses):
        raise InputError(
            'Every response is 0, but family="zero-inflated".', 'Use family="binary" or "counts".'
        )
    if scale.family != "auto":
        return scale.family == "zero-inflated"
    if (
        scale.levels
        or scale.interval[1] < inf
        or responses.min() < 0
        or zero_count < max(3, 0.03 * len(responses))
    ):
        return False
    if _find_rating_levels(responses, scale) is not None or _infer_limits(responses) is not None:
        return False
    if not _is_integer(responses):
        return True
    # For a negative binomial with shape r, n₀ n₂ / n₁² = (r + 1) / 2r.
    one_count, two_count = (np.count_nonzero(responses == count) + 1 for count in (1, 2))
    return bool(zero_count * two_count > 2 * one_count**2 and zero_count < len(responses))


def list_nonzero_candidates(responses: Floats) -> list[Candidate]:
    """Return the candidates for the positive responses of the zero-inflated family."""
    if _is_count(responses):
        return [Candidate(Counts.from_responses(responses, minimum=1))]
    return _list_transforms(responses, ResponseScale("positive", None, None))


def list_candidates(responses: Floats, scale: ResponseScale) -> list[Candidate]:
    """Return the families that suit the responses. Several are compared by their likelihood."""
    is_auto, (lower, upper) = scale.family == "auto", scale.interval
    if (levels := _find_rating_levels(responses, scale)) is not None:
        return [Candidate(Binary(levels) if len(levels) == 2 else Ordinal(levels))]
    limits = (lower, upper) if upper - lower < inf else _infer_limits(responses)
    if scale.family == "bounded" and limits is None:
        raise InputError(
            f'family="bounded" needs limits; responses are from {responses.min():g} to {responses.max():g}.',
            "Pass the ends of the scale, as in limits=(0, 100).",
        )
    if limits is not None and (is_auto or scale.family == "bounded"):
        return [Candidate(Bounded.from_responses(responses, *limits, margin)) for margin in _MARGINS]
    if scale.family == "counts" or (is_auto and lower <= 0 and upper == inf and _is_count(responses)):
        return [Candidate(Counts.from_responses(responses))]
    return _list_transforms(responses, scale)


def _find_rating_levels(responses: Floats, scale: ResponseScale) -> Floats | None:
    """Return the levels if the family is binary or ordinal."""
    if scale.family not in ("auto", "binary", "ordinal") or scale.levels:
        return scale.level_values
    levels, (lower, upper) = np.unique(responses), scale.interval
    if np.isin(levels, (0, 1)).all() and (scale.family == "binary" or scale.limits in (None, (0, 1))):
        return np.arange(2.0)
    if scale.family == "binary":
        return levels
    max_level_count = _MAX_RATING_LEVELS if scale.family == "auto" else MAX_LEVEL_COUNT
    if 1 < upper - lower < max_level_count and _is_integer(np.r_[levels, lower, upper]):
        return np.arange(lower, upper + 1)
    if scale.family == "auto":
        if not _is_rating_scale(responses):
            return None
    elif not 2 <= len(levels) <= MAX_LEVEL_COUNT:
        raise InputError(
            f'family="ordinal" needs 2 to {MAX_LEVEL_COUNT} levels, but the responses have {len(levels):,}.',
            'Pass levels, or use family="bounded" for a continuous scale.',
        )
    return np.union1d(levels, [limit for limit in (lower, upper) if abs(limit) < inf])


def _is_rating_scale(responses: Floats) -> bool:
    """Return whether there are few, evenly spaced, repeated values, without the thin right tail of counts."""
    levels, counts = np.unique(responses, return_counts=True)
    if not 2 <= len(levels) <= min(_MAX_RATING_LEVELS, len(responses) / 2):
        return False
    is_discrete = _is_integer(2 * levels) or np.median(counts) > 1
    has_thin_tail = counts[-1] <= max(1, 0.01 * len(responses)) and responses.mean() < 0.4 * levels[-1]
    is_count = levels[0] == 0 and len(levels) > 3 and _is_integer(levels) and has_thin_tail
    return bool(is_discrete and not is_count and np.diff(levels).max() <= 4 * np.diff(levels).min())


def _infer_limits(responses: Floats) -> tuple[float, float] | None:
    """Return the limits of proportions, of a conventional scale whose top is used, or of two point masses."""
    (levels, counts), min_count = np.unique(responses, return_counts=True), max(3, len(responses) / 100)
    if len(levels) == 1:
        return None
    if len(levels) > 2 and min(counts[0], counts[-1]) >= max(min_count, np.median(counts)):
        return float(levels[0]), float(levels[-1])
    for upper in _CONVENTIONAL_UPPER_LIMITS:
        is_top_used = np.count_nonzero(responses >= 0.95 * upper) >= min_count
        if (
            levels[0] >= 0
            and levels[-1] <= upper
            and (is_top_used or (levels[-1] > _MIN_LARGEST_PROPORTION and upper == 1))
        ):
            return 0.0, upper
    return None


def _is_integer(values: Floats) -> bool:
    return bool((values % 1 == 0).all())


def _is_count(responses: Floats) -> bool:
    """Return whether the responses are integers that start near 0 and have a right tail."""
    is_small_integer = _is_integer(responses) and bool(0 <= responses.min() <= 5 and responses.max() < 2**31)
    # Winsorising distinguishes a tail from one outlier.
    return is_small_integer and compute_skewness(np.minimum(responses, np.sort(responses)[-2:][0])) > 0.3


def _list_transforms(responses: Floats, scale: ResponseScale) -> list[Candidate]:
    """Return the linear transform, and logarithmic ones for skewed responses."""
    linear, (lower, upper), minimum = ResponseTransform.fit_linear(responses), scale.interval, responses.min()
    if scale.family != "auto":
        linear = replace(linear, floor=-inf, ceiling=inf)
    linear = replace(linear, floor=max(lower, linear.floor), ceiling=min(upper, linear.ceiling))
    # Quantiles distinguish skew from a few outliers, and from symmetric heavy tails.
    left_tail, right_tail = np.diff(np.quantile(responses, [0.05, 0.5, 0.95]))
    is_continuous = len(np.unique(responses)) >= MIN_CONTINUOUS_LEVELS
    is_skewed = is_continuous and max(left_tail, right_tail) > _SKEW_RATIO * min(left_tail, right_tail)
    if scale.family == "gaussian":
        return [Candidate(linear)]
    if scale.family == "positive" or (minimum > 0 and len(responses) >= _MIN_RESPONSES_TO_INFER_SIGN):
        linear = replace(linear, floor=max(linear.floor, float(minimum) / 10))
    has_right_tail = is_continuous and right_tail > _POSITIVE_SKEW_RATIO * left_tail
    candidates = []
    if scale.family == "positive" or (minimum > 0 and has_right_tail):
        linear = replace(linear, floor=max(linear.floor, float(minimum) / 10))
        candidates.append(Candidate(linear.fit_logarithm(responses, 1, 0.0)))
    if is_skewed and (right_tail > left_tail or scale.family == "auto"):
        shifted = linear.fit_shifted_logarithm(responses, 1 if right_tail > left_tail else -1)
        candidates.append(Candidate(shifted, _ORIGIN_PENALTY))
    if scale.family == "auto":
        crosses_zero = minimum > 0 and linear.centre < 2.5 * linear.spread
        candidates.append(Candidate(linear, _SIGN_PENALTY if crosses_zero else 0.0))
    return candidates
