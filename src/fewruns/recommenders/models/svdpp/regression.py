"""The regression of user or item vectors on covariates, with penalties chosen by marginal likelihood."""

from dataclasses import dataclass

import numpy as np

from fewruns.numerics import Floats
from fewruns.recommenders.serialization import serializable

# The candidate ratios of a standardised coefficient's prior variance to the variance of its estimate.
_VARIANCE_RATIOS = np.geomspace(1e-2, 1e5, 36)
# The log Bayes factors against "no effect" that a response needs to get coefficients, and that the best
# response needs for any to get them. The second is stricter because it is a maximum over all responses.
_MIN_LOG_BAYES_FACTOR = 1.0
_MIN_BEST_LOG_BAYES_FACTOR = 7.0
_RELEVANCE_ITERATIONS = 3


@serializable("svdpp.regression")
@dataclass(frozen=True)
class VectorRegression:
    """The expected vector of a user or an item with covariates x: `mean` + (x − `centre`) `coefficients`."""

    mean: Floats
    centre: Floats
    coefficients: Floats

    def predict_vectors(self, covariates: Floats) -> Floats:
        """Return the expected vector for each row of `covariates`."""
        return self.mean + (covariates - self.centre) @ self.coefficients


def fit_coefficients(covariates: Floats, responses: Floats, weights: Floats) -> Floats:
    """Return the posterior mean of B in a weighted regression of `responses` on centred `covariates`.

    The prior variance of B[j, f] is the relevance of covariate j times a ratio for response f. The ratios
    maximise the marginal likelihood, and the relevances follow MacKay's fixed-point iteration.
    """
    row_count, row_scales = len(weights), np.sqrt(weights)[:, None]
    responses = row_scales * (responses - np.average(responses, axis=0, weights=weights))
    design = row_scales * covariates
    norms = np.where(np.ptp(covariates, axis=0) > 0, np.linalg.norm(design, axis=0), np.inf)
    design /= norms
    gram, moments = design.T @ design, design.T @ responses
    totals = np.maximum(np.sum(responses**2, axis=0), 1e-30)
    # If the rows with large weights also have large weighted responses, chance explains more of them.
    inflations = np.maximum(weights @ responses**2 / (weights.mean() * totals), 1)
    scales, coefficients = np.ones((len(gram), 1)), np.zeros_like(moments)
    for iteration in range(_RELEVANCE_ITERATIONS):
        eigenvalues, eigenvectors = np.linalg.eigh(scales * gram * scales.T)
        eigenvalues, projections = np.maximum(eigenvalues, 0), eigenvectors.T @ (scales * moments)
        gains = 1 / (eigenvalues + 1 / _VARIANCE_RATIOS[:, None])
        explained = np.minimum(gains @ projections**2 / totals, 1 - 1e-9)
        log_determinants = np.log1p(np.outer(_VARIANCE_RATIOS, eigenvalues)).sum(axis=1, keepdims=True)
        # Later iterations use relevances that were fitted to the same data, so only the first is a test.
        if iteration == 0:
            evidence = (
                np.max(-(row_count - 1) * np.log1p(-explained / inflations) - log_determinants, axis=0) / 2
            )
            if evidence.max() < _MIN_BEST_LOG_BAYES_FACTOR:
                break
        best = np.argmin((row_count - 1) * np.log1p(-explained) + log_determinants, axis=0)
        best_gains = gains[best].T * (evidence > _MIN_LOG_BAYES_FACTOR)
        coefficients = scales * (eigenvectors @ (best_gains * projections))
        prior_variances = (
            _VARIANCE_RATIOS[best] * (1 - explained[best, np.arange(len(best))]) * totals / row_count
        )
        degrees_of_freedom = eigenvectors**2 @ (eigenvalues * best_gains.sum(axis=1))
        relevances = (coefficients**2 / prior_variances).sum(axis=1) / np.maximum(degrees_of_freedom, 1e-12)
        scales = np.sqrt(relevances / relevances.max())[:, None]
    return np.asarray(coefficients / norms[:, None])
