"""Removal of the lines of a log that only repeat earlier fields, before the text is parsed."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fewruns.numerics import Floats, Ints

# Numba is slow to import, and a file of one block never needs it.
if TYPE_CHECKING:
    from fewruns.data.io.line_kernels import HashTable

# The indices of the tables of numbers by hash, and of sums by pair of source rows.
_VALUES, _SUMS = 3, 4


class LineFilter:
    """Removes each line whose user, item and value fields have all occurred before, and sums its value.

    Fields are compared by a 64-bit hash of their bytes. Each is identified by its source row, the first row
    that has it. That row is not removed, so the reader alone decides what the field means.

    Attributes
    ----------
    field_indices : sequence of int
        The indices of the user and item fields, and of the value field if there is one. No line is removed
        while this is empty.
    invalid_rows : numpy.ndarray
        The rows that the reader drops, such as comments. A line that has one as a source row is not removed.
    known_values : pandas.Series or None
        The number in each value field, by source row. By default it is read as a plain decimal.
    used_values : list of pandas.Series
        The numbers that were summed for the value fields, by source row, which the caller must verify.
    source_rows : list of numpy.ndarray
        The source rows in each block.
    missing_count : int
        The number of removed lines whose value is NaN.
    """

    def __init__(self, invalid_rows: Ints | None = None, known_values: pd.Series | None = None) -> None:
        self.field_indices: Sequence[int] = ()
        self.invalid_rows = np.arange(0) if invalid_rows is None else invalid_rows
        self.known_values = known_values
        self.used_values: list[pd.Series] = []
        self.source_rows: list[Ints] = []
        self.missing_count = 0
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._pending_sums: Future[None] | None = None

    def filter_lines(
        self, content: bytes, delimiter: str, width: int, has_quotes: bool, first_row: int
    ) -> tuple[bytes, Ints, int]:
        """Return the lines of `content` that are not removed, their row numbers, and the count of all."""
        from fewruns.data.io.line_kernels import gather_lines, hash_fields

        text, key_by_field = np.frombuffer(content, np.uint8), np.full(width, -1)
        key_by_field[list(self.field_indices)] = range(len(self.field_indices))
        capacity = int(np.count_nonzero(text <= ord("\r"))) + 1
        offsets, hashes, decimals, is_complete = hash_fields(
            text, ord(delimiter), has_quotes, key_by_field, capacity
        )
        lines = np.flatnonzero(is_complete)
        if len(lines) < len(is_complete):
            hashes, decimals = np.ascontiguousarray(hashes[:, lines]), decimals[lines]
        rows = (first_row + lines).astype(np.float64)
        sources = [self._tables[k].update_values(keys, rows, add=False) for k, keys in enumerate(hashes)]
        is_kept = np.logical_or.reduce([source == rows for source in sources])
        self.source_rows.append(rows[is_kept].astype(np.int64))
        if len(self.invalid_rows):
            is_kept |= np.isin(sources, self.invalid_rows).any(axis=0)

        values = np.ones(len(rows))
        if len(sources) > 2:
            is_new = sources[2] == rows
            new_lines = [content[offsets[line] : offsets[line + 1]] for line in lines[is_new]]
            values[is_new] = self._read_values(first_row + lines[is_new], new_lines, delimiter.encode())
            values = self._tables[_VALUES].update_values(hashes[2], values, add=False)
            values = np.where(np.isnan(decimals), values, decimals)
            is_missing = np.isnan(values)
            self.missing_count += int((is_missing & ~is_kept).sum())
            values[is_missing] = 0.0
        values[is_kept] = 0.0
        # Another thread adds these while the next block is scanned.
        self._wait_for_sums()
        self._pending_sums = self._executor.submit(self._add_sums, sources[0], sources[1], values)

        is_line_kept = ~is_complete
        is_line_kept[lines[is_kept]] = True
        kept_lines = np.flatnonzero(is_line_kept)
        return gather_lines(text, offsets, kept_lines).tobytes(), first_row + kept_lines, len(is_complete)

    def list_sums(self) -> tuple[Ints, Ints, Floats]:
        """Return each nonzero sum of removed lines, after the source rows of its user and its item."""
        self._wait_for_sums()
        pairs, sums = self._tables[_SUMS].list_entries()
        del self._tables
        user_rows, item_rows = np.divmod(pairs[sums != 0].view(np.int64), 1 << 32)
        return user_rows, item_rows, sums[sums != 0]

    @cached_property
    def _tables(self) -> list[HashTable]:
        """The source rows by hash for each of `field_indices`, then the `_VALUES` and the `_SUMS`."""
        from fewruns.data.io.line_kernels import HashTable

        return [HashTable() for _ in range(_SUMS + 1)]

    def _add_sums(self, user_rows: Floats, item_rows: Floats, values: Floats) -> None:
        pairs = user_rows.astype(np.int64) << 32 | item_rows.astype(np.int64)
        self._tables[_SUMS].update_values(pairs.view(np.uint64), values, add=True)

    def _wait_for_sums(self) -> None:
        if self._pending_sums is not None:
            self._pending_sums.result()

    def _read_values(self, rows: Ints, lines: list[bytes], delimiter: bytes) -> Floats:
        """Return the numbers in the value fields of `lines`, and record them in `used_values`."""
        if self.known_values is None:
            fields = [
                line.split(delimiter)[self.field_indices[2]].strip(b' "\r\n').decode() for line in lines
            ]
            values = pd.to_numeric(pd.Series(fields, rows), errors="coerce").astype(np.float64)
        else:
            values = self.known_values.reindex(rows)
        self.used_values.append(values)
        return np.asarray(values, np.float64)
