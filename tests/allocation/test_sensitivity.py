"""The table of limits, shadow prices and frontiers."""

import pickle

import cvxpy as cp
import numpy as np
import pytest
import scipy.optimize

import fewruns as fr
from fewruns.criteria import TotalScore
from fewruns.rules import Budget, Forbid, PerTask, PerUser, Quota
from tests.allocation.reference import generate_gaussian_cells
from tests.allocation.test_objectives import solve_with_scipy

SHAPE = (8, 6)
COSTS, SCORES = np.random.default_rng(0).uniform(10, 90, (2, *SHAPE))


def test_constraints_report_activity_and_slack_of_each_group(study):
    rules = [Budget(COSTS, 800), PerUser(max={"u1": 2}), Quota(max=7, per="chart"), Forbid([("u0", "t0")])]
    plan = fr.Allocation(study, 20, "I", None, rules).solve()
    table, spend = pickle.loads(pickle.dumps(plan)).constraints, COSTS[plan.mask].sum()
    assert table.columns.tolist() == ["rule", "group", "activity", "lower", "upper", "slack", "shadow_price"]
    assert table["rule"].tolist() == [str(rules[index]) for index in (0, 1, 2, 2, 2)]
    assert table["group"].tolist() == [None, "u1", "bar", "line", "pie"]
    expected = [spend, plan.mask[1].sum(), *plan.mask.reshape(-1, 3).sum(axis=0)]
    assert table["activity"].tolist() == pytest.approx(expected)
    assert table["slack"].tolist() == pytest.approx(np.array([800, 2, 7, 7, 7]) - expected)
    summary = plan.report().summary
    assert f"{spend:.8g} of 800" in summary["spend"]
    assert f"{rules[2]} for 2 of 3" in summary["binding limits"]


def test_constraints_without_rules_is_empty(study):
    plan = fr.Allocation(study, 20, "I").solve("random")
    assert plan.constraints.shape == (0, 7)


@pytest.mark.parametrize("criterion", ["prediction", "I", "A", "D", "G"])
def test_shadow_prices_match_clarabel_duals(criterion):
    study, is_first_half = fr.Study.from_array(generate_gaussian_cells(*SHAPE, 3)), np.arange(8)[:, None] < 4
    rules = [Budget(COSTS, 520), Quota(is_first_half, min=11), PerTask(max=3), Budget(COSTS, 9999)]
    plan = fr.Allocation(study, 16, criterion, None, rules).solve("random")
    socp = fr.Allocation(study, 16, criterion, None).to_cvxpy()
    z = socp.var_dict["z"]
    rows = [cp.sum(cp.multiply(COSTS, z)) <= 520, cp.sum(z[:4]) >= 11, cp.sum(z, axis=0) <= 3]
    cp.Problem(socp.objective, [*socp.constraints, *rows]).solve(cp.CLARABEL)
    expected = np.hstack([-rows[0].dual_value, rows[1].dual_value, -rows[2].dual_value, 0])
    # A row whose cells are all 0 or 1 has an interval of duals.
    is_unique = np.hstack([True, True, (np.abs(z.value - z.value.round()) > 1e-2).any(axis=0), True])
    prices = plan.constraints["shadow_price"].to_numpy()
    np.testing.assert_allclose(prices[is_unique], expected[is_unique], rtol=0.02, atol=1e-6 * plan.value)


@pytest.mark.parametrize("run_count", [13, 16])
def test_score_shadow_prices_equal_finite_differences(run_count):
    def compute_optimum(limits):
        matrix = np.vstack([COSTS.ravel(), np.kron(np.eye(8), np.ones(6))])
        total = np.ones((1, 48))
        return -scipy.optimize.linprog(-SCORES.ravel(), matrix, limits, total, [run_count], (0, 1)).fun

    rules, limits = [Budget(COSTS, 40 * run_count), PerUser(max=2)], np.array([40 * run_count] + [2] * 8)
    plan = fr.Allocation(fr.Study(*SHAPE), run_count, TotalScore(SCORES), None, rules).solve()
    differences = [
        (compute_optimum(limits + step) - compute_optimum(limits)) / 1e-3 for step in 1e-3 * np.eye(9)
    ]
    assert plan.constraints["shadow_price"].tolist() == pytest.approx(differences, abs=1e-5)
    assert differences[0] > 0


def test_frontier_equals_separate_milps_and_marks_infeasible_limit():
    budget, limits = Budget(COSTS, 500), [700, 10, 400, 550]
    frontier = fr.Allocation(fr.Study(*SHAPE), 12, TotalScore(SCORES), None, budget).compute_frontier(
        budget, limits
    )
    expected = [
        -solve_with_scipy(-SCORES, 12, (0, 6), (0, 8), [(COSTS.ravel(), 0, limit)]) if limit > 10 else np.nan
        for limit in limits
    ]
    assert frontier.table["limit"].tolist() == limits
    for column in ("value", "bound"):
        assert frontier.table[column].tolist() == pytest.approx(expected, nan_ok=True)
    assert "infeasible" in str(frontier)
    assert "<img" in frontier.to_html()


def test_frontier_is_monotone_even_for_random_method(study):
    quota = Quota("age > 50", min=4)
    table = (
        fr.Allocation(study, 14, "I", None, quota)
        .compute_frontier(str(quota), range(0, 12, 2), "random")
        .table
    )
    assert table["value"].is_monotonic_increasing


def test_frontier_invalid_arguments_raise(study):
    problem = fr.Allocation(study, 12, rules=[budget := Budget(1, 20), forbid := Forbid({"user": "u0"})])
    for rule, limits, message in [
        (PerUser(max=3), [1], "not one of the problem's rules"),
        (forbid, [1], "no limit to vary"),
        (budget, [], "non-empty"),
        (budget, [20, "x"], r'limits\[1\]="x"'),
    ]:
        with pytest.raises(fr.InputError, match=message):
            problem.compute_frontier(rule, limits)
