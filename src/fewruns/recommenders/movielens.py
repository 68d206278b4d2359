"""The reader for MovieLens rating files, as GroupLens distributes them."""

import re
from os import PathLike
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from fewruns.data.tables import ColumnMapping, Table, TableLike, load_table
from fewruns.errors import InputError

_RATINGS_FILE_NAMES = ("u.data", "ratings.dat", "ratings.csv")
# User, item, rating and Unix time.
_MOVIELENS_LINE_PATTERN = re.compile(rb"\d+(\t|::)\d+\1\d(\.\d)?\1\d{9,10}\r?\n?")
_NUMERIC_LINE_PATTERN = re.compile(rb'"?\d[-+.\deE"\s,;:|]*')
# Arrow's delimiter is one character, so each "::" encloses an empty field.
_COLUMN_NAMES_BY_SEPARATOR = {
    "\t": ["user", "item", "rating", "timestamp"],
    "::": ["user", "empty_1", "item", "empty_2", "rating", "empty_3", "timestamp"],
}


def find_ratings_file(path: Path) -> Path:
    """Return the ratings file if `path` is a MovieLens directory, and otherwise `path`."""
    return next((path / name for name in _RATINGS_FILE_NAMES if (path / name).is_file()), path)


def load_ratings_table(source: TableLike, name: str, columns: ColumnMapping) -> Table:
    """Like `load_table`, but also accept a MovieLens directory or a headerless MovieLens file."""
    if isinstance(source, str | PathLike):
        path = find_ratings_file(Path(source).expanduser())
        separator = _detect_separator(path)
        if separator is not None:
            source = _read_headerless_file(path, separator)
        elif Path(source).expanduser() != path:
            source = path
    return load_table(source, name, columns)


def infer_movielens_columns(table: Table) -> dict[str, str]:
    """Return the column mapping of the releases with a header, unless `table` has another item column."""
    if table.find_column("movie") and not table.find_column("item", aliases=["task"]):
        return {"item": "movieId"}
    return {}


def _detect_separator(path: Path) -> str | None:
    """Return the separator of a headerless MovieLens file, or None for any other file."""
    try:
        with path.open("rb") as file:
            first_line = file.readline(100)
    except OSError:
        return None  # `load_table` reports the error.
    if match := _MOVIELENS_LINE_PATTERN.fullmatch(first_line):
        return match[1].decode()
    if _NUMERIC_LINE_PATTERN.fullmatch(first_line):
        raise InputError(
            f"{path.name} has no header and is not in a MovieLens format.",
            "Add a header row that names the columns, such as user, item and rating.",
        )
    return None


def _read_headerless_file(path: Path, separator: str) -> Table:
    column_types = {"user": pa.int64(), "item": pa.int64(), "rating": pa.float64(), "timestamp": pa.string()}
    try:
        frame = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(column_names=_COLUMN_NAMES_BY_SEPARATOR[separator]),
            pyarrow.csv.ParseOptions(delimiter=separator[0]),
            pyarrow.csv.ConvertOptions(column_types=column_types, include_columns=list(column_types)),
        ).to_pandas()
    except pa.ArrowInvalid as error:
        raise InputError(f"{path.name} is a truncated or corrupt MovieLens file: {error}") from None
    return Table(frame, path.name, pd.RangeIndex(1, len(frame) + 1))
