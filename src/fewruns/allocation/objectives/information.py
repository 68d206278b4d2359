"""Criteria of the information matrix M(z) = Σ z x xᵀ: the traces I and A, the determinant D, and V."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, override

import numpy as np

from fewruns.allocation.features import FeatureRows, Features
from fewruns.allocation.objectives.base import ConicForm, Lineariser, Objective, Tangent
from fewruns.allocation.objectives.cones import ConicDesign, build_determinant_form, build_trace_form
from fewruns.allocation.objectives.move_scoring import MoveScorer
from fewruns.allocation.objectives.trace_blocks import TraceBlock
from fewruns.numerics import Bools, Floats, Ints

if TYPE_CHECKING:
    import cvxpy as cp

# M is treated as singular if the ratio of an eigenvalue to their mean is below about this.
_SINGULARITY_TOLERANCE = 1e-12


def invert_information(information: Floats) -> tuple[Floats, Bools]:
    """Return the inverse of each matrix in a stack, and whether each is numerically nonsingular."""
    dimension = information.shape[-1]
    scale = np.trace(information, axis1=-2, axis2=-1)[..., None, None] / dimension + 1e-30
    # The ridge prevents LinAlgError, and gives a singular matrix an inverse that fails the test below.
    inverse = np.linalg.inv(information + 1e-2 * _SINGULARITY_TOLERANCE * scale * np.eye(dimension))
    diagonal = np.diagonal(inverse * scale, axis1=-2, axis2=-1)
    return inverse, np.asarray(((diagonal > 0) & (diagonal < 1 / _SINGULARITY_TOLERANCE)).all(axis=-1))


def _invert_if_positive_definite(information: Floats) -> Floats | None:
    """Return the inverse, or None if negative weights or too small a support prevent definiteness."""
    inverse, is_nonsingular = invert_information(information)
    return inverse if is_nonsingular and np.linalg.eigvalsh(information)[0] > 0 else None


@dataclass(frozen=True, eq=False)
class InformationObjective(Objective):
    """A criterion in terms of H = (prior + M(z))⁻¹.

    Parameters
    ----------
    features : Features
        The feature vectors x.
    prior : numpy.ndarray of float, shape (dimension, dimension), optional
        The prior precision matrix; zero by default.
    """

    features: Features
    prior: Floats | float = field(default=0.0, kw_only=True)

    @property
    @override
    def dimension(self) -> int:
        return self.features.dimension

    @abstractmethod
    def evaluate_inverses(self, inverses: Floats, designs: Ints) -> Floats:
        """Evaluate nonsingular designs from their matrices H.

        Parameters
        ----------
        inverses : numpy.ndarray of float, shape (design_count, dimension, dimension)
            H for each design.
        designs : numpy.ndarray of int, shape (design_count, design_size)
            The cell indices of each design.

        Returns
        -------
        numpy.ndarray of float, shape (design_count,)
        """

    @abstractmethod
    def build_scorer(self, design: Ints) -> MoveScorer:
        """Build the incremental evaluator of the moves from a design.

        Parameters
        ----------
        design : numpy.ndarray of int, shape (design_size,)
            The cell indices of a nonsingular design.

        Returns
        -------
        MoveScorer
        """

    def compute_inverse(self, design: Ints) -> Floats:
        """Compute H for one design.

        Parameters
        ----------
        design : numpy.ndarray of int, shape (design_size,)
            Cell indices.

        Returns
        -------
        numpy.ndarray of float, shape (dimension, dimension)
        """
        return invert_information(self._compute_information(design))[0]

    @override
    def compute_values(self, designs: Ints) -> Floats:
        values = np.full(len(designs), np.inf)
        batch_size = max(1, 200_000 // (max(designs.shape[1], self.dimension) * self.dimension))
        for start in range(0, len(designs), batch_size):
            batch = designs[start : start + batch_size]
            inverses, is_nonsingular = invert_information(self._compute_information(batch))
            indices = np.flatnonzero(is_nonsingular)
            values[start + indices] = self.evaluate_inverses(inverses[indices], batch[indices])
        return values

    @override
    def compute_variances(self, design: Ints) -> Floats:
        return self.features.compute_quadratic_forms(self.compute_inverse(design))

    @override
    def estimate_tangent_operations(self, cell_count: int, /) -> float:
        p = self.dimension
        if self.features.pair.shape[1]:
            return (2 * cell_count + 5 * p) * p**2
        cell_operations = (self.features.cell_count + 4 * cell_count) * (p + 20)
        return cell_operations + (3 * sum(self.features.shape) + 5 * p) * p**2

    @override
    def estimate_value_operations(self, run_count: int, /) -> float:
        return (run_count + 5 * self.dimension) * self.dimension**2

    @override
    def get_scorer_factories(self) -> list[Callable[[Ints], MoveScorer]]:
        return [self.build_scorer]

    def _compute_information(self, designs: Ints) -> Floats:
        """Compute prior + M for one design, or for each row of `designs`."""
        vectors = self.features.vectors(designs)
        information: Floats = self.prior + vectors.mT @ vectors
        return information


class ConvexCriterion(InformationObjective):
    """A convex criterion that depends on z only through H.

    A subclass implements `evaluate_inverses`, `compute_value_and_gradient`, `build_scorer` and
    `build_conic_form`.
    """

    @abstractmethod
    def compute_value_and_gradient(self, inverse: Floats) -> tuple[float, Floats]:
        """Compute the criterion and its derivative with respect to M.

        Parameters
        ----------
        inverse : numpy.ndarray of float, shape (dimension, dimension)
            The matrix H.

        Returns
        -------
        value : float
            The criterion at H.
        form : numpy.ndarray of float, shape (dimension, dimension)
            The matrix Q for which the derivative with respect to a cell's weight is −xᵀQx.
        """

    @override
    def build_lineariser(self, cells: Ints) -> Lineariser:
        rows = self.features.select_rows(cells)

        def compute_tangent(weights: Floats) -> Tangent | None:
            inverse = _invert_if_positive_definite(self.prior + rows.compute_moment(weights))
            if inverse is None:
                return None
            value, form = self.compute_value_and_gradient(inverse)
            return Tangent(
                value,
                rows.compute_quadratic_forms(-form),
                lambda: self.features.compute_quadratic_forms(-form),
                self._compute_smoothing_error(inverse, value),
            )

        return compute_tangent

    def _compute_smoothing_error(self, inverse: Floats, smoothed_value: float) -> float:
        """Compute the criterion at H minus `smoothed_value`, which is 0 unless it is nonsmooth."""
        return 0.0


@dataclass(frozen=True, eq=False)
class Trace(ConvexCriterion):
    """The linear criterion tr(B H).

    Parameters
    ----------
    features : Features
        The feature vectors x.
    target : numpy.ndarray of float, shape (dimension, dimension)
        The positive semidefinite matrix B.
    prior : numpy.ndarray of float, shape (dimension, dimension), optional
        The prior precision matrix; zero by default.

    Examples
    --------
    >>> import numpy as np
    >>> from fewruns.allocation.features import Features
    >>> from fewruns.allocation.objectives.information import Trace
    >>> features = Features.from_pairs(np.array([[1.0, 0], [0, 1], [1, 0], [0, 2]]), shape=(2, 2))
    >>> round(Trace(features, np.eye(2)).compute_value(np.array([0, 3])), 6)
    1.25
    """

    target: Floats

    @override
    def evaluate_inverses(self, inverses: Floats, designs: Ints) -> Floats:
        values: Floats = np.einsum("pq,kpq->k", self.target, inverses)
        return values

    @override
    def compute_value_and_gradient(self, inverse: Floats) -> tuple[float, Floats]:
        return float(np.vdot(self.target, inverse)), inverse @ self.target @ inverse

    @override
    def build_scorer(self, design: Ints) -> MoveScorer:
        block = TraceBlock.from_shared_inverse(self.features, self.compute_inverse(design), self.target)
        return MoveScorer.from_blocks(block)

    @override
    def build_conic_form(self, z: cp.Expression, reference_weights: Floats, /) -> ConicForm:
        return build_trace_form(ConicDesign(self.features, z, reference_weights, self.prior), self.target)


@dataclass(frozen=True, eq=False)
class Determinant(ConvexCriterion):
    """The criterion scale · det(H)^(1/p), where p is the dimension.

    Parameters
    ----------
    features : Features
        The feature vectors x.
    scale : float
        The factor that converts the value from the orthonormal basis to the covariates' units.
    prior : numpy.ndarray of float, shape (dimension, dimension), optional
        The prior precision matrix; zero by default. The conic form omits it.
    """

    scale: float

    @override
    def evaluate_inverses(self, inverses: Floats, designs: Ints) -> Floats:
        values: Floats = self.scale * np.exp(np.linalg.slogdet(inverses).logabsdet / self.dimension)
        return values

    @override
    def compute_value_and_gradient(self, inverse: Floats) -> tuple[float, Floats]:
        value = float(self.evaluate_inverses(inverse, np.arange(0)))
        return value, inverse * (value / self.dimension)

    @override
    def build_scorer(self, design: Ints) -> MoveScorer:
        inverse = self.compute_inverse(design)
        value, _ = self.compute_value_and_gradient(inverse)
        block = TraceBlock.from_shared_inverse(self.features, inverse, np.zeros((0, 0)))
        return MoveScorer.from_blocks(block, log_determinant_weight=value / self.dimension)

    @override
    def build_conic_form(self, z: cp.Expression, reference_weights: Floats, /) -> ConicForm:
        value, constraints = build_determinant_form(ConicDesign(self.features, z, reference_weights))
        return value * self.scale, constraints


@dataclass(frozen=True, eq=False)
class SelectedCellTrace(InformationObjective):
    """tr(B(z) H) with B(z) = Σ z f x xᵀ: the leverages of the selected cells, weighted by the `density` f."""

    density: Floats
    is_convex = False

    @property
    @override
    def is_constant(self) -> bool:
        return bool(np.ptp(self.density) <= 1e-9 * self.density.max())

    @override
    def evaluate_inverses(self, inverses: Floats, designs: Ints) -> Floats:
        vectors = self.features.vectors(designs)
        values: Floats = np.einsum("ksp,ksp,ks->k", vectors @ inverses, vectors, self.density[designs])
        return values

    @override
    def build_lineariser(self, cells: Ints) -> Lineariser:
        rows, density = self.features.select_rows(cells), self.density[cells]

        def compute_tangent(weights: Floats) -> Tangent | None:
            inverse = _invert_if_positive_definite(rows.compute_moment(weights))
            if inverse is None:
                return None
            target = rows.compute_moment(weights * density)
            value, form = Trace(self.features, target).compute_value_and_gradient(inverse)

            def compute_gradient(rows: FeatureRows, density: Floats) -> Floats:
                return density * rows.compute_quadratic_forms(inverse) - rows.compute_quadratic_forms(form)

            gradient = compute_gradient(rows, density)
            return Tangent(value, gradient, lambda: compute_gradient(self.features, self.density))

        return compute_tangent

    @override
    def build_scorer(self, design: Ints) -> MoveScorer:
        target = self.features.select_rows(design).compute_moment(self.density[design])
        block = TraceBlock.from_shared_inverse(self.features, self.compute_inverse(design), target)
        return MoveScorer.from_blocks(block, density=self.density)

    @override
    def build_conic_form(self, z: cp.Expression, reference_weights: Floats, /) -> ConicForm:
        """Build the convex approximation that fixes B at `reference_weights`."""
        target = self.features.compute_moment(reference_weights * self.density)
        return Trace(self.features, target).build_conic_form(z, reference_weights)
