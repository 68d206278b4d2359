"""The fit of OrdRec: gradient descent on the ordinal likelihood, and a calibration on held-out ratings."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from fewruns.numerics import Floats
from fewruns.recommenders.models.ordrec.scorer import Calibration, OrdinalScorer
from fewruns.recommenders.models.ordrec.thresholds import ThresholdEstimator
from fewruns.recommenders.models.svdpp.factors import multiply_cells
from fewruns.recommenders.models.svdpp.sgd import build_rating_problem, run_sgd
from fewruns.recommenders.observations import Observations
from fewruns.recommenders.rating_transform import RatingTransform

# Relative to the squared loss. It was selected on inner splits of real and generated ratings.
_PENALTY_SCALE = 0.9
_HELD_OUT_FRACTION = 0.1
_MAX_HELD_OUT_COUNT = 10_000
# Above this, at most 1% of the ratings are held out, which does not justify a second fit.
_MAX_REFIT_COUNT = 1_000_000
# The prior of (shift, log gain, log noise variance, log new variance), which matters for small data.
_CALIBRATION_PRIOR_MEAN = np.array([0, 0, 0.2, -1])
_CALIBRATION_PRIOR_STD = np.array([0.1, 0.2, 0.5, 1])


def encode_levels(observed: Observations, levels: Floats) -> Observations:
    """Return each rated cell once, with the index of its level. Repeats get the rounded mean index."""
    codes = replace(observed, values=np.searchsorted(levels, observed.values).astype(np.float64))
    means = codes.average_duplicates()
    return replace(means, values=np.round(means.values))


def fit_calibrated(
    coded: Observations, fit_scorer: Callable[[Observations], OrdinalScorer], seed: int
) -> OrdinalScorer:
    """Return `fit_scorer` of `coded`, with the calibration of a fit that a random part is held out of."""
    held_out_count = min(int(_HELD_OUT_FRACTION * len(coded)), _MAX_HELD_OUT_COUNT)
    is_held_out = np.zeros(len(coded), bool)
    is_held_out[np.random.default_rng(seed).choice(len(coded), held_out_count, replace=False)] = True
    scorer = fit_scorer(coded[~is_held_out])
    calibration = _fit_calibration(scorer, coded[is_held_out])
    return replace(fit_scorer(coded) if len(coded) <= _MAX_REFIT_COUNT else scorer, calibration=calibration)


def fit_ordinal(
    coded: Observations,
    levels: Floats,
    factor_count: int,
    epoch_count: int,
    penalty: float,
    step: float,
    seed: int,
) -> OrdinalScorer:
    """Fit the score and the thresholds to the result of `encode_levels`."""
    problem = build_rating_problem(coded)
    estimator = ThresholdEstimator(problem.targets, coded.values.astype(np.int64), len(levels))
    problem = replace(problem, intervals=estimator.intervals, after_epoch=estimator.update_thresholds)
    latent = run_sgd(problem, factor_count, epoch_count, _PENALTY_SCALE * penalty, step, seed)
    return OrdinalScorer(
        replace(latent, transform=RatingTransform(levels, estimator.compute_latent_means())),
        estimator.thresholds,
        estimator.default_thresholds,
        np.bincount(coded.users, minlength=coded.shape[0]),
        np.bincount(coded.items, minlength=coded.shape[1]),
        Calibration(),
    )


def _fit_calibration(scorer: OrdinalScorer, held_out: Observations) -> Calibration:
    """Return the posterior mode of the calibration."""
    users, items, codes = held_out.users, held_out.items, held_out.values.astype(np.int64)
    padded_thresholds = np.pad(scorer.thresholds, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
    bounds = padded_thresholds[users, np.stack([codes, codes + 1])]
    scores = multiply_cells(scorer.latent.user, scorer.latent.item, users, items)
    counts = scorer.user_counts[users], scorer.item_counts[items]

    def build_calibration(z_scores: Floats) -> Calibration:
        shift, *logarithms = _CALIBRATION_PRIOR_MEAN + _CALIBRATION_PRIOR_STD * z_scores
        return Calibration(float(shift), *np.exp(logarithms).tolist())

    def compute_loss(z_scores: Floats) -> float:
        lower, upper = build_calibration(z_scores).compute_cdf(bounds, scores, *counts)
        return float(z_scores @ z_scores / 2 - np.log(upper - lower + 1e-12).sum())

    return build_calibration(minimize(compute_loss, np.zeros(4), method="L-BFGS-B", tol=1e-6).x)
