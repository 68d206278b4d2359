"""Criterion G: the maximum prediction variance over a region."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, override

import numpy as np

from fewruns.allocation.features import DenseFeatureRows, Features, compute_weighted_gram
from fewruns.allocation.objectives.base import ConicForm
from fewruns.allocation.objectives.cones import ConicDesign, build_maximum_variance_form
from fewruns.allocation.objectives.information import ConvexCriterion, Trace, invert_information
from fewruns.allocation.objectives.move_scoring import MoveScorer
from fewruns.allocation.objectives.trace_blocks import TraceBlock
from fewruns.numerics import Bools, Floats, Ints, select_smallest

if TYPE_CHECKING:
    import cvxpy as cp

_ACTIVE_SET_SIZE = 1024


@dataclass(frozen=True, eq=False)
class MaximumVariance(ConvexCriterion):
    """max xᵀHx over the cells in `region`.

    For any distribution μ over the region, Σ μ xᵀHx is at most the maximum, so its tangent planes are lower
    bounds on G. They use μ ∝ `multipliers` · exp(`sharpness` · xᵀHx) on the `active_cells`.
    `refine_smoothing` updates the multipliers as in the exponential method of multipliers.
    """

    region: Ints
    active_cells: Ints
    multipliers: Floats
    sharpness: float = 0.0
    is_smooth = False

    @classmethod
    def from_region(cls, features: Features, region: Bools) -> MaximumVariance:
        """Create the criterion over the mask `region`, with uniform multipliers."""
        # Cells with equal features have equal variances; a random projection identifies the duplicates.
        direction = np.random.default_rng(0).normal(size=features.dimension)
        hashes = features.compute_linear_forms(direction)[region].round(13)
        distinct_cells = np.flatnonzero(region)[np.unique(hashes, return_index=True)[1]]
        objective = cls(features, np.sort(distinct_cells), np.arange(0), np.zeros(0))
        active_cells = objective.select_active_cells(np.eye(features.dimension))
        multipliers = np.full(len(active_cells), 1 / len(active_cells))
        return replace(objective, active_cells=active_cells, multipliers=multipliers)

    @override
    def evaluate_inverses(self, inverses: Floats, designs: Ints) -> Floats:
        if len(self.region) > _ACTIVE_SET_SIZE:
            return np.array([self._compute_region_variances(inverse).max() for inverse in inverses])
        vectors = self.features.vectors(self.region)
        values: Floats = np.einsum("kip,ip->ki", vectors @ inverses, vectors).max(axis=1)
        return values

    @override
    def compute_value_and_gradient(self, inverse: Floats) -> tuple[float, Floats]:
        target = compute_weighted_gram(self._active_rows.vectors, self._compute_softmax_weights(inverse))
        return Trace(self.features, target).compute_value_and_gradient(inverse)

    @override
    def refine_smoothing(self, cells: Ints, weights: Floats, sharpness: float) -> MaximumVariance:
        inverse = invert_information(self.features.select_rows(cells).compute_moment(weights))[0]
        softmax_weights = self._compute_softmax_weights(inverse)
        is_retained = softmax_weights > 1e-3 / len(softmax_weights)
        retained_cells = self.active_cells[is_retained]
        active_cells = np.union1d(retained_cells, self.select_active_cells(inverse))
        # The update is multiplicative, so a multiplier needs a positive floor to be able to grow again.
        multipliers = np.full(len(active_cells), 1e-2 / len(active_cells))
        multipliers[np.searchsorted(active_cells, retained_cells)] += softmax_weights[is_retained]
        objective = replace(self, active_cells=active_cells, multipliers=multipliers)
        max_variance = objective._active_rows.compute_quadratic_forms(inverse).max()
        return replace(objective, sharpness=sharpness / max_variance)

    @override
    def estimate_tangent_operations(self, cell_count: int, /) -> float:
        return (
            super().estimate_tangent_operations(cell_count) + 3 * len(self.active_cells) * self.dimension**2
        )

    @override
    def estimate_value_operations(self, run_count: int, /) -> float:
        return super().estimate_tangent_operations(self.features.cell_count)

    @override
    def get_scorer_factories(self) -> list[Callable[[Ints], MoveScorer]]:
        """Return a stage for Σ μ xᵀHx and then one for the maximum, whose plateaus stall a local search."""
        target = compute_weighted_gram(self._active_rows.vectors, self.multipliers) / self.multipliers.sum()
        return [Trace(self.features, target).build_scorer, self.build_scorer]

    @override
    def build_scorer(self, design: Ints) -> MoveScorer:
        inverse = self.compute_inverse(design)
        block = TraceBlock.from_shared_inverse(self.features, inverse, np.zeros((0, 0)))
        active_vectors = self.features.vectors(self.select_active_cells(inverse))
        return MoveScorer.from_blocks(block, active_vectors=active_vectors)

    @override
    def build_conic_form(self, z: cp.Expression, reference_weights: Floats, /) -> ConicForm:
        design = ConicDesign(self.features, z, reference_weights)
        return build_maximum_variance_form(design, self.features.vectors(self.region))

    @override
    def _compute_smoothing_error(self, inverse: Floats, smoothed_value: float) -> float:
        return float(self._active_rows.compute_quadratic_forms(inverse).max() - smoothed_value)

    @cached_property
    def _active_rows(self) -> DenseFeatureRows:
        return DenseFeatureRows(self.features.vectors(self.active_cells))

    def _compute_region_variances(self, inverse: Floats) -> Floats:
        """Compute xᵀHx for the cells in the region."""
        return self.features.compute_quadratic_forms(inverse)[self.region]

    def select_active_cells(self, inverse: Floats) -> Ints:
        """Select the cells of largest variance, in decreasing order."""
        variances = self._compute_region_variances(inverse)
        indices = select_smallest(np.arange(len(variances)), -variances, _ACTIVE_SET_SIZE)
        return self.region[indices[np.argsort(-variances[indices])]]

    def _compute_softmax_weights(self, inverse: Floats) -> Floats:
        """Compute the distribution μ on the active cells."""
        variances = self._active_rows.compute_quadratic_forms(inverse)
        weights: Floats = self.multipliers * np.exp(self.sharpness * (variances - variances.max()))
        return weights / float(weights.sum())
