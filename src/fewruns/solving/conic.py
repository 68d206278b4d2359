"""The adapter for continuous and mixed-integer CVXPY problems."""

import warnings
from dataclasses import replace
from threading import Lock
from typing import Any, cast

import numpy as np

from fewruns.external_types import CvxpyProblem
from fewruns.solving.conic_backends import ConicCall, call_solver
from fewruns.solving.interrupts import call_in_thread
from fewruns.solving.profiles import ProblemKind, Solver, SolverSource
from fewruns.solving.result import SOLVER_INFINITY, SolverResult, SolverStatus, compute_dual_bound
from fewruns.status import Deadline, DeadlineExceeded
from fewruns.validation import validate_time_limit

# `warnings.catch_warnings` modifies global state.
_COMPILATION_LOCK = Lock()


def solve_conic(
    problem: CvxpyProblem,
    solver: SolverSource | None = None,
    *,
    time_limit: float | None = None,
    gap: float | None = None,
    warm_start: bool = False,
    verbose: bool = False,
) -> SolverResult:
    """Solve a conic or mixed-integer conic problem, and store any solution in its variables.

    Parameters
    ----------
    problem : cvxpy.Problem
        A DCP problem with a bounded objective.
    solver : str, path-like or Solver, optional
        The default is Clarabel, or SCIP for a mixed-integer problem.
    time_limit : float, optional
        In seconds, including compilation. A continuous solve that reaches it may store its last iterate,
        which may be infeasible.
    gap : float, optional
        The relative optimality gap. The default is the profile's.
    warm_start : bool, default False
        Whether the variables' current values are a MIP start. They may be set on only some variables.
    verbose : bool, default False
        Whether to stream the solver's log to standard error.

    Returns
    -------
    SolverResult
        The status, objective value and dual bound.

    Raises
    ------
    SolverError
        If the solver is not installed, does not support the problem, or fails.

    Examples
    --------
    >>> import cvxpy as cp
    >>> from fewruns.solving import solve_conic
    >>> pi = cp.Variable(2)
    >>> result = solve_conic(cp.Problem(cp.Minimize(cp.sum(cp.inv_pos(pi))), [cp.sum(pi) <= 1]))
    >>> result.status, round(result.objective, 4)
    ('optimal', 4.0)
    """
    import cvxpy as cp

    kind: ProblemKind = "mixed-integer conic" if problem.is_mixed_integer() else "conic"
    solver = Solver.load(solver or ("clarabel" if kind == "conic" else "scip"))
    solver = replace(solver, verbose=True) if verbose else solver
    interface = solver.get_interface(kind)
    deadline = Deadline(validate_time_limit(time_limit))
    try:
        data, chain, inverse_data = call_in_thread(
            lambda: compile_problem(problem, interface.name), deadline=deadline
        )
        deadline.raise_if_expired()
        call = ConicCall(problem, data, chain, solver, interface, deadline, gap, warm_start)
        native = call_solver(call)
        solution = chain.invert(native.result, inverse_data)
    except DeadlineExceeded:
        return SolverResult("time_limit")
    except Exception as error:  # Each solver has its own exception types for licence and option errors.
        raise solver.build_error(error) from error

    status = native.status or _convert_status(solution.status, deadline.is_expired)
    if status is None:
        raise solver.build_error(f'it terminated with status "{solution.status}"')
    if status == "infeasible":
        return SolverResult(status)
    objective = None
    if solution.status in cp.settings.SOLUTION_PRESENT:
        problem.unpack(solution)
        objective = float(cast(float, problem.value))

    sense = 1 if isinstance(problem.objective, cp.Minimize) else -1
    reported_bound = None
    if native.dual_bound is not None and abs(native.dual_bound) < SOLVER_INFINITY:
        reported_bound = sense * float(native.dual_bound + inverse_data[-1][cp.settings.OFFSET])
    gap = float(call.build_options()[interface.gap])
    return SolverResult(status, objective, compute_dual_bound(status, objective, reported_bound, gap, sense))


def compile_problem(problem: CvxpyProblem, cvxpy_solver: object) -> tuple[dict[str, Any], Any, Any]:
    """Return the problem data, the solving chain and the inverse data for a CVXPY solver or its name."""
    # Two spurious warnings: CVXPY divides by zero to bound 1 / x, and reports exact cones as approximate.
    with _COMPILATION_LOCK, np.errstate(divide="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".* is being approximated \(error: 0\.00e\+00\)")
        data, chain, inverse_data = problem.get_problem_data(cvxpy_solver, solver_opts={})
    return data, chain, inverse_data


def _convert_status(cvxpy_status: str, is_timed_out: bool) -> SolverStatus | None:
    """Map a CVXPY status to ours, or to None for a failure."""
    if cvxpy_status == "optimal":
        return "optimal"
    if is_timed_out:
        return "time_limit"
    if cvxpy_status.startswith("infeasible"):
        return "infeasible"
    return "inaccurate" if cvxpy_status == "optimal_inaccurate" else None
