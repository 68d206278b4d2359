"""A campaign's directory: its state file, its lock, and a sheet for each wave that people fill in."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from fewruns.data.io.options import ReadOptions, TablePath
from fewruns.data.tables.loading import is_table_path, list_inapplicable_options
from fewruns.data.writing import write_table
from fewruns.errors import InputError

STATE_FILE_NAME = "campaign.npz"

_LOCK_FILE_NAME = ".lock"
_SHEET_PATTERN = re.compile(r"wave\D?(?P<wave>\d+)|responses", re.IGNORECASE)


@dataclass(frozen=True)
class CampaignDirectory:
    """The directory `path`, whose sheets are read with `read_options` and written with `suffix`."""

    path: Path
    suffix: str = ".csv"
    read_options: ReadOptions = ReadOptions()  # noqa: RUF009

    @property
    def state_path(self) -> Path:
        """The file of `Campaign.save`."""
        return self.path / STATE_FILE_NAME

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Create the directory, and exclude other processes from it."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"directory={self.path} is a file.", "Pass a directory.")
        self.path.mkdir(parents=True, exist_ok=True)
        lock_path = self.path / _LOCK_FILE_NAME
        lock_path.touch()
        # This is the standard library's portable file lock. The system releases it if the process dies.
        with closing(sqlite3.connect(lock_path, timeout=0)) as connection:
            try:
                connection.executescript("PRAGMA journal_mode = OFF; BEGIN IMMEDIATE")
            except sqlite3.Error as error:
                raise InputError(
                    f"{self.path} is in use by another process ({error}).", "Try again when it has finished."
                ) from None
            yield

    def list_sheets(self) -> list[Path]:
        """Return the tables named wave-N… or responses…, with the read options that apply to each."""
        sheets: list[Path] = []
        for path in self._list_tables():
            if _SHEET_PATTERN.match(path.name):
                sheet = TablePath(path)
                sheet.options = replace(self.read_options, **dict.fromkeys(list_inapplicable_options(path)))  # type: ignore[arg-type]
                sheets.append(sheet)
        return sheets

    def list_ignored_tables(self) -> list[Path]:
        """Return the other tables, apart from backups and the files that editors create."""
        return [
            path
            for path in self._list_tables()
            if not _SHEET_PATTERN.match(path.name) and not path.name.startswith((".", "~", "backup-"))
        ]

    def find_sheet(self, wave: int) -> Path | None:
        """Return a sheet of `wave` in any format, or None."""
        for path in self._list_tables():
            if (match := _SHEET_PATTERN.match(path.name)) and int(match["wave"] or 0) == wave:
                return path
        return None

    def write_sheet(self, wave: int, sheet: pd.DataFrame) -> Path:
        """Write the sheet of a `wave` for which `find_sheet` finds none, and return its path."""
        path = self.path / f"wave-{wave:03}{self.suffix}"
        write_table(sheet, path)
        return path

    def _list_tables(self) -> list[Path]:
        return sorted(path for path in self.path.iterdir() if path.is_file() and is_table_path(path.name))
