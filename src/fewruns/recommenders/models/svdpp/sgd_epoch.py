"""One epoch of stochastic gradient descent for SVD++.

With e the error on a cell and z = p_u + |N(u)|^-½ Σ y_j,

    q_i += γ_i (e z − λ q_i),    p_u += γ_u (e q_i − λ p_u),    y_j += γ_y (e q_i |N(u)|^-½ − λ_y y_j),

and likewise for the biases. Each update is implicit (backward Euler): e is divided by one plus the
update's effect on the prediction, and λ shrinks by division, so that no step size overshoots.

For ordinal ratings, e is the derivative of the log probability that the score plus logistic noise lies in
the rating's interval.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewruns.numerics import Ints, compiled
from fewruns.recommenders.models.svdpp.factors import LOGISTIC_SLOPE
from fewruns.recommenders.scoring import Floats32

_ONE, _ZERO = np.float32(1), np.float32(0)
# The step size of a bias, relative to that of the factors.
_BIAS_STEP_RATIO = np.float32(0.45)
# Errors are clipped, as in the Huber loss, so that outliers in count data do not dominate the factors.
_MAX_ERROR = np.float32(3)
_SLOPE = np.float32(LOGISTIC_SLOPE)


class FactorParameters(NamedTuple):
    """The parameters of all users or all items, with a step size and a bias penalty for each."""

    factors: Floats32
    biases: Floats32
    step_sizes: Floats32
    bias_penalties: Floats32


class NegativeSampler(NamedTuple):
    """Draws `draw_count` items per user and epoch. Those unrated in the user's neighbourhood are negatives.

    `updates_all` is 1 if a negative also updates the biases and y_j, and otherwise 0.
    """

    draw_count: int
    neighbourhoods: Ints
    target: np.float32
    weight: np.float32
    updates_all: np.float32


class Intervals(NamedTuple):
    """The bounds of each ordinal rating on the latent scale, and an output array for its latest score.

    The arrays are empty for the squared loss.
    """

    lower: Floats32
    upper: Floats32
    scores: Floats32


NO_INTERVALS = Intervals(*np.zeros((3, 0), np.float32))


@compiled
def run_epoch(
    indptr: NDArray[np.int32],
    indices: NDArray[np.int32],
    targets: Floats32,
    intervals: Intervals,
    user: FactorParameters,
    item: FactorParameters,
    y: Floats32,
    sampler: NegativeSampler,
    user_order: Ints,
    item_order: Ints,
    start_offsets: Ints,
    step_scale: np.float32,
    penalty: np.float32,
    implicit_step_ratio: np.float32,
    implicit_penalty_ratio: np.float32,
) -> float:
    """Update the parameters in place, and return the weighted sum of squared errors.

    A user's ratings are interleaved evenly with consecutive items of the permutation `item_order`. Both
    sequences are cyclic and begin at the user's entry in `start_offsets`. The sum of the y_j is computed once
    per user and updated as a whole; its net change is then distributed to the y_j. The two ratios are
    γ_y / γ_u and λ_y / λ.
    """
    q, item_biases, item_step_sizes, item_bias_penalties = item
    factor_count, item_count = q.shape[1], len(item_order)
    p = np.empty(factor_count, np.float32)
    y_sum = np.empty(factor_count, np.float32)
    initial_y_sum = np.empty(factor_count, np.float32)
    excluded_for_user = np.full(item_count, -1, np.int64)
    lower_bounds, upper_bounds, scores = intervals
    loss, rating = 0.0, 0
    for u in user_order:
        start, rating_count = indptr[u], indptr[u + 1] - indptr[u]
        if rating_count == 0:
            continue
        for neighbour in sampler.neighbourhoods[u]:
            for entry in range(indptr[neighbour], indptr[neighbour + 1]):
                excluded_for_user[indices[entry]] = u
        y_scale = np.float32(rating_count**-0.5)
        for f in range(factor_count):
            p[f], y_sum[f] = user.factors[u, f], _ZERO
        for entry in range(start, start + rating_count):
            j = np.uint32(indices[entry])
            for f in range(factor_count):
                y_sum[f] += y_scale * y[j, f]
        for f in range(factor_count):
            initial_y_sum[f] = y_sum[f]

        bias, user_step = user.biases[u], step_scale * user.step_sizes[u]
        sample_count = rating_count + sampler.draw_count
        user_decay = user_step * penalty / (_ONE + user_step * penalty)
        bias_decay = user_step * _BIAS_STEP_RATIO * user.bias_penalties[u]
        bias_decay /= _ONE + bias_decay
        rating_index, draw_index = start_offsets[u] % rating_count, start_offsets[u] % item_count
        # As in Bresenham's algorithm, each overflow of the accumulator selects a rating.
        accumulator = start_offsets[u] % sample_count
        for _ in range(sample_count):
            accumulator += rating_count
            if accumulator >= sample_count:
                accumulator -= sample_count
                rating = start + rating_index
                i, target = np.uint32(indices[rating]), targets[rating]
                weight, updates_all = _ONE, _ONE
                rating_index = rating_index + 1 if rating_index + 1 < rating_count else 0
            else:
                i, target = np.uint32(item_order[draw_index]), sampler.target
                weight, updates_all = sampler.weight, sampler.updates_all
                draw_index = draw_index + 1 if draw_index + 1 < item_count else 0
                if excluded_for_user[i] == u:
                    continue

            item_step = step_scale * item_step_sizes[i]
            z_step = user_step * (_ONE + updates_all * implicit_step_ratio)
            product, factor_effect = _ZERO, _ZERO
            for f in range(factor_count):
                z = p[f] + y_sum[f]
                product += z * q[i, f]
                factor_effect += z_step * q[i, f] * q[i, f] + item_step * z * z
            if len(scores):
                score = scores[rating] = bias + item_biases[i] + product
                lower_cdf = _ONE / (_ONE + np.exp(_SLOPE * (score - lower_bounds[rating])))
                upper_cdf = _ONE / (_ONE + np.exp(_SLOPE * (score - upper_bounds[rating])))
                error = _SLOPE * (lower_cdf + upper_cdf - _ONE)
            else:
                error = target - bias - item_biases[i] - product
            loss += weight * error * error
            error = min(max(error, -_MAX_ERROR), _MAX_ERROR)
            bias_effect = updates_all * _BIAS_STEP_RATIO * (user_step + item_step)
            error *= weight / (_ONE + weight * (factor_effect + bias_effect))

            bias += updates_all * (_BIAS_STEP_RATIO * user_step * error - weight * bias_decay * bias)
            item_bias_step = updates_all * _BIAS_STEP_RATIO * item_step
            item_biases[i] += item_bias_step * error
            item_biases[i] /= _ONE + weight * item_bias_step * item_bias_penalties[i]
            p_shrinkage = _ONE - weight * user_decay
            q_shrinkage = _ONE / (_ONE + weight * item_step * penalty)
            p_gain, q_gain = user_step * error, item_step * error
            y_gain = updates_all * implicit_step_ratio * p_gain
            for f in range(factor_count):
                previous_q = q[i, f]
                q[i, f] = q_shrinkage * (previous_q + q_gain * (p[f] + y_sum[f]))
                p[f] = p_shrinkage * (p[f] + p_gain * previous_q)
                y_sum[f] += y_gain * previous_q

        user.biases[u] = bias
        # From here on, `y_sum` holds the change in each y_j.
        for f in range(factor_count):
            user.factors[u, f], y_sum[f] = p[f], y_scale * (y_sum[f] - initial_y_sum[f])
        y_shrinkage = _ONE / (_ONE + implicit_step_ratio * user_step * implicit_penalty_ratio * penalty)
        for entry in range(start, start + rating_count):
            j = np.uint32(indices[entry])
            for f in range(factor_count):
                y[j, f] = y_shrinkage * (y[j, f] + y_sum[f])
    return loss
