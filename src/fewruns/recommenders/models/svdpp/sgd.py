"""Stochastic gradient descent for SVD++, on the ratings alone or with sampled missing cells.

The defaults adapt to the data: ratings are transformed to unit scale, the penalty is proportional to the
spectral norm of the noise, and each user's and item's step size depends on its number of ratings.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from fewruns.errors import InputError
from fewruns.numerics import Floats, Ints
from fewruns.recommenders.models.neighbours import find_jaccard_neighbourhoods
from fewruns.recommenders.models.regularisation import estimate_noise_norm
from fewruns.recommenders.models.svdpp.factors import FactorScorer, sum_implicit_factors
from fewruns.recommenders.models.svdpp.schemes import NeighbourSample, Scheme, Weighted
from fewruns.recommenders.models.svdpp.sgd_epoch import (
    NO_INTERVALS,
    FactorParameters,
    Intervals,
    NegativeSampler,
    run_epoch,
)
from fewruns.recommenders.observations import Observations
from fewruns.recommenders.rating_transform import RatingTransform
from fewruns.recommenders.scoring import BiasScorer, Floats32, estimate_damping
from fewruns.reports import track_progress

MAX_NEGATIVE_SAMPLES = 20_000_000_000
"""The maximum number of missing cells that one fit samples, summed over its epochs."""

_MAX_STEP_SIZE = 0.3
_NEGATIVES_PER_RATING = 5


class _SGDHyperparameters(NamedTuple):
    """Constants selected on inner splits of a dozen real and generated data sets."""

    step_size: float
    penalty: float
    initial_std: float
    implicit_step_ratio: float
    min_implicit_penalty_ratio: float


_RATING_HYPERPARAMETERS = _SGDHyperparameters(0.35, 0.62, 0.014, 0.4, 0.75)
_RANKING_HYPERPARAMETERS = _SGDHyperparameters(0.35, 0.62, 0.05, 0.5, 3.0)
# With rule="paper", missing cells update neither the biases nor y_j, so p and q must encode popularity.
_PAPER_RULE_HYPERPARAMETERS = _SGDHyperparameters(0.8, 0.12, 0.05, 0.02, 0.75)


@dataclass(frozen=True)
class SGDProblem:
    """The transformed, centred ratings, with the initial biases and the settings of the descent.

    With `intervals`, the loss is ordinal, and `after_epoch` may move their bounds.
    """

    transform: RatingTransform
    targets: sp.csr_array[np.float32]
    initial_biases: BiasScorer
    bias_dampings: tuple[float, float]
    sampler: NegativeSampler
    hyperparameters: _SGDHyperparameters
    is_ranking: bool = False
    intervals: Intervals = NO_INTERVALS
    after_epoch: Callable[[int], None] | None = None

    @property
    def missing_weight(self) -> float:
        """The expected weight of a missing cell in one epoch."""
        return float(self.sampler.weight) * self.sampler.draw_count / self.targets.shape[1]

    def compute_total_weights(self) -> tuple[Floats, Floats]:
        """Return the expected total weight of each user's and each item's cells in one epoch."""
        user_count, item_count = self.targets.shape
        ratings_per_user = np.diff(self.targets.indptr)
        ratings_per_item = np.bincount(self.targets.indices, minlength=item_count)
        return (
            ratings_per_user + self.missing_weight * (item_count - ratings_per_user),
            ratings_per_item + self.missing_weight * (user_count - ratings_per_item),
        )

    def compute_implicit_penalty_ratio(self) -> float:
        """Return λ_y / λ. Penalties apply per rating, so it grows if items have fewer ratings than users."""
        ratings_per_user, ratings_per_item = np.diff(self.targets.indptr), np.bincount(self.targets.indices)
        ratio = float(np.linalg.norm(ratings_per_user) / np.linalg.norm(ratings_per_item)) ** 2
        return max(3 * ratio, self.hyperparameters.min_implicit_penalty_ratio)


def fit_sgd(
    observed: Observations,
    scheme: Scheme | None,
    factor_count: int,
    epoch_count: int,
    penalty: float,
    step: float,
    seed: int,
) -> FactorScorer:
    """Fit the ratings alone, or with the missing cells of `scheme`."""
    if scheme is None:
        problem = build_rating_problem(observed)
    else:
        problem = _build_ranking_problem(observed, scheme, epoch_count)
    return run_sgd(problem, factor_count, epoch_count, penalty, step, seed)


def run_sgd(
    problem: SGDProblem, factor_count: int, epoch_count: int, penalty: float, step: float, seed: int
) -> FactorScorer:
    """Descend with step sizes that decay linearly to 5%, on one thread, so that `seed` fixes the result."""
    rng = np.random.default_rng(seed)
    targets, hyperparameters, biases = problem.targets, problem.hyperparameters, problem.initial_biases
    user_count, item_count = targets.shape
    user_weights, item_weights = problem.compute_total_weights()
    user_damping, item_damping = problem.bias_dampings
    p, y = np.zeros((user_count, factor_count), np.float32), np.zeros((item_count, factor_count), np.float32)
    q = rng.standard_normal((item_count, factor_count), np.float32) * np.float32(hyperparameters.initial_std)
    step_size = step * hyperparameters.step_size
    user = _initialise_parameters(p, biases.user, user_weights, user_damping, step_size)
    item = _initialise_parameters(q, biases.item, item_weights, item_damping, step_size)
    implicit_step_ratio = np.float32(hyperparameters.implicit_step_ratio)
    implicit_penalty_ratio = np.float32(problem.compute_implicit_penalty_ratio())

    total_weight = user_weights.sum()
    noise_norm = estimate_noise_norm(targets.shape, total_weight)
    base_penalty = (
        penalty * hyperparameters.penalty * noise_norm * np.sqrt(user_count * item_count) / total_weight
    )
    rated_fraction = targets.nnz / total_weight
    noise_scale = max(np.sqrt(rated_fraction * (1 - rated_fraction)), 0.3) if problem.is_ranking else 1.0
    history = []
    for epoch, step_scale in enumerate(track_progress(np.linspace(1, 0.05, epoch_count), "Fitting SVD++")):
        loss = run_epoch(
            targets.indptr, targets.indices, targets.data, problem.intervals, user, item, y, problem.sampler,
            rng.permutation(user_count), rng.permutation(item_count), rng.integers(1 << 40, size=user_count),
            np.float32(step_scale), np.float32(base_penalty * noise_scale),
            implicit_step_ratio, implicit_penalty_ratio,
        )  # fmt: skip
        history.append(np.sqrt(loss / total_weight))
        if problem.after_epoch is not None:
            problem.after_epoch(epoch)
        if not problem.is_ranking:
            # The residual estimates the noise, so the penalty decreases as the fit improves.
            noise_scale = min(history[-1], 1.0) ** 1.5

    user_penalties, item_penalties = (
        np.maximum(
            np.append(np.full(factor_count, base_penalty * noise_scale * np.median(weights)), damping), 1e-3
        )
        for weights, damping in ((user_weights, user_damping), (item_weights, item_damping))
    )
    return FactorScorer(
        np.column_stack([p + sum_implicit_factors(targets, y), user.biases, np.ones_like(user.biases)]),
        np.column_stack([q, np.ones_like(item.biases), item.biases + np.float32(biases.mean)]),
        y,
        problem.transform,
        problem.missing_weight if problem.is_ranking else None,
        user_penalties,
        np.array(history),
        item_penalties,
    )


def _initialise_parameters(
    factors: Floats32, biases: Floats, total_weights: Floats, bias_damping: float, step_size: float
) -> FactorParameters:
    """Scale each row's step size by 1/√(total weight), and zero the factors of rows with no weight."""
    factors[total_weights == 0] = 0
    total_weights = np.maximum(total_weights, 1)
    step_sizes = np.minimum(step_size / np.sqrt(total_weights), _MAX_STEP_SIZE)
    bias_penalties = bias_damping / total_weights
    return FactorParameters(
        factors, *(array.astype(np.float32) for array in (biases, step_sizes, bias_penalties))
    )


def build_rating_problem(observed: Observations) -> SGDProblem:
    """Scale the ratings by the baseline's residual standard deviation, and start from its biases."""
    baseline = BiasScorer.from_responses(observed)
    residuals = observed.values - baseline.predict_cells(observed.users, observed.items)
    scale = max(float(residuals.std()), 0.05 * float(observed.values.std())) or 1.0
    transform = RatingTransform.fit_linear(observed.values, baseline.mean, scale)
    dampings = (
        estimate_damping(observed.users, residuals + baseline.user[observed.users]),
        estimate_damping(observed.items, residuals + baseline.item[observed.items]),
    )
    biases = BiasScorer(0.0, baseline.user / scale, baseline.item / scale)
    empty_sampler = NegativeSampler(0, np.zeros((observed.shape[0], 0), np.int64), *np.zeros(3, np.float32))
    targets = transform.transform_matrix(observed.to_matrix())
    return SGDProblem(transform, targets, biases, dampings, empty_sampler, _RATING_HYPERPARAMETERS)


def _build_ranking_problem(observed: Observations, scheme: Scheme, epoch_count: int) -> SGDProblem:
    """Transform the ratings to ranking targets, and configure the sampling of missing cells."""
    ratings, (user_count, item_count) = observed.to_matrix(), observed.shape
    transform = RatingTransform.fit_preferences(ratings.data, scheme.value)
    targets, missing_count = transform.transform_matrix(ratings), user_count * item_count - ratings.nnz
    fraction, weight = (1.0, scheme.weight) if isinstance(scheme, Weighted) else (scheme.share, 1.0)
    if fraction is None:
        fraction = min(_NEGATIVES_PER_RATING * ratings.nnz / max(missing_count, 1), 0.5)
    if (sample_count := fraction * missing_count * epoch_count) > MAX_NEGATIVE_SAMPLES:
        raise InputError(
            f"missing={scheme} with epochs={epoch_count} would sample {sample_count:,.0f} missing cells; "
            f"the limit is {MAX_NEGATIVE_SAMPLES:,}.",
            "Use Weighted() or RandomSample(), whose cost is linear in the number of ratings.",
        )
    neighbourhoods: Ints = np.arange(user_count).reshape(-1, 1)
    if isinstance(scheme, NeighbourSample):
        neighbourhoods = find_jaccard_neighbourhoods(targets, scheme.neighbours)

    updates_all = scheme.rule == "all"
    total_weight = ratings.nnz + updates_all * weight * fraction * missing_count
    mean = float(targets.data.sum(dtype=np.float64)) / total_weight
    targets.data -= np.float32(mean)
    sampler = NegativeSampler(
        draw_count=int(np.ceil(fraction * item_count)),
        neighbourhoods=neighbourhoods,
        target=np.float32(-mean),
        weight=np.float32(weight),
        updates_all=np.float32(updates_all),
    )
    biases = BiasScorer(mean, np.zeros(user_count), np.zeros(item_count))
    hyperparameters = _RANKING_HYPERPARAMETERS if updates_all else _PAPER_RULE_HYPERPARAMETERS
    return SGDProblem(transform, targets, biases, (5.0, 5.0), sampler, hyperparameters, is_ranking=True)
