"""Contract tests: problems with known optima, run on every installed solver."""

import itertools
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import cvxpy as cp
import numpy as np
import pyomo.environ as pyo
import pytest
import scipy.sparse as sp

from fewruns.errors import SolverError
from fewruns.solving import LinearProgram, PyomoSolver, Solver, solve_conic, solve_model
from fewruns.solving.interrupts import call_in_thread
from fewruns.status import Deadline, DeadlineExceeded

COMMERCIAL_SOLVERS = {"gurobi", "cplex", "mosek"}


def parametrize_solvers(kind):
    def build_parameter(solver):
        skip_mark = pytest.mark.skipif(not solver.installed, reason=f"{solver.name} is not installed")
        return pytest.param(solver, id=solver.name, marks=skip_mark)

    solvers = [
        solver
        for solver in Solver.list_builtin()
        if solver.installed or solver.name not in COMMERCIAL_SOLVERS
    ]
    return pytest.mark.parametrize(
        "solver", [build_parameter(solver) for solver in solvers if kind in solver.kinds]
    )


parametrize_cone_solvers = pytest.mark.parametrize(
    "solver",
    [solver for solver in Solver.list_builtin() if solver.cvxpy and solver.installed],
    ids=lambda solver: solver.name,
)


def generate_random_program(seed):
    """Return one row of each sense (equality, range, lower, upper, empty), feasible at a binary point."""
    rng = np.random.default_rng(seed)
    matrix = rng.integers(-2, 4, (5, 9)).astype(float)
    matrix[-1] = 0
    activities = matrix @ rng.integers(0, 2, 9)
    lower, upper = activities - [0, 1, 0.5, np.inf, 1], activities + np.array([0, 1.5, np.inf, 0.5, 1])
    return matrix, lower, upper, rng.normal(size=9)


def solve_by_enumeration(matrix, lower, upper, cost):
    points = np.array(list(itertools.product([0, 1], repeat=len(cost))))
    activities = points @ matrix.T
    return (points[((activities >= lower) & (activities <= upper)).all(axis=1)] @ cost).min()


def generate_market_split():
    """Return A and b of min |A x − b| over binary x, whose optimum no solver proves quickly."""
    weights = np.random.default_rng(0).integers(0, 100, (6, 50))
    return weights, weights.sum(axis=1) // 2


def build_market_split_program(solver):
    weights, target = generate_market_split()
    row_count, column_count = weights.shape
    integer = np.arange(column_count + 2 * row_count) < column_count
    matrix = np.hstack([weights, np.eye(row_count), -np.eye(row_count)])
    program = LinearProgram(
        matrix, target, target, solver, integer=integer, column_upper=np.where(integer, 1, np.inf)
    )
    return program, 1.0 - integer


@parametrize_solvers("lp")
@pytest.mark.parametrize("seed", range(4))
def test_lp_duals_at_optimum_satisfy_strong_duality(solver, seed):
    matrix, lower, upper, cost = generate_random_program(seed)
    result = LinearProgram(sp.csr_array(matrix), lower, upper, solver).solve(cost)
    assert result.status == "optimal"
    assert np.all(matrix @ result.x >= lower - 1e-6)
    assert np.all(matrix @ result.x <= upper + 1e-6)
    duals = np.where(abs(result.duals) > 1e-9, result.duals, 0)
    active_bounds = np.select([duals > 0, duals < 0], [lower, upper])
    lagrangian = duals @ active_bounds + np.minimum(cost - matrix.T @ duals, 0).sum()
    assert result.objective == pytest.approx(cost @ result.x)
    assert lagrangian == pytest.approx(result.objective, abs=1e-5)


@parametrize_solvers("milp")
@pytest.mark.parametrize("seed", range(4))
def test_milp_zero_gap_matches_enumeration(solver, seed):
    matrix, lower, upper, cost = generate_random_program(seed)
    result = LinearProgram(matrix, lower, upper, solver, integer=True).solve(cost)
    assert result.status == "optimal"
    assert set(result.x) <= {0, 1}
    assert result.objective == pytest.approx(solve_by_enumeration(matrix, lower, upper, cost))
    assert result.objective - 1e-5 <= result.bound <= result.objective


@parametrize_solvers("milp")
@pytest.mark.parametrize("seed", range(4))
def test_milp_bound_with_large_gap_is_valid(solver, seed):
    rng = np.random.default_rng(seed)
    matrix, cost = rng.uniform(1, 9, (3, 14)), -rng.uniform(1, 9, 14)
    upper = matrix.sum(axis=1) / 2.3
    result = LinearProgram(matrix, -np.inf, upper, solver, integer=True).solve(cost, gap=0.3)
    assert result.status == "optimal"
    assert (
        result.bound - 1e-6 <= solve_by_enumeration(matrix, -np.inf, upper, cost) <= result.objective + 1e-9
    )


@parametrize_solvers("milp")
@pytest.mark.parametrize("integer", [False, True])
def test_program_modified_between_solves_returns_new_optimum(solver, integer):
    program = LinearProgram(np.ones((1, 3)), 2, 2, solver, integer=integer)
    assert program.solve([1, 2, 3]).x == pytest.approx([1, 1, 0], abs=1e-9)
    program.add_rows([[1, 1, 0]], -np.inf, 1)
    assert program.solve([1, 2, 3]).x == pytest.approx([1, 0, 1], abs=1e-9)
    program.add_columns([[1], [0]], integer=integer)
    assert program.solve([1, 2, 3, 0]).x == pytest.approx([1, 0, 0, 1], abs=1e-9)
    program.set_bounds([0], 0, 0)
    assert program.solve([1, 2, 3, 0]).x == pytest.approx([0, 1, 0, 1], abs=1e-9)
    assert program.solve(0).x.sum() == pytest.approx(2)
    program.set_bounds([2, 3], 0, 0)
    assert program.solve(1).status == "infeasible"


@parametrize_solvers("milp")
@pytest.mark.parametrize(
    ("matrix", "lower", "upper", "integer"),
    [
        ([[1, 1, 0], [0, 1, 1], [1, 0, 1], [1, 1, 1]], [1, 1, 1, 0], [2, 2, 2, 1.4], False),
        ([[1, 1, 0], [0, 1, 1], [1, 0, 1], [1, 1, 1]], [1, 1, 1, 0], [2, 2, 2, 1.4], True),
        ([[1, 1, 0], [0, 1, 1], [1, 0, 1]], 1, 1, True),
        ([[0, 0], [1, 1]], 1, 2, False),
        ([[1, 1]], 2, 1, False),
        ([[]], 1, 2, False),
    ],
)
def test_program_infeasible_returns_infeasible_status(solver, matrix, lower, upper, integer):
    result = LinearProgram(np.array(matrix), lower, upper, solver, integer=integer).solve(1)
    assert (result.status, result.x, result.objective) == ("infeasible", None, None)


@parametrize_solvers("milp")
def test_program_zero_columns_get_values_within_bounds(solver):
    program = LinearProgram(np.array([[1, 0, 0]]), 1, 1, solver, column_lower=[0, 0.5, 0])
    assert program.solve([1, 0, -1]).x[[0, 2]] == pytest.approx([1, 1])
    assert 0.5 <= program.solve(0).x[1] <= 1


@parametrize_solvers("milp")
def test_milp_at_time_limit_returns_incumbent(solver):
    program, cost = build_market_split_program(solver)
    result = program.solve(cost, time_limit=0.3)
    assert result.status == "time_limit"
    if result.x is not None:  # Under CPU contention there may be no incumbent yet.
        weights, target = generate_market_split()
        assert abs(weights @ result.x[: weights.shape[1]] - target).sum() <= result.objective + 1e-4
    assert result.bound is None or result.bound < 1


@parametrize_solvers("milp")
def test_pyomo_solver_with_no_good_cuts_enumerates_all_solutions(solver):
    model = pyo.ConcreteModel()
    model.z = pyo.Var(["a", "b", "c"], domain=pyo.Binary)
    model.profit = pyo.Param(["a", "b", "c"], initialize={"a": 1, "b": 2, "c": 4}, mutable=True)
    model.cardinality = pyo.Constraint(expr=sum(model.z.values()) == 2)
    model.cuts = pyo.ConstraintList()
    model.objective = pyo.Objective(expr=pyo.sum_product(model.profit, model.z) + 10, sense=pyo.maximize)
    pyomo_solver, values = PyomoSolver(model, solver), []
    while (result := pyomo_solver.solve()).status == "optimal":
        assert result.bound == pytest.approx(result.objective)
        values.append(result.objective)
        model.cuts.add(sum(z for z in model.z.values() if z.value > 0.5) <= 1)
        model.profit["a"] = 0
    assert values == pytest.approx([16, 14, 12])
    assert result.status == solve_model(model, solver).status == "infeasible"


@parametrize_solvers("conic")
@pytest.mark.parametrize("sign", [1, -1])
def test_conic_either_sense_matches_closed_form(solver, sign):
    weights, pi = np.array([1.0, 4.0, 9.0]), cp.Variable(3)
    variance = weights @ cp.inv_pos(pi) - 6
    objective = cp.Minimize(variance) if sign > 0 else cp.Maximize(-variance)
    result = solve_conic(cp.Problem(objective, [cp.sum(pi) <= 1]), solver)
    assert result.status == "optimal"
    assert pi.value == pytest.approx([1 / 6, 2 / 6, 3 / 6], abs=2e-3)
    assert [result.objective, result.bound] == pytest.approx([30 * sign] * 2, rel=1e-4)
    assert sign * result.bound <= sign * result.objective


@parametrize_solvers("conic")
def test_conic_infeasible_returns_infeasible_status(solver):
    x = cp.Variable(2)
    result = solve_conic(cp.Problem(cp.Minimize(x[0]), [cp.norm(x) <= 1, cp.sum(x) >= 2]), solver)
    assert (result.status, result.objective, result.bound) == ("infeasible", None, None)


@parametrize_solvers("conic")
def test_conic_zero_time_limit_returns_time_limit_status(solver):
    size = 28 if solver.name == "gurobi" else 120  # Gurobi's free licence allows 200 variables.
    rng, x = np.random.default_rng(0), cp.Variable(size)
    loss = cp.norm(rng.normal(size=(size + 10, size)) @ x - 1) + cp.sum(cp.inv_pos(x))
    assert solve_conic(cp.Problem(cp.Minimize(loss)), solver, time_limit=0).status == "time_limit"


@parametrize_solvers("mixed-integer conic")
def test_mixed_integer_conic_default_gap_matches_enumeration(solver):
    rng, z = np.random.default_rng(0), cp.Variable(7, boolean=True)
    matrix, target = rng.normal(size=(4, 7)), rng.normal(size=4)
    expected = (
        min(np.linalg.norm(matrix @ point - target) for point in itertools.product([0, 1], repeat=7)) + 3
    )
    result = solve_conic(cp.Problem(cp.Minimize(cp.norm(matrix @ z - target) + 3)), solver)
    assert result.status == "optimal"
    assert [result.objective, result.bound] == pytest.approx([expected, expected], rel=1e-4)


@parametrize_solvers("mixed-integer conic")
def test_mixed_integer_conic_timeout_returns_time_limit_status(solver):
    weights, target = generate_market_split()
    z = cp.Variable(weights.shape[1], boolean=True)
    result = solve_conic(cp.Problem(cp.Minimize(cp.norm(weights @ z - target))), solver, time_limit=0.4)
    assert result.status == "time_limit"
    assert result.bound is None or result.bound < 1


@contextmanager
def expect_interrupt():
    """Send SIGINT from a subprocess, because some solvers hold the GIL, and expect KeyboardInterrupt."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(["sh", "-c", f"sleep 0.5; kill -INT {os.getpid()}"]) as sender:
        try:
            with pytest.raises(KeyboardInterrupt):
                yield
        finally:
            sender.kill()
            signal.signal(signal.SIGINT, previous_handler)


@parametrize_solvers("milp")
def test_milp_sigint_raises_and_allows_another_solve(solver):
    program, cost = build_market_split_program(solver)
    with expect_interrupt():
        program.solve(cost, time_limit=30)
    assert program.solve(cost, time_limit=0.05).status == "time_limit"


@pytest.mark.parametrize("interface_name", ["highs", "appsi_highs"])
def test_pyomo_highs_sigint_raises_and_allows_another_solve(interface_name):
    weights, target = generate_market_split()
    model = pyo.ConcreteModel()
    model.z = pyo.Var(range(weights.shape[1]), domain=pyo.Binary)
    model.split = pyo.Constraint(
        range(len(target)), rule=lambda _, i: weights[i] @ list(model.z.values()) == target[i]
    )
    model.objective = pyo.Objective(expr=sum(model.z.values()))
    highs = Solver.load("highs")
    pyomo_solver = PyomoSolver(model, replace(highs, pyomo=replace(highs.pyomo, name=interface_name)))
    stdout, thread_count = sys.stdout, threading.active_count()
    with expect_interrupt():
        pyomo_solver.solve(time_limit=30)
    assert (sys.stdout, threading.active_count()) == (stdout, thread_count)
    model.split.deactivate()
    assert pyomo_solver.solve().objective == 0


@parametrize_solvers("mixed-integer conic")
def test_mixed_integer_conic_sigint_raises_keyboard_interrupt(solver):
    weights, target = generate_market_split()
    z = cp.Variable(weights.shape[1], boolean=True)
    with expect_interrupt():
        solve_conic(cp.Problem(cp.Minimize(cp.norm(weights @ z - target))), solver, time_limit=30)


def test_scs_sigint_raises_keyboard_interrupt(capfd):
    scs = Solver.load("scs")
    nonconverging_solver = replace(
        scs, cvxpy=replace(scs.cvxpy, options={"eps_abs": 0.0, "max_iters": 10**9})
    )
    rng, x = np.random.default_rng(0), cp.Variable(30)
    with expect_interrupt():
        solve_conic(
            cp.Problem(cp.Minimize(cp.norm(rng.normal(size=(50, 30)) @ x - 1))),
            nonconverging_solver,
            time_limit=30,
        )
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["cbc", "glpk"])
@pytest.mark.parametrize("script", ["kill -SEGV $$", "echo out of disk; exit 1", "exit 0"])
def test_solver_executable_crash_raises_solver_error(name, script, tmp_path, capsys):
    program = tmp_path / "solver"
    program.write_text(f'#!/bin/sh\n[ $# -lt 3 ] && echo "Version: 5.0" && exit\n{script}\n')
    program.chmod(0o755)
    solver = replace(Solver.load(name), program=str(program))
    with pytest.raises(SolverError, match=f"The solver {name} failed"):
        LinearProgram(np.ones((1, 2)), 1, 1, solver).solve([1, 2])
    assert capsys.readouterr() == ("", "")


def test_solver_executable_that_ignores_time_limit_is_killed(tmp_path):
    program = tmp_path / "solver"
    program.write_text('#!/bin/sh\n[ $# -lt 3 ] && echo "Version: 5.0" && exit\nexec sleep 60\n')
    program.chmod(0o755)
    solver = replace(Solver.load("cbc"), program=str(program))
    assert LinearProgram(np.ones((1, 2)), 1, 1, solver).solve([1, 2], time_limit=0.1).status == "time_limit"


def test_call_in_thread_past_deadline_abandons_function():
    release = threading.Event()
    with pytest.raises(DeadlineExceeded):
        call_in_thread(release.wait, deadline=Deadline(0))
    assert call_in_thread(release.wait, release.set, Deadline(0)) is True


def test_solver_error_without_text_reports_errno_of_cause():
    error = RuntimeError("Solver failed: ")
    error.__cause__ = type("LicenceError", (Exception,), {"errno": 10010})()
    assert Solver.load("gurobi").build_error(error).message.endswith("LicenceError (error 10010).")


@parametrize_cone_solvers
def test_conic_unknown_option_raises_solver_error_and_prints_nothing(solver, capfd):
    misconfigured_solver = replace(solver, cvxpy=replace(solver.cvxpy, options={"no_such_option": 1}))
    with pytest.raises(SolverError, match=f"The solver {solver.name} failed"):
        solve_conic(build_norm_problem(solver), misconfigured_solver)
    assert capfd.readouterr() == ("", "")


def test_lp_time_limit_after_earlier_solves_excludes_their_time():
    rng = np.random.default_rng(0)
    program = LinearProgram(rng.random((60, 400)), -np.inf, 50)
    while program._highs.getRunTime() < 0.6:
        program.solve(-rng.random(400))
    assert program.solve(-rng.random(400), time_limit=0.5).status == "optimal"


def generate_planted_split():
    """Return A, b and a binary x with A x = b, which no solver finds quickly without a MIP start."""
    weights, _ = generate_market_split()
    solution = np.random.default_rng(1).integers(0, 2, weights.shape[1])
    return weights, weights @ solution, solution


@parametrize_solvers("milp")
@pytest.mark.parametrize("slack_value", [0, np.nan])
def test_milp_initial_solution_becomes_incumbent(solver, slack_value):
    if solver.name == "glpk":
        pytest.skip("GLPK takes no MIP start")
    weights, target, solution = generate_planted_split()
    program = LinearProgram(weights, target, target, solver, integer=True)
    program.add_columns(np.zeros((len(target), 1)), integer=True)
    cost = np.append(np.zeros(len(solution)), 1)
    result = program.solve(cost, time_limit=20, initial_solution=np.append(solution, slack_value))
    assert result.status == "optimal"
    assert (weights @ result.x[:-1] == target).all()


@parametrize_solvers("mixed-integer conic")
def test_mixed_integer_conic_warm_start_becomes_incumbent(solver):
    weights, target, solution = generate_planted_split()
    z = cp.Variable(len(solution), boolean=True, value=solution)
    problem = cp.Problem(cp.Minimize(cp.norm(weights @ z - target) + 1))
    result = solve_conic(problem, solver, time_limit=20, warm_start=True, gap=1e-3)
    assert (result.status, result.objective) == ("optimal", pytest.approx(1, abs=1e-3))


def build_knapsack_model(item_count=60, row_count=15):
    """Return a maximisation with correlated profits, which takes minutes to solve at the default size."""
    rng = np.random.default_rng(0)
    weights = rng.integers(1, 1000, (row_count, item_count))
    profits = weights.mean(axis=0) + rng.uniform(0, 50, item_count)
    model = pyo.ConcreteModel()
    model.z = pyo.Var(range(item_count), domain=pyo.Binary)
    z = list(model.z.values())
    model.capacity = pyo.Constraint(
        range(row_count), rule=lambda _, i: weights[i] @ z <= weights[i].sum() / 2
    )
    model.objective = pyo.Objective(expr=profits @ z, sense=pyo.maximize)
    return model


@parametrize_solvers("milp")
def test_maximisation_at_time_limit_reports_only_a_dual_bound(solver):
    model = build_knapsack_model(item_count=120, row_count=30)
    result = solve_model(model, solver.name, time_limit=0.6)
    assert result.status == "time_limit"
    assert model.objective.sense == pyo.maximize
    if result.objective is not None:  # Under CPU contention there may be no incumbent yet.
        assert result.objective == model.objective() > 0
        assert result.bound is None or result.bound > result.objective * (1 + 1e-4)


@parametrize_solvers("milp")
@pytest.mark.parametrize("verbose", [False, True])
def test_linear_log_goes_to_standard_error_only_if_verbose(solver, verbose, capfd):
    matrix, lower, upper, cost = generate_random_program(0)
    for solve in (
        lambda: LinearProgram(matrix, lower, upper, solver, integer=True).solve(cost, verbose=verbose),
        lambda: LinearProgram(matrix, lower, upper, replace(solver, verbose=verbose)).solve(cost),
        lambda: solve_model(build_knapsack_model(8, 2), solver, verbose=verbose),
    ):
        assert solve().status == "optimal"
        output, log = capfd.readouterr()
        assert (output, bool(log)) == ("", verbose)


def build_norm_problem(solver):
    z = cp.Variable(2, integer="mixed-integer conic" in solver.kinds)
    return cp.Problem(cp.Minimize(cp.norm(z - [1, 2]) + 1), [z >= [4, 6], z <= 9])


@parametrize_cone_solvers
@pytest.mark.parametrize("verbose", [False, True])
def test_conic_log_goes_to_standard_error_only_if_verbose(solver, verbose, capfd):
    stdout = sys.stdout
    result = solve_conic(build_norm_problem(solver), solver.name, verbose=verbose)
    output, log = capfd.readouterr()
    assert [result.objective, result.bound] == pytest.approx([6, 6], rel=1e-4)
    assert (output, bool(log), sys.stdout) == ("", verbose, stdout)


@parametrize_solvers("milp")
def test_linear_solves_from_several_threads_match_enumeration(solver, capfd):
    def solve_program(seed):
        matrix, lower, upper, cost = generate_random_program(seed)
        result = LinearProgram(matrix, lower, upper, solver, integer=True).solve(cost)
        assert result.objective == pytest.approx(solve_by_enumeration(matrix, lower, upper, cost))
        return solve_model(build_knapsack_model(8, 2), solver).objective

    streams = sys.stdout, sys.stderr
    with ThreadPoolExecutor(4) as executor:
        objectives = list(executor.map(solve_program, range(4)))
    assert objectives == pytest.approx([solve_model(build_knapsack_model(8, 2)).objective] * 4)
    assert ((sys.stdout, sys.stderr), capfd.readouterr()) == (streams, ("", ""))


@parametrize_solvers("milp")
def test_other_thread_keeps_its_output_and_solves_during_pyomo_solve(solver, capfd):
    model, clarabel, line_count = build_knapsack_model(120, 30), Solver.load("clarabel"), 0
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(solve_model, model, solver, time_limit=0.5)
        while not future.done():
            print(solve_conic(build_norm_problem(clarabel), clarabel).status)
            line_count += 1
    assert future.result().status == "time_limit"
    assert capfd.readouterr().out == "optimal\n" * line_count


@parametrize_cone_solvers
def test_verbose_conic_solves_from_several_threads_restore_standard_output(solver, capfd):
    stdout = sys.stdout
    with ThreadPoolExecutor(4) as executor:
        futures = [
            executor.submit(solve_conic, build_norm_problem(solver), solver, verbose=True) for _ in "abcd"
        ]
    assert [future.result().objective for future in futures] == pytest.approx([6] * 4, rel=1e-4)
    assert (sys.stdout, capfd.readouterr().out) == (stdout, "")
