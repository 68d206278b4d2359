"""Warm-started regularisation paths, and the selection of both penalties by cross-validation."""

from dataclasses import replace

import numpy as np

from fewruns.numerics import Floats
from fewruns.recommenders.models.prime.admm import AdmmSolver, ObservedCells

type Penalties = tuple[float, float]
"""λ₁ on the nuclear norm, and λ₂ on the coefficients."""

_NUCLEAR, _LASSO = 0, 1

_FOLD_COUNT = 5
# Bounds grid cells × folds. A large study evaluates fewer folds, since each has enough responses.
_MAX_STACKED_CELLS = 500_000
_MAX_PATH_LENGTH = 16
_MAX_NON_IMPROVING_STEPS = {_NUCLEAR: 3, _LASSO: 4}
_PATH_TOLERANCE, _MAX_PATH_ITERATIONS = 5e-3, 100


def solve_regularisation_path(solver: AdmmSolver, nuclear: float, lasso: float) -> None:
    """Warm-start `solver` from larger nuclear penalties, so that the truncated SVD's rank stays low."""
    max_nuclear, _ = _estimate_max_penalties(solver.cells, solver.cells.totals[0])
    for path_nuclear in max_nuclear / 4.0 ** np.arange(1, 8):
        if path_nuclear > 2 * nuclear:
            solver.minimise_objective(path_nuclear, lasso, _PATH_TOLERANCE, _MAX_PATH_ITERATIONS // 10)


class PenaltyCrossValidator:
    """Searches for the penalties with the lowest held-out error. Replicates of a cell share a fold."""

    def __init__(self, cells: ObservedCells, seed: int) -> None:
        self._cells = cells
        fold_count = min(_FOLD_COUNT, len(cells.indices))
        folds = np.random.default_rng(seed).permutation(len(cells.indices)) % fold_count
        evaluated_fold_count = int(np.clip(_MAX_STACKED_CELLS // np.prod(cells.shape), 1, fold_count))
        self._is_held_out = folds == np.arange(evaluated_fold_count)[:, None]
        is_training = ~self._is_held_out
        self._solver = AdmmSolver(
            replace(cells, counts=cells.counts * is_training, totals=cells.totals * is_training)
        )
        # The noise in the gradient, and so the optimal penalty, scales with √(response count).
        self._penalty_scale = np.sqrt(1 - 1 / fold_count)
        self._error_cache: dict[Penalties, float] = {}

    def select_penalties(self, nuclear: float | None, lasso: float | None) -> Penalties:
        """Select the penalties that are None, by a path search for each and then a local search."""
        cells = self._cells
        maxima = _estimate_max_penalties(cells, cells.totals[0])
        best = (maxima[_NUCLEAR] if nuclear is None else nuclear, maxima[_LASSO] if lasso is None else lasso)
        free_axes = [
            axis for axis, value in enumerate((nuclear, lasso)) if value is None and maxima[axis] > 0
        ]
        if _LASSO in free_axes:
            best = self._search_path(best, _LASSO)
        if _NUCLEAR in free_axes:
            # Once the covariates are fitted, R stays zero down to a much lower penalty.
            self._fit_folds(best)
            residuals = cells.totals[0] - cells.counts[0] * self._solver.compute_fitted_values().mean(axis=0)
            initial_nuclear = 1.3 * _estimate_max_penalties(cells, residuals)[_NUCLEAR]
            best = self._search_path((initial_nuclear, best[_LASSO]), _NUCLEAR)
        return self._search_neighbours(best) if len(free_axes) > 1 else best

    def _search_path(self, start: Penalties, axis: int) -> Penalties:
        """Halve one penalty until the error stops improving, and return the best point."""
        best, best_step = start, 0
        # Evaluating `start` first makes it the warm start of the next point.
        self._compute_error(start)
        for step in range(1, _MAX_PATH_LENGTH):
            if self._is_improvement(candidate := _halve_penalty(start, axis, step), best):
                best, best_step = candidate, step
            elif step - best_step >= _MAX_NON_IMPROVING_STEPS[axis]:
                break
        return best

    def _search_neighbours(self, best: Penalties) -> Penalties:
        """Halve or double the penalties while the error improves, and return the best point."""
        for _ in range(_MAX_PATH_LENGTH):
            both_halved = _halve_penalty(_halve_penalty(best, _NUCLEAR, 1), _LASSO, 1)
            neighbours = [_halve_penalty(best, axis, step) for axis in (_NUCLEAR, _LASSO) for step in (1, -1)]
            candidate = min([both_halved, *neighbours], key=self._compute_error)
            if not self._is_improvement(candidate, best):
                break
            best = candidate
        return best

    def _is_improvement(self, candidate: Penalties, best: Penalties) -> bool:
        return self._compute_error(candidate) < 0.999 * self._compute_error(best)

    def _compute_error(self, penalties: Penalties) -> float:
        """Return the held-out mean squared error, cached by `penalties`."""
        if penalties not in self._error_cache:
            self._fit_folds(penalties)
            counts = self._cells.counts * self._is_held_out
            errors = self._solver.compute_fitted_values() - self._cells.totals / self._cells.counts
            self._error_cache[penalties] = float(np.vdot(counts, errors**2) / counts.sum())
        return self._error_cache[penalties]

    def _fit_folds(self, penalties: Penalties) -> None:
        nuclear, lasso = (penalty * self._penalty_scale for penalty in penalties)
        self._solver.minimise_objective(nuclear, lasso, _PATH_TOLERANCE, _MAX_PATH_ITERATIONS)


def _estimate_max_penalties(cells: ObservedCells, residuals: Floats) -> Penalties:
    """Return the penalties at which R and β become zero, given each cell's total residual."""
    matrix = np.zeros(cells.shape)
    matrix.flat[cells.indices] = residuals
    # Power iteration underestimates the spectral norm, hence the margin of 5%.
    direction = np.random.default_rng(0).standard_normal(cells.shape[1])
    for _ in range(20):
        direction = matrix.T @ (matrix @ direction)
        direction /= np.linalg.norm(direction) or 1.0
    lasso = np.abs(residuals @ cells.covariates[:, 1:]).max(initial=0.0)
    return 1.05 * float(np.linalg.norm(matrix @ direction)), float(lasso)


def _halve_penalty(penalties: Penalties, axis: int, step_count: int) -> Penalties:
    """Divide one penalty by 2^step_count. This is exact, so a revisited point hits the error cache."""
    nuclear, lasso = penalties
    penalty = penalties[axis] / 2.0**step_count
    return (penalty, lasso) if axis == _NUCLEAR else (nuclear, penalty)
