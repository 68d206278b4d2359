"""The balance limits on run counts, and their widening by the least sum of squares."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal

import numpy as np
import scipy.sparse as sp
from numpy.random import Generator

from fewruns.allocation.constraints import Constraints, project_to_total
from fewruns.allocation.feasibility.elastic import (
    ElasticSolution,
    SlackColumns,
    solve_aggregated_program,
    solve_elastic_program,
)
from fewruns.allocation.feasibility.milp import SearchLimit, SearchLimitReached, solve_milp
from fewruns.allocation.feasibility.moves import MoveState, apply_move, assemble_design, find_move
from fewruns.allocation.restrictions import Limits, Restriction, stack_limits
from fewruns.numerics import Floats, Ints, compile_without_refcounts
from fewruns.solving import LinearProgram
from fewruns.status import Deadline

type Balance = Literal["even", "floor"] | None

BALANCE_RESTRICTION_NAME = "the balance"

_MAX_MILP_CELLS = 400
_MILP_NODE_COUNT = 300
_ANNEALING_ATTEMPTS = 200_000
_ANNEALING_GAP = 0.02
_TEMPERATURES = (0.8, 0.6, 0.45, 0.35, 0.25, 0.15, 0.05)
_MAX_LISTED_LIMITS = 3


def compute_balance_limits(
    shape: tuple[int, int], rules: Sequence[Restriction], design_size: int, balance: Balance
) -> Limits:
    """Compute the balance limits of the user rows and task rows, except those that `rules` override."""
    margins = []
    overrides_by_margin = [rule.per_user for rule in rules], [rule.per_task for rule in rules]
    for row_count, overrides in zip(shape, overrides_by_margin, strict=True):
        rule_limits = Limits.create_unbounded(row_count)
        for limits in overrides:
            rule_limits &= limits
        minimum = -np.inf if balance is None else design_size // row_count
        maximum = -(-design_size // row_count) if balance == "even" else np.inf
        margins.append(
            Limits(
                np.where(np.isfinite(rule_limits.lower), -np.inf, minimum),
                np.where(np.isfinite(rule_limits.upper), np.inf, maximum),
            )
        )
    return stack_limits(margins)


def widen_by_bounds(target_limits: Limits, hard_constraints: Constraints) -> Limits:
    """Widen each limit to include the most even run counts that the hard row bounds allow."""
    design_size, margins = hard_constraints.design_size, []
    for rows in hard_constraints.margin_rows:
        hard_limits = hard_constraints.get_limits(rows)
        lower = np.minimum(target_limits.lower[rows], hard_limits.upper)
        upper = np.maximum(target_limits.upper[rows], hard_limits.lower)
        intersection, origin = Limits(lower, upper) & hard_limits, np.zeros(len(lower))
        if intersection.upper.sum() < design_size:
            counts = project_to_total(design_size, origin, Limits(intersection.upper, hard_limits.upper))
            upper = np.maximum(upper, np.ceil(counts - 1e-9))
        elif intersection.lower.sum() > design_size:
            counts = project_to_total(design_size, origin, Limits(hard_limits.lower, intersection.lower))
            lower = np.minimum(lower, np.floor(counts + 1e-9))
        margins.append(Limits(lower, upper))
    return stack_limits(margins)


def widen_to_weights(limits: Limits, weights: Floats, shape: tuple[int, int]) -> Limits:
    """Widen `limits` to the integers around each user's and each task's total weight."""
    counts = np.concatenate([weights.reshape(shape).sum(axis) for axis in (1, 0)])
    return Limits(
        np.minimum(limits.lower, np.floor(counts + 1e-6)), np.maximum(limits.upper, np.ceil(counts - 1e-6))
    )


def generate_relaxed_widenings(
    limits: Limits, hard_constraints: Constraints
) -> Iterator[tuple[ElasticSolution, Limits]]:
    """Minimise the sum of squared deviations from `limits` by the aggregated LP, and then by the full LP.

    Each solution comes with `limits` widened to include it.
    """
    shape, rows = hard_constraints.shape, slice(hard_constraints.total_row)
    lower, upper = hard_constraints.lower.copy(), hard_constraints.upper.copy()
    lower[rows], upper[rows] = np.maximum(lower[rows], limits.lower), np.minimum(upper[rows], limits.upper)
    constraints = replace(hard_constraints, lower=lower, upper=upper)
    # The slack variables extend each count to its hard limits, and cost much less than a violation.
    slacks = _build_deviation_columns(limits, hard_constraints)
    penalty = 1000 * slacks.costs.max(initial=1)
    solution = solve_aggregated_program(constraints, penalty, slacks)
    if solution is not None and solution.bound > 1e-6:
        wider_limits = widen_to_weights(limits, solution.weights, shape)
        # The aggregated LP does not determine the counts of the longer margin.
        rows = constraints.margin_rows[int(np.argmax(shape))]
        wider_limits.lower[rows], wider_limits.upper[rows] = limits.lower[rows], limits.upper[rows]
        yield solution, wider_limits
    solution = solve_elastic_program(constraints, np.zeros(constraints.cell_count), penalty, slacks)
    yield solution, widen_to_weights(limits, solution.weights, shape)


def reduce_imbalance(
    design: Ints, limits: Limits, hard_constraints: Constraints, bound: float, deadline: Deadline
) -> Ints:
    """Decrease the sum of squared deviations of a feasible `design` from `limits`, at most to `bound`."""

    def compute_imbalance(candidate: Ints) -> float:
        counts = hard_constraints.compute_activity(candidate)[: hard_constraints.total_row]
        is_feasible = hard_constraints.is_feasible(candidate)
        return (
            float(np.square(counts - counts.clip(limits.lower, limits.upper)).sum())
            if is_feasible
            else np.inf
        )

    def is_finished(gap: float) -> bool:
        return deadline.is_expired or compute_imbalance(design) <= np.ceil(bound * (1 + gap) - 1e-4)

    is_small = len(hard_constraints.free_cells) <= _MAX_MILP_CELLS
    state, rng = MoveState.from_design(hard_constraints, design), np.random.default_rng(0)
    for temperature in (_TEMPERATURES[-1], *_TEMPERATURES):
        if is_finished(_ANNEALING_GAP):
            break
        _anneal_imbalance(state, limits.lower, limits.upper, temperature, rng)
        design = min(design, assemble_design(state.runs, hard_constraints), key=compute_imbalance)
    if is_small and not is_finished(0.0):
        with suppress(SearchLimitReached):
            design = min(
                design, _solve_widening_milp(limits, hard_constraints, deadline), key=compute_imbalance
            )
    return design


def build_balance_restriction(limits: Limits, shape: tuple[int, int]) -> Restriction:
    """Build the restriction whose `limits` cover the user rows and then the task rows."""
    per_user, per_task = map(
        Limits, np.split(limits.lower, shape[:1]), np.split(limits.upper, shape[:1]), strict=True
    )
    return Restriction(BALANCE_RESTRICTION_NAME, per_user=per_user, per_task=per_task)


def describe_widening(target_limits: Limits, limits: Limits, hard_constraints: Constraints) -> list[str]:
    """Return one note for each margin on which `limits` are wider than `target_limits`."""
    notes = []
    for entity, rows in zip(("user", "task"), hard_constraints.margin_rows, strict=True):
        lower: Floats = limits.lower[rows][limits.lower[rows] < target_limits.lower[rows]]
        upper: Floats = limits.upper[rows][limits.upper[rows] > target_limits.upper[rows]]
        changes = [
            _describe_limits(entity, bounds, is_lower)
            for bounds, is_lower in ((lower, True), (upper, False))
            if len(bounds)
        ]
        if changes:
            notes.append(f"The balance was widened for the rules and availability: {'; '.join(changes)}.")
    return notes


def _describe_limits(entity: str, bounds: Floats, is_lower: bool) -> str:
    """Count the users or tasks at each widened limit, starting with the most extreme."""
    values, counts = (array[:: 1 if is_lower else -1] for array in np.unique(bounds, return_counts=True))
    phrase = "as few as" if is_lower else "as many as"
    clauses = [
        f"{counts[0]:,} {entity}{'s' * int(counts[0] > 1)} may have {phrase} "
        f"{values[0]:,.0f} run{'s' * int(values[0] != 1)}"
    ]
    if len(values) > _MAX_LISTED_LIMITS:
        clauses.append(f"{counts[1:].sum():,} {phrase} {values[1:].min():,.0f} to {values[1:].max():,.0f}")
    else:
        clauses += [
            f"{count:,} {phrase} {value:,.0f}" for value, count in zip(values[1:], counts[1:], strict=True)
        ]
    return ", ".join(clauses)


def _build_deviation_columns(limits: Limits, hard_constraints: Constraints) -> SlackColumns:
    """Linearise the squared deviation of each count: one variable for each row, direction and segment."""
    hard_limits = hard_constraints.get_limits(slice(hard_constraints.total_row))
    ranges = np.stack([limits.lower - hard_limits.lower, hard_limits.upper - limits.upper])
    breakpoints = np.unique(np.round(np.geomspace(1, max(hard_constraints.shape) + 1, 96))) - 1
    directions, rows, segments = np.nonzero(ranges[:, :, None] > breakpoints[:-1])
    starts, ends = breakpoints[segments], np.minimum(breakpoints[segments + 1], ranges[directions, rows])
    return SlackColumns(rows, np.where(directions, -1.0, 1.0), ends - starts, starts + ends)


def _solve_widening_milp(limits: Limits, hard_constraints: Constraints, deadline: Deadline) -> Ints:
    """Minimise the sum of squared deviations from `limits` within a node limit."""
    free_cells, required_cells = hard_constraints.free_cells, hard_constraints.required_cells
    row_count, slacks = hard_constraints.total_row, _build_deviation_columns(limits, hard_constraints)
    fixed_counts = hard_constraints.compute_activity(required_cells)[:row_count]

    def add_deviations(program: LinearProgram) -> Floats:
        program.add_columns(sp.csc_array((program.shape[0], len(slacks.rows))), upper=slacks.lengths)
        matrix = sp.hstack(
            [hard_constraints.build_matrix(free_cells)[:row_count], slacks.build_matrix(row_count)]
        )
        program.add_rows(matrix, limits.lower - fixed_counts, limits.upper - fixed_counts)
        return slacks.costs

    cost, limit = np.zeros(len(free_cells)), SearchLimit(_MILP_NODE_COUNT, deadline)
    solution = solve_milp(
        hard_constraints, free_cells, required_cells, cost, None, 1e-3, limit, add_deviations
    )
    if solution is None:
        raise SearchLimitReached
    return solution.design


@compile_without_refcounts
def _anneal_imbalance(
    state: MoveState, lower: Floats, upper: Floats, temperature: float, rng: Generator
) -> None:
    """Run the Metropolis algorithm on the sum of squared deviations of the counts from their limits."""
    user_count, task_count = len(state.candidate_starts) - 1, len(state.task_runs)
    attempts = min(_ANNEALING_ATTEMPTS, 200 * len(state.candidates))
    while attempts > 0:
        cell_count, attempts = find_move(state, 0.0, attempts, rng)
        increase = 0.0
        for is_reverting in (False, True):
            for index in range(cell_count):
                user, task = divmod(state.cells[index], task_count)
                change = 1.0 if (2 * index < cell_count) != is_reverting else -1.0
                for row in (user, user_count + task):
                    before = max(lower[row] - state.activity[row], state.activity[row] - upper[row], 0.0)
                    state.activity[row] += change
                    after = max(lower[row] - state.activity[row], state.activity[row] - upper[row], 0.0)
                    increase += 0.0 if is_reverting else after**2 - before**2
        if increase <= -temperature * np.log(rng.random()):
            apply_move(state, cell_count)
