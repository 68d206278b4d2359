"""`fewruns allocate`."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

ALLOCATE = "allocate --users users.csv --tasks tasks.csv"


@pytest.fixture(autouse=True)
def input_files(repository, tmp_path):
    shutil.copytree(repository / "models" / "chart-study", tmp_path, dirs_exist_ok=True)


def test_allocate_second_wave_excludes_done_runs(run_cli):
    assert run_cli(f"{ALLOCATE} --criterion I --max-per-user 3 --out first.csv") == 0
    assert run_cli(f"{ALLOCATE} --criterion I --runs 80 --done first.csv --out second.csv") == 0
    runs = pd.concat(map(pd.read_csv, ("first.csv", "second.csv")))
    assert not runs.duplicated(["user", "task"]).any()
    assert set(runs["user"].value_counts()) == {5}


def test_allocate_export_writes_milp(run_cli):
    assert run_cli(f"{ALLOCATE} --runs 40 --method random --export plan.lp") == 0
    assert "binary" in Path("plan.lp").read_text()


def test_allocate_without_users_is_usage_error(run_cli, capsys):
    assert run_cli("allocate --tasks tasks.csv --runs 40") == 2
    assert "--users" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("", "Pass --runs"),
        ("--runs 400 --max-per-user 3", "400 runs do not fit"),
        ("--runs 40 --criterion I --prior model.npz", 'prior does not apply to criterion="I"'),
        ("--runs 40 --criterion D --region 'age > 60'", 'region does not apply to criterion="D"'),
        ("--runs 40 --prior model.npz --variance user=1", "prior and variances each define the prior"),
        ("--runs 40 --variance usr=1", 'Did you mean "user"'),
        ("--runs 40 --variance user=high", "must be a finite number"),
        ("--runs 40 --forbid responses.csv --out responses.csv", "one of the inputs"),
        ("--runs 40 --changes changes.csv", "needs an allocation with a previous plan"),
        ("--runs 40 --cost points", "--cost points has no effect"),
        ("--runs 40 --score points", "--score points has no effect"),
        ("--runs 40 --tolerance 0.1", "no effect without secondary"),
        ("--runs 40 --secondary TotalScore", "needs a score"),
        ("--runs 40 --include aeg", 'Did you mean "age"'),
        ("--runs 40 --frontier 1 2", "varies the limit of a rule"),
        ("--runs 40 --rule kind=Quota", "is not valid TOML"),
        ("""--runs 40 --rule 'kind="Quota", mxa=1' """, 'Did you mean "max"'),
        ("--runs 40 --export plan.txt", "must end in .lp or .mps"),
    ],
)
def test_allocate_invalid_flags_exit_with_status_1(flags, expected_message, run_cli, capsys):
    assert run_cli(f"{ALLOCATE} {flags}") == 1
    assert expected_message in capsys.readouterr().err


def test_allocate_sheet_with_original_headers_reads_back_empty_and_filled(run_cli):
    users = pd.read_csv("users.csv").rename(columns={"user": "Subject"})
    users.to_csv("users.csv", index=False)
    command = f"{ALLOCATE} --column user=Subject --criterion I --runs 80"
    assert run_cli(f"{command} --include age --include Chart --original-headers --out sheet.csv") == 0
    sheet = pd.read_csv("sheet.csv")
    assert list(sheet) == ["Subject", "task", "order", "age", "chart", "response"]
    assert sheet["response"].isna().all()
    assert sheet["age"].tolist() == users.set_index("Subject")["age"][sheet["Subject"]].tolist()

    assert run_cli(f"{command} --previous-plan sheet.csv --seed 1 --out same.csv") == 0
    assert pd.read_csv("same.csv")["task"].equals(sheet["task"])
    assert run_cli(f"{command} --done sheet.csv --out second.csv") == 0
    assert (
        pd.read_csv("second.csv").merge(sheet.rename(columns={"Subject": "user"}), on=["user", "task"]).empty
    )
    sheet.assign(response=sheet["age"] / 10 + sheet["order"]).to_csv("sheet.csv", index=False)
    assert run_cli("predict sheet.csv --users users.csv --tasks tasks.csv --column user=Subject") == 0


def test_allocate_inline_rule_and_participant_flags_constrain_plan(run_cli):
    rule = """--rule 'kind="Quota", max=1, per=["user", "chart"]'"""
    assert (
        run_cli(f"{ALLOCATE} --criterion I --runs 60 --min-users 12 --max-users 12 {rule} --out a.csv") == 0
    )
    plan = pd.read_csv("a.csv").merge(pd.read_csv("tasks.csv"))
    assert plan["user"].value_counts().tolist() == [5] * 12
    assert not plan.duplicated(["user", "chart"]).any()


def test_allocate_frontier_writes_value_for_each_limit(run_cli):
    flags = "--criterion I --runs 40 --balance none --budget 700 --cost points --frontier 500 900"
    assert run_cli(f"{ALLOCATE} {flags} --out frontier.csv") == 0
    frontier = pd.read_csv("frontier.csv")
    assert frontier["limit"].tolist() == [500, 900]
    assert frontier["value"][1] < frontier["value"][0]


def test_allocate_replan_writes_changes_and_constraints(run_cli):
    command = f"{ALLOCATE} --criterion I --runs 80 --max-per-user 3"
    assert run_cli(f"{command} --out first.csv") == 0
    first = pd.read_csv("first.csv")
    withdrawn = first["user"][0]
    outputs = "--changes changes.csv --constraints limits.csv --out second.csv"
    assert run_cli(f"""{command} --previous-plan first.csv --forbid "user == '{withdrawn}'" {outputs}""") == 0
    removed = pd.read_csv("changes.csv").query("change == 'removed'")
    assert set(removed["task"]) >= set(first.query("user == @withdrawn")["task"])
    assert len(first.merge(pd.read_csv("second.csv"), on=["user", "task"])) == 80 - len(removed)
    limits = pd.read_csv("limits.csv")
    assert (limits["activity"].sum(), limits["shadow_price"].notna().all()) == (80, True)
