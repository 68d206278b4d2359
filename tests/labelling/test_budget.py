import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

import fewruns as fr

COSTS = np.random.default_rng(0).uniform(0.5, 3, 120)


def test_water_filling_matches_general_optimiser(case_factory):
    case = case_factory(20, 12)
    expected = minimize(
        lambda pi: case.weights @ (1 / pi - 1),
        np.full(12, 0.5),
        bounds=[(0.3, 1)] * 12,
        constraints={"type": "ineq", "fun": lambda pi: 7 - pi.sum()},
        tol=1e-13,
    )
    plan = fr.LabelBudget(case.build_usage(), 7, floor=0.3).solve()
    np.testing.assert_allclose(plan.probabilities, expected.x, atol=1e-5)
    assert plan.value == pytest.approx(expected.fun)
    assert (plan.status, plan.gap) == ("optimal", 0)


@pytest.mark.parametrize("solver", ["clarabel", "scs"])
@pytest.mark.parametrize(
    "settings",
    [
        {"budget": 30},
        {"budget": 50, "cost": COSTS, "loss": "coefficients", "floor": 0.1, "labelled": [0, 50, 99]},
        {"budget": 20, "loss": {1: 1.0}},
        {"max_se": 0.04, "cost": COSTS},
    ],
)
def test_conic_solvers_match_water_filling(usage, settings, solver):
    problem = fr.LabelBudget(usage, **settings)
    direct, conic = problem.solve(), problem.solve(solver=solver)
    assert conic.solver == solver
    assert conic.bound == pytest.approx(direct.value)
    assert conic.value == pytest.approx(direct.value, rel=1e-4)
    assert problem.to_cvxpy().solve("CLARABEL") == pytest.approx(direct.value, rel=1e-4, abs=1e-8)
    assert conic.draw().cost <= settings.get("budget", np.inf)


def test_plan_value_matches_variance_of_each_loss(case, usage):
    h = case.influence
    for loss, weights in [
        ("fitted", case.weights),
        ("coefficients", (h**2).sum(axis=0)),
        ([0, 10, -1], (10 * h[1] - h[2]) ** 2),
        (pd.Series({2: -1, 1: 10}), (10 * h[1] - h[2]) ** 2),
    ]:
        plan = fr.LabelBudget(usage, 30, loss=loss).solve()
        assert plan.value == pytest.approx(weights @ (1 / plan.probabilities - 1))


def test_max_se_problem_inverts_budget_problem(usage):
    forward = fr.LabelBudget(usage, 30).solve()
    inverse = fr.LabelBudget(usage, max_se=forward.se).solve()
    assert inverse.value == pytest.approx(30)
    assert inverse.se <= forward.se
    assert fr.LabelBudget(usage, 1).tradeoff([30])["se"][0] == pytest.approx(forward.se)


def test_fitted_loss_is_invariant_to_units_and_user_order(case, usage):
    order = np.random.default_rng(0).permutation(60)
    rescaled_usage = fr.Usage.from_matrix(7 * case.counts[order], case.design[order] * [1, 1e7, 1e-4])
    plans = [fr.LabelBudget(variant, 30).solve().probabilities for variant in (usage, rescaled_usage)]
    np.testing.assert_allclose(*plans, rtol=1e-8)


def test_cost_series_is_aligned_by_id(usage):
    plans = [fr.LabelBudget(usage, 40, cost).solve() for cost in (COSTS, pd.Series(COSTS)[::-1])]
    pd.testing.assert_series_equal(*(plan.probabilities for plan in plans))
    assert plans[0].cost == pytest.approx(40 - plans[0].reserve)
    assert plans[0].reserve == COSTS[plans[0].probabilities < 1].max()
    assert "reserve" in str(plans[0])


def test_labelled_items_have_probability_one_and_no_cost(usage):
    plan = fr.LabelBudget(usage, 10, labelled=[119, 118]).solve()
    sample = plan.draw()
    assert plan.probabilities.sum() == pytest.approx(12)
    assert set(sample) - set(sample.new_items) == {118, 119}
    assert (len(sample.new_items), sample.cost) == (10, 10)


@pytest.mark.parametrize("budget", [10_000, np.inf])
def test_large_budget_labels_every_used_item(case, budget):
    usage = fr.Usage.from_matrix(np.c_[case.counts, np.zeros(60)], case.design)
    for method in ("auto", "conic"):
        plan = fr.LabelBudget(usage, budget).solve(method)
        assert list(plan.probabilities) == [1] * 120 + [0]
        assert (plan.value, plan.bound, plan.gap) == (0, 0, 0)


@given(st.integers(0, 10_000), st.integers(1, 70), st.integers(1, 45), st.booleans())
def test_second_wave_stays_within_budget_and_reduces_variance(
    usage, seed, first_budget, second_budget, has_costs
):
    cost = np.random.default_rng(seed).choice([0, 0.3, 0.5, 1], 120) if has_costs else None
    previous_sample, previous_variance = None, np.inf
    for budget in (first_budget + has_costs, second_budget + has_costs):
        plan = fr.LabelBudget(usage, budget, cost, labelled=previous_sample).solve()
        sample = plan.draw(seed)
        assert sample.cost <= budget + 1e-9 if has_costs else len(sample.new_items) == budget
        assert plan.value < previous_variance or previous_variance == 0
        assert set(previous_sample or ()) <= set(sample)
        previous_sample, previous_variance = sample, plan.value


def test_second_wave_with_large_reserve_reduces_variance():
    usage, cost = fr.Usage(np.array([[5.0, 4, 3, 2, 2, 3]])), np.array([1, 1, 1, 1, 1, 10])
    first = fr.LabelBudget(usage, 14.5, cost).solve()
    for seed in range(10):
        assert fr.LabelBudget(usage, 10.5, cost, labelled=first.draw(seed)).solve().value < first.value


def test_two_waves_match_variance_of_single_wave(usage):
    first = fr.LabelBudget(usage, 40).solve()
    values = [fr.LabelBudget(usage, 10, labelled=first.draw(seed)).solve().value for seed in range(20)]
    assert np.mean(values) == pytest.approx(fr.LabelBudget(usage, 50).solve().value, rel=0.03)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({}, fr.InputError, "Exactly one of budget=None and max_se=None"),
        ({"budget": -1}, fr.InputError, "budget=-1 must be a finite number of at least 0"),
        ({"budget": 0}, fr.InputError, "budget=0 must be positive"),
        ({"budget": np.nan}, fr.InputError, "budget=nan must be"),
        ({"budget": 9, "loss": "coeficients"}, fr.InputError, 'Did you mean "coefficients"'),
        ({"budget": 9, "loss": [1, 2]}, fr.InputError, "each of the 3 terms"),
        ({"budget": 9, "cost": pd.Series(COSTS).drop(5)}, fr.InputError, "Item 5 .* missing from cost"),
        ({"budget": 9, "cost": -COSTS}, fr.InputError, "for item 0"),
        ({"budget": 9, "labelled": [500]}, fr.InputError, "item 500 is not in the counts"),
        ({"budget": 9, "labelled": pd.Series([1, 0, 1], [7, 8, 9])}, fr.InputError, "not their labels"),
        ({"budget": 9, "floor": 0.5}, fr.InfeasibleError, "floor=0.5 costs 60"),
        ({"budget": 2, "cost": COSTS}, fr.InfeasibleError, f"item {COSTS.argmax()} alone costs"),
    ],
)
def test_label_budget_invalid_settings_raise(usage, settings, error, message):
    with pytest.raises(error, match=message):
        fr.LabelBudget(usage, **settings).solve()


def test_label_budget_non_conic_solver_raises(usage):
    with pytest.raises(fr.SolverError, match="no step for highs"):
        fr.LabelBudget(usage, 9).solve(solver="highs")
