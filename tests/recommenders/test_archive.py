"""What saves, loads; and a corrupt archive never loads as different content."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import fewruns as fr
from fewruns.recommenders.serialization import read_archive, write_archive


@pytest.mark.parametrize(
    ("ids", "dtype"),
    [
        (["a", "b"], pd.ArrowDtype(pa.dictionary(pa.int32(), pa.string()))),
        ([3, 5], pd.ArrowDtype(pa.dictionary(pa.int8(), pa.int64()))),
        (["a", "b"], pd.ArrowDtype(pa.large_string())),
        ([datetime.date(2025, 1, 1), datetime.date(2025, 1, 2)], pd.ArrowDtype(pa.date32())),
        (["a", "b"], "category"),
    ],
    ids=str,
)
def test_saved_model_loads_from_home_directory(tmp_path, monkeypatch, ids, dtype):
    monkeypatch.setenv("HOME", str(tmp_path))
    column = pd.Series(ids, dtype=dtype)
    ratings = pd.DataFrame({"user": column, "item": column, "rating": [1.0, 4.0]})
    model = fr.SlopeOne().fit(ratings)
    model.save("~/m.npz")
    loaded = fr.Recommender.load("~/m.npz")
    pd.testing.assert_frame_equal(loaded.recommend(1).astype(str), model.recommend(1).astype(str))


def test_any_flipped_bit_raises_input_error_or_changes_nothing(tmp_path):
    # The array exceeds zipfile's read-ahead, so a shape that shrinks leaves its checksum unread.
    path, values = tmp_path / "m.npz", np.arange(3000.0)
    write_archive([values, "text"], path)
    content = path.read_bytes()
    data_start = content.index(values.tobytes())
    offsets = [*range(data_start + 2), *range(data_start + values.nbytes - 2, len(content))]
    error_count = 0
    for offset in offsets:
        for bit in range(8):
            path.write_bytes(content[:offset] + bytes([content[offset] ^ 1 << bit]) + content[offset + 1 :])
            try:
                loaded_values, text = read_archive(path)
            except fr.InputError:
                error_count += 1
            else:
                assert np.array_equal(loaded_values, values) and text == "text", (offset, bit)
    assert error_count > 4 * len(offsets)
