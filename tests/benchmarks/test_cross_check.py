import pytest

from benchmarks.cross_check import check_seed


@pytest.mark.parametrize("seed", range(60))
def test_allocation_random_problem_matches_enumeration(seed):
    result = check_seed(seed)
    assert result.mismatch is None, result.description
