"""Random feasible designs, and a non-singular initial incumbent wherever one exists."""

import numpy as np

from fewruns.allocation.feasibility.rounding import round_randomly, shuffle_design
from fewruns.allocation.methods.cuts import add_rank_cut
from fewruns.allocation.objectives.information import Determinant, InformationObjective
from fewruns.allocation.search.bounds import Incumbent
from fewruns.allocation.search.context import SearchContext
from fewruns.allocation.search.exchange import Annealer
from fewruns.numerics import Ints

_RANDOM_ATTEMPT_COUNT = 3
_RANK_SEARCH_OPERATIONS = 2e10


def draw_random_design(search: SearchContext) -> Ints:
    """Round uniform weights, which reaches designs that moves cannot, then apply random moves."""
    constraints, solver = search.constraints, search.solvers.select_requested_solver("milp")
    design = round_randomly(constraints, search.uniform_weights, search.rng, solver, search.monitor.deadline)
    return shuffle_design(constraints, search.incumbent.design if design is None else design, search.rng)


def initialise_incumbent(search: SearchContext) -> bool:
    """Set the incumbent to a random non-singular design, ignoring the deadline; False if there is none."""
    constraints, incumbent = search.constraints, search.incumbent
    for _ in range(_RANDOM_ATTEMPT_COUNT):
        if incumbent.update_design(design := draw_random_design(search)) < np.inf:
            return True
    design = _maximise_rank(search, design)
    free_cells, required_cells = constraints.free_cells, constraints.required_cells
    solver = search.solvers.select_solver("milp")
    program = constraints.build_program(free_cells, required_cells, solver, integer=True)
    while incumbent.update_design(design) == np.inf:
        add_rank_cut(search, program, design)
        solution = program.solve(search.rng.random(len(free_cells)), gap=1.0).x
        if solution is None:
            return False
        design = np.union1d(required_cells, free_cells[solution > 0.5])
    return True


def _maximise_rank(search: SearchContext, design: Ints) -> Ints:
    """Descend on the D-criterion with a small ridge, in which an increase in rank dominates."""
    objective = search.objective
    assert isinstance(objective, InformationObjective)
    surrogate = Determinant(objective.features, 1.0, prior=1e-4 * np.eye(objective.dimension))
    rank_search = SearchContext(Incumbent(surrogate, search.constraints, design), search.rng)
    rank_search.incumbent.update_design(design)
    return Annealer(rank_search, surrogate.build_scorer).run_descent(design, _RANK_SEARCH_OPERATIONS)
