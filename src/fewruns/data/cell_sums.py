"""Summation of a long table by user and item while it is read, so that memory does not grow with its rows.

`LineFilter` leaves the first row with each id and each value. `read_cells` reads those rows, so it finds
the same ids, number format and first error as in the whole file.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from fewruns.data.cells import CellTable, find_value_column, read_cells
from fewruns.data.io.line_filter import LineFilter
from fewruns.data.io.streams import mark_last
from fewruns.data.tables import ColumnMapping, Table, TableLike
from fewruns.data.tables.loading import concatenate_blocks, iterate_blocks
from fewruns.data.tables.totals import drop_total_row


@dataclass(frozen=True, eq=False)
class CellSums:
    """The rows of a table that were parsed, and the totals of the others.

    Attributes
    ----------
    cells : CellTable
        The parsed rows. They have every id and every value, in order of first appearance.
    sums : scipy.sparse.coo_array
        The sums of the other rows' values, `cells.users` × `cells.items`. Without a value column each is 1.
    missing_count : int
        The number of rows of a long table, parsed or not, whose value is missing.
    """

    cells: CellTable
    sums: sparse.coo_array
    missing_count: int


def read_cell_sums(
    source: TableLike, name: str, columns: ColumnMapping, items: Sequence[str], values: Sequence[str]
) -> CellSums:
    """Like `read_cells`, but sum the repeated pairs of a long table in delimited text."""
    line_filter = LineFilter()
    while True:
        stream = iterate_blocks(source, name, columns, line_filter)
        blocks = [next(stream)]
        key_columns = _find_key_columns(blocks[0], columns, items, values)
        line_filter.field_indices = [blocks[0].field_indices.get(column, 0) for column in key_columns]
        blocks += stream
        table = concatenate_blocks(blocks)
        if isinstance(source, str | os.PathLike):
            unfiltered_blocks = mark_last(iterate_blocks(source, name, columns))
            earlier_blocks = (block for block, is_last in unfiltered_blocks if not is_last)
            if len(drop_total_row(blocks[-1], earlier_blocks)) < len(blocks[-1]):
                table = table.select_rows(slice(-1))
        cells = read_cells(table, name, columns, items=items, values=values)
        if (corrected_filter := _correct_filter(line_filter, table, key_columns)) is None:
            missing_count = len(cells.missing_rows) + line_filter.missing_count
            return CellSums(cells, _build_sum_matrix(line_filter, table, key_columns, cells), missing_count)
        line_filter = corrected_filter


def _find_key_columns(
    table: Table, columns: ColumnMapping, items: Sequence[str], values: Sequence[str]
) -> list[str]:
    """Return the user and item columns and any value column, or none for a wide table."""
    if (item_column := table.find_column(items[0], columns, items[1:])) is None:
        return []
    id_columns = [table.get_column("user", columns), item_column]
    value_column = find_value_column(table, columns, values, False, id_columns)
    return id_columns if value_column is None else [*id_columns, value_column]


def _correct_filter(line_filter: LineFilter, table: Table, key_columns: Sequence[str]) -> LineFilter | None:
    """Return the filter for another pass if the reader dropped a source row or read a value differently."""
    if not line_filter.source_rows:
        return None
    invalid_rows = np.setdiff1d(np.concatenate(line_filter.source_rows), table.row_labels, assume_unique=True)
    values, is_exact = None, True
    if line_filter.used_values:
        used_values = pd.concat(line_filter.used_values)
        values = pd.Series(table.parse_numbers(key_columns[2]), table.row_labels).reindex(used_values.index)
        is_exact = np.allclose(values, used_values, rtol=1e-12, atol=0, equal_nan=True)
    if is_exact and len(invalid_rows) == len(line_filter.invalid_rows):
        return None
    return LineFilter(invalid_rows, values)


def _build_sum_matrix(
    line_filter: LineFilter, table: Table, key_columns: Sequence[str], cells: CellTable
) -> sparse.coo_array:
    shape = len(cells.users), len(cells.items)
    if not line_filter.source_rows:
        return sparse.coo_array(shape)
    *source_rows, sums = line_filter.list_sums()
    codes_by_row, coordinates = np.zeros(table.row_labels[-1] + 1, np.int32), []
    for column, rows in zip(key_columns, source_rows, strict=False):
        codes_by_row[table.row_labels] = table.factorise_ids(column)[0]
        coordinates.append(codes_by_row[rows])
    return sparse.coo_array((sums, (coordinates[0], coordinates[1])), shape=shape)
