"""Draw a new wave, and combine its sampling weights with those of the previous waves.

Let the previous waves give item j the inclusion probability π₀ and the weight ω₀, and let π ≥ π₀ be the
optimum for the total budget. The new wave draws from the unlabelled items with probabilities q, and

    ω = α ω₀ + (1 − α) · (1 if previously labelled, 1/q if drawn now),   α = (1/π − 1) / (1/π₀ − 1).

Both parts have mean 1, and α does not depend on the draw, so the estimate is unbiased. This α makes
ω ≈ 1/π, so the waves together are as precise as a single draw of their total size.
"""

import os
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fewruns.data.ids import get_indices
from fewruns.data.tables import TableLike
from fewruns.errors import InputError
from fewruns.external_types import FloatSeries
from fewruns.labelling.frames import build_frame
from fewruns.labelling.populations.alignment import load_table_by_id
from fewruns.labelling.populations.base import Population
from fewruns.labelling.populations.usage import Usage
from fewruns.labelling.sampling.sample import Sample, align_sample, get_sample_path
from fewruns.labelling.sampling.variance import compute_balancing_variables, compute_exclusion_odds
from fewruns.numerics import Bools, Floats, Ints

type LabelledItems = Sample | Iterable[Hashable] | TableLike


@dataclass(frozen=True, eq=False)
class PreviousWaves:
    """For each item: its inclusion probability π₀, the wave that drew it (or -1), and its weight ω₀."""

    probabilities: Floats
    waves: NDArray[np.int16]
    weights: Floats
    wave_count: int = 0

    @property
    def is_labelled(self) -> Bools:
        """Whether each item already has a label."""
        return self.waves >= 0

    @property
    def is_random(self) -> bool:
        """Whether some inclusion probability is strictly between 0 and 1."""
        return bool(((self.probabilities > 0) & (self.probabilities < 1)).any())

    def compute_mixing_weights(self, cumulative_probabilities: Floats) -> Floats:
        """Return α, the fraction of each item's weight that comes from the previous waves."""
        if not self.is_random:
            return np.broadcast_to(0.0, len(self.probabilities))
        previous_odds = compute_exclusion_odds(self.probabilities)
        odds = compute_exclusion_odds(cumulative_probabilities)
        return np.divide(odds, previous_odds, out=np.zeros_like(previous_odds), where=previous_odds > 0)

    def shrink_probabilities(
        self, cumulative_probabilities: Floats, variance_weights: Floats, wave_variance: float
    ) -> Floats:
        """Shrink `cumulative_probabilities` towards π₀ if the new wave would increase the total variance.

        That can happen with few items, or a reserve that is most of the budget. Then 1 − α is scaled by
        the factor that minimises the variance, which is quadratic in it.
        """
        odds = compute_exclusion_odds(self.probabilities)
        new_fraction = 1 - self.compute_mixing_weights(cumulative_probabilities)
        linear = variance_weights @ (new_fraction * odds)
        quadratic = variance_weights @ (new_fraction**2 * odds) + wave_variance
        if quadratic <= 2 * linear or variance_weights[self.probabilities == 0].any():
            return cumulative_probabilities
        shrunk_odds = (1 - new_fraction * linear / quadratic) * odds
        return np.where(odds > 0, 1 / (1 + shrunk_odds), cumulative_probabilities)


@dataclass(frozen=True, eq=False)
class WaveDesign:
    """The sampling design of a new wave.

    Attributes
    ----------
    population : Population
        The items.
    probabilities : numpy.ndarray
        q, the inclusion probabilities of this wave, with 1 for previously labelled items.
    cumulative_probabilities : numpy.ndarray
        π, the inclusion probabilities over all waves.
    mixing_weights : numpy.ndarray
        α, the fraction of each item's weight that comes from the previous waves.
    costs : numpy.ndarray
        The cost of each label.
    balancing_variables : numpy.ndarray
        Items × variables, whose totals the draw estimates almost exactly.
    order : numpy.ndarray or None
        The order of the items along which the draw is stratified.
    previous_waves : PreviousWaves
        The waves that this one extends.
    """

    population: Population
    probabilities: Floats
    cumulative_probabilities: Floats
    mixing_weights: Floats
    costs: Floats
    balancing_variables: Floats
    order: Ints | None
    previous_waves: PreviousWaves

    @classmethod
    def from_probabilities(
        cls,
        population: Population,
        probabilities: Floats,
        cumulative_probabilities: Floats,
        costs: Floats,
        influence: Floats,
        previous_waves: PreviousWaves,
    ) -> Self:
        """Return the design that is stratified by the guesses and, for a `Usage`, balanced on `influence`."""
        # The label model of a flat table already adjusts for the covariates that make up the influence.
        variables = (
            compute_balancing_variables(influence, probabilities)
            if isinstance(population, Usage)
            else np.empty((len(costs), 0))
        )
        order = None
        if population.guesses is not None:
            # Random tie-breaking keeps the input's row order out of the design.
            jitter = 1e-9 * np.random.default_rng(0).random(len(costs))
            order = np.argsort(population.guesses.compute_sort_keys() + jitter)
        alpha = previous_waves.compute_mixing_weights(cumulative_probabilities)
        return cls(
            population,
            probabilities,
            cumulative_probabilities,
            alpha,
            costs,
            variables,
            order,
            previous_waves,
        )

    @cached_property
    def _probability_series(self) -> FloatSeries:
        """π by item. Samples hold shallow copies, which copy-on-write keeps independent."""
        return pd.Series(self.cumulative_probabilities, self.population.items, name="probability", copy=False)

    def rescale_increments(self, factors: Floats) -> Self:
        """Return the design with π − π₀ multiplied by `factors` at the same cost, and α unchanged."""
        previous_probabilities = self.previous_waves.probabilities
        increments = self.cumulative_probabilities - previous_probabilities
        increments *= factors * (self.costs @ increments) / (self.costs @ (increments * factors) or 1.0)
        is_certain = self.cumulative_probabilities == 1
        probabilities = np.where(is_certain, 1.0, np.minimum(previous_probabilities + increments, 1 - 1e-9))
        return replace(self, cumulative_probabilities=probabilities)

    def draw_sample(self, seed: int) -> Sample:
        """Draw the wave by the cube method, and return the sample of all waves."""
        # Deferred because it imports Numba.
        from fewruns.labelling.sampling.cube import draw_cube_sample

        previous, wave = self.previous_waves, self.previous_waves.wave_count + 1
        # The wave number keeps waves independent when they are drawn with the same seed.
        rng = np.random.default_rng([seed, wave])
        is_drawn = draw_cube_sample(self.probabilities, self.costs, self.balancing_variables, rng, self.order)
        indices = np.flatnonzero(is_drawn)

        alpha, is_new = self.mixing_weights[indices], previous.waves[indices] < 0
        waves = np.where(is_new, wave, previous.waves[indices].astype(np.int64))
        weights = alpha * previous.weights[indices] + (1 - alpha) / self.probabilities[indices]
        table = build_frame(self.population.items[indices], wave=waves, weight=weights)
        probabilities = self._probability_series.copy(deep=False)
        cost = float(self.costs[indices[is_new]].sum())
        return Sample(table, probabilities, self.population.fingerprint, wave, cost)


def read_previous_waves(population: Population, labelled: LabelledItems | None) -> PreviousWaves:
    """Read a previous sample, its file, or the ids of items that were labelled with probability 1."""
    if isinstance(labelled, str | os.PathLike) and Path(labelled).suffix == ".json":
        labelled = Sample.load(labelled)
    waves, weights = np.full(len(population.items), -1, np.int16), np.zeros(len(population.items))
    if isinstance(labelled, Sample):
        indices, probabilities = align_sample(labelled, population)
        waves[indices], weights[indices] = labelled.table["wave"], labelled.table["weight"]
        return PreviousWaves(probabilities, waves, weights, labelled.wave)
    if labelled is not None:
        indices = _read_labelled_indices(population, labelled)
        waves[indices], weights[indices] = 0, 1.0
    return PreviousWaves(weights, waves, weights)


def _read_labelled_indices(population: Population, labelled: object) -> Ints:
    """Return the indices in `population` of a collection of ids, or of the items in a table."""
    if isinstance(labelled, str | os.PathLike) and (sample_path := get_sample_path(labelled)).exists():
        raise InputError(
            f"labelled={labelled} is the sheet of a random sample; treating its inclusion probabilities "
            "as 1 can increase the variance.",
            f"Give {sample_path} as labelled.",
        )
    if isinstance(labelled, str | os.PathLike | pd.DataFrame):
        table = load_table_by_id(labelled, "labelled", "item", population.items)
        return get_indices(
            table.parse_ids("item"),
            population.items,
            location=table.describe_row,
            kind="item",
            source_name=population.source_name,
        )
    if not isinstance(labelled, Iterable):
        raise InputError(f"labelled={labelled!r} must be a collection of item ids or a previous Sample.")
    ids = list(labelled)
    if len(ids) > 2 and set(ids) <= {0, 1}:
        raise InputError(
            "labelled contains only 0 and 1.", "Pass the items' ids, not their labels or a mask."
        )
    return get_indices(
        ids, population.items, location="labelled", kind="item", source_name=population.source_name
    )
