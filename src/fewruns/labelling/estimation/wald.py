"""Wald tests of linear hypotheses about the coefficients of one label."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from fewruns.numerics import Floats, Ints


@dataclass(frozen=True, eq=False)
class CoefficientDistribution:
    """The estimated sampling distribution of the coefficients.

    Attributes
    ----------
    estimates : numpy.ndarray
        The coefficients.
    label_covariance, covariance : numpy.ndarray
        Their covariance from the labelling, and in total.
    degrees_of_freedom : numpy.ndarray
        The degrees of freedom of each coefficient's variance.
    label_scores : numpy.ndarray
        Labelled items × terms: the summands of the estimate, whose outer products enter `covariance`.
    bias_bounds : tuple of numpy.ndarray
        The minimum and maximum shift of each coefficient that `covariance` does not describe.
    rounding_errors : numpy.ndarray
        The size up to which a coefficient is not significant. A constant label gives such coefficients.
    """

    estimates: Floats
    label_covariance: Floats
    covariance: Floats
    degrees_of_freedom: Floats
    label_scores: Floats
    bias_bounds: tuple[Floats, Floats]
    rounding_errors: Floats

    def compute_intervals(self, level: float) -> dict[str, Floats]:
        """Return the columns of the coefficient table. They are valid for any bias within `bias_bounds`."""
        se = np.sqrt(self.covariance.diagonal())
        margin = special.stdtrit(self.degrees_of_freedom, (1 + level) / 2) * se
        lower, upper = self.estimates + self.bias_bounds[0], self.estimates + self.bias_bounds[1]
        distance = np.maximum(lower, -upper)
        t_statistic = np.where(distance > self.rounding_errors, distance, 0.0) / (se + 1e-300)
        return {
            "estimate": self.estimates,
            "label_se": np.sqrt(self.label_covariance.diagonal()),
            "se": se,
            "lower": lower - margin,
            "upper": upper + margin,
            "p_value": 2 * special.stdtr(self.degrees_of_freedom, -t_statistic),
        }

    def test_contrast(self, multipliers: Floats, level: float) -> dict[str, float]:
        """Return the interval at `level` and the t test of Σ multiplier · β."""
        columns, row = np.flatnonzero(multipliers), multipliers[None]
        shifts = np.sort(multipliers[columns] * np.array(self.bias_bounds)[:, columns], axis=0)
        contrast = CoefficientDistribution(
            row @ self.estimates,
            np.maximum(row @ self.label_covariance @ row.T, 0.0),
            np.maximum(row @ self.covariance @ row.T, 0.0),
            self.degrees_of_freedom[columns].min(keepdims=True),
            self.label_scores @ row.T,
            (shifts[0].sum(keepdims=True), shifts[1].sum(keepdims=True)),
            np.abs(row) @ self.rounding_errors,
        )
        table = contrast.compute_intervals(level) | {"df": contrast.degrees_of_freedom}
        return {name: float(values[0]) for name, values in table.items()}

    def test_columns(self, columns: Ints) -> dict[str, float]:
        """Return the F test that the coefficients in `columns` are all zero.

        The Wald statistic is referred to Hotelling's T², whose degrees of freedom η match the variance of
        the estimated covariance. So (η − q + 1) / (η q) times it is F(q, η − q + 1) for q coefficients.
        """
        covariance = self.covariance[np.ix_(columns, columns)]
        whitening = _compute_whitening_matrix(covariance + np.diag(self.rounding_errors[columns] ** 2))
        rank, eta = max(len(whitening), 1), float(self.degrees_of_freedom[columns].min())
        # A few large errors, as with a rare label, leave the covariance less certain than its diagonal shows.
        squared_norms = ((self.label_scores[:, columns] @ whitening.T) ** 2).sum(axis=1)
        if rank > 1 and squared_norms.any():
            eta = min(eta, rank * (rank + 1) / float(squared_norms @ squared_norms))
        eta = max(eta, rank)

        minimum, maximum = np.array(self.bias_bounds)[:, columns]
        distance = 0.0
        is_resolved = (np.abs(self.estimates) > self.rounding_errors)[columns].any()
        if is_resolved and np.isfinite(maximum - minimum).all():
            centre, radius = self.estimates[columns] + (minimum + maximum) / 2, (maximum - minimum) / 2
            distance = float(np.linalg.norm(whitening @ centre) - np.linalg.norm(whitening, axis=0) @ radius)
        # Without residual degrees of freedom the covariance is NaN.
        distance = np.nan if np.isnan(covariance).any() else max(distance, 0.0)
        statistic = distance**2 * (eta - rank + 1) / (eta * rank)
        return {
            "statistic": statistic,
            "df_numerator": rank,
            "df_denominator": eta - rank + 1,
            "p_value": float(special.fdtrc(rank, eta - rank + 1, statistic)),
        }


def _compute_whitening_matrix(covariance: Floats) -> Floats:
    """Return W, rank × terms, with W · covariance · Wᵀ = I. The rank does not depend on the terms' units."""
    scales = np.sqrt(np.diag(covariance)) + 1e-150
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(covariance / np.outer(scales, scales)))
    is_nonzero = eigenvalues > 1e-10
    return np.asarray((eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])).T / scales)
