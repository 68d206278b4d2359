"""Read options on the command line and in problem files give the result of the clean files."""

import itertools
from pathlib import Path

import pandas as pd
import pytest

LEVELS = ["Bad", "Poor, mostly", "Fair", "Good"]
CELLS = itertools.product(range(6), range(3))
RESPONSES = pd.DataFrame(
    [(f"u{user}", f"t{task}", (user + task * task) % 4 + 1) for user, task in CELLS],
    columns=["user", "task", "response"],
)
WIDE_RESPONSES = RESPONSES.pivot(index="user", columns="task", values="response")
TASKS = pd.DataFrame({"task": ["t0", "t1", "t2"], "salt": [1.125, 2.25, 4.375]})


@pytest.fixture
def assert_clean_result(run_cli, capsys):
    """A function that asserts that a command predicts what the clean files do, and returns its stderr."""
    RESPONSES.to_csv("clean.csv", index=False)
    TASKS.to_csv("tasks.csv", index=False)
    assert run_cli("predict clean.csv --tasks tasks.csv --model prime --out -") == 0
    expected = capsys.readouterr().out

    def assert_result(command_line):
        model_flag = "--model prime" if command_line.startswith("predict") else ""
        assert run_cli(f"{command_line} {model_flag} --out -") == 0
        output = capsys.readouterr()
        assert output.out == expected
        return output.err

    return assert_result


def test_predict_workbook_selects_sheet_by_role_or_option(assert_clean_result):
    with pd.ExcelWriter("panel.xlsx") as workbook:
        RESPONSES.to_excel(workbook, sheet_name="Scores", index=False)
        TASKS.to_excel(workbook, sheet_name="Recipes", index=False)
    assert "Warning" not in assert_clean_result("predict panel.xlsx --tasks panel.xlsx")
    with pd.ExcelWriter("panel.xlsx") as workbook:
        TASKS.head(1).to_excel(workbook, sheet_name="Draft", index=False)
        TASKS.to_excel(workbook, sheet_name="Recipes", index=False)
        RESPONSES.to_excel(workbook, sheet_name="Scores", index=False)
    assert_clean_result("predict panel.xlsx --tasks panel.xlsx --sheet tasks=Recipes")


def test_predict_wide_table_with_metadata_reads_task_columns(assert_clean_result):
    WIDE_RESPONSES.assign(Began="2026-02-01 09:00:00", Seconds=300).to_csv("wide.csv")
    assert '"Began", "Seconds"' in assert_clean_result("predict wide.csv --tasks tasks.csv")


def test_predict_missing_value_code_warns_until_declared(assert_clean_result, run_cli, capsys):
    pd.concat([RESPONSES, RESPONSES.head(1).assign(response=-99)]).to_csv("coded.csv", index=False)
    assert "Warning" not in assert_clean_result("predict coded.csv --tasks tasks.csv --missing-values -99")
    run_cli("predict coded.csv --model prime")
    assert "row 20: response is -99" in capsys.readouterr().err


def test_levels_and_decimal_apply_as_flags_and_in_problem_file(assert_clean_result):
    WIDE_RESPONSES.map(lambda rank: LEVELS[rank - 1]).to_csv("words.csv")
    TASKS.to_csv("commas.csv", index=False, decimal=",", float_format="%.3f")
    assert_clean_result(
        "predict words.csv --tasks commas.csv --decimal commas.csv=, --levels Bad 'Poor, mostly' Fair Good"
    )
    Path("problem.toml").write_text(
        '[study]\ntasks = "commas.csv"\n[predict]\nresponses = "words.csv"\nmodel = "prime"\n'
        f'[read]\nlevels = {LEVELS}\n[read.tasks]\ndecimal = ","\n'
    )
    assert_clean_result("run problem.toml")


@pytest.mark.parametrize("flag", ["--sheet Scores", "--decimal taks=,"])
def test_predict_option_that_reaches_no_file_fails(run_cli, capsys, flag):
    assert run_cli(f"predict responses.csv --tasks tasks.csv {flag}") == 1
    assert "does not apply to" in capsys.readouterr().err


def test_predict_formula_with_leading_hyphen_is_accepted(assert_clean_result):
    assert_clean_result("predict clean.csv --tasks tasks.csv --formula '-1 + 1 + salt'")
