"""Parsing of delimited text and JSON Lines."""

import csv
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fewruns.data.io.grids import HEADER_SEARCH_ROW_COUNT, find_header_index, has_id_column
from fewruns.data.io.line_filter import LineFilter
from fewruns.data.io.streams import mark_last
from fewruns.errors import InputError

_QUOTED_FIELD = '"[^"]*(?:""[^"]*)*"'


def detect_layout(content: bytes, expected_names: Collection[str]) -> tuple[str, int]:
    """Return the delimiter and the header's field count of a file that starts with `content`."""
    prefix = content[: csv.field_size_limit()]
    lines = [line.decode(errors="ignore") for line in prefix.splitlines(keepends=True)[:1000]]
    scores = {delimiter: _score_delimiter(lines, delimiter, expected_names) for delimiter in "\t;,| "}
    delimiter = max(scores, key=lambda candidate: scores[candidate][:2])
    return delimiter, scores[delimiter][2]


def parse_delimited(
    chunks: Iterable[bytes], name: str, delimiter: str, width: int, line_filter: LineFilter | None = None
) -> Iterator[pd.DataFrame]:
    """Yield the grid of fields in the UTF-8 `chunks`, in blocks of rows that are indexed by row number.

    `line_filter` does not apply to the last block, whose footnotes and totals depend on their positions.
    """
    remainder, row_count = b"", 0
    # Whether quotation marks enclose fields. The first block that has one decides.
    is_quoted: bool | None = None
    for chunk, is_last in mark_last(chunks):
        end = len(chunk) if is_last else (chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1)
        if not (end or is_last):
            remainder += chunk
            continue
        content, remainder = remainder + memoryview(chunk)[:end], chunk[end:]
        has_marks = b'"' in content
        has_quotes = has_marks and is_quoted is not False and _is_well_formed(content, delimiter)
        if delimiter == " " or (has_marks and not has_quotes):
            if not is_last and b'"' in chunk and _ends_in_quoted_field(content, delimiter):
                remainder = content + remainder
                continue
            # Arrow recognises a quoted field only if no space precedes it.
            content = re.sub(f"(^|[{delimiter}\r\n]) *({_QUOTED_FIELD})?".encode(), rb"\1\2", content)
            has_quotes = is_quoted is not False and _is_well_formed(content, delimiter)
            # Tab-separated files often use no quoting, so a field may begin with a literal quotation mark.
            may_be_literal = delimiter == "\t" and b"\t" in content and (row_count or content[:1] != b'"')
            if not has_quotes and (is_quoted or not may_be_literal):
                raise _build_quotation_error(content, name, delimiter, row_count)
        if has_marks:
            is_quoted = has_quotes
        if line_filter is None or not line_filter.field_indices or is_last:
            grid = _parse_rows(content or b"\n", delimiter, width, has_quotes)
            yield grid.set_axis(grid.index + row_count)
            row_count += len(grid)
            continue
        content, rows, line_count = line_filter.filter_lines(
            content, delimiter, width, has_quotes, row_count + 1
        )
        row_count += line_count
        if content:
            yield _parse_rows(content, delimiter, width, has_quotes).set_axis(rows)


def parse_json_lines(content: bytes, name: str) -> pd.DataFrame:
    """Return a grid with the keys in row 0 and a row for each line. A nested value becomes JSON text."""
    records = []
    for row, line in enumerate(content.splitlines(), start=1):
        try:
            fields = json.loads(line.strip() or b"{}").items()
        except ValueError, AttributeError, RecursionError:
            raise InputError(
                f"{name}, row {row} is not a JSON object.", "Use JSON Lines: one on each line."
            ) from None
        records.append({key: json.dumps(v) if isinstance(v, dict | list) else v for key, v in fields})
    return pd.DataFrame([{key: key for record in records for key in record}, *records], dtype=object)


def _score_delimiter(lines: list[str], delimiter: str, names: Collection[str]) -> tuple[bool, int, int]:
    """Return whether `delimiter` yields a header with an id column, the rows of its width, and that width."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = list(itertools.islice(filter(None, reader), HEADER_SEARCH_ROW_COUNT)) or [[""]]
    header = rows[find_header_index(rows, names)]
    has_id = has_id_column(header, names)
    row_count = sum(len(row) == len(header) > 1 for row in rows)
    # Spaces also occur inside fields, so the space delimiter has the lowest priority.
    if delimiter == " ":
        return has_id and row_count >= len(rows) - 1, -1, len(header)
    return has_id, row_count, len(header)


def _build_row_pattern(delimiter: str) -> str:
    padding = "" if delimiter == " " else " *"
    field = f'(?:{_QUOTED_FIELD}{padding}|{padding}(?:[^" {delimiter}\r\n][^{delimiter}\r\n]*)?)'
    return f"{field}(?:[{delimiter}]{field})*"


def _is_well_formed(content: bytes, delimiter: str) -> bool:
    """Return whether every quoted field is closed at its end, which Arrow does not check."""
    row = _build_row_pattern(delimiter)
    return _matches_pattern(content, f"^{row}(?:[\r\n]{row})*$")


def _ends_in_quoted_field(content: bytes, delimiter: str) -> bool:
    """Return whether the last line break of `content` is inside a quoted field."""
    field = f'(?: *{_QUOTED_FIELD} *| *(?:[^" {delimiter}\r\n][^{delimiter}\r\n]*)?)'
    return _matches_pattern(content, f"^(?:{field}[{delimiter}\r\n])* *{_QUOTED_FIELD[:-1]}$")


def _matches_pattern(content: bytes, pattern: str) -> bool:
    offsets = pa.py_buffer(np.array([0, len(content)], dtype=np.int64))
    text = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(content)])
    return bool(pc.match_substring_regex(text, pattern).true_count)


def _build_quotation_error(content: bytes, name: str, delimiter: str, row_offset: int) -> InputError:
    pattern = f"{_build_row_pattern(delimiter)}(?:\r\n?|\n)|(.)".encode()
    row = next(index for index, match in enumerate(re.finditer(pattern, content + b"\n"), 1) if match[1])
    return InputError(
        f"{name}, row {row_offset + row}: a quotation mark is not closed at the end of its field.",
        "Close it or remove it.",
    )


def _parse_rows(content: bytes, delimiter: str, width: int, has_quotes: bool) -> pd.DataFrame:
    """Return the fields by row number. Arrow needs a fixed `width`, so each other one takes another pass."""
    skipped_rows: defaultdict[int, dict[int, str]] = defaultdict(dict)

    def skip_row(row: pyarrow.csv.InvalidRow) -> str:
        skipped_rows[row.actual_columns][row.number] = row.text
        return "skip"

    names = list(map(str, range(width)))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        # Arrow reports row numbers only on one thread.
        pyarrow.csv.ReadOptions(use_threads=False, column_names=names, block_size=1 << 22),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            quote_char=has_quotes and '"',
            newlines_in_values=has_quotes,
            ignore_empty_lines=False,
            invalid_row_handler=skip_row,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
    )
    grid: pd.DataFrame = table.to_pandas(use_threads=False)
    if not skipped_rows:
        grid.index += 1
        return grid
    numbers = np.array([number for rows in skipped_rows.values() for number in rows])
    parts = [grid.set_axis(np.delete(np.arange(1, len(grid) + len(numbers) + 1), numbers - 1))]
    for other_width, rows in skipped_rows.items():
        text = "".join(f"{line}\n" for line in rows.values())
        parts.append(_parse_rows(text.encode(), delimiter, other_width, has_quotes).set_axis(list(rows)))
    return pd.concat(parts).sort_index()
