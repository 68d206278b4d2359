"""Find a first feasible design, or the largest one, trying the fastest methods first."""

from contextlib import suppress

import numpy as np

from fewruns.allocation.constraints import Constraints
from fewruns.allocation.feasibility.elastic import bound_linear_sum, minimise_violation, proves_infeasibility
from fewruns.allocation.feasibility.milp import SearchLimit, SearchLimitReached, solve_milp
from fewruns.allocation.feasibility.rounding import (
    compute_uniform_weights,
    find_fractional_cells,
    find_min_cost_design,
    round_to_nearest,
    round_without_milp,
)
from fewruns.allocation.restrictions import Limits, Restriction
from fewruns.numerics import Floats, Ints
from fewruns.status import Deadline

RUNS_RESTRICTION_NAME = "the number of runs"

_MAX_SIZE_NODE_COUNT = 500
_MAX_SIZE_MILP_CELLS = 20_000


def build_total_restriction(minimum: float, maximum: float) -> Restriction:
    """Build the restriction on the number of cells in a design."""
    return Restriction(RUNS_RESTRICTION_NAME, total=Limits.from_scalars(minimum, maximum))


def find_design_quickly(constraints: Constraints, weights: Floats | None = None) -> Ints | None:
    """Round `weights`, uniform by default, without a MILP. None does not prove infeasibility."""
    if constraints.is_contradictory:
        return None
    weights = compute_uniform_weights(constraints) if weights is None else weights
    return round_without_milp(constraints, weights, np.random.default_rng(0))


def find_design_near(constraints: Constraints, weights: Floats) -> Ints | None:
    """Round a solution of the relaxation by a limited search. None does not prove infeasibility."""
    if constraints.is_contradictory:
        return None
    design = find_design_quickly(constraints, weights)
    # A vertex has at most one fractional cell for each row. Other weights would leave a MILP in all cells.
    if design is None and len(find_fractional_cells(weights)) <= len(constraints.lower):
        return round_to_nearest(constraints, weights, np.random.default_rng(0), None)
    return design


def find_feasible_design(constraints: Constraints) -> Ints | None:
    """Find a feasible design deterministically; return None only if there is none."""
    if constraints.is_contradictory:
        return None
    if (design := find_design_quickly(constraints)) is not None:
        return design
    relaxation = minimise_violation(constraints)
    if proves_infeasibility(relaxation):
        return None
    if (design := find_design_near(constraints, relaxation.weights)) is not None:
        return design
    free_cells = constraints.free_cells
    solution = solve_milp(constraints, free_cells, constraints.required_cells, np.zeros(len(free_cells)))
    return None if solution is None else solution.design


def find_largest_design(constraints: Constraints, deadline: Deadline) -> tuple[Ints, int] | None:
    """Return the largest design found, and an upper bound on its size; None if there is no design."""
    if constraints.is_contradictory:
        return None

    def fix_size(size: int) -> Constraints:
        return constraints.restrict_counts(build_total_restriction(size, size))

    # The total row's bound is attained unless a side row or the pattern of forbidden cells binds.
    bound = int(constraints.upper[constraints.total_row])
    if constraints.is_network and (design := find_design_quickly(fix_size(bound))) is not None:
        return design, bound
    relaxed_bound, weights = bound_linear_sum(constraints, np.ones(constraints.cell_count), maximise=True)
    bound = min(bound, int(np.floor(relaxed_bound + 1e-6)))
    if (design := find_design_quickly(fix_size(bound), weights)) is not None:
        return design, bound

    free_cells, required_cells = constraints.free_cells, constraints.required_cells
    cost, limit = -np.ones(len(free_cells)), SearchLimit(_MAX_SIZE_NODE_COUNT, deadline)
    with suppress(SearchLimitReached):
        if len(free_cells) > _MAX_SIZE_MILP_CELLS:
            design = find_min_cost_design(constraints, free_cells, required_cells, cost, None, 0.0, limit)
            return None if design is None else (design, bound)
        solution = solve_milp(constraints, free_cells, required_cells, cost, limit=limit)
        if solution is None:
            return None
        return solution.design, len(solution.design) if solution.is_optimal else bound
    # Rounding the relaxation down satisfies every budget and every upper limit.
    if constraints.is_feasible(design := np.flatnonzero(weights > 1 - 1e-6)):
        return design, bound
    design = find_min_cost_design(constraints, free_cells, required_cells, cost, None, gap=0.5)
    return None if design is None else (design, bound)
