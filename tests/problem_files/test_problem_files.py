"""A problem file defines the same problem as the Python API, and an invalid one names the key."""

import shutil
from contextlib import suppress

import highspy
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fewruns as fr
from fewruns.cli import main
from fewruns.problem_files import read

STUDY = '[study]\nusers = "users.csv"\ntasks = "tasks.csv"\npairs = "pairs.csv"\n'
ALLOCATE = f"{STUDY}[allocate]\nruns = 120\n"


@pytest.fixture(scope="module")
def models(repository, tmp_path_factory):
    return shutil.copytree(repository / "models", tmp_path_factory.mktemp("copy") / "models")


@pytest.fixture(scope="module")
def write_problem_file(models):
    def write_toml(text):
        path = models / "costs-and-quotas" / "generated.toml"
        path.write_text(text, encoding="utf-8")
        return path

    return write_toml


@pytest.mark.parametrize(
    ("example", "column", "expected_row_count"),
    [
        ("chart-study", "order", 240),
        ("chart-study/predict.toml", "prediction", 960),
        ("second-wave", "order", 120),
        ("label-budget", "label", 80),
        ("label-budget/estimate.toml", "p_value", 4),
        ("top-n", "rank", 1000),
    ],
)
def test_run_example_writes_expected_rows(models, tmp_path, example, column, expected_row_count):
    assert main(["run", str(models / example), "--out", str(tmp_path / "out.csv")]) == 0
    assert len(pd.read_csv(tmp_path / "out.csv")[column]) == expected_row_count


def test_run_label_job_saves_sample_with_sheet(models, tmp_path):
    assert main(["run", str(models / "row-precision"), "--out", str(tmp_path / "sheet.csv")]) == 0
    sample = fr.Sample.load(tmp_path / "sheet.sample.json")
    assert list(sample.items) == list(pd.read_csv(tmp_path / "sheet.csv").item)


def test_run_allocate_job_satisfies_rules_and_exports_solvable_milp(models, tmp_path):
    directory, plan_path, milp_path = (
        models / "costs-and-quotas",
        tmp_path / "plan.csv",
        tmp_path / "plan.mps",
    )
    assert main(["run", str(directory), "--out", str(plan_path), "--export", str(milp_path)]) == 0
    plan = pd.read_csv(plan_path)
    for name in ["users", "tasks", "pairs"]:
        plan = plan.merge(pd.read_csv(directory / f"{name}.csv"))
    assert plan.cost.sum() <= 520 + 1e-9 and plan.available.all()
    assert len(plan.query("age >= 60 and chart == 'pie'")) >= 12
    assert plan.query("experience == 'novice' and task == 'heat_map-see_trend'").empty

    highs = highspy.Highs()
    highs.silent()
    highs.readModel(str(milp_path))
    highs.run()
    names, values = highs.getLp().col_names_, highs.getSolution().col_value
    assert round(sum(value for name, value in zip(names, values, strict=True) if name.startswith("z"))) == 200


def test_load_allocation_matches_python_api(models, write_problem_file):
    additional_keys = """
        criterion = { name = "I", region = { chart = ["bar", "pie"] } }
        balance = "none"
        [[rules]]
        kind = "Require"
        pairs = [["u01", "bar-compare"]]
    """
    directory = models / "costs-and-quotas"
    study = fr.Study(directory / "users.csv", directory / "tasks.csv", directory / "pairs.csv")
    criterion, rule = (
        fr.criteria.I(region={"chart": ["bar", "pie"]}),
        fr.rules.Require([("u01", "bar-compare")]),
    )
    expected = fr.Allocation(study, 120, criterion, None, [rule]).solve("random")
    plan = fr.load(write_problem_file(ALLOCATE + additional_keys)).solve("random")
    assert plan.value == expected.value
    pd.testing.assert_frame_equal(plan.table, expected.table)


def test_load_prior_from_variances_or_responses_matches_python_api(models, write_problem_file):
    problem = fr.load(
        write_problem_file(ALLOCATE + 'criterion = { name = "prediction", variances = { user = 2 } }')
    )
    assert problem.criterion.prior == fr.Prior(user=2)
    problem = fr.load(models / "second-wave")
    model = fr.MixedModel().fit(models / "second-wave" / "responses.csv", problem.study)
    assert problem.criterion.prior == model.prior


def test_load_integral_float_is_valid_count(write_problem_file):
    assert fr.load(write_problem_file(f"{STUDY}[allocate]\nruns = 120.0")).runs == 120


def test_load_job_without_optimisation_solves_to_table(models):
    path = models / "label-budget" / "estimate.toml"
    result = read(path).run()
    pd.testing.assert_frame_equal(fr.load(path).solve(), result.table)
    pd.testing.assert_frame_equal(result.report.coefficients, result.table)


def test_run_estimate_job_writes_shares(models, tmp_path):
    path = models / "label-budget" / "estimate.toml"
    assert main(["run", str(path), "--shares", str(tmp_path / "shares.csv")]) == 0
    assert len(pd.read_csv(tmp_path / "shares.csv")) == 150


def test_load_done_in_several_files_joins_waves(models, write_problem_file):
    responses = pd.read_csv(models / "second-wave" / "responses.csv")
    responses[:100].to_csv(models / "first.csv", index=False)
    responses[100:].to_excel(models / "second.xlsx", index=False)
    text = ALLOCATE + 'done = ["../first.csv", "../second.xlsx"]'
    assert fr.load(write_problem_file(text)).solve("random").mask.sum() == 240 + 120


def test_run_solver_key_or_flag_selects_solver(models, capsys):
    path = models / "label-budget" / "with-solver.toml"
    path.write_text((models / "label-budget" / "problem.toml").read_text().replace("# solver", "solver"))
    for flags, expected_solver in [([], "clarabel"), (["--solver", "scs"], "scs")]:
        assert main(["run", str(path), *flags]) == 0
        assert expected_solver in capsys.readouterr().out
    assert main(["run", str(models / "top-n"), "--solver", "scs"]) == 1


def test_run_chart_study_with_conic_solver_succeeds(models, capsys):
    assert main(["run", str(models / "chart-study" / "problem.toml"), "--solver", "scs"]) == 0
    assert "scs" in capsys.readouterr().out


def test_run_output_equal_to_input_fails(models, capsys):
    assert main(["run", str(models / "second-wave"), "--out", str(models / "second-wave" / "users.csv")]) == 1
    assert "one of the inputs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "defines no job"),
        ("[best]\n[predct]", 'Did you mean "predict"'),
        ("[simulate]\n[solve]\nworkers = 'two'", "workers in .* must be an integer"),
        (f"{STUDY}[alocate]", 'Did you mean "allocate"'),
        (f"{ALLOCATE}[predict]", r"both \[allocate\] and \[predict\]"),
        ("[allocate]", 'requires "study"'),
        (
            f"{ALLOCATE}criterium = 'I'",
            r'\[allocate\]: unknown key "criterium". Did you mean "criterion"',
        ),
        (f"{ALLOCATE}solver = 'scs'", r"belongs under \[solve\]"),
        (f"{ALLOCATE}criterion = 'predicton'", 'Did you mean "prediction"'),
        (f"{ALLOCATE}criterion = {{ name = 'D', region = 'x' }}", 'criterion in .* unknown key "region"'),
        (f"{ALLOCATE}balance = 'evn'", 'Did you mean "even"'),
        (f"{STUDY}[allocate]\nruns = '120'", r'runs in \[allocate\]: value="120" must be an integer'),
        (f"{STUDY}[allocate]\nruns = 0", "must be an integer from 1"),
        (f"{ALLOCATE}[[rules]]\nlimit = 3", 'rule 1 requires "kind"'),
        (f"{ALLOCATE}[[rules]]\nkind = 'budget'", 'rule 1 cannot be "budget". Did you mean "Budget"'),
        (f"{ALLOCATE}[[rules]]\nkind = 'Budget'\ncost = 1", 'rule 1 requires "limit"'),
        (
            f"{ALLOCATE}[[rules]]\nkind = 'Quota'\nwhere = 1",
            "where in rule 1 must be a string or a table",
        ),
        ('[study]\nusers = "C:\\users.csv"', "line 2.*with /"),
        (ALLOCATE.replace("users.csv", "user.csv"), r"Did you mean .*users\.csv"),
    ],
)
def test_load_invalid_file_names_key(write_problem_file, text, expected_message):
    with pytest.raises(fr.InputError, match=expected_message):
        fr.load(write_problem_file(text))


@pytest.mark.parametrize(
    "template",
    [
        f'{STUDY}formula = "age + I(CODE)"\n[allocate]\nruns = 120',
        f'{ALLOCATE}[[rules]]\nkind = "Forbid"\npairs = "age > CODE"',
    ],
)
def test_load_expression_with_call_runs_no_code(write_problem_file, tmp_path, template):
    marker_path = (tmp_path / "marker").as_posix()
    with pytest.raises(fr.InputError):
        fr.load(write_problem_file(template.replace("CODE", f"open('{marker_path}', 'w').write('')")))
    assert not list(tmp_path.iterdir())


TOML_VALUES = [
    "-1",
    "nan",
    "true",
    '""',
    '"x"',
    '"a.csv"',
    "[]",
    "[[1]]",
    "{}",
    "{ name = 1 }",
    "{ age = [{}] }",
    "2025-01-01",
]


@settings(max_examples=100)
@given(st.data())
def test_read_arbitrary_value_succeeds_or_raises_input_error(models, data):
    example = data.draw(st.sampled_from(sorted(models.glob("*/problem.toml"))))
    lines = example.read_text().splitlines()
    line_index = data.draw(st.sampled_from([i for i, line in enumerate(lines) if " = " in line]))
    lines[line_index] = (
        f"{lines[line_index].split(' = ')[0].lstrip('# ')} = {data.draw(st.sampled_from(TOML_VALUES))}"
    )
    path = example.with_name("changed.toml")
    path.write_text("\n".join(lines))
    with suppress(fr.InputError):
        assert read(path).path == path
