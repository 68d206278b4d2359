"""Every output of every command: destinations are validated before the run, and written after it."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from fewruns.data.output_formats import encode_csv
from fewruns.data.writing import validate_not_input, validate_table_destination, write_table
from fewruns.errors import InputError
from fewruns.reports import Report
from fewruns.reports.text import format_table
from fewruns.workflows.base import Artefact, WorkflowConfig, WorkflowResult, run_workflow

STANDARD_OUTPUT = Path("-")

_PREVIEW_ROW_COUNT = 10
_SUFFIXES_BY_OUTPUT = {"report": (".html", ".htm"), "export": (".lp", ".mps")}
_ARTEFACT_BY_OUTPUT: dict[str, Artefact] = {
    "save": "model",
    "shares": "shares",
    "covariance": "covariance",
    "review": "review",
    "export": "problem",
    "changes": "changes",
    "constraints": "constraints",
}


@dataclass(frozen=True, kw_only=True)
class OutputPaths:
    """The destination of each output, or None to omit it. Each field is named after its flag."""

    # Files are written in this order, with the slowest last.
    save: Path | None = None
    out: Path | None = None
    shares: Path | None = None
    covariance: Path | None = None
    review: Path | None = None
    changes: Path | None = None
    constraints: Path | None = None
    report: Path | None = None
    export: Path | None = None
    include_users: bool = False

    @property
    def files(self) -> dict[str, Path]:
        """The destinations that are files, by field name."""
        paths = replace(self, out=None) if self.out == STANDARD_OUTPUT else self
        return {name: path for name, path in vars(paths).items() if isinstance(path, Path)}


def run_and_write_outputs(
    config: WorkflowConfig, paths: OutputPaths, additional_inputs: Sequence[Path] = ()
) -> None:
    """Validate `paths`, run the workflow, write its outputs and print its summary.

    No input is overwritten. Under ``--out -``, everything but the table is printed to standard error.
    """
    validate_destinations(paths, config.list_artefacts(), [*config.input_paths, *additional_inputs])
    with redirect_stdout(sys.stderr if paths.out == STANDARD_OUTPUT else sys.stdout):
        result = run_workflow(config)
        write_outputs(result, paths, job_name=type(config).__name__)
    if paths.out == STANDARD_OUTPUT:
        sys.stdout.buffer.writelines(encode_csv(result.table))


def validate_destinations(
    paths: OutputPaths, artefacts: Sequence[Artefact], input_paths: Sequence[Path]
) -> None:
    """Raise `InputError` if one of `paths` cannot be written."""
    if paths.include_users and paths.report is None:
        raise InputError("--include-users has no effect without --report.", "Add --report FILE.html.")
    for name, path in paths.files.items():
        if name in _ARTEFACT_BY_OUTPUT and _ARTEFACT_BY_OUTPUT[name] not in artefacts:
            hint = (
                "It needs an allocation with a previous plan." if name == "changes" else f"Remove --{name}."
            )
            raise InputError(f"--{name} {path} does not apply to this job.", hint)
        if (suffixes := _SUFFIXES_BY_OUTPUT.get(name)) and path.suffix.lower() not in suffixes:
            raise InputError(f"--{name} {path} must end in {' or '.join(suffixes)}.")
        if name in ("out", "shares", "covariance", "review", "changes", "constraints"):
            validate_table_destination(path, input_paths)
    if "sample" in artefacts and paths.out is not None:
        _validate_sample_path(paths.out, input_paths)

    names_by_target: dict[Path, str] = {}
    for name, path in paths.files.items():
        first_name = names_by_target.setdefault(validate_not_input(path, input_paths), name)
        if first_name != name:
            raise InputError(
                f"--{first_name} and --{name} both name {path}.", "Use a separate path for each."
            )


def write_outputs(result: WorkflowResult, paths: OutputPaths, job_name: str) -> None:
    """Write each requested file and print the summary. Without `paths.out`, print the table's first rows."""
    report = result.report.report()
    writers = _build_writers(result, report, job_name, paths.include_users)
    messages = [str(report), *(_format_preview(result.table, report) if paths.out is None else [])]
    # Printing comes last, so a closed pipe loses no file. After a failure it lists the files written so far.
    try:
        for name, path in paths.files.items():
            description, write_file = writers[name]
            write_file(path)
            messages.append(f"Wrote {description} to {path}.")
            if name == "out" and result.sample is not None:
                messages.append(_describe_sample_file(path))
    finally:
        print("\n".join(messages))


def _validate_sample_path(sheet_path: Path, input_paths: Sequence[Path]) -> None:
    from fewruns.labelling.sampling.sample import get_sample_path

    if sheet_path == STANDARD_OUTPUT:
        raise InputError(
            "--out - does not apply to a label sheet, whose sample is saved in the same directory.",
            "Pass the path of a file.",
        )
    validate_not_input(get_sample_path(sheet_path), input_paths)


def _describe_sample_file(sheet_path: Path) -> str:
    from fewruns.labelling.sampling.sample import get_sample_path

    return (
        f"Wrote the sample to {get_sample_path(sheet_path)}.\n"
        "Keep the sample in the same directory as the sheet for `fewruns estimate`."
    )


def _build_writers(
    result: WorkflowResult, report: Report, job_name: str, include_users: bool
) -> dict[str, tuple[str, Callable[[Path], object]]]:
    """Return a description and a write function for each field of `OutputPaths` that `result` supports."""
    # A plan may be in use, so it has no kind, and is never replaced without a backup.
    write_out = partial(write_table, result.table, kind=job_name if result.problem is None else None)
    if result.sample is not None:
        from fewruns.labelling.sheets import write_sheet

        write_out = partial(write_sheet, result.table, result.sample)
    writers: dict[str, tuple[str, Callable[[Path], object]]] = {
        "out": (f"{len(result.table):,} rows", write_out),
        "report": ("the report", partial(report.to_html, include_users=include_users)),
    }
    if result.model is not None:
        writers["save"] = "the model", result.model.save
    if result.shares is not None:
        writers["shares"] = "the shares", partial(write_table, result.shares, kind="shares")
    if result.covariance is not None:
        writers["covariance"] = "the covariance", partial(write_table, result.covariance, kind="covariance")
    if result.review is not None:
        writers["review"] = "the items to review", partial(write_table, result.review, kind="review")
    if result.problem is not None:
        writers["export"] = "the mixed-integer program", result.problem.export
    if (plan := result.plan) is not None:
        # The shadow prices cost a solve of the relaxation, so they are computed only on request.
        writers["constraints"] = "the limits", lambda path: write_table(plan.constraints, path, kind="limits")
        if plan.changes is not None:
            writers["changes"] = "the changes", partial(write_table, plan.changes)
    return writers


def _format_preview(table: pd.DataFrame, report: Report) -> list[str]:
    is_in_summary = any(report.tables[title].columns.equals(table.columns) for title in report.printed_tables)
    lines = [] if is_in_summary else ["", format_table(table, _PREVIEW_ROW_COUNT)]
    return [*lines, "Add --out FILE.csv to save the table."]
