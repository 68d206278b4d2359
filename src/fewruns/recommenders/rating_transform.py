"""The map from responses on any scale to training targets of order 1."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from fewruns.numerics import Floats
from fewruns.recommenders.observations import find_dislikes
from fewruns.recommenders.serialization import serializable

_MAX_KNOTS = 256
# A dislike also shows interest in that kind of item, so a target as large as a like's makes lists worse.
_DISLIKE_WEIGHT = 1 / 3


@serializable("rating_transform")
@dataclass(frozen=True)
class RatingTransform:
    """An increasing, piecewise linear map that is constant outside the range of `knots`."""

    knots: Floats
    values: Floats

    @classmethod
    def fit_linear(cls, ratings: Floats, origin: float, scale: float) -> RatingTransform:
        """Return (r − origin) / scale over the range of `ratings`."""
        knots = np.array([ratings.min(), ratings.max()])
        return cls(knots, (knots - origin) / scale)

    @classmethod
    def fit_percentiles(cls, ratings: Floats) -> RatingTransform:
        """Return the fraction of `ratings` below r, plus half the fraction equal to r."""
        levels, counts = np.unique(ratings, return_counts=True)
        fractions = (np.cumsum(counts) - counts / 2) / len(ratings)
        if len(levels) <= _MAX_KNOTS:
            return cls(levels, fractions)
        indices = np.unique(np.searchsorted(fractions, np.linspace(fractions[0], fractions[-1], _MAX_KNOTS)))
        return cls(levels[indices], fractions[indices])

    @classmethod
    def fit_preferences(cls, ratings: Floats, imputed_value: float | None = None) -> RatingTransform:
        """Return the map to ranking targets: a missing cell is 0, and the mean absolute target is 1.

        Without `imputed_value`, the rating of a missing cell, percentiles are mapped to a scale of 1 to 5.
        The targets then depend only on the order of the ratings, whether they are stars, clicks or counts.
        On a signed scale, dislikes are mapped separately, by magnitude, to negative targets.
        """
        if imputed_value is not None:
            return cls.fit_linear(
                ratings, imputed_value, float(np.abs(ratings - imputed_value).mean()) or 1.0
            )
        percentiles = cls.fit_percentiles(ratings)
        knots, targets = percentiles.knots, (1 + 4 * percentiles.values) / 3
        if (is_dislike := find_dislikes(knots)).any():
            targets[is_dislike] = -_DISLIKE_WEIGHT * cls.fit_preferences(-ratings[ratings < 0])(
                -knots[is_dislike]
            )
        return cls(knots, targets)

    def __call__(self, ratings: Floats) -> Floats:
        return np.interp(ratings, self.knots, self.values)

    def transform_matrix(self, ratings: sp.csr_array[np.float64]) -> sp.csr_array[np.float32]:
        """Transform the stored entries, and convert to the 32-bit types that the Numba kernels take."""
        targets = self(ratings.data).astype(np.float32)
        indices, indptr = ratings.indices.astype(np.int32), ratings.indptr.astype(np.int32)
        return sp.csr_array((targets, indices, indptr), ratings.shape)
