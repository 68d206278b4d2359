"""The interface of a response family."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from fewruns.effects.posterior import Draws

MAX_EXTRAPOLATION = 20.0
"""A log link's limit, as a multiple of the largest response. Without it, uncertain cells have huge means."""
CRITICAL_VALUE = 1.98
"""In standard deviations, the 97.5% quantile of Student's t is within 0.04 of this for every ν ≥ 4."""
_TAIL_INFLATION = CRITICAL_VALUE / ndtri(0.975)


class LatentCells(NamedTuple):
    """The parameters of some cells. The arrays broadcast together, and their first axis indexes the draws.

    Attributes
    ----------
    predictors, predictor_variances
        The mean of the linear predictor η, and the variance of the terms of η that are integrated out.
    noise_variances
        The variance of the latent noise.
    shifts
        The correction to η under which the mean is unbiased when the latent noise is not Gaussian.
    parameters
        The family's own parameters, with an additional first axis that indexes them.
    """

    predictors: Draws
    predictor_variances: Draws
    noise_variances: Draws
    shifts: Draws
    parameters: Draws

    @property
    def latent_sds(self) -> Draws:
        """The SD of η plus the noise."""
        return np.sqrt(self.predictor_variances + self.noise_variances)

    def pool_draws(self) -> LatentCells:
        """Return one draw in which η is Gaussian, with the posterior's mean and variance."""
        means = self.predictors.mean(axis=0, keepdims=True)
        deviations = self.predictors - means
        variances = np.einsum("d...,d...->...", deviations, deviations) / (len(deviations) - 1)
        return LatentCells(
            means.astype(np.float64),
            variances + self.predictor_variances.mean(axis=0, keepdims=True, dtype=np.float64),
            self.noise_variances.mean(axis=0, keepdims=True),
            self.shifts.mean(axis=0, keepdims=True),
            self.parameters.mean(axis=1, keepdims=True),
        )

    def compute_latent_quantiles(self, probabilities: Draws | float) -> Draws:
        """Return quantiles of η plus the noise."""
        return np.asarray(self.predictors + _TAIL_INFLATION * ndtri(probabilities) * self.latent_sds)

    def sample_latent_values(self, rng: np.random.Generator) -> Draws:
        """Return a draw of η plus the noise."""
        return self.predictors + self.latent_sds * rng.standard_normal(self.predictors.shape, np.float32)


class Family(ABC):
    """The distribution of a response given its cell's parameters. Subclasses are frozen dataclasses."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The value of `MixedModel.family` that selects this family."""

    @property
    @abstractmethod
    def description(self) -> str:
        """The scale and the link, for summaries."""

    @abstractmethod
    def compute_means(self, cells: LatentCells) -> Draws:
        """Return the expected responses."""

    @abstractmethod
    def compute_variances(self, cells: LatentCells) -> Draws:
        """Return the variances of the responses."""

    @abstractmethod
    def compute_quantiles(self, cells: LatentCells, probabilities: Draws | float) -> Draws:
        """Return the limits of prediction intervals."""

    @abstractmethod
    def sample_responses(self, cells: LatentCells, rng: np.random.Generator) -> Draws:
        """Return one response for each predictor."""

    @abstractmethod
    def compute_link_scales(self, noise_variances: Draws) -> Draws | float:
        """Return the factor from each draw's linear predictor to the link's conventional units."""

    def pool_for_quantiles(self, cells: LatentCells, pooled: LatentCells) -> LatentCells:
        """Return the one draw from which intervals are computed, given ``pooled = cells.pool_draws()``."""
        return pooled

    def compute_predictions(self, cells: LatentCells, pooled: LatentCells) -> Draws:
        """Return the posterior mean of each cell, given ``pooled = cells.pool_draws()``."""
        return np.asarray(self.compute_means(pooled)[0])
