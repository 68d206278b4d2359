"""The criteria as second-order cones, after Sagnol and Harman (2015).

The best linear unbiased estimate of cᵀβ is Σ yᵢ·responseᵢ with Σ yᵢxᵢ = c, and has the variance Σ yᵢ²/zᵢ.
Each yᵢ² ≤ tᵢzᵢ is one cone.
"""

from typing import TYPE_CHECKING

import numpy as np

from fewruns.allocation.features import Features
from fewruns.allocation.objectives.base import ConicForm
from fewruns.errors import InputError
from fewruns.numerics import Floats

if TYPE_CHECKING:
    import cvxpy as cp

MAX_NONZEROS = 4_000_000
"""CVXPY and Clarabel use about 500 bytes for each, and Clarabel aborts the process if an allocation fails."""

REGION_OVERHEAD = 6
"""The relative cost of a coefficient of G, which has CVXPY variables for each cell of its region."""


class ConicDesign:
    """Variable weights z on feature vectors x, rescaled so that conic solvers are accurate.

    A prior precision matrix enters as pseudo-observations of weight 1.
    """

    def __init__(
        self, features: Features, z: cp.Expression, reference_weights: Floats, prior: Floats | float = 0.0
    ) -> None:
        import cvxpy as cp

        validate_nonzero_count(features.cell_count * features.dimension**2)
        self.run_count = float(reference_weights.sum())
        prior_vectors = np.zeros((0, features.dimension))
        if isinstance(prior, np.ndarray):
            prior_vectors = factorise_psd(prior).T
        self.weights = cp.hstack([z, np.ones(len(prior_vectors))]) if len(prior_vectors) else z
        vectors = np.vstack([features.vectors(np.arange(features.cell_count)), prior_vectors])
        # One factor brings M near the identity. The other scales t like z, since yᵢ² is about 1/run_count.
        self.vectors = vectors / np.sqrt(self.run_count) / np.sqrt(self.run_count)

    def build_variance_cones(self, y: cp.Expression) -> ConicForm:
        """Build a vector t and the cones ‖yᵢ‖² ≤ tᵢzᵢ for the rows of `y`."""
        import cvxpy as cp

        t = cp.Variable(len(self.vectors))
        return t, [build_rotated_cones(y, t, self.weights)]

    def build_total_variance(self, contrasts: Floats) -> ConicForm:
        """Build Σ cᵀM⁻¹c over the columns c of `contrasts`."""
        import cvxpy as cp

        norm = float(np.linalg.norm(contrasts))
        y = cp.Variable((len(self.vectors), contrasts.shape[1]))
        t, cones = self.build_variance_cones(y)
        unbiasedness = self.vectors.T @ y == contrasts / norm
        return cp.sum(t) * (norm / self.run_count) ** 2, [unbiasedness, *cones]


def build_rotated_cones(y: cp.Expression, t: cp.Expression, z: cp.Expression) -> cp.Constraint:
    """Build the cones ‖yᵢ‖² ≤ tᵢzᵢ for the rows of `y`."""
    import cvxpy as cp

    return cp.SOC(t + z, cp.hstack([2 * y, cp.reshape(t - z, (-1, 1), order="C")]), axis=1)


def build_trace_form(design: ConicDesign, target: Floats) -> ConicForm:
    """Build tr(B M⁻¹), where B is `target`."""
    return design.build_total_variance(factorise_psd(target))


def build_maximum_variance_form(design: ConicDesign, region_vectors: Floats) -> ConicForm:
    """Build max xᵀM⁻¹x over the rows x of `region_vectors`."""
    import cvxpy as cp

    validate_nonzero_count(REGION_OVERHEAD * design.vectors.size * len(region_vectors))
    forms = [design.build_total_variance(x[:, None]) for x in region_vectors if x.any()]
    variances = cp.hstack([variance for variance, _ in forms])
    return cp.max(variances), [constraint for _, constraints in forms for constraint in constraints]


def build_determinant_form(design: ConicDesign) -> ConicForm:
    """Build det(M)^(−1/p), through a triangular J whose diagonal has the product det M."""
    import cvxpy as cp

    vector_count, p = design.vectors.shape
    y = cp.Variable((vector_count, p))
    j = design.vectors.T @ y
    diagonal = cp.Variable(p)
    constraints = [cp.multiply(np.tri(p).T, j) == cp.diag(diagonal)] if p > 1 else [j[0] == diagonal]
    for k in range(p):
        t, cones = design.build_variance_cones(y[:, k : k + 1])
        constraints += [cp.sum(t) / design.run_count <= diagonal[k], *cones]
    return cp.inv_pos(cp.geo_mean(diagonal) if p > 1 else diagonal[0]) / design.run_count, constraints


def validate_nonzero_count(nonzero_count: int) -> None:
    """Raise `InputError` if a conic model would have more than `MAX_NONZEROS` coefficients."""
    if nonzero_count > MAX_NONZEROS:
        raise InputError(
            f"The conic model would have {nonzero_count:,} coefficients, over the limit of {MAX_NONZEROS:,}.",
            'Use method="auto" with no conic solver, which solves the same relaxation without building it.',
        )


def factorise_psd(matrix: Floats) -> Floats:
    """Return an L of full column rank with LLᵀ = `matrix`, which is positive semidefinite."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    is_positive = eigenvalues > 1e-14 * eigenvalues.max()
    factor: Floats = eigenvectors[:, is_positive] * np.sqrt(eigenvalues[is_positive])
    return factor
