"""A file that is read in many blocks gives the result, or the error, of reading it in one."""

import gzip

import numpy as np
import pandas as pd
import pytest

from fewruns.data import cell_sums
from fewruns.data.io import files
from fewruns.data.tables import load_table
from fewruns.errors import FewrunsWarning, InputError
from fewruns.labelling.populations.counts import read_counts

ROW_COUNT = 600
_rng = np.random.default_rng(0)
LOG = pd.DataFrame(
    {
        "user": _rng.integers(9, size=ROW_COUNT),
        "item": [f"site {k}" for k in _rng.zipf(2, ROW_COUNT)],
        "count": _rng.integers(1, 30, ROW_COUNT),
    }
)
CSV = LOG.to_csv(index=False)
LINES = CSV.splitlines(keepends=True)


def insert_line(line, row=400):
    return "".join([*LINES[: row - 1], line, *LINES[row - 1 :]])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(files, "CHUNK_SIZE", 601)


@pytest.fixture
def write_log(tmp_path):
    def write_content(content, name="log.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_content


def assert_sums_match(counts, log):
    expected = log.pivot_table("count", "user", "item", "sum", fill_value=0)
    assert counts.users.tolist() == log["user"].unique().tolist()
    assert counts.items.tolist() == log["item"].unique().tolist()
    np.testing.assert_allclose(counts.matrix.toarray(), expected.loc[counts.users, counts.items])


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        CSV.encode("utf-16"),
        CSV.encode("utf-8-sig"),
        f"Visits in May\n\n{CSV}\nSource: our panel\n",
        insert_line(f"\n# second export\n{LINES[0]}"),
        "".join([*LINES[:300], "# one user a, site 1,5\n,,\n", *(LINES[0] + line for line in LINES[300:])]),
        LOG.to_csv(sep=";"),
        LOG.to_csv(index=False, quoting=1),
        LOG.assign(count=LOG["count"] + 0.0).to_csv(index=False, sep=";", decimal=","),
        LOG.assign(note='one\n"two"\nthree').to_csv(index=False),
        LOG.assign(note='"5 inch').to_csv(index=False, sep="\t", quoting=3),
    ],
    ids=range(13),
)
def test_read_counts_in_blocks_matches_pivot_table(write_log, content):
    assert_sums_match(read_counts(write_log(content)), LOG)


def test_read_counts_event_log_keeps_few_rows(write_log):
    path = write_log(gzip.compress(LOG[["user", "item"]].to_csv(index=False).encode()), "log.csv.gz")
    assert_sums_match(read_counts(path), LOG.assign(count=1))
    assert len(cell_sums.read_cell_sums(path, "counts", None, ["item"], ["count"]).cells) < ROW_COUNT / 2
    assert load_table(path, "counts").row_labels.tolist() == list(range(2, ROW_COUNT + 2))


def test_read_counts_long_decimals_are_summed_without_keeping_rows(write_log):
    log = LOG.assign(count=LOG["count"] * np.random.default_rng(0).random(ROW_COUNT))
    path = write_log(log.to_csv(index=False))
    assert_sums_match(read_counts(path), log)
    assert len(cell_sums.read_cell_sums(path, "counts", None, ["item"], ["count"]).cells) < ROW_COUNT / 2


def test_read_counts_late_rows_decide_id_type_and_encoding(write_log):
    counts = read_counts(write_log(f"{CSV}007,Köln,2\n".encode("cp1252")))
    last_row = pd.DataFrame({"user": ["007"], "item": "Köln", "count": 2})
    assert_sums_match(counts, pd.concat([LOG.astype({"user": str}), last_row]))


def test_read_counts_late_row_decides_decimal_mark(write_log):
    log = LOG.assign(count=[*1000 + LOG["count"][:-1], 1_234_567])
    content = log.assign(count=log["count"].map("{:,}".format).str.replace(",", ".")).to_csv(index=False)
    assert_sums_match(read_counts(write_log(content)), log)


def test_read_counts_total_row_is_dropped_and_missing_counts_are_reported(write_log):
    log = LOG.assign(count=LOG["count"].mask(LOG.index % 10 == 0))
    with pytest.warns(FewrunsWarning, match="row 602 contains totals"):
        counts = read_counts(write_log(f"{log.to_csv(index=False)}Total,,{log['count'].sum()}\n"))
    assert_sums_match(counts, log)
    assert counts.notes == ("Rows with a missing count, read as zero: 60.",)


@pytest.mark.parametrize(
    "line",
    ["1,site 1,-4", "1,site 1,many", "1,site 1,1e999", ",site 1,2", "1,#REF!,2", "1,site 1,2,3", '1,"site,2'],
)
def test_read_counts_error_in_late_block_names_its_row(write_log, line):
    with pytest.raises(InputError, match=r"log\.csv, row 400:"):
        read_counts(write_log(insert_line(f"{line}\n")))


def test_read_counts_invalid_byte_in_late_block_names_its_row(write_log):
    content = insert_line("1,caf@,2\n").replace("site", "sité").encode().replace(b"@", b"\xe9")
    with pytest.raises(InputError, match="row 400: a byte is not valid utf-8"):
        read_counts(write_log(content))
