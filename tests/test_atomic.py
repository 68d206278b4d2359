"""The output guard: what is replaced, what is backed up, and what a failure leaves."""

import errno
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fewruns.atomic import write_atomically, write_together
from fewruns.errors import BackupWarning, InputError

pytestmark = pytest.mark.filterwarnings("ignore::fewruns.errors.BackupWarning")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_text(text, kind=None):
    with write_atomically("a.csv", kind) as path:
        path.write_text(text)


def write_pair(*texts):
    with write_together(["a.csv", "a.json"]) as paths:
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)


def read_files():
    return {path.name: path.read_text() for path in Path().iterdir()}


@pytest.mark.parametrize(
    ("old_kind", "new_kind", "is_edited", "expected_backup"),
    [
        ("report", "report", False, None),
        ("report", "report", True, "edited"),
        ("report", "model", False, "old"),
        ("report", None, False, "old"),
        (None, "report", False, "old"),
        (None, None, False, "old"),
    ],
)
def test_only_an_unmodified_output_of_the_same_kind_is_replaced(
    old_kind, new_kind, is_edited, expected_backup
):
    write_text("old", old_kind)
    if is_edited:
        Path("a.csv").write_text("edited")
    write_text("new", new_kind)
    assert read_files() == {"a.csv": "new"} | ({"backup-1.a.csv": expected_backup} if expected_backup else {})


def test_warning_names_the_backup_and_the_caller(tmp_path):
    write_text("old")
    with pytest.warns(BackupWarning) as records:
        write_text("new")
    assert str(tmp_path / "backup-1.a.csv") in str(records[0].message)
    assert records[0].filename == __file__


def test_identical_or_empty_file_needs_no_backup():
    Path("a.csv").touch()
    with warnings.catch_warnings(action="error"):
        write_text("same")
        write_text("same")
    assert read_files() == {"a.csv": "same"}


def test_each_content_is_backed_up_once_and_no_backup_is_overwritten():
    Path("backup-1.a.csv").write_text("unrelated")
    for text in "ABABC":
        write_text(text)
    assert read_files() == {
        "a.csv": "C",
        "backup-1.a.csv": "unrelated",
        "backup-2.a.csv": "A",
        "backup-3.a.csv": "B",
    }


def test_backup_and_replacement_keep_the_permissions():
    write_text("old")
    Path("a.csv").chmod(0o640)
    write_text("new")
    assert [path.stat().st_mode & 0o777 for path in Path().iterdir()] == [0o640, 0o640]


def test_unwritable_state_directory_costs_only_a_backup(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", __file__)
    write_text("old", "report")
    write_text("new", "report")
    assert read_files() == {"a.csv": "new", "backup-1.a.csv": "old"}


def test_concurrent_writes_lose_no_content():
    texts = list(map(str, range(12)))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_text, texts))
    assert sorted(read_files().values()) == sorted(texts)


def test_files_written_together_are_backed_up_together():
    write_pair("sheet", "sample")
    write_pair("other sheet", "sample")
    assert read_files() == {
        "a.csv": "other sheet",
        "a.json": "sample",
        "backup-1.a.csv": "sheet",
        "backup-1.a.json": "sample",
    }


@pytest.mark.parametrize("has_previous_files", [False, True])
@pytest.mark.parametrize(("error", "expected_error"), [(OSError, InputError), (KeyboardInterrupt,) * 2])
def test_failure_on_the_second_file_restores_the_first(
    monkeypatch, has_previous_files, error, expected_error
):
    if has_previous_files:
        write_pair("sheet", "sample")
    expected_files, replace_file = read_files(), Path.replace

    def fail_for_json(source, target):
        if target.suffix == ".json":
            raise error
        return replace_file(source, target)

    monkeypatch.setattr(Path, "replace", fail_for_json)
    with pytest.raises(expected_error):
        write_pair("new sheet", "new sample")
    assert read_files() == expected_files


def test_failed_backup_leaves_the_file_unchanged(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left")

    write_text("old")
    monkeypatch.setattr(shutil, "copy2", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        write_text("new")
    assert read_files() == {"a.csv": "old"}
