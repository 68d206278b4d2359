"""Reading of cells from long and wide tables."""

import numpy as np
import pandas as pd
import pytest

from fewruns.data.cells import read_cells, read_waves
from fewruns.errors import InputError

EXPECTED_ENTRIES = {("a", 10, 1.0), ("a", 20, 2.5), ("b", 20, 4.0)}
WIDE_FRAME = pd.DataFrame({10: [1, np.nan], 20: [2.5, 4]}, index=["a", "b"])


def collect_entries(cells):
    return set(zip(cells.users[cells.user_codes], cells.items[cells.item_codes], cells.values, strict=True))


@pytest.mark.filterwarnings("ignore:.*contains totals")
@pytest.mark.parametrize(
    "text",
    [
        "user,10,20,All\na,1,2.5,3.5\nb,,4,4\nAll,1,6.5,7.5\n",
        "user,task,response\na,10,1\nb,10,\na,20,2.5\nb,20,4\n",
        "Rating;order;Item ID;userId\n1;1;10;a\n2,5;2;20;a\n4;1;20;b\n",
        "user,10,20\na,1,2.5\nb,,4\n",
        ",user,10,20\n1,a,1,2.5\n2,b,,4\n",
        ",10,20\na,1,2.5\nb,NA,4\n",
        "user,10,20,Total,Notes\na,1,2.5,3.5,tired\nb,,4,4,\nTotal,1,6.5,7.5,\n",
    ],
)
def test_read_cells_long_or_wide_file_returns_same_entries(tmp_path, text):
    (tmp_path / "responses.csv").write_text(text)
    assert collect_entries(read_cells(tmp_path / "responses.csv", "responses")) == EXPECTED_ENTRIES


@pytest.mark.parametrize(
    "frame",
    [
        WIDE_FRAME,
        WIDE_FRAME.rename_axis("subject"),
        pd.concat({"response": WIDE_FRAME}, axis="columns"),
        WIDE_FRAME.rename_axis("user").reset_index(),
        WIDE_FRAME.rename_axis(index="user", columns="item").stack().to_frame("count"),
        pd.DataFrame(sorted(EXPECTED_ENTRIES), columns=["user", "task", "rating"]).astype(
            {"user": "category"}
        ),
    ],
)
def test_read_cells_long_or_wide_frame_returns_same_entries(frame):
    assert collect_entries(read_cells(frame, "responses")) == EXPECTED_ENTRIES


def test_read_waves_different_formats_returns_concatenated_entries(tmp_path):
    (tmp_path / "first.csv").write_text("Who;task;response\na;10;1\nb;10;\na;20;2,500\n")
    (tmp_path / "second.csv").write_text("who,20\nb,4.000\n")
    columns = {"user": "who"}
    table = read_waves([tmp_path / "first.csv", tmp_path / "second.csv"], columns)
    cells = read_cells(table, "responses", columns)
    assert collect_entries(cells) == EXPECTED_ENTRIES
    assert cells.describe_entry(1).endswith("row 4 of first.csv")


def test_describe_entry_after_missing_values_returns_file_row_number(tmp_path):
    (tmp_path / "r.csv").write_text("user,task,response\na,x,\nb,x,1\n\nc,x,\nd,x,\ne,y,2\n")
    cells = read_cells(tmp_path / "r.csv", "responses")
    assert [cells.describe_entry(0), cells.describe_entry(1)] == ["r.csv, row 3", "r.csv, row 7"]
    assert cells.describe_item(1) == "r.csv, row 7"


def test_read_cells_event_log_returns_item_role_and_no_values():
    event_log = pd.DataFrame({"user": [1, 1], "site": ["x", "x"], "timestamp": [5, 6]})
    cells = read_cells(event_log, "counts", {"item": "site"})
    assert (cells.values, cells.item_role, len(cells)) == (None, "item", 2)
    assert read_cells(event_log.assign(score=1), "counts", {"item": "site", "count": ""}).values is None


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["user", "film", "rating"], 'no column "task" or "item"'),
        (["who", "film", "grade"], 'no column "user"'),
        (["user", "film", "grade"], "is repeated, so the table is not in wide form"),
        (["user", "item", "stars"], "--column response=stars"),
        (["user", "item", "enjoyment"], "--column response=enjoyment"),
    ],
)
def test_read_cells_unmapped_column_names_raises_input_error(names, message):
    with pytest.raises(InputError, match=message):
        read_cells(pd.DataFrame([[1, 10, 5], [1, 20, 3]] * 20, columns=names), "ratings")


@pytest.mark.parametrize(
    ("columns", "message"), [({"ratng": "x"}, '"rating"'), ({"x": "rating"}, "rating=x"), (["x"], "must map")]
)
def test_read_cells_invalid_column_mapping_raises_input_error(columns, message):
    with pytest.raises(InputError, match=message):
        read_cells(WIDE_FRAME, "ratings", columns)


@pytest.mark.parametrize(
    ("responses", "expected"),
    [
        (["correct", "Incorrect", "y"], [1, 0, 1]),
        (pd.Categorical(["yes", "no", "no"], ["no", "yes"], ordered=True), [1, 0, 0]),
        (["4 - Agree", "Disagree (2)", "3"], [4, 2, 3]),
        (pd.Categorical(["Agree", "None", "Agree"], ["None", "Neutral", "Agree"], ordered=True), [3, 1, 3]),
    ],
)
def test_read_cells_text_responses_returns_their_codes(responses, expected):
    frame = pd.DataFrame({"user": [1, 2, 3], "task": "a", "response": responses})
    assert read_cells(frame, "responses").values.tolist() == expected


def test_read_cells_responses_equal_to_task_ids_keeps_first_row(tmp_path):
    (tmp_path / "wide.csv").write_text("user,1,2\n-,-,-\na,1,2\n")
    assert collect_entries(read_cells(tmp_path / "wide.csv", "responses")) == {("a", 1, 1), ("a", 2, 2)}


def test_read_cells_item_id_column_suggests_only_that_column():
    frame = pd.DataFrame({"user": [1, 1], "book_id": [7, 8], "stars": [4, 5]})
    with pytest.raises(InputError, match="--column item=book_id"):
        read_cells(frame, "ratings")
    with pytest.raises(InputError, match="--column task=NAME"):
        read_cells(frame.rename(columns={"book_id": "book"}), "ratings")


def test_read_cells_mapped_column_absent_uses_default_name_unless_misspelt():
    frame = pd.DataFrame({"user": [1], "item": ["a"], "rating": [2], "score": [5]})
    assert read_cells(frame, "ratings", {"item": "Input.site"}).items.tolist() == ["a"]
    with pytest.raises(InputError, match="--column response=score"):
        read_cells(frame, "ratings", {"rating": "scores"})
