"""The Gaussian and positive families: a linear or logarithmic transform makes the effects additive."""

from dataclasses import dataclass, replace

import numpy as np

from fewruns.effects.posterior import Draws
from fewruns.numerics import Floats
from fewruns.recommenders.models.mixed.families.base import MAX_EXTRAPOLATION, Family, LatentCells
from fewruns.recommenders.serialization import serializable

MIN_CONTINUOUS_LEVELS = 8
"""Responses with fewer distinct values are treated as a rating scale, and are never log-transformed."""

# Prevents overflow: a response is at most e^50 times the typical distance from the origin.
_MAX_LOG_RATIO = 50


@serializable("mixed.response_transform")
@dataclass(frozen=True)
class ResponseTransform(Family):
    """Maps responses y to values with mean near 0 and variance near 1.

    If `skew_sign` is 0, the map is linear. Otherwise, with s = `skew_sign`, it is linear in
    s · log(s · (y − origin)), which compresses a long right tail (+1) or left tail (−1). Predictions are
    clipped to `floor` and `ceiling`, which are finite at a limit or a point mass, and in a log tail.
    `is_constant` records that all the responses were equal.
    """

    centre: float
    spread: float
    floor: float
    ceiling: float
    skew_sign: int = 0
    origin: float = 0.0
    is_constant: bool = False

    @classmethod
    def fit_linear(cls, responses: Floats) -> ResponseTransform:
        """Return the linear transform, with the mean and SD of the winsorised responses."""
        minimum, maximum, median = responses.min(), responses.max(), np.median(responses)
        point_mass_count = max(3, len(responses) / 100) if minimum < maximum else np.inf
        radius = 5 * np.quantile(np.abs(responses - median), 0.9, method="lower") or (maximum - minimum)
        winsorised = np.clip((responses - median) / (radius or 1), -1, 1)
        return cls(
            centre=float(median + radius * winsorised.mean()),
            # Equal responses have no spread, so their magnitude is the only available unit.
            spread=float(radius * winsorised.std() if radius else abs(median) / 4 or 1),
            floor=float(minimum) if (responses == minimum).sum() >= point_mass_count else -np.inf,
            ceiling=float(maximum) if (responses == maximum).sum() >= point_mass_count else np.inf,
            is_constant=bool(minimum == maximum),
        )

    def fit_logarithm(self, responses: Floats, skew_sign: int, origin: float) -> ResponseTransform:
        """Return the logarithmic transform about `origin` that standardises `responses`."""
        limits = origin + MAX_EXTRAPOLATION * (np.array([responses.min(), responses.max()]) - origin)
        floor = max(self.floor, float(limits[0])) if skew_sign < 0 else self.floor
        ceiling = min(self.ceiling, float(limits[1])) if skew_sign > 0 else self.ceiling
        transform = replace(self, floor=floor, ceiling=ceiling, skew_sign=skew_sign, origin=origin)
        link_values = transform._apply_link(responses)
        return replace(
            transform,
            centre=float(link_values.mean()),
            spread=0.25 if self.is_constant else float(link_values.std()),
        )

    def fit_shifted_logarithm(self, responses: Floats, skew_sign: int) -> ResponseTransform:
        """Return the logarithmic transform whose origin minimises the skewness."""
        levels, trimmed = np.unique(skew_sign * responses), np.sort(responses)[1:-1]
        # An origin too close to the extreme response would turn it, or a point mass there, into an outlier.
        min_distance = np.quantile(levels, max(0.1, np.mean(skew_sign * responses == levels[0]))) - levels[0]
        origins = skew_sign * (levels[0] - np.geomspace(min_distance / 2, 10 * np.ptp(levels), 30))
        return min(
            (self.fit_logarithm(responses, skew_sign, float(origin)) for origin in origins),
            key=lambda transform: abs(compute_skewness(transform.to_values(trimmed))),
        )

    @property
    def name(self) -> str:
        return "positive" if self.skew_sign > 0 and max(self.floor, self.origin) >= 0 else "gaussian"

    @property
    def description(self) -> str:
        if not self.skew_sign:
            return "identity link"
        return f"logarithmic scale with origin {self.origin:.4g}" if self.origin else "logarithmic scale"

    @property
    def unit(self) -> float:
        """The derivative of the response with respect to its value, at the centre."""
        return float(self.spread * np.exp(self.skew_sign * self.centre))

    def to_values(self, responses: Floats) -> Floats:
        """Apply the transform."""
        return (self._apply_link(responses) - self.centre) / (self.spread or 1.0)

    def to_responses(self, values: Draws) -> Draws:
        """Invert the transform, and clip to `floor` and `ceiling`."""
        link_values = self.centre + self.spread * values.astype(np.float64)
        if not self.skew_sign:
            return np.clip(link_values, self.floor, self.ceiling)
        exponents = np.minimum(self.skew_sign * link_values, self.skew_sign * self.centre + _MAX_LOG_RATIO)
        return np.asarray(np.clip(self.origin + self.skew_sign * np.exp(exponents), self.floor, self.ceiling))

    def compute_log_jacobian(self, responses: Floats) -> float:
        """Return the log-likelihood of the responses minus that of their values."""
        return float(
            -self.skew_sign * self._apply_link(responses).sum() - len(responses) * np.log(self.spread)
        )

    def compute_smearing_shift(self, residuals: Floats, weights: Floats) -> float:
        """Return Duan's smearing correction, as a shift of the values. The `weights` sum to 1.

        A robust fit estimates the mode of the noise, which differs from its mean if the noise is skewed.
        """
        rate = self.skew_sign * self.spread
        return float(np.log(weights @ np.exp(rate * residuals)) / rate if rate else weights @ residuals)

    def compute_means(self, cells: LatentCells) -> Draws:
        rate = self.skew_sign * self.spread
        return self.to_responses(cells.predictors + cells.shifts + rate * cells.predictor_variances / 2)

    def compute_variances(self, cells: LatentCells) -> Draws:
        variances = (self.spread * cells.latent_sds.astype(np.float64)) ** 2
        if not self.skew_sign:
            return np.broadcast_to(variances, cells.predictors.shape)
        return (self.compute_means(cells) - self.origin) ** 2 * np.expm1(
            np.minimum(variances, _MAX_LOG_RATIO)
        )

    def compute_quantiles(self, cells: LatentCells, probabilities: Draws | float) -> Draws:
        return self.to_responses(cells.compute_latent_quantiles(probabilities))

    def sample_responses(self, cells: LatentCells, rng: np.random.Generator) -> Draws:
        # The smearing shift already includes the lognormal correction for the noise.
        shifts = cells.shifts - self.skew_sign * self.spread * cells.noise_variances / 2
        return self.to_responses(cells.sample_latent_values(rng) + shifts)

    def compute_link_scales(self, noise_variances: Draws) -> float:
        return self.spread

    def compute_predictions(self, cells: LatentCells, pooled: LatentCells) -> Draws:
        if self.is_constant:
            return self.to_responses(np.zeros(cells.predictors.shape[1:]))
        # An outlier can move the smeared mean outside the interval.
        limits = (self.compute_quantiles(pooled, probability) for probability in (0.025, 0.975))
        return np.asarray(np.clip(self.compute_means(pooled), *limits)[0])

    def _apply_link(self, responses: Floats) -> Floats:
        """Apply the signed logarithm, or the identity if `skew_sign` is 0."""
        if not self.skew_sign:
            return responses
        return self.skew_sign * np.log(self.skew_sign * (responses - self.origin))


def compute_skewness(values: Floats) -> float:
    """Return the standardised third moment, which is 0 for a constant."""
    centred = (values - values.mean()) / (np.ptp(values) or 1)
    return float(np.mean(centred**3) / (np.mean(centred**2) ** 1.5 or 1))
