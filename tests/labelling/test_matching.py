"""Which label tables a sample accepts."""

import numpy as np
import pandas as pd
import pytest

import fewruns as fr
from fewruns.labelling.sampling.matching import compute_sheet_id, validate_labels_match_sample

ITEM_COUNT = 100


def build_sample(items, waves=1):
    table = pd.DataFrame({"wave": waves, "weight": 2.0}, pd.Index(items))
    return fr.Sample(table, pd.Series(0.5, range(ITEM_COUNT)), "", table["wave"].max(), 0.0)


def validate_rows(sample, listed_items, sheet_ids=()):
    has_row = np.isin(np.arange(ITEM_COUNT), listed_items)
    return validate_labels_match_sample(sample, sample.items.to_numpy(), has_row, sheet_ids)


SAMPLE = build_sample(range(50))
OWN_ID, FOREIGN_ID = compute_sheet_id(SAMPLE, 1), compute_sheet_id(build_sample(range(49)), 1)


def test_sheet_id_is_independent_of_order_id_type_and_later_waves():
    later_sample = build_sample([*map(str, reversed(range(50))), "70"], [1] * 50 + [2])
    assert compute_sheet_id(later_sample, 1) == OWN_ID != FOREIGN_ID


@pytest.mark.parametrize(
    ("listed_items", "sheet_ids"),
    [
        pytest.param(range(49), [FOREIGN_ID], id="sheet of a nested sample"),
        pytest.param(range(5, 55), [], id="overlapping sheet without an id"),
    ],
)
def test_sheet_of_another_sample_raises(listed_items, sheet_ids):
    with pytest.raises(fr.InputError, match="another sample"):
        validate_rows(SAMPLE, listed_items, sheet_ids)


@pytest.mark.parametrize(
    ("listed_items", "sheet_ids"),
    [
        pytest.param(range(10, 60), [OWN_ID], id="own sheet with deleted and added rows"),
        pytest.param(range(40), [], id="deleted rows without an id"),
        pytest.param(range(5, 100), [], id="census with gaps"),
        pytest.param(range(60), [FOREIGN_ID], id="foreign sheet that lists every item"),
    ],
)
def test_valid_labels_are_accepted(listed_items, sheet_ids):
    assert validate_rows(SAMPLE, listed_items, sheet_ids) is None
