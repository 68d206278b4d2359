"""ADMM for  ½ Σ (y − R − xᵀβ)² + λ₁‖R‖_* + λ₂‖β‖₁,  on several subsets of the responses at once."""

from dataclasses import dataclass
from math import sqrt

import numpy as np

from fewruns.numerics import Floats, Ints
from fewruns.recommenders.models.prime.shrinkage import SingularValueShrinker, apply_soft_threshold

_OVER_RELAXATION = 1.6
_ADAPTATION_INTERVAL, _LAST_ADAPTATION_ITERATION = 4, 1000
# Keeps the relative residuals finite where the solution is zero. Responses have variance 1.
_NORM_OFFSET = 1e-4


@dataclass(frozen=True)
class ObservedCells:
    """The distinct observed cells of a grid with at least as many rows as columns.

    Attributes
    ----------
    indices
        The cells' indices in the flattened grid.
    covariates
        One row per cell. The first column is the constant, which is not penalised.
    counts, totals
        The number and the sum of each cell's responses, with one row per subset.
    """

    shape: tuple[int, int]
    indices: Ints
    covariates: Floats
    counts: Floats
    totals: Floats


class AdmmSolver:
    """Splits the loss from the penalties. The iterates persist, so each solve is warm-started.

    The variables of a subset are one vector: R flattened, then β, scaled to have a similar effect on the
    fit per unit. With x for the loss's copy, z for the penalties' and u for the scaled dual, an iteration is

        x ← argmin loss(x) + ρ/2 ‖x − z + u‖²,    z ← prox(x + u; penalties / ρ),    u ← u + x − z.
    """

    def __init__(self, cells: ObservedCells) -> None:
        self.cells, self._rho = cells, 0.2
        subset_count, self._grid_size = len(cells.counts), cells.shape[0] * cells.shape[1]
        self._coefficient_scale = np.sqrt(0.3 * len(cells.indices))
        self._design = cells.covariates / self._coefficient_scale
        self._z = np.zeros((subset_count, self._grid_size + cells.covariates.shape[1]))
        self._u = np.zeros_like(self._z)
        self._cell_means = cells.totals / np.maximum(cells.counts, 1)
        self.shrinker = SingularValueShrinker(subset_count, cells.shape[1])
        self.history: list[tuple[float, float, float]] = []
        self._update_ridge_inverse()

    @property
    def low_rank(self) -> Floats:
        """R for each subset."""
        return self._z[:, : self._grid_size].reshape(-1, *self.cells.shape)

    @property
    def coefficients(self) -> Floats:
        """β for each subset."""
        return np.asarray(self._z[:, self._grid_size :] / self._coefficient_scale)

    def compute_fitted_values(self) -> Floats:
        """Return each subset's fit at every observed cell, including those outside the subset."""
        return np.asarray(self._z[:, self.cells.indices] + self._z[:, self._grid_size :] @ self._design.T)

    def minimise_objective(self, nuclear: float, lasso: float, tolerance: float, max_iterations: int) -> bool:
        """Iterate until both relative residuals are within `tolerance`, and return whether they are.

        `history` is replaced by the primal residual, the dual residual and ρ of each iteration.
        """
        lasso_weights = np.full(self._design.shape[1], lasso / self._coefficient_scale)
        lasso_weights[0] = 0
        self.history = []
        for iteration in range(1, max_iterations + 1):
            primal, dual = self._run_iteration(nuclear, lasso_weights)
            self.history.append((primal, dual, self._rho))
            if max(primal, dual) <= tolerance and self.shrinker.is_rank_sufficient:
                return True
            # Convergence is guaranteed only if ρ is eventually constant.
            if iteration % _ADAPTATION_INTERVAL == 0 and iteration <= _LAST_ADAPTATION_ITERATION:
                self._balance_residuals(primal, dual)
        return False

    def _run_iteration(self, nuclear: float, lasso_weights: Floats) -> tuple[float, float]:
        """Update x, z and u, and return the relative primal and dual residuals."""
        previous_z, grid_size = self._z, self._grid_size
        x = self._apply_loss_prox(previous_z - self._u)
        target = self._u + previous_z + _OVER_RELAXATION * (x - previous_z)
        matrices = self.shrinker(target[:, :grid_size].reshape(-1, *self.cells.shape), nuclear / self._rho)
        coefficients = apply_soft_threshold(target[:, grid_size:], lasso_weights / self._rho)
        self._z = np.concatenate([matrices.reshape(-1, grid_size), coefficients], axis=1)
        self._u = target - self._z
        primal = _compute_norm(x - self._z) / (max(_compute_norm(x), _compute_norm(self._z)) + _NORM_OFFSET)
        return primal, _compute_norm(self._z - previous_z) / (_compute_norm(self._u) + _NORM_OFFSET)

    def _apply_loss_prox(self, point: Floats) -> Floats:
        """Apply the x-update in place. Eliminating R cell by cell leaves a ridge regression for β."""
        indices, coefficients = self.cells.indices, point[:, self._grid_size :]
        observed_entries = point[:, indices]
        residuals = self._cell_means - observed_entries
        right_hand_side = (self._cell_weights * residuals) @ self._design + coefficients
        coefficients[:] = (self._ridge_inverse @ right_hand_side[:, :, None])[:, :, 0]
        point[:, indices] = observed_entries + self._cell_weights * (
            residuals - coefficients @ self._design.T
        )
        return point

    def _balance_residuals(self, primal: float, dual: float) -> None:
        """Move ρ towards the value that equalises the primal and dual residuals."""
        factor = min(max(sqrt((primal + 1e-300) / (dual + 1e-300)), 0.2), 5)
        if not 0.8 < factor < 1.25 and 1e-8 < self._rho * factor < 1e4:
            self._rho *= factor
            self._u /= factor
            self._update_ridge_inverse()

    def _update_ridge_inverse(self) -> None:
        """Recompute the weights and the inverse Gram matrix of the x-update, which depend on ρ."""
        self._cell_weights = self.cells.counts / (self.cells.counts + self._rho)
        grams = np.array([self._design.T * weights @ self._design for weights in self._cell_weights])
        self._ridge_inverse = np.linalg.inv(grams + np.eye(self._design.shape[1]))


def _compute_norm(array: Floats) -> float:
    """Return the Frobenius norm, with less call overhead than `np.linalg.norm`."""
    return sqrt(np.vdot(array, array))
