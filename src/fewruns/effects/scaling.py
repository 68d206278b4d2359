"""The covariate scaling under which a term's prior variance equals its contribution to a cell's variance."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from fewruns.numerics import Floats, Ints

if TYPE_CHECKING:
    from fewruns.data.covariates import Covariates


@dataclass(frozen=True)
class CovariateScaling:
    """The affine map x ↦ (x − centre) @ weights. The field names are part of the saved model format."""

    centre: Floats
    weights: Floats

    @classmethod
    def from_covariates(cls, covariates: Covariates) -> CovariateScaling:
        """Centre the columns, and split a mean squared row norm of 1 equally among the formula terms."""
        matrix = covariates.matrix
        weights = np.zeros((matrix.shape[1],) * 2)
        varying_terms = [
            columns for columns in _group_term_columns(covariates) if np.ptp(matrix[:, columns], axis=0).any()
        ]
        for columns in varying_terms:
            term_weights = _compute_term_weights(matrix[:, columns])
            weights[np.ix_(columns, columns)] = term_weights / np.sqrt(len(varying_terms))
        return cls(matrix.mean(axis=0), weights)

    def __call__(self, matrix: Floats) -> Floats:
        return (matrix - self.centre) @ self.weights


def _group_term_columns(covariates: Covariates) -> list[Ints]:
    """Return the column indices of each formula term, in order of first appearance."""
    terms = np.array(covariates.terms, dtype=object)
    return [np.flatnonzero(terms == term) for term in dict.fromkeys(covariates.terms)]


def _compute_term_weights(block: Floats) -> Floats:
    """Return weights that give one formula term's centred columns a mean squared row norm of 1."""
    column_count = block.shape[1]
    is_treatment_coded = np.isin(block, (0, 1)).all() and block.sum(axis=1).max() == 1
    if is_treatment_coded:
        # After centring, the reference level is minus the sum of the others, so the metric is I + 11ᵀ.
        weights = np.eye(column_count) + (np.sqrt(column_count + 1) - 1) / column_count
    else:
        is_varying = np.ptp(block, axis=0) > 0
        weights = np.diag(np.divide(1, block.std(axis=0), out=np.zeros(column_count), where=is_varying))
    normalised_weights: Floats = weights / np.sqrt((block @ weights).var(axis=0).sum())
    return normalised_weights


def standardise_covariates(covariates: Covariates) -> Floats:
    """Return the covariate matrix on the scale that `Prior` assumes, with its shape unchanged.

    A constant column becomes zeros. A treatment-coded term gets the inner products of its full set of
    indicators, so the result is invariant to the choice of reference level. Products and powers are those of
    the centred covariates, so it is also invariant to their origins.
    """
    matrix = covariates.conditioned_matrix
    return CovariateScaling.from_covariates(replace(covariates, matrix=matrix))(matrix)
