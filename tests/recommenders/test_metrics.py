"""Metrics in closed form. Items a to e have 5, 4, 3, 2 and 1 raters, so b to e are the long tail.

User  seen  top 2  test ratings
x     a     b, c   c: 5, d: 3, e: 5
y     a, b  c, d   c: 4, new: 2
"""

from math import log2, sqrt

import numpy as np
import pandas as pd
import pytest

import fewruns as fr

SEEN_ITEMS = {"x": "a", "y": "ab", "p": "abc", "q": "abcd", "r": "abcde"}
TRAIN = pd.DataFrame(
    [(user, item, 3) for user, items in SEEN_ITEMS.items() for item in items],
    columns=["user", "item", "rating"],
)
TEST = pd.DataFrame({"user": list("xxxyy"), "item": ["c", "d", "e", "c", "new"], "rating": [5, 3, 5, 4, 2]})
RANK_2_DISCOUNT = 1 / log2(3)


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (
            "ndcg@2",
            (31 * RANK_2_DISCOUNT / (31 + 31 * RANK_2_DISCOUNT) + 15 / (15 + 3 * RANK_2_DISCOUNT)) / 2,
        ),
        ("ndcg@1", (0 + 1) / 2),
        ("ndcg+@2", ((31 + 7 * RANK_2_DISCOUNT) / (31 + 31 * RANK_2_DISCOUNT) + 1) / 2),
        ("recall@2", 1 / 2),
        ("recall@4", 1),
        ("1-call@2", 1),
        ("1-call@1", 0),
        ("coverage@2", 3 / 5),
        ("long-tail@2", 3 / 4),
    ],
)
def test_evaluate_ranking_metric_matches_closed_form(metric, expected):
    assert fr.evaluate(fr.MostPopular().fit(TRAIN), TEST, metric).item() == pytest.approx(expected)


def test_evaluate_rmse_is_nan_only_for_ranking_models():
    assert fr.evaluate(fr.SlopeOne().fit(TRAIN), TEST)["rmse"] == pytest.approx(sqrt((4 + 0 + 4 + 1 + 1) / 5))
    assert np.isnan(fr.evaluate(fr.MostPopular().fit(TRAIN), TEST)["rmse"])


def test_evaluate_unknown_user_scores_baseline_list():
    unknown_user_ratings = pd.DataFrame({"user": ["z"], "item": ["b"], "rating": [5]})
    assert fr.evaluate(fr.EASE().fit(TRAIN), unknown_user_ratings, "ndcg@2").item() == pytest.approx(
        RANK_2_DISCOUNT
    )


def test_evaluate_other_rating_scales_depends_only_on_order():
    model = fr.MostPopular().fit(TRAIN)
    scaled_metrics, shifted_metrics = (
        fr.evaluate(model, TEST.assign(rating=r))[:-1] for r in (TEST["rating"] * 900, TEST["rating"] - 9)
    )
    assert scaled_metrics.equals(shifted_metrics) and 0 < scaled_metrics["ndcg@5"] < 1


def test_evaluate_invalid_metric_or_test_set_raises_input_error():
    model = fr.MostPopular().fit(TRAIN)
    with pytest.raises(fr.InputError, match='Did you mean "ndcg@5"'):
        fr.evaluate(model, TEST, "ndgc@5")
    with pytest.raises(fr.InputError, match="was trained on"):
        fr.evaluate(model, TRAIN)


def test_evaluate_ndcg_plus_excludes_users_with_one_test_item():
    model = fr.MostPopular().fit(TRAIN)
    expected = (31 + 7 * RANK_2_DISCOUNT) / (31 + 31 * RANK_2_DISCOUNT)
    assert fr.evaluate(model, TEST[:4], "ndcg+@2").item() == pytest.approx(expected)
    assert np.isnan(fr.evaluate(model, TEST[2:4], "ndcg+@2").item())
