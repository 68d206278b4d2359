"""Independence of our HiGHS solves from other HiGHS solves with a different `threads` option."""

from dataclasses import replace

import cvxpy as cp
import highspy
import pyomo.environ as pyo
import pytest
from scipy.optimize import milp

from fewruns.solving import LinearProgram, PyomoSolver, Solver, solve_model

# Every function below minimises −x subject to 3 x ≤ 20, for an integer x ≥ 0.
OPTIMUM = -6


@pytest.fixture(autouse=True)
def clean_scheduler():
    """Start and end each test without a HiGHS scheduler in the main thread, as in a new process."""
    highspy.Highs.resetThreadScheduler(True)
    yield
    highspy.Highs.resetThreadScheduler(True)


def load_highs_profile(thread_count):
    return replace(Solver.load("highs"), threads=thread_count)


def build_pyomo_model():
    model = pyo.ConcreteModel()
    model.x = pyo.Var(domain=pyo.NonNegativeIntegers)
    model.budget = pyo.Constraint(expr=3 * model.x <= 20)
    model.objective = pyo.Objective(expr=-model.x)
    return model


def build_highs_model(thread_count):
    highs = highspy.Highs()
    highs.silent()
    highs.setOptionValue("threads", thread_count)
    x = highs.addIntegral(obj=-1)
    highs.addConstr(3 * x <= 20)
    return highs


def call_linear_program(thread_count):
    program = LinearProgram([[3]], 0, 20, load_highs_profile(thread_count), integer=True, column_upper=99)
    return program.solve(-1).objective


def call_solve_model(thread_count):
    return solve_model(build_pyomo_model(), load_highs_profile(thread_count)).objective


def call_pyomo(thread_count):
    model = build_pyomo_model()
    pyo.SolverFactory("highs").solve(model, options={"threads": thread_count})
    return model.objective()


def call_highspy(thread_count):
    highs = build_highs_model(thread_count)
    assert highs.run() == highspy.HighsStatus.kOk
    return highs.getObjectiveValue()


def call_cvxpy(thread_count):
    x = cp.Variable(integer=True)
    return cp.Problem(cp.Minimize(-x), [3 * x <= 20, x >= 0]).solve(cp.HIGHS, threads=thread_count)


def call_scipy(thread_count):
    with pytest.warns(RuntimeWarning, match="passed to HiGHS verbatim"):
        return milp([-1], integrality=1, constraints=([[3]], 0, 20), options={"threads": thread_count}).fun


parametrize_adapters = pytest.mark.parametrize("call_adapter", [call_linear_program, call_solve_model])
# A thread count of 0 is the default, with which HiGHS chooses. SciPy bundles a separate copy of HiGHS, whose
# scheduler the fixture cannot reset, so its tests all use the default.
parametrize_external_calls = pytest.mark.parametrize(
    ("call_external", "external_thread_count"),
    [(call, count) for call in (call_pyomo, call_highspy, call_cvxpy) for count in (0, 1, 3)]
    + [(call_scipy, 0)],
)


@parametrize_adapters
@parametrize_external_calls
@pytest.mark.parametrize("thread_count", [1, 2])
def test_adapter_after_external_call_returns_optimum(
    call_adapter, thread_count, call_external, external_thread_count
):
    assert call_external(external_thread_count) == OPTIMUM
    assert call_adapter(thread_count) == OPTIMUM
    assert call_external(external_thread_count) == OPTIMUM


@parametrize_adapters
@parametrize_external_calls
@pytest.mark.parametrize("thread_count", [1, 2])
def test_external_call_after_adapter_returns_optimum(
    call_adapter, thread_count, call_external, external_thread_count
):
    assert call_adapter(thread_count) == OPTIMUM
    assert call_external(external_thread_count) == OPTIMUM


@parametrize_adapters
def test_adapter_with_changing_thread_count_returns_optimum(call_adapter):
    assert [call_adapter(thread_count) for thread_count in (1, 2, 1)] == [OPTIMUM] * 3


@parametrize_adapters
def test_adapter_inside_highs_callback_preserves_outer_solve(call_adapter):
    highs, objectives = build_highs_model(2), []
    highs.setOptionValue("presolve", "off")
    highs.cbMipImprovingSolution.subscribe(lambda _: objectives.append(call_adapter(1)))
    assert highs.run() == highspy.HighsStatus.kOk
    assert highs.getObjectiveValue() == OPTIMUM
    assert set(objectives) == {OPTIMUM}


def test_persistent_solver_after_external_call_returns_new_optimum():
    model = build_pyomo_model()
    pyomo_solver = PyomoSolver(model)
    assert pyomo_solver.solve().objective == call_highspy(3) == OPTIMUM
    model.x.setub(4)
    assert pyomo_solver.solve().objective == -4
