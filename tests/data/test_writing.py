"""Table output: round trips, formula escaping, atomicity and overwrite protection."""

import csv
import errno
import os
import re
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewruns.data.ids import find_indices
from fewruns.data.tables import load_table
from fewruns.data.writing import validate_table_destination, write_table
from fewruns.errors import InputError

IDS = ["=1+1", "+49", "-x", "@home", "'=1", "007", "NA", "-5", 'a,"b"', "a;=b", "two\nlines", "Köln"]
PLAN = pd.DataFrame({"user": IDS, "order": range(len(IDS)), "weight": [np.nan, *np.geomspace(1e-9, 7, 11)]})


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
def test_write_table_twice_round_trips(tmp_path, suffix):
    path = tmp_path / f"plan{suffix}"
    write_table(PLAN, path)
    write_table(PLAN, path)
    table = load_table(path, "plan")
    assert list(table.parse_ids("user")) == IDS
    np.testing.assert_allclose(table.parse_numbers("weight"), PLAN.weight, rtol=1e-15)
    assert list(tmp_path.iterdir()) == [path]


@given(st.lists(st.text("=+-@'\",;\n a1#", min_size=1, max_size=5).map(str.strip).filter(bool), min_size=1))
def test_write_table_arbitrary_ids_round_trips(tmp_path_factory, ids):
    path = tmp_path_factory.mktemp("ids") / "plan.csv"
    write_table(pd.DataFrame({"user": ids, "order": 1}), path)
    assert list(load_table(path, "plan").frame.user) == ids


def test_write_table_formula_prefixes_escapes_only_formulas(tmp_path):
    write_table(PLAN, tmp_path / "plan.csv")
    with (tmp_path / "plan.csv").open(encoding="utf-8", newline="") as file:
        assert [row[0] for row in csv.reader(file) if row[0][0] in "=+-@"] == ["-5"]
    assert b"\n007,5," in (tmp_path / "plan.csv").read_bytes()
    write_table(PLAN, tmp_path / "plan.xlsx")
    with zipfile.ZipFile(tmp_path / "plan.xlsx") as workbook:
        assert b"<f>" not in workbook.read("xl/worksheets/sheet1.xml")


def test_write_table_long_integer_in_xlsx_preserves_digits(tmp_path):
    write_table(pd.DataFrame({"user": [12345678901234567]}), tmp_path / "plan.xlsx")
    assert load_table(tmp_path / "plan.xlsx", "plan").parse_ids("user")[0] == 12345678901234567


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
@pytest.mark.parametrize(
    "ids",
    [
        pd.Index([12345678901.0, 1e16, 7.0]),
        pd.Index([12345678901.5, 0.25]),
        pd.Index([12345678901.0, 3.0, "a"]),
        pd.CategoricalIndex([98765432101.0, 2.0]),
        pd.Index([12345678901.0, 2.0], dtype="Float64"),
        pd.Index(["<r>a & b</r>", "_x000D_"]),
        pd.to_datetime(["2025-01-31", "2025-02-01"]),
    ],
    ids=lambda ids: str(ids[0]),
)
def test_written_ids_match_the_originals(tmp_path, suffix, ids):
    write_table(pd.DataFrame({"user": ids, "order": 1}), tmp_path / f"plan{suffix}")
    read_ids = load_table(tmp_path / f"plan{suffix}", "plan").parse_ids("user")
    assert find_indices(read_ids, ids).tolist() == list(range(len(ids)))


def test_write_table_text_over_the_cell_limit_raises_only_for_a_workbook(tmp_path):
    frame = pd.DataFrame({"item": ["a", "b"], "text": ["x" * 32_767, "y" * 32_768]})
    with pytest.raises(InputError, match='row 3: column "text" has 32,768 characters'):
        write_table(frame, tmp_path / "sheet.xlsx")
    assert not list(tmp_path.iterdir())
    for name, rows in {"sheet.xlsx": frame.head(1), "sheet.csv": frame}.items():
        write_table(rows, tmp_path / name)
        assert list(load_table(tmp_path / name, "sheet").frame.text) == list(rows.text)


def test_workbook_holds_no_current_time(tmp_path):
    write_table(PLAN, tmp_path / "plan.xlsx")
    with zipfile.ZipFile(tmp_path / "plan.xlsx") as workbook:
        assert {member.date_time[0] for member in workbook.infolist()} == {1980}
        assert set(re.findall(rb"(\d{4})-\d\d-\d\dT", workbook.read("docProps/core.xml"))) == {b"2000"}


def test_validate_table_destination_invalid_path_raises_input_error(tmp_path):
    (tmp_path / "users.csv").write_text("user\na\n")
    (tmp_path / "link.csv").symlink_to(tmp_path / "users.csv")
    expected_messages = {
        "link.csv": "inputs",
        "no/plan.csv": "no directory",
        "plan.doc": "unsupported suffix",
        "": "is a directory",
    }
    for name, message in expected_messages.items():
        with pytest.raises(InputError, match=message):
            validate_table_destination(tmp_path / name, [None, PLAN, tmp_path / "users.csv"])


def test_write_table_disk_full_preserves_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_table(PLAN.head(2), tmp_path / "plan.csv")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(InputError, match="not written: No space"):
        write_table(PLAN, tmp_path / "plan.csv")
    assert [len(load_table(path, "plan")) for path in tmp_path.iterdir()] == [2]
