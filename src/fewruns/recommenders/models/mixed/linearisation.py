"""The Gaussian approximation of a fit that the planner uses."""

from collections.abc import Callable

import numpy as np

from fewruns.effects.posterior import Draws, Linearisation
from fewruns.effects.prior import Prior
from fewruns.numerics import Floats, Ints
from fewruns.recommenders.models.mixed.cells import FamilyCells
from fewruns.recommenders.models.mixed.components import compute_variance_components
from fewruns.recommenders.models.mixed.families.base import LatentCells
from fewruns.recommenders.models.mixed.scorer import PosteriorScorer

# Four equally weighted nodes with the mean and variance of a standard normal.
_NODES = np.array([-1.36, -0.39, 0.39, 1.36])[:, None, None]
_DIFFERENCE_STEP = 0.02
_MAX_TILE_CELLS = 50_000
_SUBSPACE_ITERATIONS = 4
_MIN_WEIGHT = 1e-6


def linearise_fit(
    scorer: PosteriorScorer, compute_grid: Callable[[Ints, Ints], FamilyCells]
) -> Linearisation:
    """Average the derivatives and variances over the posterior of η.

    The zero-inflated family is approximated by the terms of its binary part, which move both parts together.
    """
    scorer = scorer.occurrence or scorer
    components = compute_variance_components(scorer)
    components.pop("low_rank", None)
    noise_variance = components.pop("noise")
    (user_count, task_count), unit = scorer.shape, noise_variance**0.5
    derivatives, variances = np.empty((2, user_count, task_count))
    tile_count = min(user_count, -(-user_count * task_count // _MAX_TILE_CELLS))
    for users in np.array_split(np.arange(user_count), tile_count):
        cells = compute_grid(users, np.arange(task_count)).map_latent(_replace_draws_by_nodes)
        shifted = cells.map_latent(
            lambda latent: latent._replace(predictors=latent.predictors + _DIFFERENCE_STEP * unit)
        )
        derivatives[users] = (shifted.means - cells.means).mean(axis=0) / _DIFFERENCE_STEP
        variances[users] = cells.variances.mean(axis=0)
    variances = np.maximum(variances, np.finfo(np.float64).tiny)
    derivatives = np.maximum(derivatives, np.sqrt(_MIN_WEIGHT * variances))
    user_factors, task_factors, user_variances, task_variances = _compute_principal_factors(scorer)
    return Linearisation(
        prior=Prior(**{term: variance / noise_variance for term, variance in components.items()}),
        user_factors=user_factors / unit,
        task_factors=task_factors,
        user_factor_variances=user_variances / noise_variance,
        task_factor_variances=task_variances,
        weights=derivatives**2 / variances,
        derivatives=derivatives,
        response_variances=variances,
    )


def _replace_draws_by_nodes(cells: LatentCells) -> LatentCells:
    pooled = cells.pool_draws()
    predictors = pooled.predictors + _NODES * np.sqrt(pooled.predictor_variances)
    return pooled._replace(predictors=predictors, predictor_variances=np.zeros((1, 1, 1)))


def _compute_principal_factors(scorer: PosteriorScorer) -> tuple[Floats, Floats, Floats, Floats]:
    """Return the principal factors of the posterior mean of P Qᵀ, and each side's mean square along them.

    The tasks' factors have a mean square of 1. The mean is applied in factored form, by subspace iteration.
    """
    left, right = scorer.draws.user_factors, scorer.draws.task_factors
    user_count, task_count, rank = left.shape[1] - 1, right.shape[1] - 1, left.shape[2]
    task_axes: Draws = np.random.default_rng(0).standard_normal((task_count + 1, rank), np.float32)
    for _ in range(_SUBSPACE_ITERATIONS):
        user_axes = np.linalg.qr((left @ (right.mT @ task_axes)).mean(axis=0)).Q
        task_axes, singular_values, rotation = np.linalg.svd(
            (right @ (left.mT @ user_axes)).mean(axis=0), full_matrices=False
        )
        user_axes = user_axes @ rotation.T
    user_variances = np.sum((left @ (right.mT @ task_axes)) ** 2, axis=1).mean(axis=0) / (
        user_count * task_count
    )
    task_squares = np.sum((right @ (left.mT @ user_axes)) ** 2, axis=1).mean(axis=0)
    return (
        (user_axes * singular_values / task_count**0.5)[scorer.users.rows].astype(np.float64),
        (task_axes * task_count**0.5)[scorer.tasks.rows].astype(np.float64),
        user_variances.astype(np.float64),
        task_squares / np.maximum(singular_values.astype(np.float64) ** 2, 1e-30),
    )
