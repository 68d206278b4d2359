"""The variance of a Horvitz–Thompson total under independent draws."""

import numpy as np

from fewruns.numerics import Floats

_MAX_BALANCING_VARIABLES = 10


def compute_exclusion_odds(probabilities: Floats) -> Floats:
    """Return 1/π − 1, and 0 where π = 0."""
    return 1 / np.where(probabilities > 0, probabilities, 1.0) - 1


def compute_variance(weights: Floats, probabilities: Floats) -> float:
    """Return Σ w (1/π − 1) over the items with w > 0."""
    has_weight = weights > 0
    with np.errstate(divide="ignore"):
        return float(weights[has_weight] @ (1 / probabilities[has_weight] - 1))


def compute_balancing_variables(influence: Floats, probabilities: Floats) -> Floats:
    """Project `influence` on the leading eigenvectors of the sampling covariance, largest first."""
    errors = influence * np.sqrt(compute_exclusion_odds(probabilities))[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(errors.T @ errors)
    is_nonzero = eigenvalues > 1e-14 * eigenvalues.max(initial=0)
    leading_eigenvectors: Floats = eigenvectors[:, is_nonzero][:, ::-1][:, :_MAX_BALANCING_VARIABLES]
    return influence @ leading_eigenvectors
