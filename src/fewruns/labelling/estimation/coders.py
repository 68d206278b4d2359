"""Several codings of one item: their consensus, their agreement, and the error that remains in it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import softmax

from fewruns.numerics import Floats, Ints

_EM_ITERATIONS = 50
_MIN_PRIOR_PROBABILITY = 0.01


@dataclass(frozen=True, eq=False)
class Codings:
    """Every value that was recorded for one label.

    Attributes
    ----------
    entries : pandas.Series
        The values as they were read, indexed by item index.
    values : numpy.ndarray
        `entries` as one column of numbers, or as an indicator column for each class.
    is_exclusive : bool
        Whether each entry has exactly one class.
    """

    entries: pd.Series
    values: Floats
    is_exclusive: bool = False

    @property
    def item_indices(self) -> Ints:
        """The distinct items, in order of first appearance. The other arrays follow this order."""
        return self._factorised_items[1]

    @cached_property
    def counts(self) -> Ints:
        """The number of codings of each item."""
        return np.bincount(self._factorised_items[0])

    @cached_property
    def has_disagreement(self) -> bool:
        """Whether two codings of some item differ."""
        return len(self.counts) < len(self.values) and bool(self._squared_deviations.any())

    @cached_property
    def consensus(self) -> Floats:
        """Each item's mean number, or its most frequent class, with ties split evenly."""
        if not (self.has_disagreement and self._is_categorical):
            return self._means
        if not self.is_exclusive:
            return np.asarray((np.sign(self._means - 0.5) + 1) / 2)
        is_mode = self._means == self._means.max(axis=1, keepdims=True)
        return np.asarray(is_mode / is_mode.sum(axis=1, keepdims=True))

    def compute_agreement(self) -> dict[str, float]:
        """Return the agreement over the items with several codings.

        Krippendorff's alpha uses the squared distance between `values`: the nominal metric for classes, the
        interval metric for numbers, and the Hamming distance for lists of classes.
        """
        is_repeated, rows = self.counts > 1, self._factorised_items[0]
        counts, values = self.counts[is_repeated], self.values[is_repeated[rows]]
        deviations = self._squared_deviations[is_repeated].sum(axis=1)
        observed = deviations @ (counts / (counts - 1)) / len(values)
        expected = values.var(axis=0, ddof=1).sum()
        return {
            "items": len(counts),
            "codings": len(values),
            "unanimous": float(np.mean(deviations == 0)),
            "alpha": float(1 - observed / expected) if np.ptp(values, axis=0).any() else np.nan,
        }

    def estimate_errors(self, item_indices: Ints, predictions: Floats) -> tuple[Floats, Floats]:
        """Return the mean and variance of consensus − true label for `item_indices`, items × columns.

        Coders are assumed to err independently. `predictions`, for every item, are the prior on its class.
        """
        rows = pd.Index(self.item_indices).get_indexer(pd.Index(item_indices))
        if not self._is_categorical:
            variances = self._squared_deviations.sum(axis=0) / (self.counts - 1).sum() / self.counts[:, None]
            return np.zeros_like(variances[rows]), variances[rows]
        votes, priors = self._means * self.counts[:, None], predictions[self.item_indices]
        if self.is_exclusive:
            posteriors = _fit_class_posteriors(votes, priors)
        else:
            posteriors = np.column_stack(
                [
                    _fit_class_posteriors(np.c_[vote, self.counts - vote], np.c_[prior, 1 - prior])[:, 0]
                    for vote, prior in zip(votes.T, priors.T, strict=True)
                ]
            )
        return (self.consensus - posteriors)[rows], (posteriors * (1 - posteriors))[rows]

    @cached_property
    def _factorised_items(self) -> tuple[Ints, Ints]:
        rows, item_indices = pd.factorize(self.entries.index.to_numpy(np.int64))
        return rows, item_indices

    @cached_property
    def _is_categorical(self) -> bool:
        return bool(np.isin(self.values, (0, 1)).all())

    @cached_property
    def _means(self) -> Floats:
        if len(self.counts) == len(self.values):
            return self.values
        # Offsets from each item's first value keep the mean of equal values exact.
        rows = self._factorised_items[0]
        first_values = self.values[np.unique(rows, return_index=True)[1]] * (not self._is_categorical)
        return first_values + self._sum_by_item(self.values - first_values[rows]) / self.counts[:, None]

    @cached_property
    def _squared_deviations(self) -> Floats:
        return self._sum_by_item((self.values - self._means[self._factorised_items[0]]) ** 2)

    def _sum_by_item(self, values: Floats) -> Floats:
        sums = np.zeros((len(self.counts), values.shape[1]))
        np.add.at(sums, self._factorised_items[0], values)
        return sums


def _fit_class_posteriors(votes: Floats, priors: Floats) -> Floats:
    """Return the posterior of each item's true class, from its `votes` and `priors`, both items × classes.

    A coding is wrong with one probability, and then uniform over the other classes. EM fits that probability
    and an offset of each class's log prior, since `priors` predict the consensus and not the true class.
    """
    counts, class_count = votes.sum(axis=1), votes.shape[1]
    log_priors = np.log(np.maximum(priors, _MIN_PRIOR_PROBABILITY))
    posteriors, is_repeated = votes / counts[:, None], counts > 1
    for _ in range(_EM_ITERATIONS):
        log_priors += np.log((posteriors.sum(axis=0) + 0.5) / (softmax(log_priors, axis=1).sum(axis=0) + 0.5))
        accuracy = (posteriors * votes)[is_repeated].sum() / counts[is_repeated].sum()
        log_odds = np.log(max(accuracy * (class_count - 1) / max(1 - accuracy, 1e-12), 1.0))
        posteriors = softmax(log_priors + log_odds * votes, axis=1)
    return posteriors
