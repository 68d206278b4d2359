"""The adapter for linear and mixed-integer linear Pyomo models."""

import io
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from subprocess import TimeoutExpired
from threading import Lock
from typing import TYPE_CHECKING

from fewruns.external_types import PyomoModel
from fewruns.solving.interrupts import propagate_interrupt
from fewruns.solving.logs import redirect_thread_output
from fewruns.solving.profiles import Solver, SolverSource
from fewruns.solving.pyomo_backends import PyomoBackend, create_backend
from fewruns.solving.result import SOLVER_INFINITY, SolverResult, SolverStatus, compute_dual_bound
from fewruns.status import Deadline, DeadlineExceeded
from fewruns.validation import validate_time_limit

if TYPE_CHECKING:
    import pyomo.environ as pyo
    from pyomo.opt import SolverResults

_MAX_LOG_CHARACTERS = 300
# Pyomo's output capture, temporary files and stale flags are global, so one thread solves at a time.
_PYOMO_LOCK = Lock()


class PyomoSolver:
    """A solver attached to a Pyomo model that may be modified between solves.

    Parameters
    ----------
    model : pyomo.environ.ConcreteModel
        An LP or MILP with one active objective, which must be bounded.
    solver : str, path-like or Solver, optional
        The default is HiGHS, which is persistent: after the first solve it receives only the changes.
    """

    def __init__(self, model: PyomoModel, solver: SolverSource | None = None) -> None:
        import pyomo.environ as pyo

        self.model = model
        self.solver = Solver.load(solver or "highs")
        self._is_milp = any(variable.is_integer() for variable in model.component_data_objects(pyo.Var))
        self._interface = self.solver.get_interface("milp" if self._is_milp else "lp")
        self._backend: PyomoBackend | None = None

    def solve(
        self,
        *,
        time_limit: float | None = None,
        gap: float | None = None,
        warm_start: bool = False,
        verbose: bool = False,
    ) -> SolverResult:
        """Solve the model, and store any solution in its variables.

        Parameters
        ----------
        time_limit : float, optional
            In seconds, including any wait for another thread's solve.
        gap : float, optional
            The relative optimality gap. The default is the profile's.
        warm_start : bool, default False
            Whether the integer variables' current values are a MIP start. GLPK takes none.
        verbose : bool, default False
            Whether to stream the solver's log to standard error.

        Returns
        -------
        SolverResult
            The status, objective value and dual bound.
        """
        deadline = Deadline(validate_time_limit(time_limit))
        is_verbose = verbose or self.solver.verbose
        try:
            with lock_pyomo(deadline) as log:
                results = self._call_backend(deadline, gap, warm_start and self._is_milp, is_verbose, log)
                return self._load_results(results, deadline, gap)
        except DeadlineExceeded:
            return SolverResult("time_limit")

    def _call_backend(
        self, deadline: Deadline, gap: float | None, warm_start: bool, verbose: bool, log: io.StringIO
    ) -> SolverResults:
        """Call Pyomo's solver object, converting its exceptions and log messages to `SolverError`."""
        # An interrupted backend is in an undefined state, so it is retained only after a completed call.
        backend, self._backend = self._backend, None
        try:
            with (
                propagate_interrupt(),
                redirect_thread_output(verbose, pin_stdout=True),
                # Pyomo writes the log from threads of its own.
                redirect_stdout(sys.stderr) if verbose else nullcontext(),
            ):
                backend = backend or create_backend(self.model, self._interface.name, self.solver.program)
                seconds = deadline.get_remaining_seconds()
                options = self._interface.build_options(seconds, gap, self.solver.threads)
                results = backend.solve_model(options, deadline, warm_start, verbose)
        except TimeoutExpired, DeadlineExceeded:
            raise DeadlineExceeded from None
        except Exception as error:  # Each solver has its own exception types for licence and option errors.
            details = log.getvalue()[-_MAX_LOG_CHARACTERS:]
            raise self.solver.build_error(f"{error} {details}" if details else error) from error
        self._backend = backend
        return results

    def _load_results(self, results: SolverResults, deadline: Deadline, gap: float | None) -> SolverResult:
        """Store any solution in the model's variables, and convert `results`."""
        import pyomo.environ as pyo

        condition = str(results.solver.termination_condition)
        status = _convert_termination_condition(condition, deadline.is_expired)
        if status is None:
            raise self.solver.build_error(f'it terminated with status "{condition}"')
        if status == "infeasible":
            return SolverResult(status)

        objective = next(self.model.component_data_objects(pyo.Objective, active=True))
        objective_value = None
        if condition in ("optimal", "feasible", "maxTimeLimit", "resourceInterrupt") and _has_solution(
            results
        ):
            # Otherwise loading after a time limit logs a warning.
            results.solver.status = pyo.SolverStatus.ok
            self.model.solutions.load_from(results)
            objective_value = _evaluate_objective(objective)

        sense = int(objective.sense)
        bound = results.problem.lower_bound if sense > 0 else results.problem.upper_bound
        # For an unfinished LP, solvers report the objective value of the last iterate as the bound.
        has_bound = bound is not None and abs(bound) < SOLVER_INFINITY
        bound = float(bound) if has_bound and (self._is_milp or status == "optimal") else None
        gap = float(self._interface.build_options(None, gap, self.solver.threads)[self._interface.gap])
        bound = compute_dual_bound(status, objective_value, bound, gap, sense)
        return SolverResult(status, objective_value, bound)


def solve_model(
    model: PyomoModel,
    solver: SolverSource | None = None,
    *,
    time_limit: float | None = None,
    gap: float | None = None,
    warm_start: bool = False,
    verbose: bool = False,
) -> SolverResult:
    """Solve a Pyomo model once, and store any solution in its variables.

    Parameters
    ----------
    model : pyomo.environ.ConcreteModel
        An LP or MILP with one active objective, which must be bounded.
    solver : str, path-like or Solver, optional
        The default is HiGHS.
    time_limit : float, optional
        In seconds, including any wait for another thread's solve.
    gap : float, optional
        The relative optimality gap. The default is the profile's.
    warm_start : bool, default False
        Whether the integer variables' current values are a MIP start. GLPK takes none.
    verbose : bool, default False
        Whether to stream the solver's log to standard error.

    Returns
    -------
    SolverResult
        The status, objective value and dual bound.

    Raises
    ------
    SolverError
        If the solver is not installed, does not support the model, or fails.

    Examples
    --------
    >>> import pyomo.environ as pyo
    >>> from fewruns.solving import solve_model
    >>> model = pyo.ConcreteModel()
    >>> model.run_count = pyo.Var(domain=pyo.NonNegativeIntegers)
    >>> model.budget = pyo.Constraint(expr=3 * model.run_count <= 20)
    >>> model.objective = pyo.Objective(expr=model.run_count, sense=pyo.maximize)
    >>> result = solve_model(model)
    >>> result.status, result.objective
    ('optimal', 6.0)
    """
    pyomo_solver = PyomoSolver(model, solver)
    return pyomo_solver.solve(time_limit=time_limit, gap=gap, warm_start=warm_start, verbose=verbose)


@contextmanager
def lock_pyomo(deadline: Deadline | None = None) -> Iterator[io.StringIO]:
    """Exclude other threads, and yield Pyomo's log. Raise `DeadlineExceeded` on passing `deadline`."""
    from pyomo.common.log import LoggingIntercept

    while not _PYOMO_LOCK.acquire(timeout=0.05):
        if deadline is not None:
            deadline.raise_if_expired()
    try:
        with LoggingIntercept(log := io.StringIO(), "pyomo"):
            yield log
    finally:
        _PYOMO_LOCK.release()


def _convert_termination_condition(condition: str, is_timed_out: bool) -> SolverStatus | None:
    """Map a Pyomo termination condition to our status, or to None for a failure."""
    if condition == "optimal":
        return "optimal"
    # The timeout takes precedence over "infeasible", which CBC also reports on a timeout during presolve.
    if is_timed_out or condition in ("maxTimeLimit", "intermediateNonInteger"):
        return "time_limit"
    if condition == "feasible":  # GLPK reports this on reaching the requested gap.
        return "optimal"
    # Objectives are bounded by contract, and Pyomo reports GLPK's infeasible LPs as unbounded.
    return "infeasible" if condition in ("infeasible", "infeasibleOrUnbounded", "unbounded") else None


def _has_solution(results: SolverResults) -> bool:
    """Return whether `results` contains variable values."""
    return len(results.solution) > 0 and len(results.solution(0).variable) > 0


def _evaluate_objective(objective: pyo.Objective) -> float:
    """Evaluate `objective`, first assigning the all-zero columns, which Pyomo omits from the solve."""
    from pyomo.core.expr.visitor import identify_variables

    for variable in identify_variables(objective.expr, include_fixed=False):
        if variable.stale:
            lower, upper = variable.bounds
            variable.set_value(min(max(0, lower or 0), math.inf if upper is None else upper))
    return float(objective())
