"""Serialisation of a DataFrame as CSV, XLSX or Parquet. Equal tables give equal bytes."""

import io
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fewruns.atomic import FilePath
from fewruns.data.ids import canonicalise_id
from fewruns.errors import InputError

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet")
_MAX_EXCEL_ROWS = 1_048_576
_MAX_EXCEL_COLUMNS = 16_384
_MAX_EXCEL_CELL_LENGTH = 32_767
# XlsxWriter's default is the current time, which would make every rerun's bytes differ.
_WORKBOOK_CREATION_TIME = datetime(2000, 1, 1)
_CHUNK_ROW_COUNT = 500_000


def validate_table_suffix(path: FilePath) -> str:
    """Return the lower-case suffix of `path`, or raise `InputError` if no format has it."""
    if (suffix := Path(path).suffix.lower()) not in _TABLE_SUFFIXES:
        raise InputError(
            f'{path} has the unsupported suffix "{suffix}".', f"Use one of {', '.join(_TABLE_SUFFIXES)}."
        )
    return suffix


def encode_table(frame: pd.DataFrame, path: FilePath) -> Iterable[bytes]:
    """Return `frame` as chunks of bytes, in the format that the suffix of `path` selects."""
    match validate_table_suffix(path):
        case ".parquet":
            return [_encode_parquet(reset_named_index(frame))]
        case ".xlsx":
            return [_encode_workbook(reset_named_index(frame), path)]
        case suffix:
            return encode_csv(frame, "\t" if suffix == ".tsv" else ",")


def reset_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert a named index to columns, and drop an unnamed one."""
    return frame.reset_index(drop=not any(frame.index.names))


def encode_csv(frame: pd.DataFrame, delimiter: str = ",") -> Iterator[bytes]:
    """Yield `frame` as chunks of delimited UTF-8 text, quoting only the fields that need it."""
    frame = reset_named_index(frame)
    header = _format_fields(pd.Series(frame.columns.map(str))).to_pylist()
    yield (delimiter.join(header) + "\n").encode()
    for start in range(0, len(frame), _CHUNK_ROW_COUNT):
        yield _encode_lines(frame.iloc[start : start + _CHUNK_ROW_COUNT], delimiter)


def _encode_lines(frame: pd.DataFrame, delimiter: str) -> bytes:
    columns = [pc.fill_null(_format_fields(column), "") for _, column in frame.items()]
    lines = pc.binary_join_element_wise(*columns, delimiter)
    text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0]
    return bytes(text.as_buffer()) + b"\n"


def _format_fields(column: pd.Series) -> pa.Array:
    if column.dtype.kind in "iuf":
        return _format_numbers(column)
    codes, unique_values = pd.factorize(column)
    text = _convert_to_text(pd.Series(unique_values)).str.strip()
    needs_escape = text.str.match(r"'*[-=+@]") & ~text.str.fullmatch(r"-[0-9]+(\.[0-9]+)?")
    text = text.mask(needs_escape, "'" + text)
    # A field with any common delimiter is quoted, since a spreadsheet may split on any of them.
    text = text.mask(text.str.contains('[",;|\t\r\n]'), '"' + text.str.replace('"', '""') + '"')
    return pa.array(text.to_numpy(), pa.string()).take(pa.array(codes, mask=codes < 0))


def _format_numbers(column: pd.Series) -> pa.Array:
    """Format numbers with Arrow, except those that may be long ids, which it would give an exponent."""
    text = pa.chunked_array(pc.cast(pa.array(column), pa.string())).combine_chunks()
    if column.dtype.kind != "f":
        return text
    magnitudes = np.abs(column.to_numpy(np.float64, na_value=np.nan))
    is_long = (magnitudes >= 1e10) & (magnitudes < 1e25)
    return pc.replace_with_mask(text, is_long, pa.array(map(canonicalise_id, column[is_long]), pa.string()))


def _convert_to_text(column: pd.Series) -> pd.Series:
    """Return each value as the string by which an id is matched, so that ids of any type read back."""
    if isinstance(column.dtype, pd.StringDtype):
        return column
    return column.astype(object).map(canonicalise_id, na_action="ignore").astype("str")


def _encode_parquet(frame: pd.DataFrame) -> bytes:
    typed_frame = frame.apply(lambda column: _convert_to_text(column) if column.dtype == object else column)
    content: bytes = typed_frame.rename(columns=str).to_parquet(index=False)
    return content


def _encode_workbook(frame: pd.DataFrame, path: FilePath) -> bytes:
    """Return `frame`, which must be indexed from 0, as a one-sheet XLSX file. `path` is for messages."""
    import xlsxwriter

    if len(frame) >= _MAX_EXCEL_ROWS or frame.shape[1] > _MAX_EXCEL_COLUMNS:
        raise InputError(
            f"{path}: {len(frame):,} rows × {frame.shape[1]:,} columns exceed the size of an Excel sheet.",
            "Write a .csv file.",
        )
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as workbook:
        workbook.set_properties({"created": _WORKBOOK_CREATION_TIME})
        sheet = workbook.add_worksheet()
        header_format = workbook.add_format({"bold": True})
        text_format = workbook.add_format({"num_format": "@"})
        sheet.freeze_panes(1, 0)

        def write_text(row_index: int, column_index: int, value: object) -> None:
            text = _escape_apostrophe(canonicalise_id(value))
            # Excel counts UTF-16 code units.
            if (length := len(text.encode("utf-16-le")) // 2) > _MAX_EXCEL_CELL_LENGTH:
                raise InputError(
                    f'{path}, row {row_index + 1}: column "{frame.columns[column_index]!s:.60}" has '
                    f"{length:,} characters, but an Excel cell holds {_MAX_EXCEL_CELL_LENGTH:,}.",
                    "Write a .csv or .parquet file, or shorten the text.",
                )
            cell_format = text_format if row_index else header_format
            if text.startswith("<r>") and text.endswith("</r>"):
                # XlsxWriter would insert such a string as raw XML.
                sheet.write_rich_string(row_index, column_index, text[0], text[1], text[2:], cell_format)
            elif text:
                sheet.write_string(row_index, column_index, text, cell_format)

        for column_index, (column_name, column) in enumerate(frame.items()):
            write_text(0, column_index, column_name)
            max_length = max(len(str(value)) for value in [column_name, *column.head(200)])
            sheet.set_column(column_index, column_index, min(max(max_length + 2, 10), 50))
            values = column.dropna()
            for row_index, value in zip(values.index + 1, values, strict=True):
                # Excel keeps 15 significant digits, so a longer id is written as text.
                if column.dtype.kind in "iuf" and abs(value) < 1e15:
                    sheet.write_number(row_index, column_index, value)
                else:
                    write_text(row_index, column_index, value)
    return buffer.getvalue()


def _escape_apostrophe(text: str) -> str:
    """Double a leading apostrophe that the reader would remove as a formula escape."""
    return re.sub(r"^('+[-=+@])", r"'\1", text)
