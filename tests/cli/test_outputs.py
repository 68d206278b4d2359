"""Validating and writing a command's outputs."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest

from fewruns.errors import InputError
from fewruns.reports import Report
from fewruns.workflows import OutputPaths, WorkflowResult
from fewruns.workflows.base import WorkflowConfig, run_workflow
from fewruns.workflows.outputs import (
    STANDARD_OUTPUT,
    run_and_write_outputs,
    validate_destinations,
    write_outputs,
)

RESULT = WorkflowResult(Report("Summary"), pd.DataFrame({"user": ["007", "=x"], "order": [1, 2]}))
DESTINATIONS = {"out": "a.csv", "report": "a.html", "save": "a.npz", "shares": "b.csv", "export": "a.lp"}


@dataclass(frozen=True, kw_only=True)
class PrintingConfig(WorkflowConfig):
    pass


@run_workflow.register
def run_printing_job(_: PrintingConfig):
    print("Solver log")
    return RESULT


def test_table_to_stdout_sends_all_other_text_to_stderr(capsys):
    run_and_write_outputs(PrintingConfig(), OutputPaths(out=STANDARD_OUTPUT))
    assert capsys.readouterr() == ("user,order\n007,1\n'=x,2\n", "Solver log\nSummary\n")


def read_files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("name", ["plan.csv", "plan.xlsx"])
def test_allocate_rerun_keeps_a_different_plan_and_not_an_identical_one(name, run_cli, capsys):
    Path("tasks.csv").write_text("task\nx\ny\nz\n")
    Path("users.csv").write_text("user\na\nb\nc\n")
    command_line = f"allocate --users users.csv --tasks tasks.csv --runs 6 --method random --out {name}"
    assert run_cli(command_line) == 0
    files = read_files()
    assert run_cli(command_line) == 0
    assert read_files() == files

    Path("users.csv").write_text("user\na\nb\nc\nd\n")
    assert run_cli(command_line) == 0
    assert read_files()[f"backup-1.{name}"] == files[name] != read_files()[name]
    assert f"backup-1.{name}" in capsys.readouterr().err


def test_predict_backs_up_foreign_files_and_replaces_its_own(run_cli):
    rows = [f"u{user},t{task},{user * task % 5}" for user in range(6) for task in range(5) if user != task]
    Path("responses.csv").write_text("\n".join(["user,task,response", *rows]))
    names = ["notes.txt", "wave1.xlsx", "index.html"]
    for name in names:
        Path(name).write_text(f"The only copy of {name}")
    command_line = "predict responses.csv --model prime --out {} --save {} --report {}".format(*names)
    assert run_cli(command_line) == 0
    files = read_files()
    assert all(files[f"backup-1.{name}"] == f"The only copy of {name}".encode() for name in names)

    Path("responses.csv").write_text("\n".join(["user,task,response", *rows[1:]]))
    assert run_cli(command_line) == 0
    assert read_files().keys() == files.keys()
    assert all(read_files()[name] != files[name] for name in names)


def test_write_outputs_failure_lists_files_already_written(capsys):
    with pytest.raises(InputError, match="missing"):
        write_outputs(RESULT, OutputPaths(out=Path("plan.csv"), report=Path("missing/plan.html")), "job")
    assert capsys.readouterr().out == "Summary\nWrote 2 rows to plan.csv.\n"


@pytest.mark.parametrize(("output", "file_name"), DESTINATIONS.items())
def test_validate_destinations_input_path_raises(output, file_name):
    path = Path(file_name)
    path.touch()
    with pytest.raises(InputError, match="one of the inputs"):
        validate_destinations(OutputPaths(**{output: path}), ("model", "shares", "problem"), [path])


@pytest.mark.parametrize(
    ("paths", "artefacts", "expected_message"),
    [
        (OutputPaths(report=Path("users.csv")), (), r"must end in \.html"),
        (OutputPaths(save=Path("model.npz")), ("sample",), "--save model.npz does not apply"),
        (OutputPaths(out=Path("a.csv"), shares=Path("a.csv")), ("shares",), "--out and --shares both name"),
        (OutputPaths(out=STANDARD_OUTPUT), ("sample",), "does not apply to a label sheet"),
    ],
)
def test_validate_destinations_invalid_paths_raise(paths, artefacts, expected_message):
    with pytest.raises(InputError, match=expected_message):
        validate_destinations(paths, artefacts, [])
