"""OrdRec: probabilities, calibration, thresholds and invalid scales."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import fewruns as fr


def generate_ordinal_ratings():
    """Draw from the model. Even users have thresholds twice as far apart as odd users."""
    rng = np.random.default_rng(0)
    users, items = np.indices((200, 100)).reshape(2, -1)[:, rng.permutation(20_000)[:15_000]]
    scores = (rng.normal(size=(200, 2))[users] * rng.normal(size=(100, 2))[items]).sum(axis=1)
    thresholds = np.where(users % 2, 0.7, 1.4)[:, None] * [-2.5, -1.5, 0, 1]
    cdf = expit(thresholds - scores[:, None])
    ratings = 1 + (rng.random((len(users), 1)) > cdf).sum(axis=1)
    return pd.DataFrame({"user": users, "item": items, "rating": ratings}), np.diff(cdf, prepend=0, append=1)


RATINGS, TRUE_PROBABILITIES = generate_ordinal_ratings()
TRAIN, TEST = RATINGS[:12_000], RATINGS[12_000:]


@pytest.fixture(scope="module")
def model():
    return fr.OrdRec(8).fit(TRAIN)


def get_probabilities(model, pairs=TEST):
    return model.predict(pairs).filter(like="probability_").to_numpy()


def compute_log_loss(probabilities):
    return -np.log(probabilities[np.arange(len(TEST)), TEST["rating"] - 1]).mean()


def test_predict_returns_distribution_whose_mean_is_the_prediction(model):
    probabilities = get_probabilities(model)
    assert (probabilities > 0).all()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    np.testing.assert_allclose(probabilities @ np.arange(1, 6), model.predict(TEST)["prediction"])


def test_log_loss_is_near_that_of_the_true_model(model):
    true_loss = compute_log_loss(TRUE_PROBABILITIES[len(TRAIN) :])
    marginal_loss = compute_log_loss(np.tile(np.bincount(TRAIN["rating"])[1:] / len(TRAIN), (len(TEST), 1)))
    assert compute_log_loss(get_probabilities(model)) - true_loss < 0.3 * (marginal_loss - true_loss)


def test_held_out_frequencies_match_probabilities(model):
    probabilities = get_probabilities(model).ravel()
    outcomes = np.eye(5)[TEST["rating"] - 1].ravel()
    bins = np.digitize(probabilities, [0.1, 0.2, 0.4, 0.6])
    standard_errors = np.sqrt(np.bincount(bins, probabilities * (1 - probabilities)))
    assert (np.abs(np.bincount(bins, outcomes - probabilities)) < 3.5 * standard_errors).all()


def test_thresholds_reflect_each_users_spread(model):
    widths = np.ptp(model.state.thresholds, axis=1)
    is_even = model.fit_result.id_index.users % 2 == 0
    assert widths[is_even].mean() > 1.4 * widths[~is_even].mean()


def test_probabilities_depend_only_on_the_order_of_levels(model):
    relabelled_model = fr.OrdRec(8).fit(
        TRAIN.assign(rating=np.array([-1, 0.5, 2, 3, 100])[TRAIN["rating"] - 1])
    )
    np.testing.assert_allclose(get_probabilities(relabelled_model), get_probabilities(model))
    assert {"probability_-1", "probability_0.5"} < set(relabelled_model.predict(TEST))


def test_unknown_ids_get_a_distribution(model):
    table = model.predict([(999, 0), (0, 999), (999, 999)])
    assert table["fallback"].all()
    probabilities = table.filter(like="probability_").to_numpy()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    np.testing.assert_allclose(probabilities @ np.arange(1, 6), table["prediction"])


@pytest.mark.parametrize("row_count", [10, 1000])
def test_fit_continuous_scale_raises_input_error(row_count):
    ratings = TRAIN[:row_count].assign(rating=np.random.default_rng(0).normal(size=row_count))
    with pytest.raises(fr.InputError, match=r"look continuous.*SVDpp\(\)"):
        fr.OrdRec().fit(ratings)


def test_cross_validate_continuous_scale_raises_only_without_other_models():
    ratings = TRAIN[:500].assign(rating=np.random.default_rng(0).normal(size=500))
    result = fr.cross_validate(ratings, [fr.OrdRec(), fr.SlopeOne()], "rmse", folds=2)
    assert result.table["rmse"].isna().tolist() == [True, False] and "not discrete" in repr(result)
    with pytest.raises(fr.InputError, match="look continuous"):
        fr.cross_validate(ratings, [fr.OrdRec()], "rmse", folds=2)


def test_fit_clicks_raises_input_error():
    with pytest.raises(fr.InputError, match=r"every response is 1.*Weighted"):
        fr.OrdRec().fit(TRAIN[["user", "item"]])


def test_fold_in_rating_outside_the_scale_raises_input_error(model):
    with pytest.raises(fr.InputError, match="rating 7 is outside OrdRec's fitted scale, 1 to 5"):
        model.fold_in(TEST[:1].assign(rating=7))
