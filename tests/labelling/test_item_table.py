"""Flat tables: against least squares, a generic optimiser, and Monte Carlo rates."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import fewruns as fr
from fewruns.errors import FewrunsWarning
from fewruns.labelling.sheets import build_sheet

ITEM_COUNT = 1_200


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    length, forum = rng.normal(size=ITEM_COUNT), rng.choice(["a", "b", "c"], ITEM_COUNT)
    guess = special.expit(length + (forum == "b") + rng.normal(-1.5, 3, ITEM_COUNT))
    columns = {"length": length, "forum": forum, "guess": guess, "weight": rng.uniform(0.5, 2, ITEM_COUNT)}
    columns |= {"thread": np.arange(ITEM_COUNT) // 6, "label": 1.0 * (rng.random(ITEM_COUNT) < guess)}
    return pd.DataFrame(columns).rename_axis("item")


def build_design(table):
    return np.c_[np.ones(len(table)), table["length"], table["forum"] == "b", table["forum"] == "c"]


def draw_sample(items, budget=100, seed=0):
    return fr.LabelBudget(items, budget).solve().draw(seed)


def simulate_errors(items, labels, draw_count):
    plan = fr.LabelBudget(items, 100).solve()
    tables = [fr.estimate(items, plan.draw(seed), labels).coefficients for seed in range(draw_count)]
    estimates, label_se = np.array([table.to_numpy()[0, :2] for table in tables]).T
    return estimates - labels.mean(), label_se


def test_census_equals_least_squares_with_hc2_errors(table):
    items = fr.ItemTable(table, "length + forum", guesses="guess")
    result = fr.estimate(items, draw_sample(items, ITEM_COUNT), table["label"]).coefficients
    X, labels = build_design(table), table["label"].to_numpy()
    influence = np.linalg.pinv(X)
    squared_residuals = (labels - X @ influence @ labels) ** 2 / (1 - np.diag(X @ influence))
    np.testing.assert_allclose(result["estimate"], influence @ labels)
    np.testing.assert_allclose(result["se"] ** 2, influence**2 @ squared_residuals, rtol=1e-6)
    assert (result["label_se"] == 0).all()


def test_census_equals_weighted_logistic_fit_with_clustered_errors(table):
    items = fr.ItemTable(table, "length + forum", weights="weight", clusters="thread")
    result = fr.estimate(items, draw_sample(items, ITEM_COUNT), table["label"], family="logistic")
    X, labels, weights = build_design(table), table["label"].to_numpy(), table["weight"].to_numpy()
    expected = optimize.root(lambda beta: weights * (labels - special.expit(X @ beta)) @ X, np.zeros(4)).x
    means = special.expit(X @ expected)
    scores = (X * (weights * (labels - means))[:, None]).reshape(-1, 6, 4).sum(axis=1)
    influence = scores @ np.linalg.inv((X.T * weights * means * (1 - means)) @ X)
    np.testing.assert_allclose(result.coefficients["estimate"], expected, atol=1e-6)
    np.testing.assert_allclose(result.coefficients["se"], np.linalg.norm(influence, axis=0), rtol=0.02)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_mean_is_unbiased_and_label_se_is_calibrated(table, is_shuffled):
    guesses = np.random.default_rng(1).permutation(table["guess"]) if is_shuffled else "guess"
    errors, label_se = simulate_errors(fr.ItemTable(table, guesses=guesses), table["label"], 300)
    # With 300 draws, a standard deviation has a relative error of 4%.
    assert abs(errors.mean()) < 3.5 * errors.std() / np.sqrt(300)
    assert label_se.mean() == pytest.approx(errors.std(), rel=0.15)
    plain_variance = table["label"].var() * (1 / 100 - 1 / ITEM_COUNT)
    assert errors.var() < (1.45 if is_shuffled else 0.5) * plain_variance


def test_draw_is_stratified_along_the_guesses(table):
    plan = fr.LabelBudget(fr.ItemTable(table, guesses="guess"), 100).solve()
    order = table["guess"].sort_values().index
    assert np.abs(np.cumsum(order.isin(plan.draw().items) - plan.probabilities[order])).max() < 1


def test_steered_plan_matches_cvxpy(table):
    problem = fr.LabelBudget(fr.ItemTable(table[:200], "length", guesses="guess"), 30)
    assert problem.to_cvxpy().solve(solver="CLARABEL") == pytest.approx(problem.solve().value, rel=1e-4)


def test_guesses_steer_a_usage_towards_uncertain_items(case, usage):
    is_uncertain = np.arange(len(case.labels)) % 2 == 0
    steered = case.build_usage(guesses=np.where(is_uncertain, 0.5, 0.01 + 0.98 * case.labels))
    plan, unsteered_plan = fr.LabelBudget(steered, 20).solve(), fr.LabelBudget(usage, 20).solve()
    assert plan.probabilities[is_uncertain].sum() > 1.2 * unsteered_plan.probabilities[is_uncertain].sum()
    assert fr.estimate(steered, plan.draw(), case.labels).labelled_count == 20


@pytest.mark.parametrize("guess", [0.0, 0.3, np.arange(ITEM_COUNT) % 20 == 0])
def test_constant_or_hard_guesses_leave_every_item_a_probability(table, guess):
    items = fr.ItemTable(table.assign(guess=guess), guesses="guess")
    plan = fr.LabelBudget(items, 100).solve()
    assert plan.probabilities.min() > 0.5 * 100 / ITEM_COUNT
    assert np.isfinite(fr.estimate(items, plan.draw(), table["label"]).coefficients).all(axis=None)


def test_second_wave_learns_where_labels_vary_and_is_unbiased(table):
    rng = np.random.default_rng(2)
    is_variable = table["guess"] > 0.3
    labels = 1.0 * (is_variable & (rng.random(ITEM_COUNT) < 0.5))
    items = fr.ItemTable(table, guesses=10 * table["guess"].rank(pct=True))
    first_plan, errors, fractions = fr.LabelBudget(items, 50).solve(), [], []
    for seed in range(120):
        first = first_plan.draw(seed)
        second = fr.LabelBudget(items, 100, labelled=first, labels=labels).solve().draw(seed)
        errors.append(second.table["weight"] @ labels[second.items] / ITEM_COUNT - labels.mean())
        fractions.append(is_variable[second.new_items].mean())
    assert len(second) == 150
    assert np.mean(fractions) > is_variable.mean() + 0.1
    assert abs(np.mean(errors)) < 3.5 * np.std(errors) / np.sqrt(120)


def test_categorical_loss_is_mean_variance_of_level_differences(table):
    plan = fr.LabelBudget(fr.ItemTable(table, "length + forum"), 100, loss="forum").solve()
    b, c = np.linalg.pinv(build_design(table))[2:]
    weights = (b**2 + c**2 + (b - c) ** 2) / 3
    assert plan.value == pytest.approx(weights @ (1 / plan.probabilities - 1))


def test_saved_sample_applies_to_a_reordered_file(table, tmp_path):
    items = fr.ItemTable(table, "length", guesses="guess")
    draw_sample(items).save(tmp_path / "sample.json")
    table[::-1].rename_axis("doc").to_csv(tmp_path / "table.csv")
    reordered = fr.ItemTable(tmp_path / "table.csv", "length", guesses="guess", columns={"item": "doc"})
    sample = fr.Sample.load(tmp_path / "sample.json")
    expected, actual = (fr.estimate(each, sample, table["label"]).coefficients for each in (items, reordered))
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    with pytest.raises(fr.InputError, match="drawn from other"):
        fr.estimate(fr.ItemTable(table[1:]), sample, table["label"])


def test_estimate_takes_guesses_as_a_column_name(table):
    items = fr.ItemTable(table)
    by_name, by_value = (
        fr.estimate(items, draw_sample(items), table["label"], guesses=guesses).coefficients
        for guesses in ("guess", table["guess"])
    )
    pd.testing.assert_frame_equal(by_name, by_value)


def test_sheet_omits_the_guesses(table):
    items = fr.ItemTable(table, guesses="guess")
    columns = build_sheet(items, draw_sample(items)).columns
    assert "forum" in columns
    assert "guess" not in columns


@pytest.mark.parametrize("fill_value", [np.nan, 0.0])
def test_guesses_for_labelled_items_only_raise(table, fill_value):
    sample = draw_sample(fr.ItemTable(table))
    guesses = table["guess"].where(table.index.isin(sample.items), fill_value)
    with pytest.raises(fr.InputError, match=r"covers only 100|mainly for the sampled"):
        fr.estimate(fr.ItemTable(table, guesses=guesses), sample, table["label"])


def test_repeated_item_raises(table):
    with pytest.raises(fr.InputError, match="item 7 is repeated"):
        fr.ItemTable(pd.concat([table, table.loc[[7]]]))


def test_guesses_outside_unit_interval_warn_for_binary_label(table):
    items = fr.ItemTable(table.assign(guess=100 * table["guess"]), guesses="guess")
    with pytest.warns(FewrunsWarning, match='"guess" range from .* outside 0 to 1'):
        fr.estimate(items, draw_sample(items), table["label"])


@pytest.mark.parametrize("budget", [100, ITEM_COUNT])
def test_complete_separation_raises(table, budget):
    items = fr.ItemTable(table, "length")
    with pytest.raises(fr.InputError, match='separation: "length"'):
        fr.estimate(items, draw_sample(items, budget), table["length"] > 0.2, family="logistic")


def test_constant_group_warns_of_separation(table):
    items, labels = fr.ItemTable(table, "length + forum"), table["label"] * (table["forum"] != "c")
    with pytest.warns(fr.ConvergenceWarning, match=r'separation on "forum\[T.c\]":'):
        result = fr.estimate(items, draw_sample(items), labels, family="logistic")
    assert result.coefficients.loc["forum[T.c]", "estimate"] < -1


def test_flat_table_as_counts_points_to_item_table(table):
    flat = pd.DataFrame({"user": range(40), "age": range(20, 60), "score": table["guess"][:40]})
    with pytest.raises(fr.InputError, match="ItemTable"):
        fr.Usage(flat)


def test_inapplicable_arguments_raise(table, case, usage):
    items = fr.ItemTable(table)
    with pytest.raises(fr.InputError, match="needs an ItemTable"):
        fr.estimate(usage, draw_sample(usage, 20), case.labels, family="logistic")
    with pytest.raises(fr.InputError, match="labels from 0 to 1"):
        fr.estimate(items, draw_sample(items), table["length"], family="logistic")
    with pytest.raises(fr.InputError, match="has no users"):
        fr.RowPrecision(items)
    with pytest.raises(fr.InputError, match="without labelled"):
        fr.LabelBudget(items, 10, labels=table["label"])
