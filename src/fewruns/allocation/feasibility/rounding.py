"""Round fractional weights on the cells to a feasible design."""

import itertools
from contextlib import suppress

import numpy as np
from numpy.random import Generator

from fewruns.allocation.constraints import Constraints, project_to_total
from fewruns.allocation.feasibility.local_search import repair_by_local_search
from fewruns.allocation.feasibility.milp import SearchLimit, SearchLimitReached, solve_milp
from fewruns.allocation.feasibility.moves import sample_random_walk
from fewruns.allocation.feasibility.projection import Polytope
from fewruns.numerics import Bools, Floats, Ints, compiled, select_smallest
from fewruns.solving import Solver
from fewruns.status import Deadline

_INTEGRALITY_TOLERANCE = 1e-4
_SMALL_MILP_CELLS = 400
_REPAIR_NODE_COUNT = 20
_PROJECTION_OPERATIONS = 3e7


def compute_uniform_weights(constraints: Constraints) -> Floats:
    """Compute equal weights on the free cells, projected onto the relaxation if there are side rows."""
    free_cells, weights = constraints.free_cells, constraints.required.astype(float)
    weights[free_cells] = (constraints.design_size - len(constraints.required_cells)) / max(
        len(free_cells), 1
    )
    if not constraints.is_network:  # Rounding enforces the count rows faster than projection does.
        polytope, duals = Polytope(constraints, free_cells), np.zeros(len(constraints.lower))
        sweep_count = int(np.clip(_PROJECTION_OPERATIONS / (polytope.matrix.nnz + 1), 8, 100))
        weights[free_cells], _ = polytope.project(weights[free_cells], duals, sweep_count)
    return weights


def shuffle_design(constraints: Constraints, design: Ints, rng: Generator) -> Ints:
    """Apply enough random moves to decorrelate the result from `design`."""
    shuffled_design: Ints = sample_random_walk(constraints, design, 1, len(design) // 2 + 200, rng)[0]
    return shuffled_design if constraints.is_feasible(shuffled_design) else design


def find_fractional_cells(weights: Floats) -> Ints:
    """Return the indices of the weights that are neither 0 nor 1, within the integrality tolerance."""
    return np.flatnonzero((weights > _INTEGRALITY_TOLERANCE) & (weights < 1 - _INTEGRALITY_TOLERANCE))


def round_to_nearest(
    constraints: Constraints,
    weights: Floats,
    rng: Generator,
    solver: Solver | None,
    deadline: Deadline | None = None,
) -> Ints | None:
    """Return a feasible design near `weights`, or None if a limited search finds none before `deadline`."""
    priorities = 2 * weights - 1 + 1e-6 * rng.random(len(weights))
    design, fractional_cells = np.flatnonzero(weights > 0.5), find_fractional_cells(weights)
    return _repair_design(constraints, design, fractional_cells, priorities, rng, solver, deadline)


def round_randomly(
    constraints: Constraints,
    weights: Floats,
    rng: Generator,
    solver: Solver | None,
    deadline: Deadline | None = None,
) -> Ints | None:
    """Sample a feasible design with inclusion probabilities near `weights`; None as in `round_to_nearest`."""
    priorities, fractional_cells = _sample_priorities(weights, rng), find_fractional_cells(weights)
    is_all_fractional = len(fractional_cells) == len(constraints.free_cells)
    if len(fractional_cells) <= _SMALL_MILP_CELLS and not is_all_fractional:
        design = np.flatnonzero(weights > 0.5)
        return _repair_design(constraints, design, fractional_cells, priorities, rng, solver, deadline)
    design = _round_greedily(constraints, weights, priorities, rng)
    return _repair_design(constraints, design, np.arange(0), priorities, rng, solver, deadline)


def round_without_milp(constraints: Constraints, weights: Floats, rng: Generator) -> Ints | None:
    """Sample a design near `weights` by the methods that fail quickly; None if they find none."""
    if constraints.is_network:
        return round_randomly(constraints, weights, rng, None)
    priorities = _sample_priorities(weights, rng)
    design = _round_greedily(constraints, weights, priorities, rng)
    design = repair_by_local_search(constraints, design, priorities, rng)
    return design if constraints.is_feasible(design) else None


def find_min_cost_design(
    constraints: Constraints,
    cells: Ints,
    fixed_cells: Ints,
    cost: Floats,
    solver: Solver | None,
    gap: float,
    limit: SearchLimit | None = None,
) -> Ints | None:
    """Return `fixed_cells` plus a low-cost feasible subset of `cells`; None only if there is none.

    A large MILP is first solved on a core: the LP's fractional cells and those of smallest reduced cost.
    With a node limit, only the first core is tried, since the root node of a larger one can take minutes, and
    None proves nothing. Raises `SearchLimitReached` if `limit` stops a solver before it finds a design.
    """
    limit = limit or SearchLimit()

    def solve_on_core(core: Ints, other_cells: Ints) -> Ints | None:
        solution = solve_milp(constraints, cells[core], other_cells, cost[core], solver, gap, limit)
        return None if solution is None else solution.design

    if constraints.is_network or len(cells) > _SMALL_MILP_CELLS:
        program = constraints.build_program(cells, fixed_cells, solver, integer=False)
        lp_result = program.solve(cost, time_limit=limit.deadline.get_remaining_seconds())
        if lp_result.status == "time_limit":
            raise SearchLimitReached
        if lp_result.x is None:
            return None
        lp_design = np.union1d(fixed_cells, cells[lp_result.x > 0.5])
        fractional_indices = find_fractional_cells(lp_result.x)
        if not len(fractional_indices) and constraints.is_feasible(lp_design):
            return lp_design
        assert lp_result.duals is not None
        sort_keys = np.abs(cost - constraints.build_matrix(cells).T @ lp_result.duals)
        sort_keys[fractional_indices] = -1
        for core_size in (_SMALL_MILP_CELLS, 8 * _SMALL_MILP_CELLS):
            core = select_smallest(np.arange(len(cells)), sort_keys, core_size + len(fractional_indices))
            design = solve_on_core(core, np.setdiff1d(lp_design, cells[core]))
            if design is not None or len(core) == len(cells) or limit.node_count is not None:
                return design
    return solve_on_core(np.arange(len(cells)), fixed_cells)


def _sample_priorities(weights: Floats, rng: Generator) -> Floats:
    """Sample log odds ratios. Ranking by them is Pareto sampling with the probabilities `weights`."""
    probabilities, uniforms = weights.clip(1e-9, 1 - 1e-9), rng.random(len(weights)).clip(1e-12)
    priorities: Floats = np.log(probabilities * (1 - uniforms) / ((1 - probabilities) * uniforms))
    return priorities


def _round_greedily(constraints: Constraints, weights: Floats, priorities: Floats, rng: Generator) -> Ints:
    """Round each user's and task's total weight to an integer quota, and fill the quotas by priority."""
    weight_matrix = weights.reshape(constraints.shape)
    fixed_activity = constraints.compute_activity(constraints.required_cells)
    capacities = []
    for rows, axis in zip(constraints.margin_rows, (1, 0), strict=True):
        sums = weight_matrix.sum(axis=axis)
        quotas = project_to_total(constraints.design_size, sums, constraints.get_limits(rows))
        capacities.append(_round_systematically(quotas, rng) - fixed_activity[rows])
    user_capacity, task_capacity = capacities
    is_selected, cells = constraints.required.copy(), constraints.free_cells
    while len(cells):
        # The capacity is exhausted long before the low-priority cells, so only the top ones are sorted.
        top_cells = select_smallest(cells, -priorities[cells], 4 * int(user_capacity.sum()) + 2000)
        sorted_cells = top_cells[np.argsort(-priorities[top_cells])]
        _select_within_capacity(sorted_cells, user_capacity, task_capacity, is_selected)
        has_capacity = np.outer(user_capacity > 0, task_capacity > 0).ravel()
        cells = np.flatnonzero(has_capacity & constraints.is_free & ~is_selected)
    return np.flatnonzero(is_selected)


def _round_systematically(values: Floats, rng: Generator) -> Floats:
    """Round `values` by systematic sampling, which preserves their expectations and their sum."""
    order = rng.permutation(len(values))
    integers = np.empty(len(values))
    integers[order] = np.diff(np.floor(np.cumsum(values[order]) + rng.uniform(0.01, 0.99)), prepend=0)
    return integers


@compiled
def _select_within_capacity(
    cells: Ints, user_capacity: Floats, task_capacity: Floats, is_selected: Bools
) -> None:
    """Select, in order and in place, each cell whose user and task have remaining capacity."""
    for cell in cells:
        user, task = divmod(cell, len(task_capacity))
        if user_capacity[user] > 0 and task_capacity[task] > 0:
            user_capacity[user] -= 1
            task_capacity[task] -= 1
            is_selected[cell] = True


def _repair_design(
    constraints: Constraints,
    design: Ints,
    cells: Ints,
    priorities: Floats,
    rng: Generator,
    solver: Solver | None,
    deadline: Deadline | None,
) -> Ints | None:
    """Re-optimise `cells`. Failing that, try local search, and then MILPs on growing neighbourhoods.

    A requested `solver` always has the last step. Return None if a MILP reaches its node limit or `deadline`.
    """
    limit = SearchLimit(_REPAIR_NODE_COUNT, deadline or Deadline())

    def reoptimise_cells(design: Ints, cells: Ints) -> Ints | None:
        fixed_cells = np.setdiff1d(design, cells)
        return find_min_cost_design(constraints, cells, fixed_cells, -priorities[cells], solver, 0.05, limit)

    with suppress(SearchLimitReached):
        if len(cells) and (repaired_design := reoptimise_cells(design, cells)) is not None:
            return repaired_design
    if not constraints.is_network and not constraints.is_feasible(design):
        design = repair_by_local_search(constraints, design, priorities, rng)
    feasible_design = design if constraints.is_feasible(design) else None
    if feasible_design is not None and solver is None:
        return feasible_design
    with suppress(SearchLimitReached):
        for exponent in itertools.count():
            cells = np.union1d(
                cells, _sample_neighbourhood(constraints, design, priorities, 4**exponent, rng)
            )
            repaired_design = reoptimise_cells(design, cells)
            if repaired_design is not None or len(cells) == len(constraints.free_cells):
                return repaired_design
    return feasible_design


def _sample_neighbourhood(
    constraints: Constraints, design: Ints, priorities: Floats, size_factor: int, rng: Generator
) -> Ints:
    """Select the marginal cells whose user and task rows are both violated or randomly sampled."""
    if len(constraints.free_cells) <= _SMALL_MILP_CELLS * size_factor:
        return constraints.free_cells
    user_count, task_count = constraints.shape
    user_rows, task_rows = constraints.margin_rows
    is_included = np.zeros(len(constraints.lower), dtype=bool)
    is_included[violated_rows := constraints.find_violated_rows(design)] = True
    random_cells = np.concatenate(
        [rng.permutation(design)[: 12 * size_factor], rng.choice(constraints.free_cells, 6 * size_factor)]
    )
    is_included[random_cells // task_count] = is_included[user_count + random_cells % task_count] = True
    is_candidate = np.outer(is_included[user_rows], is_included[task_rows]).ravel() & constraints.is_free
    is_selected = constraints.build_mask(design)
    selected_cells = np.flatnonzero(is_candidate & is_selected)
    unselected_cells = np.flatnonzero(is_candidate & ~is_selected)
    count = (_SMALL_MILP_CELLS // 2 + 8 * len(violated_rows)) * size_factor
    return np.union1d(
        select_smallest(selected_cells, priorities[selected_cells], count),
        select_smallest(unselected_cells, -priorities[unselected_cells], count),
    )
