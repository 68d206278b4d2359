"""Tests of the response families: their selection, their scales and their mathematics."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, ndtr

import fewruns as fr
from fewruns.recommenders.models.mixed.families import selection
from fewruns.recommenders.models.mixed.families.base import LatentCells
from fewruns.recommenders.models.mixed.families.bounded import Bounded
from fewruns.recommenders.models.mixed.families.counts import Counts
from fewruns.recommenders.models.mixed.families.ordinal import Binary, Ordinal
from fewruns.recommenders.models.mixed.families.scale import ResponseScale
from fewruns.recommenders.models.mixed.families.transformed import ResponseTransform
from fewruns.recommenders.models.mixed.latent import (
    sample_cutpoints,
    sample_polya_gamma,
    sample_truncated_normal,
)

USERS = pd.DataFrame({"user": range(48), "group": ["a", "b"] * 24})
STUDY = fr.Study(USERS, pd.DataFrame({"task": range(12)}))
IS_GROUP_B = (USERS["group"] == "b").to_numpy()
LIMITS = {
    "gaussian": (-np.inf, np.inf),
    "binary": (1e-7, 1 - 1e-7),
    "ordinal": (1, 5),
    "bounded": (0, 100),
    "positive": (1e-9, np.inf),
    "counts": (0, np.inf),
    "zero-inflated": (0, np.inf),
}


def simulate_responses(family):
    """Return a complete 48 × 12 table in which group b has higher responses."""
    rng = np.random.default_rng(0)
    predictors = rng.normal(0, 0.5, (48, 1)) + rng.normal(0, 0.3, 12) + IS_GROUP_B[:, None] - 0.5
    values = predictors + rng.normal(0, 0.6, predictors.shape)
    return {
        "gaussian": values,
        "binary": 1.0 * (values > 0),
        "ordinal": 1.0 + np.digitize(values, [-1, -0.3, 0.4, 1.2]),
        "bounded": np.round(100 * expit(2.5 + 2 * values)),
        "positive": np.exp(values),
        "counts": 1.0 * rng.poisson(np.exp(1 + predictors)),
        "zero-inflated": (rng.random(values.shape) < ndtr(predictors - 0.5)) * np.exp(2 + values),
    }[family]


def fit_quickly(responses, study=None, **settings):
    return fr.MixedModel(regularise=False, draw_count=80, **settings).fit(responses, study)


def build_table(responses):
    return pd.DataFrame(
        {"user": np.arange(len(responses)) // 2, "task": np.arange(len(responses)) % 2, "response": responses}
    )


@pytest.mark.parametrize("family", LIMITS)
def test_fit_selects_family_and_predicts_within_scale(family, tmp_path):
    responses = simulate_responses(family)
    is_run = np.random.default_rng(1).random(responses.shape) < 0.6
    model = fit_quickly(np.where(is_run, responses, np.nan), STUDY)
    table = model.predict()
    assert model.family_name == family and f" {family} (" in repr(model)
    lower, prediction, upper = (
        table[name].to_numpy().reshape(48, 12) for name in ("lower", "prediction", "upper")
    )
    assert LIMITS[family][0] <= lower.min() and upper.max() <= LIMITS[family][1]
    assert (lower <= prediction).all() and (prediction <= upper).all()
    if family == "binary":
        assert np.median(upper - lower) < 0.7
    else:
        # About 230 cells, so a coverage of 0.95 has a standard error of 0.014.
        assert ((lower <= responses) & (responses <= upper))[~is_run].mean() > 0.91
    for group in (IS_GROUP_B, ~IS_GROUP_B):
        assert prediction[group].mean() == pytest.approx(responses[group].mean(), abs=0.15 * responses.std())
    difference = responses[IS_GROUP_B].mean() - responses[~IS_GROUP_B].mean()
    assert model.coefficients["estimate"]["group[T.b]"] == pytest.approx(difference, rel=0.25)

    posterior, users, tasks = model.posterior, np.arange(48), np.arange(12)
    population_means = posterior.marginalise_effects(users=True).compute_grid(users, tasks).means
    new_users = posterior.resample_effects(users=True).compute_grid(users, tasks)
    new_responses = new_users.sample_responses(np.random.default_rng(2))
    assert new_responses.mean() == pytest.approx(population_means.mean(), abs=0.05 * responses.std())
    linearisation = posterior.linearise()
    assert linearisation.weights.min() > 0 and 0.4 < linearisation.weights.mean() < 2.5

    model.save(tmp_path / "model.npz")
    pd.testing.assert_frame_equal(fr.MixedModel.load(tmp_path / "model.npz").predict(), table)


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (stats.poisson(0.7), "counts"),
        (stats.nbinom(2, 0.1), "counts"),
        (stats.randint(0, 11), "ordinal"),
        (stats.randint(-3, 4), "ordinal"),
        (stats.beta(2, 5), "bounded"),
        (stats.randint(0, 101), "bounded"),
        (stats.norm(50, 8), "gaussian"),
    ],
)
def test_auto_family_depends_on_distribution(distribution, expected):
    responses, scale = 1.0 * distribution.rvs(400, random_state=0), ResponseScale("auto", None, None)
    assert not selection.is_zero_inflated(responses, scale)
    assert {family.name for family, _ in selection.list_candidates(responses, scale)} == {expected}


def test_auto_family_of_sparse_times_is_positive_for_every_seed():
    rng = np.random.default_rng(3)
    times = np.exp(
        2.7 + rng.normal(0, 0.45, (120, 1)) + rng.normal(0, 0.3, 50) + rng.normal(0, 0.4, (120, 50))
    )
    times[rng.random(times.shape) > 0.035] = np.nan
    models = [fit_quickly(times, seed=seed) for seed in range(3)]
    assert len({model.state.scale for model in models}) == 1 and models[0].family_name == "positive"
    assert models[0].predict()["lower"].min() > 0


def test_fit_on_few_successes_keeps_uncertainty():
    responses = np.full((20, 5), np.nan)
    responses[range(6), [0, 1, 2, 3, 4, 0]] = 1
    table = fr.MixedModel().fit(responses).predict()
    assert table["prediction"].between(0.6, 0.999).all() and table["lower"].max() < 0.97


def test_fit_on_equal_responses_predicts_their_value_with_nonzero_width():
    table = fit_quickly(np.full((3, 2), 7.5)).predict()
    assert (table["prediction"] == 7.5).all() and (table["lower"] < table["upper"]).all()


def test_fit_on_rare_successes_beats_plain_averages():
    rng = np.random.default_rng(4)
    scores = 1.0 * (rng.normal(0, 0.4, (80, 1)) + rng.normal(0, 0.7, 400) + rng.normal(size=(80, 400)) > 2.1)
    is_run = rng.random(scores.shape) < 0.1
    prediction = fit_quickly(np.where(is_run, scores, np.nan)).predict()["prediction"].to_numpy()
    model_errors = np.where(is_run, 0, prediction.reshape(scores.shape) - scores).mean(axis=1)
    plain_errors = np.average(scores, axis=1, weights=is_run) - scores.mean(axis=1)
    assert np.mean(model_errors**2) < np.mean(plain_errors**2)


def test_text_levels_are_coded_in_stated_order():
    answers = ["never", "Often", "often ", "rarely", "never", "never"]
    model = fit_quickly(build_table(answers), levels=["never", "rarely", "often", "always"])
    assert model.family_name == "ordinal" and list(model.state.scale.levels) == [1, 2, 3, 4]
    assert list(model.posterior.observed.values) == [1, 3, 3, 2, 1, 1]


@pytest.mark.parametrize(
    ("settings", "responses", "reason"),
    [
        ({"limits": (0, 100)}, [5, 50, 101, 7], "101 is outside limits"),
        ({"levels": [1, 2, 4]}, [1, 2, 3, 4], "3 is not one of levels"),
        ({"levels": ["low", "high"]}, ["low", "high", "huge", "low"], "not one of the levels"),
        ({"family": "binary"}, [0, 1, 2, 1], "neither 0 nor 1"),
        ({"family": "positive"}, [3, 1, 0, 1], "not positive"),
        ({"family": "counts"}, [3, 1, 0.5, 1], "fractional"),
        ({"family": "zero-inflated"}, [3, 0, -1, 1], "negative"),
    ],
)
def test_fit_with_invalid_response_names_its_row(settings, responses, reason, tmp_path):
    build_table(responses).to_csv(path := Path(tmp_path, "answers.csv"), index=False)
    with pytest.raises(fr.InputError, match=f"answers.csv, row 4.*{reason}"):
        fr.MixedModel(**settings).fit(path)


@pytest.mark.parametrize(
    "settings",
    [
        {"family": "binomial"},
        {"limits": (5, 1)},
        {"limits": 100},
        {"levels": ["a", "A"]},
        {"levels": "abc"},
        {"levels": [3, 1]},
        {"levels": [1, 2, 3], "family": "binary"},
        {"limits": (0, 5), "family": "counts"},
        {"draw_count": 5},
    ],
)
def test_constructor_with_invalid_settings_names_parameter(settings):
    with pytest.raises(fr.InputError, match=next(iter(settings))):
        fr.MixedModel(**settings)


@pytest.mark.parametrize(
    ("family", "parameters"),
    [
        (Binary(np.array([0.0, 1.0])), [0.2]),
        (Ordinal(np.array([1.0, 2.0, 5.0])), [-0.5, 0.8]),
        (Bounded(0, 10, 0.08, centre=1.5, spread=1.2), []),
        (Counts(3.0), [2.5]),
        (ResponseTransform(1.0, 0.4, 0, np.inf, skew_sign=1), []),
    ],
)
def test_family_moments_match_simulated_responses(family, parameters):
    cells = LatentCells(*(np.full(1, value) for value in (0.3, 0.2, 0.7, 0.0)), np.array(parameters)[:, None])
    responses = family.sample_responses(
        cells._replace(predictors=np.full(100_000, 0.3)), np.random.default_rng(5)
    )
    assert family.compute_means(cells)[0] == pytest.approx(responses.mean(), abs=0.015 * responses.std())
    assert family.compute_variances(cells)[0] == pytest.approx(responses.var(), rel=0.04)


@pytest.mark.parametrize(
    "bounds", [(-np.inf, -3.0), (-0.7, np.inf), (0.2, np.inf), (-0.4, 0.9), (2.0, 2.3), (-3.0, 2.0)]
)
def test_truncated_normal_matches_scipy(bounds):
    rng = np.random.default_rng(6)
    draws = [sample_truncated_normal(*bounds, rng) for _ in range(2000)]
    assert stats.kstest(draws, stats.truncnorm(*bounds).cdf).pvalue > 0.001


@pytest.mark.parametrize(("shape", "tilt"), [(0.6, 0.0), (3.0, -2.5), (40.0, 6.0)])
def test_polya_gamma_matches_its_series(shape, tilt):
    rng = np.random.default_rng(7)
    weights = 2 / ((np.pi * np.arange(1, 2000, 2)) ** 2 + tilt**2)
    expected = rng.standard_gamma(shape, (1500, len(weights))) @ weights
    assert (
        stats.ks_2samp([sample_polya_gamma(shape, tilt, rng) for _ in range(1500)], expected).pvalue > 0.001
    )


def test_cutpoints_without_effects_match_dirichlet_posterior():
    rng, counts, cutpoints, draws = (
        np.random.default_rng(8),
        np.array([4, 0, 9]),
        np.array([-np.inf, -1, 1, np.inf]),
        [],
    )
    for _ in range(6000):
        sample_cutpoints(cutpoints, np.append(0, counts.cumsum()), np.zeros(13), np.ones(13), rng)
        draws.append(np.diff(ndtr(cutpoints)))
    np.testing.assert_allclose(np.mean(draws, axis=0), (counts + 1) / 16, atol=0.03)


def test_binary_family_finds_abilities_and_discriminations_from_a_cold_start():
    rng = np.random.default_rng(0)
    abilities, discriminations = rng.normal(size=60), rng.lognormal(0, 0.5, 80)
    responses = np.outer(abilities, discriminations) + rng.normal(0, 1.5, 80) > rng.normal(size=(60, 80))
    draws = fr.MixedModel(draw_count=40).fit(responses.astype(float)).state.draws
    assert draws.user_factors[:, :-1, 0].mean(axis=0).std() > 0.6 * abilities.std()
    assert np.corrcoef(draws.task_factors[:, :-1, 0].mean(axis=0), discriminations)[0, 1] > 0.5
