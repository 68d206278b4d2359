import numpy as np
import pytest

import fewruns as fr
from fewruns.experiments.cross_validation import PAPER_METRICS, paper_models
from fewruns.experiments.splits import FoldSplitter
from fewruns.recommenders.models.svdpp.schemes import Weighted
from fewruns.recommenders.reading import read_responses

RATINGS = fr.generate_ratings(80, 40, 1200, rank=3)


def test_generate_ratings_defaults_returns_distinct_cells_missing_not_at_random():
    ratings = fr.generate_ratings(500, 200, 10_000)
    assert len(ratings.drop_duplicates(["user", "item"])) == 10_000
    assert ratings["rating"].mean() > 3.2  # The mean over all cells is 3.


def test_cross_validate_first_fold_matches_direct_fit_and_evaluate():
    scores = fr.cross_validate(RATINGS, [fr.SlopeOne()], ["rmse", "ndcg+@3"], seed=4).scores
    half_indices = FoldSplitter.from_observations(*read_responses(RATINGS), seed=4).permutation_indices % 10
    assert np.bincount(half_indices).tolist() == [120] * 10
    model = fr.SlopeOne().fit(RATINGS[half_indices > 1])
    assert scores["half"][:2].tolist() == ["tuning", "test"]
    assert scores["rmse"][:2].tolist() == pytest.approx(
        [fr.evaluate(model, RATINGS[half_indices == half])["rmse"] for half in (0, 1)]
    )


def test_cross_validate_paper_models_returns_every_metric():
    result = fr.cross_validate(RATINGS, paper_models(), PAPER_METRICS, folds=2)
    assert result.table.shape == (14, 10) and result.table.stack().between(0, 1).all()
    assert "NSSVD++" in repr(result) and len(result.plot("ndcg@5").axes) == 1


def test_sweep_diverging_grid_points_reports_nan_and_selects_on_tuning_halves():
    result = fr.sweep(RATINGS, fr.SVDpp(missing=Weighted()), {"value": [0, 2, 6], "factors": [2, 4]})
    best_row = result.table.loc[result.table["tuning"].idxmax()]
    assert result.best == {"value": best_row["value"], "factors": best_row["factors"]}
    assert result.table["tuning"].isna().tolist() == [False] * 4 + [True] * 2
    assert "diverged" in repr(result) and len(result.plot().axes[0].lines) == 2
    with pytest.raises(fr.InputError, match='Did you mean "weight"'):
        fr.sweep(RATINGS, fr.SVDpp(missing=Weighted()), {"wieght": [1]})
