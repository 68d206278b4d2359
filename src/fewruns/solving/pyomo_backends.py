"""Pyomo's solver objects behind one interface. Each subclass corrects one solver's behaviour."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, override

from fewruns.external_types import PyomoModel
from fewruns.solving.interrupts import call_in_thread
from fewruns.solving.native_models import add_scip_start, is_cplex_aborted, optimise_scip_model
from fewruns.solving.profiles import OptionValue
from fewruns.status import Deadline

if TYPE_CHECKING:
    from pyomo.opt import SolverResults

type Options = dict[str, OptionValue]


class PyomoBackend:
    """Any solver in Pyomo's `SolverFactory`, attached to one model."""

    def __init__(self, model: PyomoModel, name: str, program: str | None) -> None:
        from pyomo.environ import SolverFactory

        self.model = model
        self.plugin: Any = SolverFactory(name, **({"executable": program} if program else {}))

    def solve_model(
        self, options: Options, deadline: Deadline, warm_start: bool, verbose: bool
    ) -> SolverResults:
        """Solve without loading the solution. Raise KeyboardInterrupt if the solver handled SIGINT itself."""
        keywords: dict[str, Any] = {"options": options, "load_solutions": False, "tee": verbose}
        if "warmstart_discrete_vars" in getattr(self.plugin, "config", ()):
            self.plugin.config.warmstart_discrete_vars = warm_start
        elif warm_start and self.plugin.warm_start_capable():
            keywords["warmstart"] = True
        results = self._call_plugin(keywords, deadline)
        if self._is_interrupted(results) and not deadline.is_expired:  # The deadline interrupts too.
            raise KeyboardInterrupt
        return results

    def _call_plugin(self, keywords: dict[str, Any], deadline: Deadline) -> SolverResults:
        return self.plugin.solve(self.model, **keywords)

    def _is_interrupted(self, results: SolverResults) -> bool:
        return str(results.solver.termination_condition) in ("userInterrupt", "resourceInterrupt")


class _HighsBackend(PyomoBackend):
    """Solves in a new thread, which gives HiGHS a task scheduler of its own.

    A thread's first HiGHS solve creates a thread-local scheduler, and a later solve in that thread fails if
    its `threads` option differs. Resetting the caller's scheduler instead crashes inside a HiGHS callback.
    """

    def __init__(self, model: PyomoModel, name: str, program: str | None) -> None:
        super().__init__(model, name, program)

        def add_block(block: Any) -> None:
            self.plugin._solver_model.silent()
            type(self.plugin).add_block(self.plugin, block)

        self.plugin.add_block = add_block
        with _disable_output_capture():
            self.plugin.set_instance(model)  # Outside the thread, so that it is interruptible.

    @override
    def _call_plugin(self, keywords: dict[str, Any], deadline: Deadline) -> SolverResults:
        highs = self.plugin._solver_model  # Pyomo has no public way to cancel a solve.
        highs.setOptionValue("output_flag", keywords["tee"])
        with nullcontext() if keywords["tee"] else _disable_output_capture():
            # Pyomo's state is inconsistent until `solve` returns, so a cancelled thread must be awaited.
            solve = partial(self.plugin.solve, self.model, **keywords)
            return call_in_thread(solve, highs.cancelSolve, deadline, cancel_timeout=None)


@dataclass(frozen=True)
class _InterruptibleScipModel:
    """A `pyscipopt.Model` whose `optimize` is `optimise_scip_model`."""

    model: Any
    deadline: Deadline
    verbose: bool

    def optimize(self) -> None:
        optimise_scip_model(self.model, self.deadline, self.verbose)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)


class _ScipBackend(PyomoBackend):
    """Pyomo's call holds the GIL, which stops every other thread, even the one that drains its log pipe."""

    @override
    def _call_plugin(self, keywords: dict[str, Any], deadline: Deadline) -> SolverResults:
        def create_solver_model(*arguments: Any) -> Any:
            scip_model, *others = type(self.plugin)._create_solver_model(self.plugin, *arguments)
            if warm_start:  # Pyomo's own MIP start fails on a variable without a value.
                variables = self.plugin._pyomo_var_to_solver_var_map.items()
                values = [(y, x.value) for x, y in variables if x.is_integer() and x.value is not None]
                add_scip_start(scip_model, values)
            return _InterruptibleScipModel(scip_model, deadline, keywords["tee"]), *others

        warm_start = self.plugin.config.warmstart_discrete_vars
        self.plugin.config.warmstart_discrete_vars = False
        self.plugin._create_solver_model = create_solver_model
        with _disable_output_capture():
            return super()._call_plugin(keywords, deadline)


class _GurobiBackend(PyomoBackend):
    """Pyomo reports Gurobi's INTERRUPTED status as an error."""

    @override
    def _call_plugin(self, keywords: dict[str, Any], deadline: Deadline) -> SolverResults:
        with _disable_output_capture():  # Gurobi writes through `sys.stdout`, which the caller redirects.
            return super()._call_plugin(keywords, deadline)

    @override
    def _is_interrupted(self, results: SolverResults) -> bool:
        from gurobipy import GRB

        return bool(self.plugin._solver_model.Status == GRB.INTERRUPTED)


class _CplexBackend(PyomoBackend):
    """Pyomo reports CPLEX's abort as an error, and leaves its warning and error streams open."""

    @override
    def _call_plugin(self, keywords: dict[str, Any], deadline: Deadline) -> SolverResults:
        def apply_solver() -> Any:
            if not keywords["tee"]:
                cplex_model = self.plugin._solver_model
                cplex_model.set_log_stream(None)
                cplex_model.set_warning_stream(None)
                cplex_model.set_error_stream(None)
            return type(self.plugin)._apply_solver(self.plugin)

        self.plugin._apply_solver = apply_solver
        return super()._call_plugin(keywords, deadline)

    @override
    def _is_interrupted(self, results: SolverResults) -> bool:
        return is_cplex_aborted(self.plugin._solver_model)


class _ExecutableBackend(PyomoBackend):
    """A solver program. Pyomo kills it one second after `timelimit`, and raises `TimeoutExpired`."""

    @override
    def _call_plugin(self, keywords: dict[str, Any], deadline: Deadline) -> SolverResults:
        if (seconds := deadline.get_remaining_seconds()) is not None:
            keywords["timelimit"] = max(math.ceil(seconds), 1)
        return super()._call_plugin(keywords, deadline)


class _CbcBackend(_ExecutableBackend):
    """CBC's log mixes the signs of a maximisation's values, so Pyomo misreads the bound. It minimises."""

    @override
    def _call_plugin(self, keywords: dict[str, Any], deadline: Deadline) -> SolverResults:
        import pyomo.environ as pyo

        objective = next(self.model.component_data_objects(pyo.Objective, active=True))
        is_milp = any(variable.is_integer() for variable in self.model.component_data_objects(pyo.Var))
        if objective.is_minimizing() or not is_milp:
            return super()._call_plugin(keywords, deadline)
        with negate_objective(objective):
            results = super()._call_plugin(keywords, deadline)
        bound = results.problem.lower_bound
        results.problem.upper_bound = None if bound is None else -bound
        return results


_BACKENDS: dict[str, type[PyomoBackend]] = {
    "highs": _HighsBackend,
    "appsi_highs": _HighsBackend,
    "scip_direct": _ScipBackend,
    "gurobi_direct": _GurobiBackend,
    "cplex_direct": _CplexBackend,
    "cbc": _CbcBackend,
    "glpk": _ExecutableBackend,
}


def create_backend(model: PyomoModel, name: str, program: str | None) -> PyomoBackend:
    """Create the backend for the solver that Pyomo calls `name`."""
    return _BACKENDS.get(name, PyomoBackend)(model, name, program)


@contextmanager
def _disable_output_capture() -> Iterator[None]:
    """Stop Pyomo from capturing the standard streams, which would discard other threads' output too."""
    from pyomo.common import tee

    mode, tee.OVERRIDE_CAPTURE_OUTPUT = tee.OVERRIDE_CAPTURE_OUTPUT, tee.CaptureOutputMode.DISABLE
    try:
        yield
    finally:
        tee.OVERRIDE_CAPTURE_OUTPUT = mode


@contextmanager
def negate_objective(objective: Any) -> Iterator[None]:
    """Replace max f by min −f while the block runs."""
    import pyomo.environ as pyo

    expression = objective.expr
    objective.expr, objective.sense = -expression, pyo.minimize
    try:
        yield
    finally:
        objective.expr, objective.sense = expression, pyo.maximize
