"""The family of continuous responses between two limits, which they may attain."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fewruns.effects.posterior import Draws
from fewruns.numerics import Floats
from fewruns.recommenders.models.mixed.families.base import Family, LatentCells
from fewruns.recommenders.serialization import serializable

# The trapezoidal rule is more accurate than Gauss-Hermite quadrature at the kinks that the limits cause.
_NODES = np.linspace(-3.5, 3.5, 15)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()


@serializable("mixed.bounded")
@dataclass(frozen=True)
class Bounded(Family):
    """A response is a logistic function of η plus noise, censored at `lower` and `upper`.

    The function's range exceeds the limits by `margin` times their distance. A small margin gives the
    logit-normal model, and a large one the tobit model. `centre` and `spread` standardise the logits.
    """

    lower: float
    upper: float
    margin: float
    centre: float = 0.0
    spread: float = 1.0

    @classmethod
    def from_responses(cls, responses: Floats, lower: float, upper: float, margin: float) -> Bounded:
        """Return the family that standardises `responses`."""
        family = cls(lower, upper, margin)
        logits = family.to_values(responses)
        return replace(family, centre=float(logits.mean()), spread=float(logits.std()) or 1.0)

    @property
    def name(self) -> str:
        return "bounded"

    @property
    def description(self) -> str:
        return f"from {self.lower:g} to {self.upper:g}, censored logit link with margin {self.margin:g}"

    def to_values(self, responses: Floats) -> Floats:
        """Return the standardised logits."""
        below, above = self._compute_distances(responses)
        return (np.log(below / above) - self.centre) / self.spread

    def to_responses(self, values: Draws) -> Draws:
        """Invert `to_values`, and clip to the limits."""
        fractions = 0.5 + (0.5 + self.margin) * np.tanh((self.centre + self.spread * values) / 2)
        return np.clip(self.lower + (self.upper - self.lower) * fractions, self.lower, self.upper)

    def compute_log_jacobian(self, responses: Floats) -> float:
        """Return the log-likelihood of the uncensored responses minus that of their values."""
        below, above = self._compute_distances(responses[(self.lower < responses) & (responses < self.upper)])
        return float(np.log((1 / below + 1 / above) / self.spread).sum())

    def compute_means(self, cells: LatentCells) -> Draws:
        return np.clip(self._integrate_noise(cells, lambda responses: responses), self.lower, self.upper)

    def compute_variances(self, cells: LatentCells) -> Draws:
        means = self.compute_means(cells)
        variances = self._integrate_noise(cells, lambda responses: (responses - means) ** 2)
        return variances + 1e-9 * (self.upper - self.lower) ** 2

    def compute_quantiles(self, cells: LatentCells, probabilities: Draws | float) -> Draws:
        return self.to_responses(cells.compute_latent_quantiles(probabilities))

    def sample_responses(self, cells: LatentCells, rng: np.random.Generator) -> Draws:
        return self.to_responses(cells.sample_latent_values(rng) + cells.shifts)

    def compute_link_scales(self, noise_variances: Draws) -> float:
        return self.spread

    def _compute_distances(self, responses: Floats) -> tuple[Floats, Floats]:
        """Return the distances to the two asymptotes."""
        margin = self.margin * (self.upper - self.lower)
        return responses - self.lower + margin, self.upper - responses + margin

    def _integrate_noise(self, cells: LatentCells, function: Callable[[Draws], Draws]) -> Draws:
        means, sds = cells.predictors + cells.shifts, cells.latent_sds
        nodes = zip(_NODES.tolist(), _WEIGHTS.tolist(), strict=True)
        return np.asarray(
            sum(weight * function(self.to_responses(means + node * sds)) for node, weight in nodes)
        )
