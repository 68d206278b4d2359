"""The population of users or tasks under each draw: new members, and the variance that they add."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fewruns.numerics import Ints
from fewruns.recommenders.models.mixed.draws import Float32s, compute_second_moments


@dataclass(frozen=True)
class Population:
    """A zero-mean Gaussian fitted to each draw of `effects`, and the empirical distribution of `noise`.

    The arrays are those of one side in `PosteriorDraws`.
    """

    effects: Float32s
    noise: Float32s

    @cached_property
    def covariances(self) -> Float32s:
        """The covariance of the effects in each draw, whose scale is uncertain when there are few members."""
        member_count = self.effects.shape[1] - 1
        chi_squares = np.random.default_rng(0).chisquare(member_count + 2, (len(self.effects), 1, 1))
        return np.asarray(compute_second_moments(self.effects) * (member_count + 2) / chi_squares, np.float32)

    def add_members(self, rows: Ints, rng: np.random.Generator) -> tuple[Float32s, Float32s, Ints]:
        """Return the effects, noise factors and rows, with a new member for each row that is −1."""
        if not (is_new := rows < 0).any():
            return self.effects, self.noise, rows
        (draw_count, row_count, width), new_count = self.effects.shape, int(is_new.sum())
        eigenvalues, eigenvectors = np.linalg.eigh(self.covariances)
        factors = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None]
        effects = rng.standard_normal((draw_count, new_count, width), np.float32) @ factors.mT
        noise = np.take_along_axis(
            self.noise, rng.integers(row_count - 1, size=(draw_count, new_count)), axis=1
        )
        new_rows = np.where(is_new, row_count - 1 + is_new.cumsum(), rows)
        return np.hstack([self.effects, effects]), np.hstack([self.noise, noise]), new_rows

    def compute_variances(self, features: Float32s) -> Float32s:
        """Return the variance of a member's effects times each row of each draw of `features`."""
        return np.asarray(np.sum(features @ self.covariances * features, axis=2))
