"""Top-N lists, computed from blocks of scores in bounded memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from fewruns.numerics import Bools, Floats, Ints
from fewruns.recommenders.scoring import Scores, split_into_blocks

type CellMask = sp.csr_array[np.bool_]


def pad_mask(mask: CellMask, shape: tuple[int, int]) -> CellMask:
    """Return `mask`, padded to `shape` with empty rows and columns."""
    indptr = np.pad(mask.indptr, (0, shape[0] - mask.shape[0]), mode="edge")
    return sp.csr_array((mask.data, mask.indices, indptr), shape=shape)


class RankedLists(NamedTuple):
    """Top-N lists in coordinate format. `rows` indexes the requested users; `ranks` start at 1."""

    rows: Ints
    items: Ints
    ranks: Ints
    scores: Floats


@dataclass(frozen=True)
class CandidateSet:
    """The cells that may be recommended: those in every `inclusions` mask and no `exclusions` mask.

    Row i of each mask belongs to the i-th requested user. `item_mask` applies to all users.
    """

    item_mask: Bools
    inclusions: Sequence[CellMask] = ()
    exclusions: Sequence[CellMask] = ()

    @classmethod
    def from_item_count(cls, item_count: int) -> Self:
        """Return the set of all cells."""
        return cls(np.ones(item_count, bool))

    def intersect_mask(self, mask: Bools | CellMask) -> CandidateSet:
        """Return the intersection with a dense mask of items or a sparse mask of cells."""
        if isinstance(mask, np.ndarray):
            return replace(self, item_mask=self.item_mask & mask)
        return replace(self, inclusions=(*self.inclusions, mask))

    def subtract_mask(self, mask: Bools | CellMask) -> CandidateSet:
        """Return the difference from a dense mask of items or a sparse mask of cells."""
        if isinstance(mask, np.ndarray):
            return self.intersect_mask(~mask)
        return replace(self, exclusions=(*self.exclusions, mask))

    def mask_scores(self, scores: Scores, block: slice) -> None:
        """Set the scores of non-candidates to −∞ in place. `scores` holds the rows in `block`."""
        scores[:, np.flatnonzero(~self.item_mask)] = -np.inf
        for mask in self.inclusions:
            scores[~mask[block].toarray()] = -np.inf
        for mask in self.exclusions:
            scores[mask[block].nonzero()] = -np.inf


def rank_candidates(
    score_users: Callable[[Ints], Scores],
    users: Ints,
    n: int,
    candidates: CandidateSet,
    groups: Sequence[Ints | slice] = (slice(None),),
) -> RankedLists:
    """Return each user's `n` highest-scoring candidates in each group. Ties go to the lower item index."""
    items = np.arange(len(candidates.item_mask))
    chunks = [RankedLists(items[:0], items[:0], items[:0], np.empty(0))]
    for block in split_into_blocks(len(users), len(items)):
        scores = score_users(users[block])
        candidates.mask_scores(scores, block)
        for group in groups:
            lists = select_top_n(scores[:, group], n)
            chunks.append(lists._replace(rows=lists.rows + block.start, items=items[group][lists.items]))
    columns = [np.concatenate(column) for column in zip(*chunks, strict=True)]
    order = np.argsort(columns[0], kind="stable")
    return RankedLists(*(column[order] for column in columns))


def rank_within_rows(rows: Ints, scores: Floats) -> tuple[Ints, Ints]:
    """Return the permutation that sorts each row by descending score, and the ranks in that order.

    `rows` must be sorted.
    """
    return np.lexsort((-scores, rows)), np.arange(len(rows)) - np.searchsorted(rows, rows) + 1


def select_top_n(scores: Scores, n: int) -> RankedLists:
    """Return the `n` largest entries of each row, excluding −∞."""
    row_count, column_count = scores.shape
    n = min(n, column_count)
    # The n-th largest strided maximum is a lower bound on the row's n-th largest entry; few entries reach it.
    stride = min(column_count, max(128, 4 * n))
    maxima = scores[:, : column_count - column_count % stride].reshape(row_count, -1, stride).max(axis=1)
    thresholds = np.maximum(np.partition(maxima, -n, axis=1)[:, -n], np.finfo(scores.dtype).min)
    rows, items = np.divmod(np.flatnonzero(scores >= thresholds[:, None]), column_count)
    values = scores[rows, items].astype(np.float64)
    order, ranks = rank_within_rows(rows, values)
    is_top = ranks <= n
    return RankedLists(rows[is_top], items[order[is_top]], ranks[is_top], values[order[is_top]])
