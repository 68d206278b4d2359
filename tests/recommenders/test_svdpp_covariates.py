"""Covariates and fold-in for the models on the SVD++ score."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from pandas.testing import assert_frame_equal

import fewruns as fr
from fewruns.errors import FewrunsWarning
from fewruns.missing import NeighbourSample, RandomSample, Weighted
from fewruns.recommenders.models.svdpp.fold_in import RowLoss
from fewruns.recommenders.models.svdpp.regression import fit_coefficients

USER_COUNT, ITEM_COUNT = 200, 120
USERS = pd.DataFrame({"user": range(USER_COUNT), "taste": list("abcd") * (USER_COUNT // 4)})
TASKS = pd.DataFrame({"task": range(ITEM_COUNT), "genre": list("abcd") * (ITEM_COUNT // 4)})
STUDY = fr.Study(USERS, TASKS)
MODELS = [
    fr.SVDpp(8),
    fr.OrdRec(8),
    *(
        fr.SVDpp(8, missing=scheme)
        for scheme in (Weighted(), RandomSample(), NeighbourSample(), Weighted.paper())
    ),
]
parametrize_models = pytest.mark.parametrize("model", MODELS, ids=lambda model: model.label)


def generate_genre_ratings():
    """Users rate their own genre more often, and two levels higher."""
    rng = np.random.default_rng(0)
    users, items = np.indices((USER_COUNT, ITEM_COUNT)).reshape(2, -1)
    is_match = users % 4 == items % 4
    ratings = np.clip(np.round(2.3 + 2 * is_match + rng.normal(0, 0.6, len(users))), 1, 5)
    table = pd.DataFrame({"user": users, "item": items, "rating": ratings})
    return table[rng.random(len(users)) < np.where(is_match, 0.6, 0.1)].sample(frac=1, random_state=0)


RATINGS = generate_genre_ratings()
TRAIN = RATINGS.query("user < 180 and item < 100")


def compute_match_rate(lists):
    return np.mean(lists["user"] % 4 == lists["item"] % 4)


def compute_rmse(model, ratings):
    return np.sqrt(np.mean((model.predict(ratings)["prediction"] - ratings["rating"]) ** 2))


@parametrize_models
def test_fit_with_covariates_ranks_unrated_users_and_items(model, recwarn):
    model = replace(model).fit(TRAIN, STUDY)
    assert compute_match_rate(model.recommend(3, users=range(180), candidates=range(100, 120))) > 0.95
    assert compute_match_rate(model.recommend(3, users=range(180, 200))) > 0.95
    assert (model.recommend(15)["item"] >= 100).any()
    assert not recwarn
    if not model.state.is_ranking_only:
        # The noise, after rounding, has a standard deviation of 0.65.
        assert compute_rmse(model, RATINGS.query("user >= 180 or item >= 100")) < 0.72


@parametrize_models
def test_fit_with_unrelated_covariates_matches_fit_without(model):
    rng = np.random.default_rng(0)
    users, tasks = (
        pd.DataFrame(rng.normal(size=(count, 12))).add_prefix(f"{name}_x").assign(**{name: range(count)})
        for name, count in (("user", USER_COUNT), ("task", ITEM_COUNT))
    )
    actual, expected = (
        replace(model).fit(TRAIN, study).predict()
        for study in (fr.Study(users, tasks), fr.Study(*STUDY.shape))
    )
    assert_frame_equal(actual, expected, atol=1e-5)


@pytest.mark.parametrize("model", [MODELS[0], MODELS[2]], ids=["ratings", "weighted"])
def test_extend_after_loading_matches_fit_to_extended_study(model, tmp_path):
    study = fr.Study(USERS[:180], TASKS[:100])
    replace(model).fit(TRAIN, study).save(tmp_path / "model.npz")
    extended_model = fr.Recommender.load(tmp_path / "model.npz").extend(study.extend(USERS, TASKS))
    assert_frame_equal(extended_model.predict(), replace(model).fit(TRAIN, STUDY).predict(), atol=1e-5)


def test_fit_clicks_with_covariates_ranks_unrated_items():
    model = fr.SVDpp(8).fit(TRAIN[["user", "item"]], STUDY)
    assert compute_match_rate(model.recommend(3, candidates=range(100, 120))) > 0.95


def test_fit_with_pair_covariates_warns():
    pairs = RATINGS.set_axis(["user", "task", "position"], axis=1)
    with pytest.warns(FewrunsWarning, match=r"does not use the study's covariates \(position"):
        fr.SVDpp(2).fit(TRAIN, fr.Study(USERS, TASKS, pairs))


def test_fit_coefficients_recovers_relevant_columns_and_shrinks_the_rest():
    rng = np.random.default_rng(0)
    covariates, expected = rng.normal(size=(300, 40)), np.zeros((40, 3))
    expected[:2] = [[1, -1, 0.5], [0.5, 1, -1]]
    responses = covariates @ expected + rng.normal(size=(300, 3))
    covariates -= covariates.mean(axis=0)
    least_squares_error = np.linalg.norm(np.linalg.lstsq(covariates, responses)[0] - expected)
    assert (
        np.linalg.norm(fit_coefficients(covariates, responses, np.ones(300)) - expected)
        < least_squares_error / 2
    )


@pytest.mark.parametrize("missing_weight", [0, 0.3])
def test_add_targets_in_two_batches_matches_dense_ridge_regression(missing_weight):
    rng = np.random.default_rng(0)
    fixed, targets = rng.normal(size=(12, 4)), np.append(rng.normal(size=7), np.zeros(5))
    loss, vectors = RowLoss(fixed, missing_weight, np.full(3, 0.5), -1), np.array([[0.0, 0, 0, 1]])
    is_first = np.arange(12) < 4
    loss.add_targets(vectors, sp.csr_array([targets * is_first]), sp.csr_array((1, 12), dtype=bool))
    loss.add_targets(vectors, sp.csr_array([targets * ~is_first]), sp.csr_array([is_first]))
    weighted = np.where(targets != 0, 1, missing_weight) * fixed[:, :3].T
    expected = np.linalg.solve(weighted @ fixed[:, :3] + 0.5 * np.eye(3), weighted @ (targets - fixed[:, 3]))
    np.testing.assert_allclose(vectors[0], [*expected, 1])


@parametrize_models
def test_fold_in_new_users_and_items_ranks_them_by_their_ratings(model):
    model = replace(model).fit(TRAIN).fold_in(RATINGS.drop(TRAIN.index))
    assert compute_match_rate(model.recommend(2, candidates=range(100, 120), include_seen=True)) > 0.9
    assert compute_match_rate(model.recommend(2, users=range(180, 200))) > 0.9
    assert model.recommend(ITEM_COUNT).merge(RATINGS).empty


@pytest.mark.parametrize("model", MODELS[:4], ids=lambda model: model.label)
def test_fold_in_further_ratings_changes_only_those_users(model):
    is_late = (TRAIN["user"] < 40) & (TRAIN.groupby("user").cumcount() > 0)
    model = replace(model).fit(TRAIN[~is_late])
    updated_model = model.fold_in(TRAIN[is_late])
    before, after = (
        compute_match_rate(variant.recommend(2, users=range(40))) for variant in (model, updated_model)
    )
    assert after > max(before, 0.9)
    assert_frame_equal(updated_model.recommend(users=range(40, 180)), model.recommend(users=range(40, 180)))


def test_fold_in_item_in_two_batches_matches_one_batch():
    model, ratings = fr.SVDpp(8).fit(TRAIN), RATINGS.query("user < 180 and item == 100")
    pairs = [(user, 100) for user in range(180)]
    actual, expected = (
        variant.predict(pairs)["prediction"]
        for variant in (model.fold_in(ratings[:2]).fold_in(ratings[2:]), model.fold_in(ratings))
    )
    assert np.std(actual - expected) < 0.1 * expected.std()


def test_fold_in_with_extended_study_combines_covariates_and_ratings():
    study = fr.Study(USERS, TASKS[:100])
    model, ratings = fr.SVDpp(8).fit(TRAIN, study), RATINGS.query("item == 100")[:1]
    with pytest.raises(fr.InputError, match=r"task .*100.* not in the study.*study.extend\(tasks="):
        model.fold_in(ratings)
    low, high = (model.fold_in(ratings.assign(rating=rating), study.extend(tasks=TASKS)) for rating in (1, 5))
    assert low.predict(ratings)["prediction"].item() < high.predict(ratings)["prediction"].item()
    assert compute_rmse(model.fold_in(ratings, study.extend(tasks=TASKS)), RATINGS.query("item == 100")) < 0.8


def test_fold_in_blend_takes_new_items_only_if_every_model_does():
    ratings = RATINGS.query("user == 190")
    for other_model, item_count in ((fr.OrdRec(2), 100 + (ratings["item"] >= 100).sum()), (fr.EASE(), 100)):
        blend = fr.Blend([fr.SVDpp(2), other_model], [1, 1]).fit(TRAIN).fold_in(ratings)
        assert blend.predict()["item"].nunique() == item_count


def test_fold_in_only_unknown_ids_raises_input_error():
    with pytest.raises(fr.InputError, match="no user and no item that is in the model"):
        fr.SVDpp(2).fit(TRAIN).fold_in(pd.DataFrame({"user": ["u1"], "item": ["i1"], "rating": [3]}))
