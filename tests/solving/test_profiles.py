"""Loading of solver profiles, and their assignment to steps."""

import re
from dataclasses import replace

import numpy as np
import pytest

from fewruns.errors import InputError, SolverError
from fewruns.solving import LinearProgram, Solver, assign_solvers

STEPS = ["conic", "lp", "milp"]


def get_solver_names(assignment):
    return {kind: solver.name for kind, solver in assignment.items()}


def test_builtin_profiles_loaded_by_path_pass_validation(repository):
    profiles = [Solver.load(path) for path in sorted((repository / "solvers").glob("*.toml"))]
    assert profiles == Solver.list_builtin()
    for solver in profiles:
        assert (solver.pyomo is not None) == ("milp" in solver.kinds)
        assert (solver.cvxpy is not None) == any("conic" in kind for kind in solver.kinds)


def test_assign_solvers_one_solver_gets_every_supported_step():
    assert assign_solvers(None, STEPS, "auto") == {}
    assert get_solver_names(assign_solvers("HiGHS", STEPS, "auto")) == {"lp": "highs", "milp": "highs"}
    assert get_solver_names(assign_solvers([Solver.load("scs"), "scs"], STEPS, "auto")) == {"conic": "scs"}


@pytest.mark.parametrize("order", [1, -1])
def test_assign_solvers_shared_step_prefers_specialised_solver(order):
    general_solver = replace(Solver.load("gurobi"), module=None)
    assignment = assign_solvers([general_solver, "clarabel"][::order], STEPS, "auto")
    assert get_solver_names(assignment) == {"conic": "clarabel", "lp": "gurobi", "milp": "gurobi"}


@pytest.mark.parametrize(
    ("solver", "steps", "message"),
    [
        ("clarabel", ["milp"], 'Method "pool" has no step for clarabel'),
        ("highs", [], "it calls no solver"),
        (["scs", "clarabel"], STEPS, "no unassigned step for clarabel: its conic step is assigned to scs"),
        ("hihgs", STEPS, 'Did you mean "highs"?'),
        (
            Solver("custom", ("lp",), module="no_such_module", install="ask IT"),
            STEPS,
            "not installed. To install it: ask IT",
        ),
        (Solver("custom", ("lp",)), STEPS, "has no [pyomo] table"),
    ],
)
def test_assign_solvers_unusable_solver_raises_solver_error(solver, steps, message):
    with pytest.raises(SolverError, match=re.escape(message)):
        assign_solvers(solver, steps, "pool")


def test_solver_error_for_missing_solver_has_install_hint():
    solver = Solver("custom", ("lp",), module="no_such_module", install="pip install custom")
    with pytest.raises(SolverError) as raised:
        solver.get_interface("lp")
    assert raised.value.message == "The solver custom is not installed."
    assert raised.value.hint == "To install it: pip install custom."


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('name = "a"\nkinds = ["qp"]', "kinds.0: Input should be 'lp'"),
        ('name = "a"\nkinds = ["lp"]\nthread = 2', "thread: "),
        ('name = "a"\nkinds = ["lp"]\n[pyomo]\nname = "cbc"', "pyomo.time_limit: Field required"),
        ("name = ", "not valid TOML"),
        (None, "Cannot read"),
    ],
)
def test_load_invalid_profile_reports_cause(tmp_path, text, message):
    path = tmp_path / "custom.toml"
    if text is not None:
        path.write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        Solver.load(path)


def test_user_profile_unknown_option_raises_solver_error(repository, tmp_path):
    path = tmp_path / "custom.toml"
    path.write_text((repository / "solvers/highs.toml").read_text().replace("mip_abs_gap", "no_such_option"))
    with pytest.raises(SolverError, match="no_such_option"):
        LinearProgram(np.ones((1, 2)), 1, 1, Solver.load(path)).solve([1, 2])
