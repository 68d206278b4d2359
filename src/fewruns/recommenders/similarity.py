"""Similarity between items, for any fitted model."""

from typing import Any

import numpy as np

from fewruns.numerics import Floats, Ints
from fewruns.recommenders.fit_result import FitResult
from fewruns.recommenders.scoring import split_into_blocks

_MAX_SAMPLE_SIZE = 1_000
# A residual sum of squares below this fraction of the total is rounding error in 32-bit scores.
_RELATIVE_TOLERANCE = 1e-10


def compute_similarities(fit: FitResult[Any], item: int) -> Floats:
    """Return the correlation, over users, of each item's scores with those of `item`.

    It is a partial correlation given each user's mean score, so that user biases and activity do not make
    all items similar. If the scores of `item` are not personalised, it is the cosine of the sets of raters.
    """
    user_count, item_count = fit.seen.shape
    raters = fit.seen[:, [item]].nonzero()[0].astype(np.int64)
    users = np.union1d(_sample_evenly(np.arange(user_count)), _sample_evenly(raters))
    # The regressors are a constant, the user's mean score and the score of `item`.
    gram, products, squares = np.zeros((3, 3)), np.zeros((3, item_count)), np.zeros(item_count)
    for block in split_into_blocks(len(users), item_count):
        scores = fit.state.rows(users[block]).astype(np.float64)
        regressors = np.array([np.ones(len(scores)), scores.mean(axis=1), scores[:, item]])
        gram += regressors @ regressors.T
        products += regressors @ scores
        squares += np.einsum("ij,ij->j", scores, scores)
    coefficients = np.linalg.lstsq(gram[:2, :2], products[:2], rcond=None)[0]
    variances = squares - np.einsum("ij,ij->j", coefficients, products[:2])
    variances[variances <= _RELATIVE_TOLERANCE * squares] = np.inf
    if np.isfinite(variances[item]):
        covariances = products[2] - gram[2, :2] @ coefficients
        correlations: Floats = np.clip(covariances / np.sqrt(variances * variances[item]), -1, 1)
        return correlations
    rating_counts = np.maximum(np.bincount(fit.seen.indices, minlength=item_count), 1)
    overlaps = np.bincount(fit.seen[raters].indices, minlength=item_count)
    cosines: Floats = overlaps / np.sqrt(rating_counts * rating_counts[item])
    return cosines


def _sample_evenly(users: Ints) -> Ints:
    return users[:: max(1, -(-len(users) // _MAX_SAMPLE_SIZE))]
