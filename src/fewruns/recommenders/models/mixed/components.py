"""The variance components of a fit."""

import numpy as np

from fewruns.effects.terms import TASK_TERMS, USER_TERMS, ModelTerm
from fewruns.recommenders.models.mixed.draws import compute_second_moments
from fewruns.recommenders.models.mixed.families.transformed import ResponseTransform
from fewruns.recommenders.models.mixed.scorer import PosteriorScorer

_MAX_PAIR_SAMPLE_SIZE = 20_011


def compute_variance_components(scorer: PosteriorScorer) -> dict[str, float]:
    """Return the mean square that each `ModelTerm`, "low_rank" and "noise" adds to the linear predictor.

    Terms for which the study has no covariates are omitted.
    """
    draws, draw_count = scorer.draws, len(scorer.draws)
    user_covariance = scorer.users.compute_basis_covariance()
    task_covariance = scorer.tasks.compute_basis_covariance()
    # The constant has zero covariance, so these quadratic forms exclude the intercept and the offsets.
    variances = {
        ModelTerm.PRODUCTS: np.sum(user_covariance @ draws.shared @ task_covariance * draws.shared)
        / draw_count
    }
    for terms, effects, coefficients, covariance, other_covariance in (
        (USER_TERMS, draws.user_slopes, draws.shared[:, :, 0], user_covariance, task_covariance),
        (TASK_TERMS, draws.task_slopes, draws.shared[:, 0, :], task_covariance, user_covariance),
    ):
        moment = compute_second_moments(effects).mean(axis=0)
        variances[terms.offset] = moment[0, 0]
        variances[terms.slopes] = np.sum(moment * other_covariance)
        variances[terms.covariates] = np.sum(coefficients @ covariance * coefficients) / draw_count
    stride = 1 + len(scorer.pair_covariates) // _MAX_PAIR_SAMPLE_SIZE
    pairs = scorer.pair_scaling(scorer.pair_covariates[::stride])
    variances[ModelTerm.PAIR_COVARIATES] = (
        np.sum(draws.pairs @ (pairs.T @ pairs) * draws.pairs) / draw_count / len(pairs)
    )
    if isinstance(scorer.scale, ResponseTransform):
        noise_variance = float(scorer.user_noise[:-1].mean() * scorer.task_noise[:-1].mean())
    else:
        noise_variance = scorer.typical_variance / scorer.typical_slope**2
    components = {term.value: variances[term] for term in ModelTerm} | {
        "low_rank": scorer.low_rank_variance,
        "noise": noise_variance,
    }
    return {name: float(variance) for name, variance in components.items() if variance > 0}
