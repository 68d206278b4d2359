"""Blockwise top-N selection, compared with a full sort."""

from unittest.mock import patch

import numpy as np
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from fewruns.recommenders import scoring
from fewruns.recommenders.ranking import CandidateSet, rank_candidates


@given(
    item_count=st.integers(1, 700),
    n=st.integers(1, 60),
    level_count=st.sampled_from([1, 5, 10**6]),
    seen_fraction=st.floats(0, 1),
)
def test_rank_candidates_in_blocks_matches_stable_sort(item_count, n, level_count, seen_fraction):
    rng = np.random.default_rng(item_count)
    scores = rng.integers(level_count, size=(9, item_count)).astype(float)
    seen = rng.random((9, item_count)) < seen_fraction
    candidates = CandidateSet.from_item_count(item_count).subtract_mask(sp.csr_array(seen))
    with patch.object(scoring, "MAX_BLOCK_CELLS", 2 * item_count):
        lists = rank_candidates(scores.__getitem__, np.arange(9), n, candidates)
    for user in range(9):
        expected = [item for item in np.argsort(-scores[user], kind="stable") if not seen[user, item]][:n]
        assert lists.items[lists.rows == user].tolist() == expected
        assert lists.scores[lists.rows == user].tolist() == scores[user, expected].tolist()
