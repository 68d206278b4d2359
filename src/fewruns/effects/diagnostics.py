"""Convergence diagnostics of Markov chains (Vehtari et al., 2021)."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from fewruns.effects.posterior import Draws
from fewruns.numerics import Floats

MAX_SAMPLING_ERROR = 0.08
"""The limit on the Monte Carlo variance of a prediction, as a fraction of its mean squared error."""
MAX_R_HAT = 1.1
MIN_EFFECTIVE_SAMPLE_SIZE = 25
"""Below this, the Monte Carlo error of a posterior mean exceeds a fifth of the posterior SD."""


class Diagnostics(NamedTuple):
    """The split R-hat and the effective sample size of each quantity."""

    r_hat: Floats
    effective_sample_size: Floats

    @property
    def is_converged(self) -> bool:
        """Whether every quantity is within `MAX_R_HAT` and `MIN_EFFECTIVE_SAMPLE_SIZE`."""
        return bool(
            (self.r_hat <= MAX_R_HAT).all()
            and (self.effective_sample_size >= MIN_EFFECTIVE_SAMPLE_SIZE).all()
        )


def compute_diagnostics(draws: Draws, chain_count: int) -> Diagnostics:
    """Diagnose the rank-normalised columns of `draws`, whose rows are `chain_count` consecutive chains."""
    draw_count, quantity_count = draws.shape
    length = draw_count // chain_count // 2
    # Ties are broken at random, so that a constant has the diagnostics of independent draws.
    order = np.random.default_rng(0).permutation(draw_count)
    ranks = np.empty(draws.shape)
    ranks[order] = draws[order].argsort(axis=0, kind="stable").argsort(axis=0)
    scores = ndtri((ranks + 0.5) / draw_count).reshape(chain_count, draw_count // chain_count, quantity_count)
    halves = scores[:, : 2 * length].reshape(2 * chain_count, length, quantity_count)
    means = halves.mean(axis=1, keepdims=True)
    spectra = np.abs(np.fft.rfft(halves - means, 2 * length, axis=1)) ** 2
    autocovariances = np.fft.irfft(spectra.mean(axis=0), axis=0)[:length] / length
    within = autocovariances[0] * length / (length - 1)
    total = autocovariances[0] + means[:, 0].var(axis=0, ddof=1)
    correlations = 1 - (autocovariances[0] - autocovariances) / total
    # Geyer's initial monotone sequence.
    pair_sums = np.minimum.accumulate(np.maximum(correlations[:-1:2] + correlations[1::2], 0), axis=0)
    autocorrelation_time = np.maximum(2 * pair_sums.sum(axis=0) - 1, 1)
    return Diagnostics(np.sqrt(total / within), 2 * chain_count * length / autocorrelation_time)
