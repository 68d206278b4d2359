"""Reading responses from tables, matrices and MovieLens files."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import fewruns as fr
from fewruns.recommenders.reading import read_responses

ROWS = [(7, 30, 4.5, 881250949), (7, 10, 1.0, 891717742), (2, 30, 3.0, 978300760)]
TABLE = pd.DataFrame(ROWS, columns=["user", "item", "rating", "timestamp"])


def read_triples(source):
    id_index, observed = read_responses(source)
    return list(
        zip(id_index.users[observed.users], id_index.items[observed.items], observed.values, strict=True)
    )


@pytest.mark.parametrize(
    ("name", "header", "separator"),
    [
        ("u.data", "", "\t"),
        ("ratings.dat", "", "::"),
        ("ratings.csv", "userId,movieId,rating,timestamp\r\n", ","),
    ],
)
def test_read_movielens_file_or_directory_returns_ratings(tmp_path, name, header, separator):
    (tmp_path / name).write_text(header + "".join(separator.join(map(str, row)) + "\n" for row in ROWS))
    assert read_triples(tmp_path / name) == read_triples(tmp_path) == [row[:3] for row in ROWS]
    assert not fr.EASE().fit(TABLE).predict(tmp_path / name)["fallback"].any()


def test_read_truncated_movielens_file_raises_input_error(tmp_path):
    (tmp_path / "u.data").write_text("7\t30\t4\t881250949\n7\t1")
    with pytest.raises(fr.InputError, match="truncated"):
        read_responses(tmp_path)


def test_read_headerless_csv_raises_input_error(tmp_path):
    (tmp_path / "headerless.csv").write_text("7,30,4\n7,10,1\n")
    with pytest.raises(fr.InputError, match="has no header"):
        read_responses(tmp_path / "headerless.csv")


def test_read_without_rating_column_returns_clicks_unless_ambiguous():
    assert read_triples(TABLE.drop(columns="rating")) == [(7, 30, 1), (7, 10, 1), (2, 30, 1)]
    with pytest.raises(fr.InputError, match='"stars"'):
        read_responses(TABLE.rename(columns={"rating": "stars"}))


def test_read_mixed_type_ids_merges_equivalent_ids():
    assert read_triples(TABLE.assign(user=[7, "7", 2])) == read_triples(TABLE)


def test_read_matrix_keeps_zeros_and_duplicates_and_drops_nan():
    assert read_triples(np.array([[0, np.nan], [np.nan, 2]])) == [(0, 0, 0), (1, 1, 2)]
    assert read_triples(np.ma.masked_equal([[0, 3]], 0)) == [(0, 1, 3)]
    duplicate_entries = sp.coo_matrix(([0.0, 2, 4], ([0, 1, 1], [0, 1, 1])))
    assert read_triples(duplicate_entries) == [(0, 0, 0), (1, 1, 2), (1, 1, 4)]
    assert read_responses(duplicate_entries)[1].to_matrix().data.tolist() == [0, 3]


def test_model_accepts_pair_lists_and_scalar_user_ids():
    model = fr.SlopeOne().fit(TABLE)
    expected = model.predict(TABLE)["prediction"]
    assert model.predict([row[:2] for row in ROWS])["prediction"].equals(expected)
    assert model.recommend(users="2")["item"].tolist() == model.recommend(users=2)["item"].tolist() == [10]


def test_read_invalid_input_names_the_cause():
    study = fr.Study([2, 7], [10, 30])
    with pytest.raises(fr.InputError, match=r"shape \(2, 3\), but study has shape \(2, 2\)"):
        read_responses(np.ones((2, 3)), study)
    with pytest.raises(fr.InputError, match=r"\(0, 1\) is infinite"):
        read_responses(np.array([[1, np.inf]]))
    with pytest.raises(fr.InputError, match="too large"):
        read_responses(np.array([[1, -1e200]]))
    with pytest.raises(fr.InputError, match="row 2: user 3 is not in"):
        read_responses(TABLE.assign(user=[7, 7, 3]), study)
    with pytest.raises(fr.InputError, match="candidates has only unknown ids"):
        fr.EASE().fit(TABLE).recommend(candidates=["film 10"])


def test_read_zero_counts_drops_entries_unless_study_is_given():
    counts = pd.DataFrame({"user": [1, 1, 2], "item": ["a", "b", "b"], "count": [2, 0, 1]})
    assert read_triples(counts) == [(1, "a", 2), (2, "b", 1)]
    assert read_responses(counts, fr.Study([1, 2], ["a", "b"]))[1].values.tolist() == [2, 0, 1]
