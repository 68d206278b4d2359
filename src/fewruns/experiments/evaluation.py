"""Score one fitted model on held-out ratings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fewruns.data.tables import TableLike
from fewruns.errors import InputError
from fewruns.external_types import FloatSeries
from fewruns.recommenders.base import Recommender
from fewruns.recommenders.metrics import DEFAULT_METRICS, GroundTruth, compute_metrics, parse_metrics
from fewruns.recommenders.ranking import pad_mask
from fewruns.recommenders.reading import read_additional_responses, read_entry_times


def evaluate(
    model: Recommender[Any],
    test: TableLike,
    metrics: str | Sequence[str] = DEFAULT_METRICS,
    *,
    recency: bool = True,
) -> FloatSeries:
    """Score a fitted model on test ratings.

    A test user or item that is unknown to the model gets the baseline prediction, and an unknown item is
    never recommended. Test cells that are also in the training set are ignored. If `test` has times, and
    most are within the training period, as after a random split, the model is scored without recency.

    Parameters
    ----------
    model : Recommender
        A fitted model.
    test : pandas.DataFrame or path-like
        The test ratings, with user, item and rating columns.
    metrics : str or sequence of str, optional
        Names from `fewruns.recommenders.metrics`, such as "ndcg@5" or "rmse".
    recency : bool, default True
        False scores the model without recency, whatever the times of `test`.

    Returns
    -------
    pandas.Series
        The value of each metric, named by the model's label.

    Examples
    --------
    >>> import fewruns as fr
    >>> ratings = fr.generate_ratings(users=50, items=30, count=600)
    >>> model = fr.MostPopular().fit(ratings[:500])
    >>> fr.evaluate(model, ratings[500:], ["ndcg@5", "recall@5"]).index.tolist()
    ['ndcg@5', 'recall@5']
    """
    fit_result, parsed_metrics = model.fit_result, parse_metrics(metrics)
    cells, observations = read_additional_responses(test, "test", fit_result.id_index)
    if not recency:
        fit_result = replace(fit_result, trend=None)
    elif fit_result.trend is not None:
        columns = fit_result.id_index.get_column_mapping(cells.table)
        fit_result = fit_result.select_period(read_entry_times(cells, columns))
    is_in_training_set = pad_mask(fit_result.seen, observations.shape)[observations.users, observations.items]
    holdout = observations[~is_in_training_set]
    if not len(holdout):
        raise InputError(
            f"All {len(observations):,} ratings in test are in cells that the model was trained on.",
            "Hold out the test ratings before fitting.",
        )
    user_count, item_count = fit_result.seen.shape
    popularity = np.bincount(fit_result.seen.indices, minlength=item_count)
    ground_truth = GroundTruth.from_observations(holdout, popularity, user_count)
    return pd.Series(compute_metrics(fit_result, ground_truth, parsed_metrics), name=model.label)
