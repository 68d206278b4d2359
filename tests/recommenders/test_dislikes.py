"""Signed scales, counts of 0 and similar items, on users and items in two groups."""

import copy

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import fewruns as fr
from fewruns.missing import NeighbourSample, RandomSample, Weighted

PERSONALISED_MODELS = {
    "weighted": fr.SVDpp(8, missing=Weighted()),
    "random": fr.SVDpp(8, missing=RandomSample()),
    "neighbour": fr.SVDpp(8, missing=NeighbourSample()),
    "ease": fr.EASE(),
    "blend": fr.Blend([fr.EASE(), fr.SVDpp(8, missing=Weighted())], [1, 1]),
}
MODELS = PERSONALISED_MODELS | {"popular": fr.MostPopular()}
USERS, ITEMS = np.indices((120, 33)).reshape(2, -1)
# Items 30 to 32 are the most rated, and always disliked. Users mostly rate the others of their own parity.
PROBABILITIES = np.where(ITEMS >= 30, 0.75, np.where(USERS % 2 == ITEMS % 2, 0.5, 0.03))
VOTES = pd.DataFrame({"user": USERS, "item": ITEMS, "rating": np.where(ITEMS >= 30, -1, 1)})[
    np.random.default_rng(0).random(len(USERS)) < PROBABILITIES
]


@pytest.mark.parametrize("name", MODELS)
def test_recommend_omits_items_that_all_raters_disliked(name):
    assert copy.copy(MODELS[name]).fit(VOTES).recommend(5, users=range(121))["item"].max() < 30


@pytest.mark.parametrize("name", PERSONALISED_MODELS)
def test_recommend_avoids_items_similar_to_own_dislikes(name):
    own_votes = pd.DataFrame({"user": 120, "item": range(10), "rating": [-1, 1] * 5})
    lists = copy.copy(MODELS[name]).fit(pd.concat([VOTES, own_votes])).recommend(5, users=[120])
    assert (lists["item"] % 2 == 1).all()


@pytest.mark.parametrize("has_study", [False, True])
def test_fit_ignores_counts_of_zero(has_study):
    counts = VOTES.assign(count=VOTES["rating"].clip(0)).drop(columns="rating")
    study = fr.Study(120, 33) if has_study else None
    scores = fr.MostPopular().fit(counts, study).predict([(0, 30), (0, 0)])["prediction"]
    assert scores.tolist() == [0, (VOTES["item"] == 0).sum() / 120]


@pytest.mark.parametrize("name", MODELS)
def test_find_similar_items_returns_same_group(name):
    model = copy.copy(MODELS[name]).fit(VOTES[VOTES["item"] < 30])
    assert (model.find_similar_items(3)["item"] % 2 == 1).all()
    assert_frame_equal(model.find_similar_items("3"), model.find_similar_items(3))


def test_find_similar_items_matches_partial_correlation():
    model = fr.EASE().fit(VOTES)
    scores = model.predict().pivot(index="user", columns="item", values="prediction")
    regressors = np.column_stack([np.ones(len(scores)), scores.mean(axis=1)])
    residuals = scores - regressors @ np.linalg.lstsq(regressors, scores)[0]
    expected = residuals.corr()[3].drop(3).nlargest(5)
    np.testing.assert_allclose(model.find_similar_items(3)["score"], expected, atol=1e-5)
