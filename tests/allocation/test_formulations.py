import re
import shutil
import subprocess

import cvxpy as cp
import highspy
import numpy as np
import pyomo.environ as pyo
import pytest

import fewruns as fr
from fewruns.allocation.formulations import conic_model
from fewruns.allocation.formulations.model_files import write_model
from fewruns.allocation.formulations.semidefinite import multiply_in_chunks
from fewruns.solving import solve_conic, solve_model
from tests.allocation.reference import enumerate_balanced_masks, generate_gaussian_cells, generate_tables


@pytest.mark.parametrize("with_done", [False, True])
@pytest.mark.parametrize("criterion", [*"IGAD", "prediction"])
def test_bound_convex_criterion_matches_clarabel(criterion, with_done):
    study = fr.Study.from_array(generate_gaussian_cells(5, 4, 3) * [1, 10, 0.5])
    done = np.eye(5, 4, dtype=bool) & with_done
    problem = fr.Allocation(study, 8, criterion, "floor", [fr.rules.Quota(np.tri(5, 4), max=8)], done)
    socp = problem.to_cvxpy()
    dimensions = socp.get_problem_data(cp.CLARABEL)[0]["dims"]
    assert dimensions.soc and not (dimensions.psd or dimensions.exp or dimensions.p3d)
    optimum = socp.solve(cp.CLARABEL)
    for solver in (None, "clarabel"):
        # "sample" reports the relaxation's bound, which "auto" would raise by branching.
        assert problem.solve("sample", solver, draws=1).bound == pytest.approx(optimum, rel=1e-4)


def test_to_cvxpy_v_frozen_at_design_matches_its_value():
    problem = fr.Allocation(fr.Study.from_array(generate_gaussian_cells(5, 4, 3)), 10, "V")
    plan = problem.solve(solver="clarabel")
    socp = problem.to_cvxpy(frozen_at=plan.mask)
    fixed_socp = cp.Problem(socp.objective, [*socp.constraints, socp.var_dict["z"] == plan.mask])
    assert plan.bound is None
    assert fixed_socp.solve(cp.CLARABEL) == pytest.approx(plan.value, rel=1e-4)


@pytest.mark.parametrize("solver", ["highs", "scip"])
def test_candidates_count_exceeds_designs_returns_each_once(solver):
    masks = fr.Allocation(fr.Study(3, 3), 4).candidates(100, solver=solver)
    assert sorted(mask.tobytes() for mask in masks) == sorted(
        mask.tobytes() for mask in enumerate_balanced_masks((3, 3), 4)
    )


def test_candidates_large_study_cover_cells_uniformly():
    masks = np.array(fr.Allocation(fr.Study(10, 10), 40).candidates(100))
    assert np.abs(masks.mean(axis=0) - 0.4).max() < 5 * np.sqrt(0.4 * 0.6 / 100)


def test_plan_from_extended_pyomo_model_keeps_its_solution(study):
    problem = fr.Allocation(study, 16, "I", rules=[fr.rules.Budget("age", 2000)])
    model = problem.to_pyomo()
    model.extra_constraint = pyo.Constraint(expr=model.z["u0", "t0"] + model.z["u0", "t1"] == 2)
    model.cost["u1", "t5"] = -100
    pyo.SolverFactory("highs").solve(model)
    plan = problem.plan_from(model)
    assert plan.mask[0, :2].all() and plan.mask[1, 5]
    assert plan.bound <= plan.value == problem.evaluate(plan.mask)


def test_plan_from_extended_socp_rounds_within_its_constraints():
    problem = fr.Allocation(fr.Study.from_array(generate_gaussian_cells(6, 5, 3)), 15, "I")
    socp = problem.to_cvxpy()
    extended = cp.Problem(socp.objective, [*socp.constraints, cp.sum(socp.var_dict["z"][:3, :2]) <= 1.5])
    extended.solve(cp.CLARABEL)
    assert problem.plan_from(extended).mask[:3, :2].sum() <= 1


def test_evaluate_duplicate_cell_raises_input_error(study):
    problem = fr.Allocation(study, 16)
    with pytest.raises(fr.InputError, match="is repeated"):
        problem.evaluate(problem.solve("random").table.iloc[[0, 1, 0]])


def test_plan_from_unbalanced_design_raises_infeasible_error(study):
    mask = np.zeros(study.shape, dtype=bool)
    mask[:4, :4] = True
    with pytest.raises(fr.InfeasibleError, match='violates the balance: user "u0" has 4 runs'):
        fr.Allocation(study, 16).plan_from(mask)


@pytest.mark.parametrize("suffix", ["lp", "mps"])
def test_export_special_characters_in_ids_solves_to_default_plan(tmp_path, suffix):
    problem = fr.Allocation(fr.Study(["a b", "a_b", "é"], ["x", "=1"]), 3, rules=[fr.rules.Budget(1, 5)])
    problem.export(tmp_path / f"model.{suffix}")
    highs = highspy.Highs()
    highs.silent()
    highs.readModel(str(tmp_path / f"model.{suffix}"))
    highs.run()
    z = dict(zip(highs.getLp().col_names_, highs.getSolution().col_value, strict=True))
    mask = np.array([[z[f"z({user}_{task})"] for task in range(2)] for user in range(3)])
    assert (problem.plan_from(mask).mask == problem.solve().mask).all()


@pytest.mark.parametrize("criterion", "IGADV")
@pytest.mark.parametrize("features", ["more users", "more tasks", "pairs"])
def test_semidefinite_form_at_design_matches_its_value(monkeypatch, criterion, features):
    if features == "pairs":
        study = fr.Study.from_array(generate_gaussian_cells(5, 4, 3))
    else:
        study = fr.Study(*generate_tables(*((7, 4) if features == "more users" else (4, 7))))
    problem = fr.Allocation(study, 10, criterion)
    plan = problem.solve("random")
    monkeypatch.setattr(conic_model, "estimate_model_sizes", lambda _: (10**9, 0))
    relaxation = problem.to_cvxpy(frozen_at=plan.mask if criterion == "V" else None)
    assert any(isinstance(constraint, cp.PSD) for constraint in relaxation.constraints)
    fixed = cp.Problem(relaxation.objective, [*relaxation.constraints, relaxation.var_dict["z"] == plan.mask])
    assert solve_conic(fixed).objective == pytest.approx(plan.value, rel=1e-4)


@pytest.mark.parametrize("solver", ["clarabel", "scs"])
def test_bound_from_semidefinite_form_matches_second_order_form(solver):
    problem = fr.Allocation(fr.Study(*generate_tables(60, 6)), 120, "I", balance="floor")
    assert problem.solve(solver=solver).bound == pytest.approx(
        solve_conic(problem.to_cvxpy()).objective, rel=1e-4
    )


def test_to_cvxpy_beyond_cone_limit_is_semidefinite_unless_integer():
    problem = fr.Allocation(fr.Study(*generate_tables(300, 6)), 400, "G")
    assert any(isinstance(constraint, cp.PSD) for constraint in problem.to_cvxpy().constraints)
    with pytest.raises(fr.InputError, match="over the limit"):
        problem.to_cvxpy(integer=True)


NAMED_RULES = (
    fr.rules.Budget("age", 700),
    fr.rules.Quota(max=1, per=["user", "chart"]),
    fr.rules.PerUser(max=3),
    fr.rules.Forbid([("u0", "t0")]),
)


def test_to_pyomo_rows_have_rule_names_groups_and_units(study):
    budget, quota, per_user, forbid = (rule.compile(study).name for rule in NAMED_RULES)
    model = fr.Allocation(study, 12, "I", rules=[*NAMED_RULES, NAMED_RULES[0]]).to_pyomo()
    assert solve_model(model, "highs").status == "optimal"
    ages = generate_tables()[0].set_index("user")["age"]
    assert model.rules[budget]() == pytest.approx(
        sum(ages[user] * z.value for (user, _), z in model.z.items())
    )
    assert model.rules[budget].ub == model.rules[f"{budget} #2"].ub == 700
    assert str(model.rules[quota, "u1", "pie"].expr) == "z[u1,t2] + z[u1,t5]  <=  1.0"
    assert (model.rules[per_user, "u3"].ub, model.rules[forbid].ub) == (3, 0)


def test_to_cvxpy_constraints_have_rule_names_and_groups(study):
    socp = fr.Allocation(study, 12, "I", rules=NAMED_RULES).to_cvxpy()
    by_label = {constraint.label: constraint for constraint in socp.constraints}
    assert {rule.compile(study).name for rule in NAMED_RULES} <= set(by_label)
    assert "('u1', 'pie')" in by_label[str(NAMED_RULES[1])].format_labeled()


def solve_file(program, path):
    """Return the optimum that `program` finds for an LP or MPS file."""
    if program == "highs":
        highs = highspy.Highs()
        highs.silent()
        assert highs.readModel(str(path)) == highspy.HighsStatus.kOk
        highs.run()
        return highs.getObjectiveValue()
    if shutil.which(program) is None:
        pytest.skip(f"{program} is not installed")
    glpk_flag = "--freemps" if path.suffix == ".mps" else "--lp"
    arguments = [path, "solve"] if program == "cbc" else [glpk_flag, path, "-o", "/dev/stdout"]
    output = subprocess.run([program, *arguments], capture_output=True, text=True, check=True).stdout
    assert not re.search("###|nvalid|[1-9] errors", output)
    return float(re.search(r"Objective(?: value:|: +objective =) +(\S+)", output)[1])


@pytest.mark.parametrize("program", ["highs", "cbc", "glpsol"])
@pytest.mark.parametrize("file_format", ["lp", "mps"])
def test_exported_names_with_user_text_are_inert_for_every_reader(tmp_path, capfd, program, file_format):
    users, tasks = generate_tables(4, 6)
    tasks["chart"] = ["a b", "a_b", "男", "女", "x\nEnd\nENDATA", "\\* <= 1 " + "y" * 300]
    rules = [fr.rules.Quota(min=1, max=2, per="chart"), fr.rules.Budget("age", 500)]
    model = fr.Allocation(fr.Study(users, tasks, formula="age"), 9, "I", None, rules).to_pyomo()
    model.objective.sense = pyo.maximize
    model.cost.store_values(dict(zip(model.z, np.random.default_rng(0).random(24), strict=True)))
    path = tmp_path / f"model.{file_format}"
    write_model(model, path, file_format)
    assert capfd.readouterr() == ("", "")
    assert re.search(r"Budget_\w*age_\w*500", path.read_text()) and "chart(a_b).2" in path.read_text()
    expected = solve_model(model).objective * (-1 if file_format == "mps" else 1)
    assert solve_file(program, path) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("suffix", ["lp", "mps"])
def test_export_constant_objective_prints_nothing(tmp_path, capfd, caplog, suffix):
    fr.Allocation(fr.Study(2, 2), 4).export(tmp_path / f"model.{suffix}")
    assert (capfd.readouterr(), caplog.text) == (("", ""), "")
    assert solve_file("highs", tmp_path / f"model.{suffix}") == 0


def test_multiply_in_chunks_matches_matrix_product():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(4, 600)) * (rng.random((4, 600)) < [[1], [0], [0.5], [0.01]])
    x = rng.normal(size=600)
    product, definitions = multiply_in_chunks(matrix, cp.Constant(x))
    solve_conic(cp.Problem(cp.Minimize(0), definitions))
    assert definitions and product.value == pytest.approx(matrix @ x, abs=1e-6)
