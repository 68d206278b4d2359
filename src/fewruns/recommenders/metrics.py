"""Metrics of a model on held-out ratings.

================  ========================================================================================
``ndcg@n``        Σ (2^r − 1) / log₂(1 + rank) for a list of unseen items, divided by its maximum
``ndcg+@n``       the same for a list of the user's test items only
``recall@n``      the fraction of a user's relevant test items that are in the list
``1-call@n``      whether the list contains a relevant test item
``coverage@n``    the fraction of all items that are in at least one list
``long-tail@n``   the same for the items outside the most rated 20%
``rmse``          the root mean squared error of the predicted ratings
================  ========================================================================================

The first four are means over the users with test ratings. Recall and 1-call exclude the users with no
relevant test item, and NDCG+ those with one test item. A mean over no users is NaN.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from fewruns.errors import InputError
from fewruns.numerics import Bools, Floats, Ints
from fewruns.recommenders.fit_result import FitResult
from fewruns.recommenders.observations import Observations
from fewruns.recommenders.ranking import CandidateSet, RankedLists, rank_candidates, rank_within_rows
from fewruns.recommenders.rating_transform import RatingTransform
from fewruns.validation import suggest_closest_match

DEFAULT_METRICS = ("ndcg@5", "ndcg+@5", "recall@5", "1-call@5", "coverage@5", "long-tail@5", "rmse")
_METRIC_PATTERN = re.compile(r"rmse|(ndcg\+?|recall|1-call|coverage|long-tail)@([1-9]\d{0,3})")


class Metric(NamedTuple):
    """A kind of metric and its list length `n`, which is 0 for RMSE."""

    kind: str
    n: int

    @classmethod
    def from_name(cls, name: str) -> Metric:
        """Parse a name such as "ndcg@5"."""
        if (match := _METRIC_PATTERN.fullmatch(str(name).lower())) is None:
            raise InputError(
                f'"{name}" is not a metric.',
                f"{suggest_closest_match(name, DEFAULT_METRICS)} "
                f"Use one of {', '.join(DEFAULT_METRICS)}, with any list length after the @.",
            )
        return cls(match[1] or "rmse", int(match[2] or 0))

    def __str__(self) -> str:
        return f"{self.kind}@{self.n}" if self.n else self.kind

    @property
    def is_ranking_metric(self) -> bool:
        """Whether it is computed from top-N lists rather than from predictions of the test cells."""
        return self.kind not in ("rmse", "ndcg+")

    @property
    def sign(self) -> int:
        """1 if higher is better, and −1 if lower is better."""
        return -1 if self.kind == "rmse" else 1


def parse_metrics(names: str | Iterable[str]) -> list[Metric]:
    """Parse one metric name or several."""
    return [Metric.from_name(name) for name in ([names] if isinstance(names, str) else names)]


@dataclass(frozen=True)
class GroundTruth:
    """Test ratings, one for each cell, sorted by user and item.

    Attributes
    ----------
    users : ndarray of int64
        Each test user's index in the model, or −1.
    rows, items : ndarray of int64
        For each rating, its index into `users`, and its item's index in the model or −1.
    ratings : ndarray of float64
        The test ratings.
    popularity : ndarray of int64
        Each known item's number of training ratings.
    """

    users: Ints
    rows: Ints
    items: Ints
    ratings: Floats
    popularity: Ints

    @classmethod
    def from_observations(cls, test: Observations, popularity: Ints, known_user_count: int) -> GroundTruth:
        """Average duplicates, and map the indices beyond those of the training data to −1."""
        test = test.average_duplicates()
        users, rows = np.unique(test.users, return_inverse=True)
        items = np.where(test.items < len(popularity), test.items, -1)
        return cls(np.where(users < known_user_count, users, -1), rows, items, test.values, popularity)

    @cached_property
    def gains(self) -> Floats:
        """2^r − 1 for ratings from 0 to 5. Other scales are first mapped to 1 to 5 by percentile."""
        ratings = self.ratings
        if not (ratings.min() >= 0 and 0 < ratings.max() <= 5):
            ratings = 1 + 4 * RatingTransform.fit_percentiles(ratings)(ratings)
        return 2**ratings - 1

    @cached_property
    def is_relevant(self) -> Bools:
        """Whether each rating is the maximum, or with more than ten levels, in the top 20%."""
        level_count = len(np.unique(self.ratings))
        return self.ratings >= np.quantile(self.ratings, 1 if level_count <= 10 else 0.8)

    def score_predictions(self, metric: Metric, predictions: Floats) -> float:
        """Compute RMSE or NDCG+ from one prediction for each test rating."""
        if metric.kind == "rmse":
            return float(np.sqrt(np.mean((predictions - self.ratings) ** 2)))
        has_several_items = np.bincount(self.rows) > 1
        return self._compute_ndcg(*rank_within_rows(self.rows, predictions), metric.n, has_several_items)

    def score_lists(self, metric: Metric, lists: RankedLists) -> float:
        """Compute a ranking metric from lists of length `metric.n` or more."""
        rows, items, ranks = (column[lists.ranks <= metric.n] for column in lists[:3])
        if metric.kind in ("coverage", "long-tail"):
            head_size = 0 if metric.kind == "coverage" else len(self.popularity) // 5
            return float(np.isin(np.argsort(-self.popularity, kind="stable")[head_size:], items).mean())
        entries = self._entry_numbers[rows, items] - 1 if len(rows) else rows
        entries, ranks = entries[entries >= 0], ranks[entries >= 0]
        if metric.kind == "ndcg":
            return self._compute_ndcg(entries, ranks, metric.n)
        hit_counts = self._sum_by_user(entries, self.is_relevant[entries])
        relevant_counts = self._sum_by_user(np.arange(len(self.rows)), self.is_relevant)
        if metric.kind == "1-call":
            return _compute_mean_ratio(np.minimum(hit_counts, 1), np.minimum(relevant_counts, 1))
        return _compute_mean_ratio(hit_counts, relevant_counts)

    @cached_property
    def _entry_numbers(self) -> sp.csr_array[np.int64]:
        """One plus each test cell's index in `ratings`, so that 0 marks a cell with no test rating."""
        numbers = np.arange(1, len(self.rows) + 1, dtype=np.float64)
        entries = Observations(self.rows, self.items, numbers, (len(self.users), len(self.popularity)))
        return entries[self.items >= 0].to_matrix().astype(np.int64)

    @cached_property
    def _ideal_ranking(self) -> tuple[Ints, Ints]:
        return rank_within_rows(self.rows, self.gains)

    def _compute_ndcg(self, entries: Ints, ranks: Ints, n: int, user_mask: Bools | bool = True) -> float:
        ideal_dcg = self._compute_dcg(*self._ideal_ranking, n) * user_mask
        return _compute_mean_ratio(self._compute_dcg(entries, ranks, n), ideal_dcg)

    def _compute_dcg(self, entries: Ints, ranks: Ints, n: int) -> Floats:
        entries, ranks = entries[ranks <= n], ranks[ranks <= n]
        return self._sum_by_user(entries, self.gains[entries] / np.log2(1 + ranks))

    def _sum_by_user(self, entries: Ints, values: Floats | Bools) -> Floats:
        return np.bincount(self.rows[entries], values, len(self.users)).astype(np.float64)


def compute_metrics(fit: FitResult[Any], truth: GroundTruth, metrics: Iterable[Metric]) -> dict[str, float]:
    """Return the value of each metric by name. RMSE is NaN for a ranking-only model."""
    metrics = list(metrics)
    if list_length := max((metric.n for metric in metrics if metric.is_ranking_metric), default=0):
        candidates = get_unseen_candidates(fit, truth.users)
        lists = rank_candidates(fit.score_users, truth.users, list_length, candidates)
    if not all(metric.is_ranking_metric for metric in metrics):
        predictions = fit.predict_columns(truth.users[truth.rows], truth.items)["prediction"]
    values = {}
    for metric in metrics:
        if metric.is_ranking_metric:
            values[str(metric)] = truth.score_lists(metric, lists)
        elif metric.kind == "rmse" and fit.state.is_ranking_only:
            values[str(metric)] = np.nan
        else:
            values[str(metric)] = truth.score_predictions(metric, predictions)
    return values


def get_unseen_candidates(fit: FitResult[Any], users: Ints) -> CandidateSet:
    """Return the default candidates of `Recommender.recommend`: the available, unseen cells."""
    return fit.id_index.get_available_cells(users).subtract_mask(fit.get_seen_cells(users))


def _compute_mean_ratio(numerators: Floats, denominators: Floats) -> float:
    is_defined = denominators > 0
    return float(np.mean(numerators[is_defined] / denominators[is_defined])) if is_defined.any() else np.nan
