"""Read per-user and per-item arguments, and align them by id."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fewruns.data.ids import find_indices, format_id, read_unique_ids
from fewruns.data.tables import ColumnMapping, Table, TableLike, load_table
from fewruns.errors import InputError
from fewruns.numerics import Bools, Floats, Ints
from fewruns.validation import suggest_closest_match

type ValuesById = pd.Series | Mapping[Any, Any] | TableLike | ArrayLike
type IdColumn = Literal["user", "item"]


def load_table_by_id(
    source: ValuesById, name: str, id_column: IdColumn, ids: pd.Index, columns: ColumnMapping = None
) -> Table:
    """Return a table with `id_column`, from a table, a Series, a mapping, or an array ordered as `ids`."""
    if isinstance(source, Mapping):
        source = pd.Series(source)
    elif not isinstance(source, pd.Series | pd.DataFrame | Table | str | os.PathLike):
        array = np.asarray(source)
        if array.ndim not in (1, 2) or len(array) != len(ids):
            raise InputError(
                f"{name} has {array.size:,} values for {len(ids):,} {id_column}s.",
                f"Pass a Series indexed by {id_column}.",
            )
        source = pd.Series(array, ids) if array.ndim == 1 else pd.DataFrame(array, ids)
    if isinstance(source, pd.Series):
        value_column = name if source.name in (None, id_column) else source.name
        source = source.rename_axis(id_column).to_frame(value_column)
        columns = None

    table = load_table(source, name, columns)
    # A DataFrame with no id column has its ids in the index.
    find_column = table.find_column if isinstance(source, pd.DataFrame) else table.get_column
    column = find_column(id_column, columns, ("task", "") if id_column == "item" else ("",))
    if column is None:
        frame = table.frame.drop(columns=[*table.row_labels.names], errors="ignore")
        return replace(table, frame=frame.assign(**{str(id_column): table.row_labels}))
    frame = table.frame.drop(columns={id_column} - {column}, errors="ignore")
    return replace(table, frame=frame.rename(columns={column: id_column}))


def has_ids(table: Table, id_column: IdColumn, ids: pd.Index) -> bool:
    """Return whether `table` lists exactly `ids`, in that order, so that it needs no alignment."""
    return bool(pd.Index(table.frame[id_column], copy=False).equals(ids))


def get_row_indices(table: Table, id_column: IdColumn, ids: pd.Index, required: Bools | None = None) -> Ints:
    """Return the row of `table` for each id, or -1 for a missing id that is not `required`."""
    if has_ids(table, id_column, ids):
        return np.arange(len(ids))
    table_ids = read_unique_ids(table, id_column)
    rows = find_indices(ids, table_ids)
    missing = np.flatnonzero((rows < 0) if required is None else (rows < 0) & required)
    if missing.size:
        first_id, unmatched_ids = ids[missing[0]], table_ids.delete(rows[rows >= 0])
        total = f" ({missing.size:,} {id_column}s are missing in total)" if missing.size > 1 else ""
        raise InputError(
            f"{id_column.capitalize()} {format_id(first_id)} is missing from {table.name}{total}.",
            f"{suggest_closest_match(first_id, unmatched_ids)} Add a row for each {id_column}.",
        )
    return rows


def get_value_column(table: Table, name: str, id_column: IdColumn) -> str:
    """Return the only column other than `id_column`, or else the column called `name`."""
    value_columns = table.frame.columns.drop(id_column)
    return value_columns[0] if len(value_columns) == 1 else table.get_column(name)


def parse_non_negative_values(
    table: Table, column: str, id_column: IdColumn, ids: pd.Index, required: Bools | None = None
) -> Floats:
    """Return `column` ordered as `ids`, with 0 for a missing value that is not `required`."""
    rows = get_row_indices(table, id_column, ids, required)
    values = np.where(rows >= 0, table.parse_numbers(column)[rows], 0.0)
    if required is not None:
        values[np.isnan(values) & ~required] = 0.0
    if not (values >= 0).all():
        index = int((values >= 0).argmin())
        value = "missing" if np.isnan(values[index]) else f"{values[index]:g}"
        raise InputError(
            f"{table.describe_row(rows[index])}: {column} is {value} "
            f"for {id_column} {format_id(ids[index])}.",
            "Use a non-negative number.",
        )
    return values
