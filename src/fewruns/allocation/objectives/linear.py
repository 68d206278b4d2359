"""Objectives with a linear term: a total cost alone, or in combination with a variance criterion."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, override

import numpy as np

from fewruns.allocation.objectives.base import ConicForm, Lineariser, Objective, Tangent
from fewruns.allocation.objectives.move_scoring import MoveScorer
from fewruns.numerics import Floats, Ints

if TYPE_CHECKING:
    import cvxpy as cp

type Sense = Literal[1, -1]
"""The factor that converts a minimised value to the user's: 1 for a cost, −1 for a score."""


@dataclass(frozen=True, eq=False)
class LinearObjective(Objective):
    """Σ costs·z, with costs of any sign. A score is stored negated, with `sense` −1."""

    costs: Floats
    sense: Sense = 1

    @property
    @override
    def dimension(self) -> int:
        return 0

    @override
    def compute_values(self, designs: Ints) -> Floats:
        values: Floats = self.costs[designs].sum(axis=1)
        return values

    @override
    def compute_variances(self, design: Ints) -> Floats:
        raise TypeError("A linear objective has no statistical model, so it defines no variances.")

    @override
    def build_lineariser(self, cells: Ints) -> Lineariser:
        gradient = self.costs[cells]
        return lambda weights: Tangent(float(gradient @ weights), gradient, self.costs.copy)

    @override
    def estimate_tangent_operations(self, cell_count: int, /) -> float:
        return cell_count

    @override
    def get_scorer_factories(self) -> list[Callable[[Ints], MoveScorer]]:
        """Return no stages: a MILP replaces the exchange search."""
        return []

    @override
    def build_conic_form(self, z: cp.Expression, reference_weights: Floats, /) -> ConicForm:
        return self.costs @ z, []


@dataclass(frozen=True, eq=False, kw_only=True)
class ConstrainedCost(LinearObjective):
    """Σ costs·z on the designs whose `criterion` is at most `limit`, and infinity on the others."""

    criterion: Objective
    limit: float
    _criterion_values: dict[int, float] = field(default_factory=dict, init=False, repr=False)

    def evaluate_criterion(self, design: Ints) -> float:
        """Return the criterion of `design`. It is cached, since it can cost as much as a whole search."""
        key = hash(design.tobytes())
        if key not in self._criterion_values:
            self._criterion_values[key] = self.criterion.compute_value(design)
        return self._criterion_values[key]

    def record_criterion(self, design: Ints, value: float) -> None:
        """Add a known value to the cache of `evaluate_criterion`."""
        self._criterion_values[hash(design.tobytes())] = value

    @override
    def compute_value(self, design: Ints) -> float:
        return float(self.costs[design].sum()) if self.evaluate_criterion(design) <= self.limit else np.inf

    @override
    def estimate_value_operations(self, run_count: int, /) -> float:
        return self.criterion.estimate_value_operations(run_count)

    @override
    def compute_values(self, designs: Ints) -> Floats:
        is_within_limit = self.criterion.compute_values(designs) <= self.limit
        return np.where(is_within_limit, self.costs[designs].sum(axis=1), np.inf)


@dataclass(frozen=True, eq=False)
class Lagrangian(Objective):
    """criterion + (Σ costs·z − min_cost) / multiplier, whose relaxation prices a `ConstrainedCost`.

    `min_cost` is a lower bound on the cost, so the values are positive, as the relaxation requires.
    """

    criterion: Objective
    costs: Floats
    min_cost: float
    multiplier: float

    def __post_init__(self) -> None:
        vars(self).update(is_convex=self.criterion.is_convex, is_smooth=self.criterion.is_smooth)

    @property
    @override
    def dimension(self) -> int:
        return self.criterion.dimension

    @override
    def compute_values(self, designs: Ints) -> Floats:
        penalties = (self.costs[designs].sum(axis=1) - self.min_cost) / self.multiplier
        values: Floats = self.criterion.compute_values(designs) + penalties
        return values

    @override
    def compute_variances(self, design: Ints) -> Floats:
        return self.criterion.compute_variances(design)

    @override
    def build_lineariser(self, cells: Ints) -> Lineariser:
        linearise, slopes = self.criterion.build_lineariser(cells), self.costs[cells] / self.multiplier

        def compute_tangent(weights: Floats) -> Tangent | None:
            if (tangent := linearise(weights)) is None:
                return None
            return replace(
                tangent,
                value=tangent.value + float(slopes @ weights) - self.min_cost / self.multiplier,
                gradient=tangent.gradient + slopes,
                compute_full_gradient=lambda: tangent.compute_full_gradient() + self.costs / self.multiplier,
            )

        return compute_tangent

    @override
    def estimate_tangent_operations(self, cell_count: int, /) -> float:
        return self.criterion.estimate_tangent_operations(cell_count)

    @override
    def refine_smoothing(self, cells: Ints, weights: Floats, sharpness: float) -> Lagrangian:
        return replace(self, criterion=self.criterion.refine_smoothing(cells, weights, sharpness))

    @override
    def get_scorer_factories(self) -> list[Callable[[Ints], MoveScorer]]:
        """Return no stages: `search.tradeoff` scores the two terms separately."""
        return []

    @override
    def build_conic_form(self, z: cp.Expression, reference_weights: Floats, /) -> ConicForm:
        value, cones = self.criterion.build_conic_form(z, reference_weights)
        return value + (self.costs @ z - self.min_cost) / self.multiplier, cones


def get_sense(objective: Objective) -> Sense:
    """Return −1 if `objective` is a negated score, and otherwise 1."""
    return objective.sense if isinstance(objective, LinearObjective) else 1
