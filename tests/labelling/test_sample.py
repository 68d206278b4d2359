from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fewruns as fr

VERSION_1_PATH = Path(__file__).parent / "fixtures" / "sample-v1.json"


def test_draw_same_seed_returns_same_sample(usage):
    plan = fr.LabelBudget(usage, 30).solve()
    assert list(plan.draw(4)) == list(plan.draw(4)) != list(plan.draw(5))


@pytest.mark.parametrize(
    "ids", [range(120), [f"{k:03}" for k in range(120)], [f'="é{k}"' for k in range(120)]]
)
def test_sample_save_and_load_round_trip_is_exact(case, tmp_path, ids):
    usage = fr.Usage.from_matrix(pd.DataFrame(case.counts, columns=list(ids)), case.design)
    sample = fr.LabelBudget(usage, 9, labelled=fr.LabelBudget(usage, 30).solve().draw()).solve().draw()
    sample.save(tmp_path / "s.json")
    loaded = fr.Sample.load(tmp_path / "s.json")
    pd.testing.assert_frame_equal(loaded.table, sample.table, check_exact=True)
    pd.testing.assert_series_equal(loaded.probabilities, sample.probabilities, check_exact=True)
    assert repr(loaded) == repr(sample)


def test_load_version_1_sample_validates_fingerprint():
    counts = pd.DataFrame({"user": list("aabbcc"), "item": list("wxxyyz"), "count": [9, 1, 2, 3, 1, 1]})
    sample = fr.Sample.load(VERSION_1_PATH)
    result = fr.estimate(fr.Usage(counts[::-1]), sample, pd.Series(1, list("wxyz")))
    assert (len(sample), result.labelled_count) == (2, 2)
    with pytest.raises(fr.InputError, match="drawn from other counts"):
        fr.estimate(fr.Usage(counts.replace(9, 8)), sample, pd.Series(1, list("wxyz")))


def test_load_corrupt_or_newer_file_raises(tmp_path):
    text = VERSION_1_PATH.read_text()
    prefixes = [text[:end] for end in range(0, len(text) - 2, 7)]
    for content in [
        *prefixes,
        "[]",
        text.replace('["w", ', '["w", -'),
        text.replace('"item": "', '"item": "q'),
    ]:
        (tmp_path / "s.json").write_text(content)
        with pytest.raises(fr.InputError, match="truncated or corrupt"):
            fr.Sample.load(tmp_path / "s.json")
    (tmp_path / "s.json").write_text(text.replace('"version": 1', '"version": 2'))
    with pytest.raises(fr.InputError, match="version 2"):
        fr.Sample.load(tmp_path / "s.json")


def test_weights_after_three_waves_have_mean_one(case_factory):
    usage, draw_count = case_factory(20, 16).build_usage(), 600
    first, weights = fr.LabelBudget(usage, 5).solve(), np.zeros((draw_count, 16))
    for seed in range(draw_count):
        sample = first.draw(seed)
        for budget, loss in ((1, "fitted"), (4, "coefficients")):
            sample = fr.LabelBudget(usage, budget, loss=loss, labelled=sample).solve().draw(seed)
        weights[seed, sample.items] = sample.table["weight"]
    # An item with π near 1 may be in every sample, so its observed SD needs a lower bound.
    deviations = np.maximum(weights.std(axis=0), 0.1)
    assert (np.abs(weights.mean(axis=0) - 1) <= 3.7 * deviations / np.sqrt(draw_count)).all()
