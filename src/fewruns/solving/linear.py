"""Array-based linear and mixed-integer linear programs that can be modified and re-solved."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from threading import Event, Lock
from typing import Any

import highspy
import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike, NDArray

from fewruns.numerics import Floats
from fewruns.solving.interrupts import call_in_thread
from fewruns.solving.profiles import OptionValue, ProblemKind, Solver, SolverSource
from fewruns.solving.pyomo_arrays import ProgramArrays, solve_arrays
from fewruns.solving.result import SolverResult, SolverStatus
from fewruns.status import Deadline, DeadlineExceeded
from fewruns.validation import validate_time_limit

# A dense or sparse 2-D array. SciPy's stubs have no public type that covers the result of `sp.hstack`.
type MatrixLike = Any

_STATUSES: dict[highspy.HighsModelStatus, SolverStatus] = {
    highspy.HighsModelStatus.kOptimal: "optimal",
    highspy.HighsModelStatus.kInfeasible: "infeasible",
    highspy.HighsModelStatus.kUnboundedOrInfeasible: "infeasible",
    highspy.HighsModelStatus.kTimeLimit: "time_limit",
    highspy.HighsModelStatus.kInterrupt: "time_limit",
    highspy.HighsModelStatus.kSolutionLimit: "time_limit",  # A node limit in `highs_options`.
}


class LinearProgram:
    """Minimise ``cost @ x`` subject to ``lower ≤ matrix @ x ≤ upper`` and bounds on x.

    The program is stored in HiGHS, the default solver, which warm-starts each solve from the last basis.
    Any other solver receives it as a Pyomo model. The objective must be bounded below.

    Parameters
    ----------
    matrix : array_like or sparse array of shape (row_count, column_count)
        The constraint coefficients.
    lower, upper : float or array_like of shape (row_count,)
        The row bounds, infinite where there is none.
    solver : str, path-like or Solver, optional
        The solver of every solve. The default is HiGHS.
    integer : bool or array_like of bool, default False
        Whether each column is an integer variable.
    column_lower, column_upper : float or array_like of shape (column_count,), default 0 and 1
        The bounds on x.
    highs_options : mapping of str to bool, int, float or str, optional
        HiGHS options for this program, such as ``{"presolve": "off"}``.

    Examples
    --------
    >>> from fewruns.solving import LinearProgram
    >>> result = LinearProgram([[1, 1, 1]], lower=2, upper=2, integer=True).solve([3, 1, 2])
    >>> result.status, result.objective, result.x.astype(int).tolist()
    ('optimal', 3.0, [0, 1, 1])
    """

    def __init__(
        self,
        matrix: MatrixLike,
        lower: ArrayLike,
        upper: ArrayLike,
        solver: SolverSource | None = None,
        *,
        integer: ArrayLike = False,
        column_lower: ArrayLike = 0.0,
        column_upper: ArrayLike = 1.0,
        highs_options: Mapping[str, OptionValue] | None = None,
    ) -> None:
        self.solver = Solver.load(solver or "highs")
        self.highs_options = dict(highs_options or {})
        self._integer_mask = np.zeros(0, dtype=bool)
        self._highs_instance, self._run_lock = highspy.Highs(), Lock()
        self._highs.silent()
        self._highs.setOptionValue("log_to_console", False)
        self._highs.cbLogging.subscribe(lambda event: print(event.message, end="", file=sys.stderr))
        # The callbacks capture the event, not self, which would create a reference cycle.
        self._cancel_event = cancel_event = Event()
        for callback in (
            self._highs.cbSimplexInterrupt,
            self._highs.cbIpmInterrupt,
            self._highs.cbMipInterrupt,
        ):
            callback.subscribe(lambda event: event.interrupt(cancel_event.is_set()))
        columns = sp.csc_array(matrix, dtype=np.float64)
        self.add_rows(sp.csr_array((columns.shape[0], 0)), lower, upper)
        self.add_columns(columns, integer=integer, lower=column_lower, upper=column_upper)

    @property
    def _highs(self) -> Any:  # highspy's type stubs are incomplete.
        """The HiGHS instance, once any cancelled solve has ended in its background thread."""
        with self._run_lock:
            return self._highs_instance

    @property
    def shape(self) -> tuple[int, int]:
        """The row count and the column count."""
        return self._highs.getNumRow(), self._highs.getNumCol()

    def add_rows(self, matrix: MatrixLike, lower: ArrayLike, upper: ArrayLike) -> None:
        """Append the rows ``lower ≤ matrix @ x ≤ upper``.

        Parameters
        ----------
        matrix : array_like or sparse array of shape (new_row_count, column_count)
            The coefficients of the new rows.
        lower, upper : float or array_like of shape (new_row_count,)
            Their bounds, infinite where there is none.
        """
        rows = sp.csr_array(matrix, dtype=np.float64)
        row_count = rows.shape[0]
        bounds = _broadcast_vector(lower, row_count), _broadcast_vector(upper, row_count)
        self._check_status(self._highs.addRows(row_count, *bounds, *_to_highs_entries(rows)))

    def add_columns(
        self,
        matrix: MatrixLike,
        *,
        integer: ArrayLike = False,
        lower: ArrayLike = 0.0,
        upper: ArrayLike = 1.0,
    ) -> None:
        """Append variables.

        Parameters
        ----------
        matrix : array_like or sparse array of shape (row_count, new_column_count)
            The coefficients of the new variables in the existing rows.
        integer : bool or array_like of bool, default False
            Whether each new variable is an integer.
        lower, upper : float or array_like of shape (new_column_count,), default 0 and 1
            Their bounds.
        """
        columns = sp.csc_array(matrix, dtype=np.float64)
        column_count = columns.shape[1]
        bounds = _broadcast_vector(lower, column_count), _broadcast_vector(upper, column_count)
        costs = np.zeros(column_count)
        self._check_status(self._highs.addCols(column_count, costs, *bounds, *_to_highs_entries(columns)))
        integer_mask = _broadcast_vector(integer, column_count).astype(bool)
        indices = (len(self._integer_mask) + np.flatnonzero(integer_mask)).astype(np.int32)
        self._integer_mask = np.concatenate([self._integer_mask, integer_mask])
        if len(indices):
            integrality = np.ones(len(indices), np.uint8)
            self._check_status(self._highs.changeColsIntegrality(len(indices), indices, integrality))

    def set_bounds(self, columns: ArrayLike, lower: ArrayLike, upper: ArrayLike) -> None:
        """Change the bounds of some variables.

        Parameters
        ----------
        columns : int or array_like of int
            The column indices.
        lower, upper : float or array_like of float
            Their new bounds.
        """
        indices = np.atleast_1d(np.asarray(columns, dtype=np.int32))
        bounds = _broadcast_vector(lower, len(indices)), _broadcast_vector(upper, len(indices))
        self._check_status(self._highs.changeColsBounds(len(indices), indices, *bounds))

    def solve(
        self,
        cost: ArrayLike,
        *,
        time_limit: float | None = None,
        gap: float | None = None,
        initial_solution: ArrayLike | None = None,
        verbose: bool = False,
    ) -> SolverResult:
        """Minimise ``cost @ x``.

        Parameters
        ----------
        cost : float or array_like of shape (column_count,)
            The objective coefficients, which must be finite.
        time_limit : float, optional
            In seconds.
        gap : float, optional
            The relative optimality gap. The default is the profile's, which is zero unless it sets one.
        initial_solution : array_like of shape (column_count,), optional
            A MIP start. NaN entries are left for the solver to complete. LPs and GLPK ignore it.
        verbose : bool, default False
            Whether to stream the solver's log to standard error.

        Returns
        -------
        SolverResult
            With `x`, whose integer entries are rounded, and with `duals` for an optimal LP.
        """
        kind: ProblemKind = "milp" if self._integer_mask.any() else "lp"
        interface = self.solver.get_interface(kind)
        costs = _broadcast_vector(cost, self.shape[1])
        if not np.isfinite(costs).all():
            raise self.solver.build_error("cost has NaN or infinite entries")
        deadline = Deadline(validate_time_limit(time_limit))
        solver = replace(self.solver, verbose=True) if verbose else self.solver
        start = None
        if initial_solution is not None and kind == "milp":
            start = _broadcast_vector(initial_solution, len(costs))
        if interface.name != "highs" or not len(costs):  # HiGHS ignores the rows if there are no columns.
            return solve_arrays(self._to_arrays(costs), solver, deadline, gap, start)

        highs = self._highs
        if kind == "lp" and time_limit is not None:
            time_limit += highs.getRunTime()  # The LP timer accumulates across solves.
        options = interface.build_options(time_limit, gap, solver.threads) | self.highs_options
        for name, value in options.items():
            self._check_status(highs.setOptionValue(name, value), f"the option {name}={value!r}")
        highs.setOptionValue("output_flag", solver.verbose)
        highs.changeColsCost(len(costs), np.arange(len(costs), dtype=np.int32), costs)
        if start is not None:
            columns = np.flatnonzero(np.isfinite(start)).astype(np.int32)
            highs.setSolution(len(columns), columns, start[columns])
        self._cancel_event.clear()
        try:
            # HiGHS's task scheduler is thread-local, so the new thread also isolates the `threads` option.
            call_in_thread(self._run_highs, self._cancel_event.set, deadline)
        except DeadlineExceeded:
            return SolverResult("time_limit")
        return self._read_result(costs, kind)

    def _run_highs(self) -> None:
        with self._run_lock:
            self._highs_instance.run()

    def _read_result(self, costs: Floats, kind: ProblemKind) -> SolverResult:
        """Convert the state of HiGHS after a solve to a `SolverResult`."""
        highs_status = self._highs.getModelStatus()
        if highs_status not in _STATUSES:
            description = self._highs.modelStatusToString(highs_status)
            raise self.solver.build_error(f'it terminated with status "{description}"')
        status, info = _STATUSES[highs_status], self._highs.getInfo()
        if status == "infeasible" or (kind == "lp" and status == "time_limit"):
            return SolverResult(status)
        solution = self._highs.getSolution()
        x = np.array(solution.col_value)
        if kind == "lp":
            objective = float(costs @ x)
            return SolverResult(status, objective, objective, x, np.array(solution.row_dual))
        bound = info.mip_dual_bound if np.isfinite(info.mip_dual_bound) else None
        if info.primal_solution_status != highspy.kSolutionStatusFeasible:
            return SolverResult(status, bound=bound)
        x[self._integer_mask] = x[self._integer_mask].round()
        objective = float(costs @ x)
        return SolverResult(status, objective, None if bound is None else min(bound, objective), x)

    def _to_arrays(self, costs: Floats) -> ProgramArrays:
        """Copy the program out of HiGHS, for another solver."""
        self._highs.ensureColwise()
        lp = self._highs.getLp()
        entries = lp.a_matrix_
        matrix = sp.csc_array((entries.value_, entries.index_, entries.start_), self.shape, dtype=float)
        return ProgramArrays(
            cost=costs,
            matrix=matrix.tocsr(),
            row_lower=np.array(lp.row_lower_),
            row_upper=np.array(lp.row_upper_),
            column_lower=np.array(lp.col_lower_),
            column_upper=np.array(lp.col_upper_),
            integer_mask=self._integer_mask,
        )

    def _check_status(self, status: highspy.HighsStatus, subject: str = "a coefficient or bound") -> None:
        """Raise `SolverError`, naming `subject`, if a HiGHS call returned an error."""
        if status == highspy.HighsStatus.kError:
            raise self.solver.build_error(f"it rejected {subject}")


def _broadcast_vector(values: ArrayLike, length: int) -> Floats:
    """Broadcast `values` to a new float vector."""
    return np.array(np.broadcast_to(values, length), dtype=float)


def _to_highs_entries(
    matrix: sp.csr_array[np.float64, Any] | sp.csc_array[np.float64],
) -> tuple[int, NDArray[np.int32], NDArray[np.int32], Floats]:
    """Return the nonzero count, start offsets, indices and values of a compressed sparse matrix."""
    matrix.sum_duplicates()
    return matrix.nnz, matrix.indptr[:-1].astype(np.int32), matrix.indices.astype(np.int32), matrix.data
