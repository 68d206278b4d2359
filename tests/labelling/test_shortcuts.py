import numpy as np
import pandas as pd
import pytest

import fewruns as fr
from fewruns.labelling import balanced_fixed_size, items_to_label, pi_aopt_for_budget, row_se_min_labels


def test_items_to_label_returns_most_influential_items(case):
    top = items_to_label(case.counts, case.design, 15)
    assert list(top) == list(np.argsort(-case.weights)[:15])
    assert top.coverage == pytest.approx(case.weights[list(top)].sum() / case.weights.sum())
    assert "influence covered" in str(top)
    assert len(items_to_label(case.counts, case.design, 500)) == 120


def test_estimate_from_top_items_returns_tight_worst_case_bounds(case, usage):
    top = items_to_label(case.counts, case.design, 40)
    result = fr.estimate(usage, top, case.labels)
    is_labelled = np.isin(np.arange(120), top.items)
    for influence, table in ((case.influence, result.coefficients), (case.shares, result.shares)):
        for bound, extreme_labels in (("lower", influence < 0), ("upper", influence > 0)):
            expected = (influence * np.where(is_labelled, case.labels, extreme_labels)).sum(axis=1)
            np.testing.assert_allclose(table[bound], expected, atol=1e-12)
    assert result.coefficients[["label_se", "se", "p_value"]].isna().all(axis=None)


def test_worst_case_bounds_without_label_range_are_infinite(case, usage):
    top = items_to_label(case.counts, case.design, 40)
    unit, unbounded, scaled = (
        fr.estimate(usage, top, size * case.labels, label_range=label_range).coefficients["upper"]
        for size, label_range in ((1, None), (5, None), (5, (0, 5)))
    )
    assert np.isinf(unbounded).all()
    np.testing.assert_allclose(scaled, 5 * unit)


def test_probability_functions_match_problem_classes(case, usage):
    budget_plan, row_plan = fr.LabelBudget(usage, 30).solve(), fr.RowPrecision(usage, 0.1).solve()
    pd.testing.assert_series_equal(
        pi_aopt_for_budget(case.counts, case.design, 30), budget_plan.probabilities
    )
    for eps2 in (0.01, np.full(60, 0.01)):
        pd.testing.assert_series_equal(row_se_min_labels(case.counts, eps2), row_plan.probabilities)


def test_balanced_fixed_size_returns_exact_size_and_aligns_g_by_id(case):
    ids = [f"i{k}" for k in range(120)]
    pi = pi_aopt_for_budget(pd.DataFrame(case.counts, columns=ids), case.design, 30)
    g = pd.DataFrame(case.influence, columns=ids)
    sampled_items = balanced_fixed_size(pi, g.iloc[:, ::-1], 30, random_state=1)
    assert sampled_items.equals(balanced_fixed_size(pi, g.to_numpy(), 30, random_state=1))
    assert set(pi.index[pi == 1]) <= set(sampled_items)
    assert [len(balanced_fixed_size(pi, g, size)) for size in (7, 30, 100, 200)] == [7, 30, 100, 120]
    with pytest.raises(fr.InputError, match="a column for each of the 120 items"):
        balanced_fixed_size(pi, g.to_numpy().T, 30)
