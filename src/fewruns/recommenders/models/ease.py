"""EASE: a ridge regression of each item's column of ratings on all the other columns."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack

from fewruns.data.study import Study
from fewruns.errors import InputError
from fewruns.numerics import Ints
from fewruns.recommenders.base import Recommender
from fewruns.recommenders.models.regularisation import estimate_selection_noise, scale_penalty
from fewruns.recommenders.observations import Observations
from fewruns.recommenders.rating_transform import RatingTransform
from fewruns.recommenders.scoring import Floats32, Scorer, Scores, split_into_blocks
from fewruns.recommenders.serialization import serializable
from fewruns.validation import validate_number

MAX_ITEMS = 30_000
"""The weight matrix of this many items takes 3.6 GB, and fitting time is cubic in their number."""


@serializable("ease.scorer")
@dataclass(frozen=True)
class EASEScorer(Scorer):
    """A user's scores are their row of `interactions` times `weights`."""

    interactions: sp.csr_array[np.float32]
    weights: Floats32
    transform: RatingTransform

    @property
    def is_ranking_only(self) -> bool:
        return True

    def rows(self, users: Ints) -> Scores:
        scores: Scores = self.interactions[users] @ self.weights
        # Use popularity for a user who shares no rated item with anyone, whose scores are all 0.
        if (is_zero_row := ~scores.any(axis=1)).any():
            scores[is_zero_row] = self.interactions.mean(axis=0)
        return scores

    def fold_in(self, observed: Observations) -> EASEScorer:
        new_rows = self.transform.transform_matrix(observed.to_matrix())
        return replace(self, interactions=sp.vstack([self.interactions, new_rows], format="csr"))


@serializable("ease")
@dataclass(repr=False, eq=False)
class EASE(Recommender[EASEScorer]):
    """The linear ranking model X B that minimises ‖W^½(X − X B)‖² + ‖Λ^½ B‖² subject to diag B = 0.

    X holds the transformed ratings, and 0 for missing cells. With P = (XᵀW X + Λ)⁻¹, the solution is
    B_ij = −P_ij / P_jj. W down-weights very active users, and Λ is larger for popular items. The output
    is a ranking score.

    Parameters
    ----------
    penalty : float, default 1.0
        A multiplier, from 0.001 to 1000, of the ridge penalty derived from the data's shape and density.

    Examples
    --------
    >>> import pandas as pd
    >>> import fewruns as fr
    >>> clicks = pd.DataFrame({"user": [1, 1, 2, 2, 3], "item": list("abcda")})
    >>> fr.EASE().fit(clicks).recommend(1, users=[3])["item"].tolist()
    ['b']
    """

    ignores_covariates = True
    reads_events = True

    penalty: float = 1.0

    def __post_init__(self) -> None:
        validate_number(self.penalty, "penalty", 0.001, 1000)

    def learn(self, observed: Observations, study: Study | None = None) -> EASEScorer:
        if (item_count := observed.shape[1]) > MAX_ITEMS:
            raise InputError(
                f"EASE inverts an items × items matrix, and {item_count:,} items exceeds its limit "
                f"of {MAX_ITEMS:,}.",
                "Use SVDpp(missing=Weighted()), or remove the least rated items.",
            )
        ratings = observed.to_matrix()
        transform = RatingTransform.fit_preferences(ratings.data)
        interactions = transform.transform_matrix(ratings)
        gram = _compute_weighted_gram(interactions)
        base_penalty = 4 * self.penalty * estimate_selection_noise(interactions) ** 2
        gram[np.diag_indices_from(gram)] += scale_penalty(base_penalty, gram.diagonal() + 1)
        try:
            weights = _invert_in_place(gram)
        except np.linalg.LinAlgError as error:
            raise InputError(
                f"EASE(penalty={self.penalty}): the regularised Gram matrix is not positive definite.",
                "Increase penalty (default 1.0).",
            ) from error
        weights /= -weights.diagonal().copy()
        np.fill_diagonal(weights, 0)
        return EASEScorer(interactions, weights, transform)


def _compute_weighted_gram(interactions: sp.csr_array[np.float32]) -> Floats32:
    """Return XᵀW X, computed in row blocks because its sparse form can be larger than its dense form."""
    rating_counts = np.maximum(np.diff(interactions.indptr), 1)
    user_weights = sp.diags_array(np.sqrt(rating_counts.mean() / rating_counts), dtype=np.float32)
    weighted_transpose = (user_weights @ interactions).T.tocsr()
    item_count = interactions.shape[1]
    gram = np.empty((item_count, item_count), np.float32)
    for block in split_into_blocks(item_count, item_count):
        gram[block] = (weighted_transpose[block] @ interactions).toarray()
    return gram


def _invert_in_place(matrix: Floats32) -> Floats32:
    """Return the inverse of a positive definite matrix, which overwrites `matrix`."""
    cholesky_factor, info = lapack.spotrf(matrix.T, overwrite_a=True, clean=False)
    if info:
        raise np.linalg.LinAlgError(f"The leading minor of order {info} is not positive definite.")
    inverse: Floats32 = lapack.spotri(cholesky_factor, overwrite_c=True)[0].T
    # LAPACK fills only one triangle.
    for row in range(len(inverse)):
        inverse[row, row + 1 :] = inverse[row + 1 :, row]
    return inverse
