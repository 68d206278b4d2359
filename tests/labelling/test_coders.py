"""Several codings of one item."""

import numpy as np
import pandas as pd
import pytest

import fewruns as fr
from fewruns.labelling.estimation.coders import Codings


def code_labels(labels, rng, coders=("ann", "bob"), error_rate=0.05):
    """Return a table for each coder, who flips each label with probability `error_rate`."""
    return [
        pd.DataFrame(
            {"item": labels.index, "coder": coder, "label": labels.ne(rng.random(len(labels)) < error_rate)}
        )
        for coder in coders
    ]


@pytest.fixture(scope="module")
def sample(usage):
    return fr.LabelBudget(usage, 50).solve().draw()


@pytest.fixture(scope="module")
def labels(case, sample):
    return pd.Series(case.labels)[sample.items]


@pytest.mark.parametrize("is_nominal", [True, False])
def test_alpha_matches_sum_over_pairs(is_nominal):
    rng = np.random.default_rng(0)
    items = rng.integers(30, size=80)
    values = np.where(rng.random(80) < 0.7, items % 3, rng.integers(3, size=80))
    encoded = np.eye(3)[values] if is_nominal else values[:, None] * 1.0
    alpha = Codings(pd.Series(values, items), encoded, is_nominal).compute_agreement()["alpha"]

    counts = np.bincount(items)[items]
    items, values, counts = items[counts > 1], values[counts > 1], counts[counts > 1]
    distances = np.not_equal.outer(values, values) if is_nominal else np.subtract.outer(values, values) ** 2
    observed = ((distances * np.equal.outer(items, items)).sum(axis=1) / (counts - 1)).mean()
    assert alpha == pytest.approx(1 - observed / (distances.sum() / len(values) / (len(values) - 1)))


def test_intervals_cover_true_labels_under_coder_errors():
    directory = "models/label-budget"
    usage = fr.Usage(f"{directory}/counts.csv", f"{directory}/users.csv", formula="age + region")
    truth = pd.read_csv(f"{directory}/labels.csv", index_col="item")["label"]
    expected = fr.estimate(usage, fr.LabelBudget(usage, 296).solve().draw(), truth).coefficients["estimate"]
    plan, rng, is_covered = fr.LabelBudget(usage, 80).solve(), np.random.default_rng(0), []
    for seed in range(60):
        sample = plan.draw(seed)
        table = fr.estimate(usage, sample, code_labels(truth[sample.items], rng)).coefficients
        is_covered.append((table["estimate"] - expected).abs() <= 1.96 * table["label_se"])
    assert np.mean(is_covered) > 0.92


def test_interval_allows_for_bias_of_consensus_on_rare_label():
    rng = np.random.default_rng(0)
    truth = pd.Series(rng.random(3000) < 0.06)
    items = fr.ItemTable(pd.DataFrame({"item": truth.index}))
    row = fr.estimate(items, fr.LabelBudget(items, 3000).solve().draw(), code_labels(truth, rng)).coefficients
    # The mean of two coders has the bias 0.05 (1 − 2 · 0.06), ten times the standard error of the mean.
    assert row["label_se"].item() == pytest.approx(0.044, rel=0.2)


def test_numeric_codings_add_variance_of_their_mean():
    items = fr.ItemTable(pd.DataFrame({"item": range(4)}))
    codings = pd.Series([1.0, 3, 2, 6, 5, 5, 7], [0, 0, 1, 1, 2, 2, 3])
    row = fr.estimate(items, fr.LabelBudget(items, 4).solve().draw(), codings).coefficients.iloc[0]
    assert row["estimate"] == pytest.approx((2 + 4 + 5 + 7) / 4)
    assert row["label_se"] ** 2 == pytest.approx((2 + 8 + 0) / 3 * (3 / 2 + 1) / 16)


def test_repeated_rows_coder_column_and_sheets_are_equivalent(usage, sample, labels):
    sheets = code_labels(labels, np.random.default_rng(1), error_rate=0.1)
    expected = fr.estimate(usage, sample, sheets)
    assert expected.agreement.iloc[0]["unanimous"] == (sheets[0]["label"] == sheets[1]["label"]).mean()
    stacked = pd.concat(sheets)
    words = stacked.assign(label=stacked["label"].map({True: "yes", False: "no"}))
    for source in (stacked, words, stacked.set_index("item")["label"], [*sheets, sheets[0]]):
        result = fr.estimate(usage, sample, source)
        pd.testing.assert_frame_equal(result.coefficients, expected.coefficients)
        pd.testing.assert_frame_equal(result.agreement, expected.agreement)
    classes = fr.estimate(usage, sample, stacked.assign(label=stacked["label"].map({True: "b", False: "a"})))
    np.testing.assert_allclose(classes.coefficients.loc["b"], expected.coefficients, rtol=1e-4, atol=1e-9)


def test_review_lists_influential_disagreement_and_third_coding_settles_it(usage, sample, labels):
    item = usage.regression.item_totals.argmax()
    second = labels.mask(labels.index == item, 1 - labels)
    disputed = fr.estimate(usage, sample, [labels, second])
    review = disputed.list_review_items(3)
    assert review.index[0] == item
    assert review["codings"].iloc[0] == f"{labels[item]:g} | {second[item]:g}"

    settled = fr.estimate(usage, sample, [labels, second, labels[[item]]]).coefficients
    np.testing.assert_allclose(
        settled["estimate"], fr.estimate(usage, sample, labels).coefficients["estimate"]
    )
    assert (settled["label_se"] < disputed.coefficients["label_se"]).all()


def test_mean_of_coders_adds_note_and_conflicting_guesses_raise(case, usage, sample, labels):
    result = fr.estimate(usage, sample, labels.mask(np.arange(50) < 4, 0.5))
    assert result.agreement is None
    assert "pass a row for each coder" in " ".join(result.notes)
    guesses = pd.Series(case.labels)
    with pytest.raises(fr.InputError, match="Item 0 has two guesses"):
        fr.estimate(usage, sample, labels, guesses=pd.concat([guesses, 1 - guesses[:1]]))
