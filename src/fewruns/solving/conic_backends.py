"""The call of each conic solver on CVXPY's problem data, and the results that CVXPY does not expose.

The data is: minimise cᵀx subject to b − A x in a zero cone, a non-negative cone, and then the other cones.
"""

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from fewruns.external_types import CvxpyProblem
from fewruns.numerics import Floats
from fewruns.solving.interrupts import call_in_thread
from fewruns.solving.logs import redirect_thread_output
from fewruns.solving.native_models import add_scip_start, is_cplex_aborted, optimise_scip_model
from fewruns.solving.profiles import OptionValue, Solver, SolverInterface
from fewruns.solving.result import SolverStatus
from fewruns.status import Deadline


@dataclass(frozen=True, eq=False)
class ConicCall:
    """The arguments of one solver call. `data` and `chain` are from ``problem.get_problem_data``."""

    problem: CvxpyProblem
    data: dict[str, Any]
    chain: Any
    solver: Solver
    interface: SolverInterface
    deadline: Deadline
    gap: float | None
    warm_start: bool

    @property
    def is_mixed_integer(self) -> bool:
        """Whether any column is an integer."""
        return self.problem.is_mixed_integer()

    def build_options(self) -> dict[str, OptionValue]:
        """Return the solver's options, with the time that remains now."""
        return self.interface.build_options(
            self.deadline.get_remaining_seconds(), self.gap, self.solver.threads
        )

    def call_cvxpy(self, **extra_keywords: Any) -> Any:
        """Return the native result of CVXPY's own interface to the solver."""
        options = self.build_options()
        keywords = ({self.interface.inside: options} if self.interface.inside else options) | extra_keywords
        with redirect_thread_output(self.solver.verbose):
            return self.chain.solve_via_data(
                self.problem, self.data, self.warm_start, self.solver.verbose, keywords
            )

    def get_initial_values(self) -> dict[int, float]:
        """Return the MIP start by column: the values that the problem's variables have."""
        from cvxpy.reductions.solvers.utilities import stack_vals

        if not (self.warm_start and self.is_mixed_integer):
            return {}
        values = stack_vals(self.data["param_prob"].variables, np.nan)
        return {column: value for column, value in enumerate(values.tolist()) if math.isfinite(value)}

    def get_column_bounds(self) -> tuple[Floats, Floats]:
        """Return the lower and upper bounds of x."""
        column_count = len(self.data["c"])
        lower, upper = (
            np.full(column_count, default) if self.data.get(key) is None else np.array(self.data[key], float)
            for key, default in (("lower_bounds", -np.inf), ("upper_bounds", np.inf))
        )
        binary_columns = list(self.data["bool_vars_idx"])
        lower[binary_columns] = np.maximum(lower[binary_columns], 0)
        upper[binary_columns] = np.minimum(upper[binary_columns], 1)
        return lower, upper


class NativeResult(NamedTuple):
    """What CVXPY's `invert` takes, and the status and dual bound if the solver's own result has them."""

    result: Any
    status: SolverStatus | None = None
    dual_bound: float | None = None


class _SlackForm(NamedTuple):
    """The rows A x + s = b or ≤ b, with a slack column s for each row of a second-order cone."""

    cost: list[float]
    lower: list[float]
    upper: list[float]
    column_types: list[str]
    matrix: sp.csr_array[np.float64]
    is_inequality: list[bool]
    cones: list[range]

    def iterate_rows(self) -> Iterator[tuple[list[int], list[float]]]:
        """Yield the column indices and the coefficients of each row."""
        for start, stop in itertools.pairwise(self.matrix.indptr):
            yield self.matrix.indices[start:stop].tolist(), self.matrix.data[start:stop].tolist()


def call_solver(call: ConicCall) -> NativeResult:
    """Solve, raising KeyboardInterrupt on Ctrl-C, and `DeadlineExceeded` if the solver overruns."""
    return _BACKENDS.get(call.interface.name, _call_other_solver)(call)


def _call_other_solver(call: ConicCall) -> NativeResult:
    return NativeResult(call_in_thread(call.call_cvxpy, deadline=call.deadline))


def _call_clarabel(call: ConicCall) -> NativeResult:
    result = call_in_thread(call.call_cvxpy, deadline=call.deadline)
    if str(result.status) == "Solved":
        return NativeResult(result, "optimal", result.obj_val_dual)
    return NativeResult(result, "time_limit" if str(result.status) == "MaxTime" else None)


def _call_scs(call: ConicCall) -> NativeResult:
    """SCS installs a SIGINT handler for its factorisation and for its iterations, but only they obey it."""
    import scs
    from cvxpy.reductions.solvers.conic_solvers.scs_conif import SCS, dims_to_solver_dict

    data, verbose = (
        {key: call.data[key] for key in ("P", "A", "b", "c") if key in call.data},
        call.solver.verbose,
    )
    cones, options = dims_to_solver_dict(call.data["dims"]), SCS.parse_solver_options(call.build_options())
    redirect = redirect_thread_output(verbose)
    workspace = call_in_thread(
        redirect(lambda: scs.SCS(data, cones, verbose=verbose, **options)),
        deadline=call.deadline,
        reclaim_sigint=True,
    )
    result = call_in_thread(redirect(workspace.solve), deadline=call.deadline)
    info = result["info"]
    if info["status"] == "interrupted":
        raise KeyboardInterrupt
    if info["status"] == "solved":
        return NativeResult(result, "optimal", info["dobj"])
    return NativeResult(result, "time_limit" if "time_limit" in info["status"] else None)


def _call_gurobi(call: ConicCall) -> NativeResult:
    """Gurobi handles SIGINT itself, but only in the main thread, so it runs in the caller's."""
    from gurobipy import GRB, Env

    # The default environment prints its licence on standard output, and is not thread-safe.
    environment = Env(params={"OutputFlag": 0})
    result = call.call_cvxpy(env=environment)
    model = result["model"]
    if model.Status == GRB.INTERRUPTED:
        raise KeyboardInterrupt
    statuses: dict[int, SolverStatus] = {
        GRB.OPTIMAL: "optimal",
        GRB.SUBOPTIMAL: "inaccurate",
        GRB.TIME_LIMIT: "time_limit",
    }
    bound = getattr(model, "ObjBound", None) if call.is_mixed_integer else None
    return NativeResult(result, statuses.get(model.Status), bound)


def _call_cplex(call: ConicCall) -> NativeResult:
    """Build the model here, because CVXPY converts the whole matrix once for each cone."""
    import cplex

    form, model = _build_slack_form(call), cplex.Cplex()
    for stream in ("results", "log", "warning", "error"):
        getattr(model, f"set_{stream}_stream")(sys.stderr if call.solver.verbose else None)
    # Column types make any problem a MIP.
    column_types = "".join(form.column_types) if call.is_mixed_integer else ""
    model.variables.add(form.cost, form.lower, form.upper, column_types)
    senses = "".join("L" if is_inequality else "E" for is_inequality in form.is_inequality)
    model.linear_constraints.add(list(form.iterate_rows()), senses, call.data["b"].tolist())
    for cone in form.cones:
        call.deadline.raise_if_expired()
        signs = [-1.0] + [1.0] * (len(cone) - 1)
        model.quadratic_constraints.add(quad_expr=[list(cone), list(cone), signs], sense="L")
    if start := call.get_initial_values():
        model.MIP_starts.add([list(start), list(start.values())], model.MIP_starts.effort_level.auto)
    model.parameters.preprocessing.qcpduals.set(model.parameters.preprocessing.qcpduals.values.force)
    for name, value in call.build_options().items():
        attrgetter(name)(model.parameters).set(value)
    model.solve()
    if is_cplex_aborted(model):
        raise KeyboardInterrupt
    codes = model.solution.status
    statuses: dict[int, SolverStatus] = {
        codes.num_best: "inaccurate",
        codes.abort_time_limit: "time_limit",
        codes.MIP_time_limit_feasible: "time_limit",
        codes.MIP_time_limit_infeasible: "time_limit",
    }
    bound = model.solution.MIP.get_best_objective() if call.is_mixed_integer else None
    return NativeResult({"model": model}, statuses.get(model.solution.get_status()), bound)


def _call_scip(call: ConicCall) -> NativeResult:
    """Build the model here, because CVXPY scans the whole matrix once for each cone."""
    from pyscipopt import Model, quicksum

    form, model = _build_slack_form(call), Model()
    x = [
        model.addVar(vtype=column_type, lb=lower, ub=upper, obj=cost)
        for column_type, lower, upper, cost in zip(
            form.column_types, form.lower, form.upper, form.cost, strict=True
        )
    ]
    for row, is_inequality, limit in zip(
        form.iterate_rows(), form.is_inequality, call.data["b"].tolist(), strict=True
    ):
        call.deadline.raise_if_expired()
        activity = quicksum(coefficient * x[column] for column, coefficient in zip(*row, strict=True))
        model.addCons(activity <= limit if is_inequality else activity == limit)
    for head, *tail in form.cones:
        call.deadline.raise_if_expired()
        model.addCons(quicksum(x[column] * x[column] for column in tail) <= x[head] * x[head])
    add_scip_start(model, [(x[column], value) for column, value in call.get_initial_values().items()])
    model.setParams(call.build_options())
    optimise_scip_model(model, call.deadline, call.solver.verbose)
    statuses: dict[str, SolverStatus] = {
        "optimal": "optimal",
        "gaplimit": "optimal",
        "timelimit": "time_limit",
        "userinterrupt": "time_limit",
        "infeasible": "infeasible",
        "inforunbd": "infeasible",
    }
    result: dict[str, Any] = {
        "status": model.getStatus(),
        "solve_time": model.getSolvingTime(),
        "num_iters": 0,
    }
    if model.getNSols() and model.getStatus() != "unbounded":
        best: Any = model.getBestSol()
        primal = np.array([best[variable] for variable in x[: len(call.data["c"])]])
        result |= {"status": "optimal_inaccurate", "primal": primal, "value": call.data["c"] @ primal}
        if statuses.get(model.getStatus()) == "optimal":
            result["status"] = "optimal"
    elif statuses.get(model.getStatus()) == "infeasible":
        result["status"] = "infeasible"
    return NativeResult(result, statuses.get(model.getStatus()), model.getDualbound())


def _build_slack_form(call: ConicCall) -> _SlackForm:
    """Convert the data for a solver that takes a cone as ‖tail‖² ≤ head² on variables, with head ≥ 0."""
    data, dimensions = call.data, call.data["dims"]
    row_count, column_count = data["A"].shape
    linear_row_count = dimensions.zero + dimensions.nonneg
    slack_count = row_count - linear_row_count
    cone_starts = list(itertools.accumulate(dimensions.soc, initial=column_count))
    lower, upper = call.get_column_bounds()
    lower = np.concatenate([lower, np.full(slack_count, -np.inf)])
    lower[cone_starts[:-1]] = 0
    column_types = np.full(len(lower), "C")
    column_types[[*data["bool_vars_idx"], *data["int_vars_idx"]]] = "I"
    slack_matrix = sp.eye_array(row_count, format="csc")[:, linear_row_count:]
    return _SlackForm(
        cost=data["c"].tolist() + [0.0] * slack_count,
        lower=lower.tolist(),
        upper=upper.tolist() + [math.inf] * slack_count,
        column_types=column_types.tolist(),
        matrix=sp.csr_array(sp.hstack([data["A"], slack_matrix])),
        is_inequality=[dimensions.zero <= row < linear_row_count for row in range(row_count)],
        cones=list(itertools.starmap(range, itertools.pairwise(cone_starts))),
    )


_BACKENDS: dict[str, Callable[[ConicCall], NativeResult]] = {
    "CLARABEL": _call_clarabel,
    "SCS": _call_scs,
    "GUROBI": _call_gurobi,
    "CPLEX": _call_cplex,
    "SCIP": _call_scip,
}
