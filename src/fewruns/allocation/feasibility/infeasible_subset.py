"""Reduce infeasible restrictions to a small infeasible subset, treating many like rules as one."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from fewruns.allocation.constraints import Constraints
from fewruns.allocation.feasibility.construction import find_design_quickly
from fewruns.allocation.feasibility.elastic import (
    minimise_violation,
    proves_infeasibility,
    solve_aggregated_program,
)
from fewruns.allocation.feasibility.milp import SearchLimit, SearchLimitReached, solve_milp
from fewruns.allocation.restrictions import Restriction, group_into_families
from fewruns.numerics import Floats
from fewruns.status import Deadline, DeadlineExceeded

_MAX_TEST_COUNT = 64
_MILP_NODE_COUNT = 100


def find_infeasible_subset(
    shape: tuple[int, int], restrictions: Sequence[Restriction], deadline: Deadline
) -> list[Restriction]:
    """Apply the deletion filter to whole families, and then to halves of those that remain.

    It uses the least expensive test that detects the infeasibility. A family of side rows is not split
    unless only a MILP detects it, since its totals explain more than an arbitrary minimal subset does.
    """

    def is_contradictory(constraints: Constraints) -> bool:
        return constraints.is_contradictory

    def is_aggregation_infeasible(constraints: Constraints) -> bool:
        if constraints.is_contradictory:
            return True
        solution = solve_aggregated_program(constraints, 1.0)
        return solution is not None and proves_infeasibility(solution)

    def is_relaxation_infeasible(constraints: Constraints) -> bool:
        return constraints.is_contradictory or proves_infeasibility(minimise_violation(constraints, deadline))

    def is_milp_infeasible(constraints: Constraints) -> bool:
        if constraints.is_contradictory or find_design_quickly(constraints) is not None:
            return constraints.is_contradictory
        cells, limit = constraints.free_cells, SearchLimit(_MILP_NODE_COUNT, deadline)
        with suppress(SearchLimitReached):
            return (
                solve_milp(constraints, cells, constraints.required_cells, np.zeros(len(cells)), limit=limit)
                is None
            )
        return False

    subset, blocks = list(restrictions), deque(group_into_families(restrictions))
    with suppress(DeadlineExceeded):
        constraints = Constraints.from_restrictions(shape, subset)
        tests = is_contradictory, is_aggregation_infeasible, is_relaxation_infeasible
        is_infeasible: Callable[[Constraints], bool] = next(
            (test for test in tests if test(constraints)),
            is_milp_infeasible,
        )
        for _ in range(len(blocks) + _MAX_TEST_COUNT):
            if not blocks:
                break
            deadline.raise_if_expired()
            block = blocks.popleft()
            members = set(block)
            remainder = [restriction for restriction in subset if restriction not in members]
            if is_infeasible(Constraints.from_restrictions(shape, remainder)):
                subset = remainder
            elif len(block) > 1 and (block[0].rows is None or is_infeasible is is_milp_infeasible):
                blocks += [block[len(block) // 2 :], block[: len(block) // 2]]
    return subset


def compute_conflict_duals(constraints: Constraints, deadline: Deadline) -> Floats:
    """Return each side row's dual: positive if its lower limit is in the conflict, negative if its upper."""
    side_rows = slice(constraints.total_row + 1, None)
    if constraints.is_network or constraints.is_contradictory:
        return np.zeros(len(constraints.side_rows))
    duals = minimise_violation(constraints, deadline).duals[side_rows]
    return np.where(np.abs(duals) > 1e-6, duals, 0.0)
