"""Table output, and the validation of its destination."""

import os
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from fewruns.atomic import FilePath, validate_writable, write_atomically
from fewruns.data.output_formats import encode_table, validate_table_suffix
from fewruns.errors import InputError


def write_table(
    frame: pd.DataFrame, path: FilePath, *, inputs: Iterable[object] = (), kind: str | None = None
) -> None:
    """Write a table atomically as CSV, TSV, Excel or Parquet.

    Text that a spreadsheet would evaluate as a formula is escaped, and is unescaped when it is read back.
    A file at `path` with other content is kept as backup-N.NAME, and a `BackupWarning` names the copy.

    Parameters
    ----------
    frame : pandas.DataFrame
        The table. A named index is written as columns.
    path : str or path-like
        The destination. Its suffix selects the format: .csv, .tsv, .txt, .xlsx or .parquet.
    inputs : iterable, optional
        Paths that must not be overwritten. Elements that are not paths are ignored.
    kind : str, optional
        A name for a table that can be regenerated, such as "predictions". An unmodified file that was
        written with the same `kind` is replaced without a backup.

    Returns
    -------
    None

    Raises
    ------
    InputError
        If `path` is not writable or is one of `inputs`, or if the table exceeds the limits of a workbook.
    """
    validate_table_destination(path, inputs)
    with write_atomically(path, kind) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(encode_table(frame, path))


def validate_table_destination(path: FilePath, inputs: Iterable[object] = ()) -> None:
    """Raise `InputError`, before a long computation, for a `path` that `write_table` would reject."""
    validate_not_input(path, inputs)
    validate_table_suffix(path)


def validate_not_input(path: FilePath, inputs: Iterable[object]) -> Path:
    """Return the resolved `path` if it is writable and is none of the paths among `inputs`."""
    target = validate_writable(path)
    sources = [Path(source).expanduser() for source in inputs if isinstance(source, str | os.PathLike)]
    if target.exists() and any(source.exists() and target.samefile(source) for source in sources):
        raise InputError(f"{path} is one of the inputs, and will not be overwritten.", "Use another path.")
    return target
