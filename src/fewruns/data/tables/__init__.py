"""The `Table` value, and the loader that every table argument passes through."""

from fewruns.data.tables.loading import TableLike, build_missing_file_error, is_table_path, load_table
from fewruns.data.tables.roles import ColumnMapping
from fewruns.data.tables.table import Table

__all__ = ["ColumnMapping", "Table", "TableLike", "build_missing_file_error", "is_table_path", "load_table"]
