"""Columns and arguments of the labelling job that would be misread or have no effect."""

import json

import numpy as np
import pandas as pd
import pytest

import fewruns as fr
from fewruns.labelling import items_to_label
from fewruns.labelling.estimation.leakage import is_sample_dependent


@pytest.fixture(scope="module")
def plan(usage):
    return fr.LabelBudget(usage, 40).solve()


@pytest.fixture(scope="module")
def sample(plan):
    return plan.draw(seed=1)


@pytest.fixture(scope="module")
def labels(case, sample):
    return pd.Series(case.labels).rename_axis("item")[sample.items]


@pytest.fixture(scope="module")
def guesses(case):
    return pd.Series(0.2 + 0.6 * case.labels + np.random.default_rng(0).normal(0, 0.1, len(case.labels)))


@pytest.mark.parametrize("fill_value", [np.nan, 0.0, 0.5])
def test_estimate_guesses_limited_to_sample_raises_input_error(usage, sample, labels, guesses, fill_value):
    with pytest.raises(fr.InputError, match="mainly for the sampled items"):
        fr.estimate(
            usage, sample, labels, guesses=guesses[sample.items].reindex(usage.items, fill_value=fill_value)
        )


def test_estimate_feature_limited_to_sample_equals_estimate_without_it(case, usage, sample, labels, guesses):
    items = guesses[sample.items].to_frame("hint")
    result = fr.estimate(case.build_usage(items=items), sample, labels)
    pd.testing.assert_frame_equal(result.coefficients, fr.estimate(usage, sample, labels).coefficients)
    assert any('"hint" is not used' in note for note in result.notes)


def test_sample_dependence_of_columns_fixed_before_draw_is_not_flagged(plan, guesses):
    probabilities = plan.probabilities.to_numpy()
    columns = [guesses, guesses.round(), guesses[::2], guesses[:40], guesses[:3], guesses[3:]]
    for seed in range(40):
        indices = plan.draw(seed).items.to_numpy()
        for column in columns:
            assert not is_sample_dependent(column.reindex(guesses.index), probabilities, indices)
        assert is_sample_dependent(guesses[indices].reindex(guesses.index), probabilities, indices)


@pytest.mark.parametrize(
    ("label_name", "columns"),
    [
        ("spam", {"Annotator": "ann", "notes": "ok", "wave": 1, "weight": 2.0, "created_at": "2031-01-01"}),
        ("spam", {"annotation_id": range(40), "lead_time": 3.5}),
        ("spam", {"excerpt": [f"page {row}" for row in range(40)]}),
        ("label", {"labeller": "ann", "labelled_at": "2031-01-01", "label_confidence": 0.9}),
    ],
)
def test_estimate_bookkeeping_columns_are_not_labels(usage, sample, labels, label_name, columns):
    result = fr.estimate(usage, sample, labels.to_frame(label_name).assign(**columns))
    pd.testing.assert_frame_equal(result.coefficients, fr.estimate(usage, sample, labels).coefficients)
    assert all(f'"{name}"' in result.notes[0] for name in columns)


def test_estimate_numeric_text_columns_are_labels(usage, sample, labels, tmp_path):
    labels.to_frame("spam").assign(rater_1=np.linspace(0, 1, 40)).to_csv(tmp_path / "labels.csv")
    result = fr.estimate(usage, sample, tmp_path / "labels.csv")
    assert result.coefficients.index.unique("label").tolist() == ["spam", "rater_1"]


@pytest.mark.parametrize(
    "format_choices",
    [list, json.dumps, lambda choices: choices[0] if len(choices) == 1 else json.dumps({"choices": choices})],
)
def test_estimate_choice_lists_count_for_each_class(case, usage, format_choices):
    choices = [["ads"], ["ads", "news"], ["News", "ads"], ["news"], []] * 24
    census = fr.LabelBudget(usage, 120).solve().draw()
    result = fr.estimate(usage, census, pd.Series([format_choices(cell) for cell in choices]))
    assert result.coefficients.index.unique("label").tolist() == ["ads", "news"]
    for name, pattern in {"ads": [1, 1, 1, 0, 0], "news": [0, 1, 1, 1, 0]}.items():
        np.testing.assert_allclose(result.coefficients.loc[name, "estimate"], case.influence @ (pattern * 24))


def test_estimate_other_json_label_raises_with_row(usage, sample, labels):
    with pytest.raises(fr.InputError, match=r"row \d+: .*start.*one 0/1 column for each class"):
        fr.estimate(usage, sample, labels.map({0: "ads", 1: '[{"start": 3}]'}))


def test_estimate_argument_without_effect_raises_input_error(case, usage, sample, labels):
    with pytest.raises(fr.InputError, match="no effect on categorical"):
        fr.estimate(usage, sample, labels.map({0: "ads", 1: "news"}), label_range=(0, 5))
    with pytest.raises(fr.InputError, match="guesses has no value"):
        fr.estimate(usage, sample, labels, guesses=np.full(120, np.nan))
    top_items = items_to_label(case.counts, case.design, 20)
    for arguments in ({"level": 0.8}, {"clusters": np.arange(60) // 2}):
        with pytest.raises(fr.InputError, match="has no effect: the top items"):
            fr.estimate(usage, top_items, case.labels, **arguments)


@pytest.mark.parametrize(
    "columns",
    [{"words": [120, 45, 300], "toxicity": [0.1, 0.8, 0.35]}, {"Age": [30, 41, 25], "words": [1, 2, 3]}],
)
def test_usage_flat_table_as_counts_raises_with_cause(columns):
    with pytest.raises(fr.InputError, match="flat table of attributes"):
        fr.Usage(pd.DataFrame({"user": list("abc"), **columns}))


def test_usage_wide_table_of_fractional_durations_is_accepted():
    hours = pd.DataFrame(
        {"user": list("abc"), "mail": [0.5, 0.25, 0], "video": [2.5, 4, 3], "maps": [0, 0, 2]}
    )
    assert fr.Usage(hours).shape == (3, 3)
