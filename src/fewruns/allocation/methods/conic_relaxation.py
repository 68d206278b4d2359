"""The relaxation on a requested conic solver, with a bound that is independent of its tolerances."""

import numpy as np

from fewruns.allocation.search.context import SearchContext
from fewruns.allocation.search.relaxation import RelaxedSolution, certify_bound, solve_by_projected_gradient
from fewruns.errors import SolverError
from fewruns.numerics import Floats
from fewruns.solving import Solver, solve_conic
from fewruns.status import DeadlineExceeded

_NONCONVEX_ITERATION_COUNT = 4


def solve_relaxation(search: SearchContext) -> RelaxedSolution | None:
    """Solve the relaxation on the requested conic solver, or by projected gradient if there is none."""
    solver = search.solvers.select_requested_solver("conic")
    if solver is None:
        return solve_by_projected_gradient(search)
    search.steps.append(f"relaxation as an SOCP on {solver.name}")
    weights = search.uniform_weights
    # V is not convex: each iteration fixes its B at the previous weights.
    for _ in range(1 if search.objective.is_convex else _NONCONVEX_ITERATION_COUNT):
        weights = _solve_socp(search, solver, weights)
    search.dual_bound.relaxed_weights = weights
    return _certify_weights(search, weights)


def _solve_socp(search: SearchContext, solver: Solver, reference_weights: Floats) -> Floats:
    """Return the optimal weights of the SOCP that is scaled at `reference_weights`."""
    from fewruns.allocation.formulations.conic_model import build_socp, get_weights

    problem = build_socp(
        search.objective,
        search.constraints,
        reference_weights,
        value_scale=search.incumbent.value,
        solver=solver,
    )
    result = solve_conic(problem, solver, time_limit=search.monitor.poll_remaining_seconds())
    if result.status == "time_limit":
        raise DeadlineExceeded
    weights = get_weights(problem)
    if weights is None:
        raise SolverError(f"{solver.name} found no solution of a feasible relaxation.", "Use another solver.")
    return weights


def _certify_weights(search: SearchContext, weights: Floats) -> RelaxedSolution | None:
    """Derive the bound from the tangent at `weights`, since a solver's objective value is approximate."""
    constraints, objective = search.constraints, search.objective
    tangent = objective.build_lineariser(np.arange(constraints.cell_count))(weights)
    if tangent is None:
        return None
    # At a non-smooth point a single tangent is not tight; projected gradient finds a tight subgradient.
    if tangent.smoothing_error > 0:
        return solve_by_projected_gradient(search, weights)
    free_cells, solver = constraints.free_cells, search.solvers.select_solver("milp")
    program = constraints.build_program(free_cells, constraints.required_cells, solver, integer=False)
    cost_scale = np.abs(tangent.gradient).mean()
    result = program.solve(
        tangent.gradient[free_cells] / cost_scale, time_limit=search.monitor.poll_remaining_seconds()
    )
    if result.status == "time_limit":
        raise DeadlineExceeded
    duals = np.zeros(len(constraints.lower)) if result.duals is None else result.duals * cost_scale
    offset = tangent.value - float(tangent.gradient @ weights)
    bound, reduced_costs = certify_bound(search, tangent, offset, duals)
    return RelaxedSolution(weights, reduced_costs, objective, tangent.value, bound, duals)
