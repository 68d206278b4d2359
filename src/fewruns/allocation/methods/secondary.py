"""Minimise a linear cost among the designs whose variance criterion is within a limit."""

from dataclasses import replace

import numpy as np

from fewruns.allocation.feasibility.rounding import round_to_nearest
from fewruns.allocation.methods.cuts import add_no_good_cut
from fewruns.allocation.methods.enumeration import solve_by_enumeration
from fewruns.allocation.objectives.linear import ConstrainedCost, Lagrangian, LinearObjective
from fewruns.allocation.search.bounds import LinearRelaxation
from fewruns.allocation.search.context import SearchContext
from fewruns.allocation.search.exchange import ReducedCostFilter
from fewruns.allocation.search.min_cost import solve_min_cost
from fewruns.allocation.search.relaxation import RelaxedSolution, solve_by_projected_gradient
from fewruns.allocation.search.tradeoff import TradeoffAnnealer
from fewruns.numerics import Floats, Ints
from fewruns.solving import LinearProgram
from fewruns.status import OPTIMALITY_TOLERANCE, DeadlineExceeded

_TARGET_GAP = 1e-4
_MAX_ENUMERATED_DESIGNS = 50_000
_MAX_EXACT_ENUMERATED_DESIGNS = 3_000_000
_MAX_MULTIPLIER_ITERATIONS = 6
_MAX_INITIAL_EXCESS = 4
_SMALL_PROBLEM_CELL_COUNT = 500
_SMALL_PROBLEM_CYCLE_COUNT = 4
_BASE_OPERATION_BUDGET = 4e9
_MAX_OPERATION_BUDGET = 1e11
_OPERATIONS_PER_RUN = 1e6


def run_secondary_search(search: SearchContext, best_value: float, is_exact: bool) -> None:
    """Improve the incumbent of a `ConstrainedCost`, whose criterion has the value `best_value`."""
    objective = search.objective
    assert isinstance(objective, ConstrainedCost)
    if solve_by_enumeration(search, _MAX_ENUMERATED_DESIGNS):
        return
    # The cheapest design solves the problem if it is within the limit, and otherwise bounds it.
    cost_search = search.derive_search(LinearObjective(objective.costs), search.incumbent.design)
    try:
        relaxation = solve_min_cost(cost_search, _TARGET_GAP)
    finally:
        search.incumbent.update_design(cost_search.incumbent.design)
        search.dual_bound.update_value(cost_search.dual_bound.value)
    if not search.is_within_gap(_TARGET_GAP) or search.incumbent.value > cost_search.incumbent.value:
        _anneal(search, objective, relaxation, cost_search.incumbent.design, best_value)
    is_proof_needed = is_exact and not search.is_within_gap(OPTIMALITY_TOLERANCE)
    if is_proof_needed and not solve_by_enumeration(search, _MAX_EXACT_ENUMERATED_DESIGNS):
        _run_outer_approximation(search, objective, relaxation)


def _anneal(
    search: SearchContext,
    objective: ConstrainedCost,
    relaxation: LinearRelaxation,
    design: Ints,
    best_value: float,
) -> None:
    """Anneal from the rounded Lagrangian relaxation, or else from `design`, which is the cheapest."""
    constraints, criterion = search.constraints, objective.criterion
    # The first multiplier is the slope of the chord between the two single-objective optima.
    cheapest_value = objective.evaluate_criterion(design)
    criterion_range = np.clip(cheapest_value - best_value, 1e-9 * best_value, best_value)
    multiplier = max(search.incumbent.value - relaxation.bound, relaxation.tolerance) / float(criterion_range)
    reduced_costs, curvature = relaxation.reduced_costs, 0.0
    if not criterion.has_dense_optimum:
        solution, multiplier = _solve_lagrangian_dual(search, objective, relaxation, multiplier, best_value)
        if solution is not None:
            reduced_costs = multiplier * solution.reduced_costs
            curvature = multiplier * best_value * criterion.dimension / constraints.design_size**2
            solver = search.solvers.select_solver("milp")
            rounded_design = round_to_nearest(
                constraints, solution.weights, search.rng, solver, search.monitor.deadline
            )
            design = design if rounded_design is None else rounded_design
    # From far outside the limit, the return would undo the start's low cost and accumulate a scorer's error.
    max_initial_value = best_value + _MAX_INITIAL_EXCESS * (objective.limit - best_value)
    if not objective.evaluate_criterion(design) <= max_initial_value:
        design = search.incumbent.design

    search.steps.append("exchange")
    is_small = len(constraints.free_cells) <= _SMALL_PROBLEM_CELL_COUNT
    # At the minimum scale, the cells that may change are about as numerous as the runs.
    penalties = np.abs(reduced_costs[constraints.free_cells])
    min_scale = float(np.quantile(penalties, search.free_run_count / len(penalties))) / 3
    cost_filter = ReducedCostFilter(reduced_costs, max(min_scale, curvature, relaxation.tolerance))
    annealer = TradeoffAnnealer(search, objective, multiplier, None if is_small else cost_filter)
    factories, cycle_count = criterion.get_scorer_factories(), _SMALL_PROBLEM_CYCLE_COUNT if is_small else 1
    budget = np.clip(
        _OPERATIONS_PER_RUN * search.free_run_count, _BASE_OPERATION_BUDGET, _MAX_OPERATION_BUDGET
    )
    initial_cost = search.incumbent.value
    for build_scorer in factories:
        for _ in range(cycle_count):
            annealer.run_cooling_cycle(design, build_scorer, budget / cycle_count)
        design = search.incumbent.design
    # With a tolerance near zero the chain seldom returns within the limit, so this cycle never leaves it.
    if is_small or search.incumbent.value == initial_cost:
        annealer.run_cooling_cycle(design, factories[-1], budget / 4, is_hard_limit=True)


def _solve_lagrangian_dual(
    search: SearchContext,
    objective: ConstrainedCost,
    relaxation: LinearRelaxation,
    multiplier: float,
    best_value: float,
) -> tuple[RelaxedSolution | None, float]:
    """Find the multiplier at which the relaxed criterion uses the tolerance; each iterate gives a bound."""
    criterion, design, solution = objective.criterion, search.incumbent.design, None
    search.steps.append("Lagrangian relaxation")
    # The integrality gap is unavailable to the relaxation, so the tolerance is added to the relaxed optimum.
    base_search = replace(search.derive_search(criterion, design), steps=[])
    if (base_solution := solve_by_projected_gradient(base_search)) is None:
        return None, multiplier
    allowed_excess = max(objective.limit - best_value, _TARGET_GAP * best_value)
    next_multiplier, lower, upper = multiplier, 0.0, np.inf
    for _ in range(_MAX_MULTIPLIER_ITERATIONS):
        lagrangian = Lagrangian(criterion, objective.costs, relaxation.bound, next_multiplier)
        dual_search = replace(search.derive_search(lagrangian, design), steps=[])
        if (next_solution := solve_by_projected_gradient(dual_search)) is None:
            break
        solution, multiplier = next_solution, next_multiplier
        if (bound := dual_search.dual_bound.value) is not None:
            search.dual_bound.update_value(relaxation.bound + multiplier * (bound - objective.limit))
        penalty = (float(objective.costs @ solution.weights) - relaxation.bound) / multiplier
        ratio = max(solution.value - penalty - base_solution.value, 0.0) / allowed_excess
        if 0.9 < ratio < 1.1:
            break
        lower, upper = (multiplier, upper) if ratio > 1 else (lower, multiplier)
        # Near the criterion's optimum the excess is proportional to μ⁻², and further away it decays slower.
        next_multiplier = multiplier * float(np.clip(ratio**0.75, 0.05, 20))
        if not lower < next_multiplier < upper:
            next_multiplier = float(np.sqrt(lower * upper))
    return solution, multiplier


def _run_outer_approximation(
    search: SearchContext, objective: ConstrainedCost, relaxation: LinearRelaxation
) -> None:
    """Minimise the cost subject to the criterion's tangents, until a solution is within the limit."""
    constraints, incumbent = search.constraints, search.incumbent
    free_cells, required_cells = constraints.free_cells, constraints.required_cells
    solver = search.solvers.select_solver("milp")
    search.steps.append(f"outer approximation on {solver.name}")
    master = constraints.build_program(free_cells, required_cells, solver, integer=True)
    costs = (objective.costs[free_cells] - relaxation.centre) / relaxation.scale
    offset = objective.costs[required_cells].sum() + relaxation.centre * search.free_run_count
    while not search.is_within_gap(OPTIMALITY_TOLERANCE):
        result = master.solve(costs, time_limit=search.monitor.poll_remaining_seconds())
        if result.status == "infeasible":
            search.dual_bound.update_value(incumbent.value)
            return
        if result.bound is not None:
            search.dual_bound.update_value(min(incumbent.value, offset + result.bound * relaxation.scale))
        if result.x is None:
            raise DeadlineExceeded
        design = np.union1d(required_cells, free_cells[result.x > 0.5])
        if incumbent.update_design(design) < np.inf and result.status == "optimal":
            search.dual_bound.update_value(incumbent.value)
        add_no_good_cut(master, np.flatnonzero(result.x > 0.5))
        mask, incumbent_mask = constraints.build_mask(design), constraints.build_mask(incumbent.design)
        for fraction in (0.5, 0.95):
            _add_limit_cut(search, objective, master, fraction * mask + (1 - fraction) * incumbent_mask)


def _add_limit_cut(
    search: SearchContext, objective: ConstrainedCost, master: LinearProgram, weights: Floats
) -> None:
    """Require the criterion's tangent at `weights` to be within the limit, if that is a valid cut."""
    free_cells, all_cells = search.constraints.free_cells, np.arange(search.constraints.cell_count)
    criterion = objective.criterion.refine_smoothing(all_cells, weights, 1e3)
    if criterion.is_convex and (tangent := criterion.build_lineariser(all_cells)(weights)) is not None:
        gradient = tangent.gradient[free_cells]
        upper = objective.limit - tangent.value + gradient @ weights[free_cells]
        master.add_rows(gradient[np.newaxis] / objective.limit, -np.inf, upper / objective.limit)
