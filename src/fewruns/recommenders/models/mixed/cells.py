"""`fewruns.effects.posterior.CellDraws` for a response family."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import final

import numpy as np

from fewruns.effects.posterior import Draws
from fewruns.recommenders.models.mixed.families.base import Family, LatentCells


@final
@dataclass(frozen=True)
class FamilyCells:
    """Responses of `family`, multiplied by an independent 0/1 response from `occurrence` if there is one."""

    family: Family
    latent: LatentCells
    occurrence: FamilyCells | None = None

    @cached_property
    def means(self) -> Draws:
        """The expected responses."""
        means = self.family.compute_means(self.latent)
        return means if self.occurrence is None else means * self.occurrence.means

    @cached_property
    def variances(self) -> Draws:
        """The variances of the responses."""
        variances = self.family.compute_variances(self.latent)
        if self.occurrence is None:
            return variances
        squared_means = self.family.compute_means(self.latent) ** 2
        return self.occurrence.means * variances + self.occurrence.variances * squared_means

    def sample_responses(self, rng: np.random.Generator) -> Draws:
        """Return one new response for each entry of `means`."""
        responses = self.family.sample_responses(self.latent, rng)
        return responses if self.occurrence is None else responses * self.occurrence.sample_responses(rng)

    def map_latent(self, function: Callable[[LatentCells], LatentCells]) -> FamilyCells:
        """Return the cells with `function` applied to the parameters of each part."""
        return FamilyCells(
            self.family, function(self.latent), self.occurrence and self.occurrence.map_latent(function)
        )
