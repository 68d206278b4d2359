"""The contract suite that every recommender passes."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from pandas.testing import assert_frame_equal

import fewruns as fr
from fewruns.missing import NeighbourSample, RandomSample, Weighted

MODELS = {
    "mixed": fr.MixedModel(rank=2),
    "prime": fr.PRIME(nuclear=2.0, lasso=0.1),
    "svdpp": fr.SVDpp(8),
    "weighted": fr.SVDpp(8, missing=Weighted()),
    "random": fr.SVDpp(8, missing=RandomSample()),
    "neighbour": fr.SVDpp(8, missing=NeighbourSample()),
    "ordrec": fr.OrdRec(8),
    "ease": fr.EASE(),
    "popular": fr.MostPopular(),
    "user-cf": fr.UserCF(),
    "slope-one": fr.SlopeOne(),
    "blend": fr.Blend([fr.EASE(), fr.SVDpp(4)], [2, 1]),
}
USER_COUNT, ITEM_COUNT = 24, 14
INTEGER_ID_RATINGS = fr.generate_ratings(USER_COUNT, ITEM_COUNT, 150, seed=3)
RATINGS = INTEGER_ID_RATINGS.assign(item="film " + INTEGER_ID_RATINGS["item"].astype(str))
TASKS = pd.DataFrame(
    {"task": [f"film {i}" for i in range(ITEM_COUNT)], "genre": ["a", "b"] * (ITEM_COUNT // 2)}
)
UNAVAILABLE_PAIRS = pd.DataFrame(
    {"user": [USER_COUNT, USER_COUNT], "task": ["film 0", "film 1"], "available": False}
)

pytestmark = pytest.mark.filterwarnings("ignore::fewruns.ConvergenceWarning")


@pytest.fixture(scope="module", params=MODELS)
def model_factory(request):
    return lambda: copy.copy(MODELS[request.param])


@pytest.fixture(scope="module")
def model(model_factory):
    return model_factory().fit(RATINGS)


@pytest.fixture(scope="module")
def study_model(model_factory):
    """A model fitted to a study with one additional user, who has no responses."""
    study = fr.Study(pd.DataFrame({"user": range(USER_COUNT + 1)}), TASKS, UNAVAILABLE_PAIRS)
    return model_factory().fit(RATINGS.rename(columns={"item": "task", "rating": "response"}), study)


def get_cells(table):
    return set(zip(table.iloc[:, 0], table.iloc[:, 1], strict=True))


def test_recommend_before_fit_raises_input_error(model_factory):
    assert "not fitted" in repr(model_factory())
    with pytest.raises(fr.InputError, match="has not been fitted"):
        model_factory().recommend()


def test_predict_without_pairs_returns_every_cell_with_input_dtypes(model):
    table = model.predict()
    assert list(table.columns[:3]) == ["user", "item", "prediction"]
    assert len(get_cells(table)) == len(table) == USER_COUNT * ITEM_COUNT
    assert table.dtypes.iloc[:2].equals(RATINGS.dtypes.iloc[:2])
    assert np.isfinite(table["prediction"]).all() and table["prediction"].nunique() > 1


def test_predict_with_pairs_preserves_order_index_and_columns(model):
    all_predictions = model.predict()
    pairs = (
        all_predictions[["user", "item"]].sample(40, replace=True, random_state=0).assign(note="extra column")
    )
    table = model.predict(pairs)
    assert_frame_equal(table[pairs.columns], pairs)
    np.testing.assert_allclose(table["prediction"], all_predictions["prediction"][pairs.index], atol=1e-5)
    assert not table["fallback"].any()
    assert model.predict(pairs[:0]).empty


def test_predict_adds_scale_column_only_for_ranking_scores(model):
    table = model.predict()
    if model.state.is_ranking_only:
        assert (table["scale"] == "ranking score").all() and "not predicted ratings" in repr(model)
    else:
        assert "scale" not in table and abs(table["prediction"].mean() - RATINGS["rating"].mean()) < 0.5


@pytest.mark.parametrize("lowest", [False, True])
def test_recommend_returns_top_unseen_predictions(model, lowest):
    lists = model.recommend(3, lowest=lowest)
    assert list(lists.columns) == ["user", "item", "rank", "score"]
    assert not get_cells(lists) & get_cells(RATINGS)
    predictions = model.predict().set_index(["user", "item"])["prediction"]
    unseen = predictions.drop(list(get_cells(RATINGS)))
    for user, rows in lists.groupby("user"):
        expected = unseen[user].sort_values(ascending=lowest)[:3]
        np.testing.assert_allclose(unseen[user][rows["item"]], expected, atol=1e-5)
        assert rows["rank"].tolist() == list(range(1, len(expected) + 1))
        assert (rows["score"] * (1 if lowest else -1)).is_monotonic_increasing


def test_recommend_with_candidates_or_exclude_filters_lists(model):
    full_lists = model.recommend(100)
    assert len(full_lists) == USER_COUNT * ITEM_COUNT - len(RATINGS)
    subset, films = full_lists[::3], ["film 1", "film 2", "unknown film"]
    assert get_cells(model.recommend(100, candidates=subset)) == get_cells(subset)
    assert get_cells(model.recommend(100, exclude=subset)) == get_cells(full_lists) - get_cells(subset)
    assert set(model.recommend(100, candidates=films, exclude=["film 2"])["item"]) == {"film 1"}
    assert len(model.recommend(100, include_seen=True)) == USER_COUNT * ITEM_COUNT


def test_unknown_ids_return_baseline_with_fallback_flag(model):
    table = model.predict(pd.DataFrame({"user": [0, 99, 0, 99], "item": ["film 1", "film 1", "new", "new"]}))
    assert table["fallback"].tolist() == [False, True, True, True]
    assert np.isfinite(table["prediction"]).all()
    lists = model.recommend(2, users=[99, 0])
    assert lists["user"].tolist() == [99, 99, 0, 0]
    assert lists["fallback"].tolist() == [True, True, False, False]


def test_predict_with_other_id_dtypes_returns_same_predictions(model):
    expected = model.predict(RATINGS)["prediction"]
    for dtype in (str, float, "category"):
        assert model.predict(RATINGS.astype({"user": dtype}))["prediction"].equals(expected)


@pytest.mark.filterwarnings("ignore:.*does not use the study's covariates")
def test_predict_with_study_accepts_only_study_ids(study_model):
    table = study_model.predict()
    assert table["task"][:ITEM_COUNT].tolist() == TASKS["task"].tolist()
    assert len(table) == (USER_COUNT + 1) * ITEM_COUNT and np.isfinite(table["prediction"]).all()
    with pytest.raises(fr.InputError, match=r'"Film 1" is not in .* Did you mean "film 1"'):
        study_model.predict(pd.DataFrame({"user": [0], "task": ["Film 1"]}))


def test_recommend_by_group_excludes_unavailable_cells(study_model):
    full_lists = study_model.recommend(100).merge(TASKS)
    assert not get_cells(full_lists) & get_cells(UNAVAILABLE_PAIRS)
    top_items = study_model.recommend(1, by="genre")
    assert get_cells(top_items) == get_cells(full_lists.groupby(["user", "genre"]).head(1))
    assert_frame_equal(study_model.recommend(1, by=TASKS.set_index("task")["genre"]), top_items)


def test_fit_from_file_or_sparse_matrix_matches_dataframe(model_factory, model, tmp_path):
    missing_row = pd.DataFrame({"user": [0], "item": ["film 0"], "rating": [np.nan]})
    renamed_table = pd.concat([RATINGS, missing_row]).rename(columns={"user": "Who", "rating": "Stars"})
    renamed_table.to_csv(tmp_path / "ratings.csv", index=False)
    file_model = model_factory().fit(tmp_path / "ratings.csv", columns={"user": "Who", "rating": "Stars"})
    assert_frame_equal(file_model.predict(), model.predict())

    users, items = (pd.factorize(RATINGS[name])[0] for name in ("user", "item"))
    matrix_model = model_factory().fit(sp.coo_array((RATINGS["rating"], (users, items))))
    assert matrix_model.predict()["prediction"].equals(model.predict()["prediction"])


def test_save_and_pickle_round_trips_preserve_outputs(study_model, tmp_path):
    study_model.save(tmp_path / "model")
    for restored_model in (fr.Recommender.load(tmp_path / "model"), pickle.loads(pickle.dumps(study_model))):
        assert type(restored_model) is type(study_model) and repr(restored_model) == repr(study_model)
        assert_frame_equal(restored_model.predict(), study_model.predict())
        assert_frame_equal(restored_model.recommend(2, by="genre"), study_model.recommend(2, by="genre"))


@pytest.mark.parametrize(
    "ratings",
    [
        RATINGS.assign(rating=3.0),
        RATINGS.assign(rating=0),
        RATINGS[:1].assign(rating=2),
        pd.concat([RATINGS] * 2),
    ],
    ids=["constant", "zero", "single", "repeated"],
)
def test_fit_degenerate_responses_returns_finite_predictions(model_factory, ratings):
    model = model_factory().fit(ratings)
    predictions = model.predict()["prediction"]
    assert np.isfinite(predictions).all()
    if not model.state.is_ranking_only:
        assert predictions.mean() == pytest.approx(ratings["rating"].mean(), abs=0.5)


def test_find_similar_items_ranks_every_other_item(model):
    table = model.find_similar_items("film 1", n=100)
    assert list(table.columns) == ["item", "rank", "score"]
    assert set(table["item"]) == set(TASKS["task"]) - {"film 1"}
    assert table["rank"].tolist() == list(range(1, ITEM_COUNT))
    assert table["score"].is_monotonic_decreasing and table["score"].abs().max() <= 1
    assert_frame_equal(model.find_similar_items("film 1"), table[:5])
    with pytest.raises(fr.InputError, match='Did you mean "film 1"'):
        model.find_similar_items("Film 1")


def test_fit_with_uninformative_times_returns_same_predictions(model_factory, model):
    times = np.where(RATINGS.index % 3, RATINGS.index, np.nan)
    assert_frame_equal(model_factory().fit(RATINGS.assign(timestamp=times)).predict(), model.predict())


def test_fit_without_responses_raises_input_error(model_factory):
    for responses in (RATINGS[:0], RATINGS.assign(rating=np.nan), np.full((3, 3), np.nan)):
        with pytest.raises(fr.InputError, match="no responses"):
            model_factory().fit(responses)
