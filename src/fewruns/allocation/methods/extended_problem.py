"""A design from the solution of an extended CVXPY problem, which satisfies every added constraint."""

import cvxpy as cp
import numpy as np

from fewruns.allocation.formulations.conic_model import get_weights
from fewruns.allocation.formulations.extension import Extension, OuterApproximation
from fewruns.allocation.methods.auto import run_auto_method
from fewruns.allocation.search.bounds import Incumbent
from fewruns.allocation.search.context import SearchContext
from fewruns.allocation.search.exchange import Annealer
from fewruns.errors import InputError
from fewruns.numerics import Floats, Ints
from fewruns.status import Deadline

_INTEGRALITY_TOLERANCE = 1e-5
_ROUNDING_SECONDS = 60.0
_MAX_EXCHANGE_ROUNDS = 24
_EXCHANGE_OPERATIONS = 2e8
_LINEAR_CANDIDATE_COUNT = 4
# Noise breaks the ties of a uniform solution, whose nearest vertices are often singular.
_NOISE_SCALES = (1e-3, 0.1, 1.0, 10.0)


def round_extended_solution(search: SearchContext, problem: cp.Problem) -> Ints:
    """Return the design that solves `problem`. A fractional z is rounded, and then improved by exchange."""
    extension, weights = Extension.from_problem(problem, search.constraints), get_weights(problem)
    if extension.z.shape != (shape := search.constraints.shape):
        raise InputError(f"The problem's z has shape {extension.z.shape}, but the study has shape {shape}.")
    if weights is None and problem.status is not None:
        raise InputError(
            f'The problem has no solution: its status is "{problem.status}".', "Relax a constraint."
        )
    if weights is None:
        raise InputError("The problem has not been solved.", "Call its solve() first.")
    if np.abs(weights - weights.round()).max() < _INTEGRALITY_TOLERANCE and extension.is_satisfied(
        weights.round()
    ):
        return np.flatnonzero(weights.round())

    search.steps.append(f"rounding on {search.solvers.select_solver('milp').name}")
    approximation = OuterApproximation(extension, search.constraints, Deadline(_ROUNDING_SECONDS))
    for noise_scale in _NOISE_SCALES:
        cost, noise = approximation.cones.cost.copy(), noise_scale * search.rng.random(len(weights))
        if extension.linear_cost is None:
            cost[: len(weights)] = 1 - 2 * weights + noise
        point = approximation.find_point(
            cost, weights, 1 if extension.linear_cost is None else _LINEAR_CANDIDATE_COUNT
        )
        design = np.flatnonzero(point[: len(weights)])
        if extension.linear_cost is not None or search.objective.compute_value(design) < np.inf:
            break
    else:
        return design
    # The exchange minimises the criterion, so it would undo any other objective.
    if not extension.minimises_criterion:
        return design
    search.steps.append("exchange")
    incumbent = Incumbent(search.objective, search.constraints, design)
    incumbent.update_design(design)
    with search.monitor.catch_termination():
        _improve_incumbent(search, approximation, incumbent, point)
    return incumbent.design


def _improve_incumbent(
    search: SearchContext, approximation: OuterApproximation, incumbent: Incumbent, point: Floats
) -> None:
    """Search within the linearised extension, and accept only the results that satisfy the extension itself.

    The first round omits the rows with auxiliary variables, and the others fix those variables at `point`.
    Each rejected result adds cuts, and reduces the slack of all cuts, which shortens the next step.
    """
    cut_slack_fraction = 1.0
    for round_index in range(_MAX_EXCHANGE_ROUNDS):
        constraints = approximation.restrict_cells(point if round_index else None, cut_slack_fraction)
        candidate = Incumbent(search.objective, constraints, incumbent.design)
        candidate.update_design(incumbent.design)
        subsearch = SearchContext(candidate, search.rng, search.monitor)
        if candidate.value < np.inf and not subsearch.is_trivial:
            (_run_short_exchange if approximation.has_cuts and round_index else run_auto_method)(subsearch)
        if not candidate.value < incumbent.value * (1 - 1e-4):
            return
        if (new_point := approximation.complete_design(candidate.design)) is None:
            cut_slack_fraction *= 0.8 if round_index else 1.0
            continue
        incumbent.update_design(candidate.design)
        if not round_index:
            return
        point, cut_slack_fraction = new_point, 1.0


def _run_short_exchange(search: SearchContext) -> None:
    """Descend and anneal briefly, since the result is likely to be cut off."""
    for build_scorer in search.objective.get_scorer_factories():
        annealer = Annealer(search, build_scorer)
        design = annealer.run_descent(search.incumbent.design, 5 * _EXCHANGE_OPERATIONS)
        search.incumbent.update_design(design)
        search.incumbent.update_design(annealer.run_cooling_cycle(design, _EXCHANGE_OPERATIONS))
