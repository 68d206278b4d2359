"""Leave-one-out predictions of every item's label.

The model is a Bayesian average of ridge regressions over a grid of penalties. For a labelled item, both
the fits and their posterior weights leave that item out, in closed form. So a prediction is independent
of whether its item was drawn, which keeps the estimate unbiased however inaccurate the model is.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from fewruns.labelling.estimation.features import FeatureMatrix, ItemFeatureBlock
from fewruns.labelling.estimation.labels import LabelColumn
from fewruns.numerics import Floats

_PENALTIES = np.geomspace(0.03, 3000, 14)
_MIN_TRAINING_LABELS = 4
_MIN_EIGENVALUE = 1e-6


def predict_labels(blocks: list[ItemFeatureBlock], label: LabelColumn) -> Floats:
    """Return predictions, items × label columns, within the observed range. Exclusive classes sum to 1."""
    predictions = np.zeros((blocks[0].matrix.shape[0], label.values.shape[1]))
    if len(label.item_indices) < _MIN_TRAINING_LABELS:
        return predictions + (1 / len(label.classes) if label.is_exclusive else 0.0)
    training_blocks = [block.matrix[label.item_indices].astype(np.float64) for block in blocks]
    scale_grid = np.array(list(product(*(block.prior_scales for block in blocks))))
    paths = list(_build_ridge_paths(training_blocks, scale_grid))
    fits = [_average_ridge_fits(paths, column) for column in label.values.T]
    dual_coefficients, loo_predictions = (np.stack(parts, axis=-1) for parts in zip(*fits, strict=True))

    block_coefficients = np.tensordot(scale_grid.T**2, dual_coefficients, 1)
    for block, training_rows, coefficients in zip(blocks, training_blocks, block_coefficients, strict=True):
        predictions += block.matrix.dot((training_rows.T @ coefficients).astype(block.matrix.dtype))
    predictions += (label.values - predictions[label.item_indices]).mean(axis=0)
    predictions[label.item_indices] = loo_predictions
    np.clip(predictions, label.values.min(axis=0), label.values.max(axis=0), out=predictions)
    if label.is_exclusive:
        predictions += 1e-12
        predictions /= predictions.sum(axis=1, keepdims=True)
    return predictions


@dataclass(frozen=True, eq=False)
class _RidgePath:
    """Ridge regressions for every penalty, with a free intercept, from the centred kernel's spectrum."""

    eigenvalues: Floats
    eigenvectors: Floats

    @cached_property
    def _shrinkage(self) -> Floats:
        return self.eigenvalues[:, None] / (self.eigenvalues[:, None] + _PENALTIES)

    @cached_property
    def _leverage_complements(self) -> Floats:
        """1 − leverage, items × penalties."""
        return np.maximum(1 - 1 / len(self.eigenvectors) - self.eigenvectors**2 @ self._shrinkage, 1e-12)

    def fit_labels(self, centred_labels: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """Return by penalty: dual coefficients, log evidence, and leave-one-out errors and log evidence."""
        coordinates = self._shrinkage * (self.eigenvectors.T @ centred_labels)[:, None]
        residuals = centred_labels[:, None] - self.eigenvectors @ coordinates
        loo_errors = residuals / self._leverage_complements

        loss, min_loss = centred_labels @ residuals, 1e-12 * (centred_labels @ centred_labels) + 1e-300
        log_determinant, degrees_of_freedom = -np.log1p(-self._shrinkage).sum(axis=0), len(centred_labels) - 1
        log_evidence = -(log_determinant + degrees_of_freedom * np.log(np.maximum(loss, min_loss))) / 2
        loo_loss = np.maximum(loss - residuals * loo_errors, min_loss)
        loo_log_determinant = log_determinant + np.log(self._leverage_complements)
        loo_log_evidence = -(loo_log_determinant + (degrees_of_freedom - 1) * np.log(loo_loss)) / 2
        dual_coefficients = self.eigenvectors @ (coordinates / self.eigenvalues[:, None])
        return dual_coefficients, log_evidence, loo_errors, loo_log_evidence


def _build_ridge_paths(blocks: list[FeatureMatrix], scale_grid: Floats) -> Iterator[_RidgePath]:
    """Yield a path for each row of `scale_grid`, from the smaller of the two Gram matrices."""
    column_counts = [block.shape[1] for block in blocks]
    if sum(column_counts) > blocks[0].shape[0]:
        kernels = np.array(
            [_centre_columns(_centre_columns(_to_dense(block @ block.T)).T) for block in blocks]
        )
        for scales in scale_grid:
            yield _RidgePath(*_decompose_gram_matrix(np.tensordot(scales**2, kernels, 1)))
    else:
        features = _centre_columns(np.hstack([_to_dense(block) for block in blocks]))
        for scales in scale_grid:
            scaled_features = features * np.repeat(scales, column_counts)
            eigenvalues, eigenvectors = _decompose_gram_matrix(scaled_features.T @ scaled_features)
            yield _RidgePath(eigenvalues, scaled_features @ eigenvectors / np.sqrt(eigenvalues))


def _average_ridge_fits(paths: list[_RidgePath], labels: Floats) -> tuple[Floats, Floats]:
    """Return each path's posterior-weighted dual coefficients, and the leave-one-out predictions."""
    fits = [path.fit_labels(labels - labels.mean()) for path in paths]
    coefficients, log_evidence, loo_errors, loo_log_evidence = map(np.array, zip(*fits, strict=True))
    loo_predictions = labels - np.einsum("mip,mip->i", loo_errors, _compute_posterior(loo_log_evidence))
    return np.einsum(
        "mip,mp->mi", coefficients, _compute_posterior(log_evidence[:, None])[:, 0]
    ), loo_predictions


def _compute_posterior(log_evidence: Floats) -> Floats:
    """Return the softmax over paths and penalties of an array of paths × items × penalties."""
    weights = np.exp(log_evidence - log_evidence.max(axis=0).max(axis=1, keepdims=True))
    return np.asarray(weights / np.einsum("mip->i", weights)[:, None])


def _decompose_gram_matrix(gram: Floats) -> tuple[Floats, Floats]:
    """Return the non-negligible eigenvalues and their eigenvectors."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_nonzero = eigenvalues > _MIN_EIGENVALUE
    return eigenvalues[is_nonzero], eigenvectors[:, is_nonzero]


def _centre_columns(matrix: Floats) -> Floats:
    means: Floats = matrix.mean(axis=0)
    return matrix - means


def _to_dense(matrix: Any) -> Floats:
    return np.asarray(matrix if isinstance(matrix, np.ndarray) else matrix.toarray())
