"""A proven optimum, by branch and bound, by a requested solver, or by enumeration."""

import numpy as np

from fewruns.allocation.methods.auto import run_heuristics
from fewruns.allocation.methods.cuts import add_no_good_cut, add_rank_cut
from fewruns.allocation.methods.enumeration import MAX_ENUMERATED_CELLS, solve_by_enumeration
from fewruns.allocation.objectives.functional_dense import build_dense_objective
from fewruns.allocation.objectives.functional_variance import FunctionalVariance
from fewruns.allocation.objectives.information import ConvexCriterion
from fewruns.allocation.objectives.posterior import PosteriorVariance
from fewruns.allocation.search.branch_and_bound.presolve import PresolvedProblem
from fewruns.allocation.search.branch_and_bound.tree import SearchTree
from fewruns.allocation.search.context import SearchContext
from fewruns.errors import InputError, SolverError
from fewruns.numerics import Floats, Ints
from fewruns.solving import LinearProgram, solve_conic
from fewruns.status import OPTIMALITY_TOLERANCE, DeadlineExceeded

_MAX_VARIABLES = 5_000
_MAX_PRESOLVED_CELLS = 1_000_000
_MAX_DENSE_CELLS = 400
_MAX_NONCONVEX_DESIGNS = 3_000_000
# The relative accuracy of a mixed-integer conic solver's bound, which is limited by its cone tolerances.
_CONIC_BOUND_ACCURACY = 1e-4

# The master problems are small and numerous, so HiGHS's heuristics cost more time than they save.
_MASTER_HIGHS_OPTIONS: dict[str, str | float] = {
    "presolve": "off",
    "mip_heuristic_effort": 0.0,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_root_reduced_cost": False,
    "mip_allow_restart": False,
    "mip_pscost_minreliable": 0,
}


def run_exact_method(search: SearchContext) -> None:
    """Close the gap that the heuristics leave; enumerate if the objective is not convex."""
    if not search.objective.is_convex:
        _solve_nonconvex_problem(search)
    elif not search.solvers.requested and (objective := _find_tree_objective(search)) is not None:
        _run_branch_and_bound(search, objective)
    else:
        _validate_size(len(search.constraints.free_cells), _MAX_VARIABLES, "free cells")
        run_heuristics(search, attempt_proof=False)
        if "mixed-integer conic" in search.solvers.requested:
            _solve_mixed_integer_socp(search)
        if not search.is_within_gap(OPTIMALITY_TOLERANCE):
            _run_outer_approximation(search)


def _find_tree_objective(search: SearchContext) -> ConvexCriterion | None:
    """Return the objective as a function of an information matrix, or None if it has no such form."""
    objective = search.objective
    if search.constraints.cell_count <= _MAX_DENSE_CELLS:
        if isinstance(objective, PosteriorVariance):
            return objective.features.to_dense_objective()
        if isinstance(objective, FunctionalVariance):
            return build_dense_objective(objective)
    return objective if isinstance(objective, ConvexCriterion) else None


def _run_branch_and_bound(search: SearchContext, objective: ConvexCriterion) -> None:
    """Find a good incumbent, presolve with it, and explore the whole tree."""
    _validate_size(len(search.constraints.free_cells), _MAX_PRESOLVED_CELLS, "free cells")
    relaxation = run_heuristics(search, attempt_proof=True)
    if not search.is_within_gap(OPTIMALITY_TOLERANCE):
        problem = PresolvedProblem.from_relaxation(search, objective, relaxation)
        _validate_size(len(problem.free_blocks), _MAX_VARIABLES, "undecided cells after presolve")
        SearchTree(search, problem).explore_nodes()


def _validate_size(count: int, maximum: int, description: str) -> None:
    if count > maximum:
        raise InputError(
            f'method="exact" supports up to {maximum:,} {description}, and this problem has {count:,}.',
            'Use method="auto", whose bound is tight at this size.',
        )


def _solve_nonconvex_problem(search: SearchContext) -> None:
    """Enumerate the designs, or raise if there are too many or a solver was requested."""
    for solver in search.solvers.requested.values():
        raise SolverError(
            f'Criterion V is not convex, so method="exact" enumerates and has no step for {solver.name}.',
            "Omit solver.",
        )
    if not solve_by_enumeration(search, _MAX_NONCONVEX_DESIGNS):
        raise InputError(
            f'For criterion V, method="exact" enumerates up to {_MAX_NONCONVEX_DESIGNS:,} designs on '
            f"{MAX_ENUMERATED_CELLS} free cells, and this problem has more.",
            'Use method="auto", or a convex criterion.',
        )


def _run_outer_approximation(search: SearchContext) -> None:
    """Minimise the maximum of the tangents over the unvisited designs, adding tangents at each solution."""
    constraints, incumbent, dual_bound = search.constraints, search.incumbent, search.dual_bound
    solver = search.solvers.select_solver("milp")
    search.steps.append(f"outer approximation on {solver.name}")
    free_cells, value_scale = constraints.free_cells, incumbent.value
    # The master problem has a column for each free cell, then the epigraph variable.
    master = constraints.build_program(free_cells, constraints.required_cells, solver, integer=True)
    master.highs_options |= _MASTER_HIGHS_OPTIONS
    master.add_columns(np.zeros((master.shape[0], 1)))
    cost = np.append(np.zeros(len(free_cells)), 1.0)
    centre = search.uniform_weights if dual_bound.relaxed_weights is None else dual_bound.relaxed_weights

    def add_design_cuts(design: Ints) -> None:
        if incumbent.update_design(design) == np.inf and constraints.is_feasible(design):
            add_rank_cut(search, master, design)
        mask = constraints.build_mask(design)
        # A tangent between the design and the relaxed optimum is finite, and is tight for more designs.
        for fraction in (0.7, 0.95):
            _add_tangent_cut(search, master, fraction * mask + (1 - fraction) * centre, value_scale)
        add_no_good_cut(master, np.flatnonzero(mask[free_cells]))

    _add_tangent_cut(search, master, centre, value_scale)
    add_design_cuts(incumbent.design)
    while not search.is_within_gap(OPTIMALITY_TOLERANCE / 2):
        master.set_bounds(len(free_cells), 0.0, incumbent.value / value_scale)
        result = master.solve(cost, time_limit=search.monitor.poll_remaining_seconds(), gap=1e-2)
        if result.status == "infeasible":
            dual_bound.update_value(incumbent.value)
            return
        if result.bound is not None:
            dual_bound.update_value(min(incumbent.value, (result.bound - OPTIMALITY_TOLERANCE) * value_scale))
        if result.x is None:
            raise DeadlineExceeded
        add_design_cuts(np.union1d(constraints.required_cells, free_cells[result.x[:-1] > 0.5]))


def _add_tangent_cut(
    search: SearchContext, master: LinearProgram, weights: Floats, value_scale: float
) -> None:
    """Bound the epigraph variable below by the tangent at `weights`, divided by `value_scale`."""
    free_cells, all_cells = search.constraints.free_cells, np.arange(search.constraints.cell_count)
    tangent = search.objective.refine_smoothing(all_cells, weights, 1e3).build_lineariser(all_cells)(weights)
    if tangent is None or tangent.value > 1e3 * value_scale:  # The cut would be ill-conditioned.
        return
    gradient = tangent.gradient[free_cells]
    offset = tangent.value - gradient @ weights[free_cells]
    master.add_rows(np.append(-gradient / value_scale, 1.0)[np.newaxis], offset / value_scale, np.inf)


def _solve_mixed_integer_socp(search: SearchContext) -> None:
    """Pass the whole problem to the requested solver, and update the incumbent and the dual bound."""
    from fewruns.allocation.formulations.conic_model import build_socp, get_weights

    incumbent, solver = search.incumbent, search.solvers.select_solver("mixed-integer conic")
    search.steps.append(f"a mixed-integer SOCP on {solver.name}")
    constraints, value_scale = search.constraints, incumbent.value
    problem = build_socp(
        search.objective, constraints, search.uniform_weights, integer=True, value_scale=value_scale
    )
    problem.var_dict["z"].value = constraints.build_mask(incumbent.design).reshape(constraints.shape)
    result = solve_conic(problem, solver, time_limit=search.monitor.poll_remaining_seconds(), warm_start=True)
    if (weights := get_weights(problem)) is not None:
        incumbent.update_design(np.flatnonzero(weights > 0.5))
    solver_bound = (result.bound or 0.0) * value_scale
    if result.status == "time_limit":
        search.dual_bound.update_value(min(incumbent.value, solver_bound * (1 - _CONIC_BOUND_ACCURACY)))
        raise DeadlineExceeded
    # If the solver's optimum is not a valid design (it may be singular), it does not prove the incumbent.
    if result.status == "optimal" and solver_bound >= incumbent.value * (1 - _CONIC_BOUND_ACCURACY):
        search.dual_bound.update_value(incumbent.value)
