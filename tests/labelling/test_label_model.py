import numpy as np
import pytest
from scipy import sparse

from fewruns.labelling.estimation import features
from fewruns.labelling.estimation.features import ItemFeatureBlock
from fewruns.labelling.estimation.label_model import predict_labels
from fewruns.labelling.estimation.labels import LabelColumn


@pytest.mark.parametrize("column_count", [4, 40])
def test_labelled_item_prediction_matches_leave_one_out_refit(column_count):
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(50, column_count)) / np.sqrt(column_count)
    blocks = [
        ItemFeatureBlock(columns, (1.0,)),
        ItemFeatureBlock(sparse.csr_array(1.0 * (rng.random((50, 5)) < 0.2)), (0.4, 6.0)),
    ]
    values = 1.0 * (columns[:25, :1] + rng.normal(0, 0.2, (25, 1)) > 0)
    predictions = predict_labels(blocks, LabelColumn("", np.arange(25), values))
    for item in range(25):
        other_items = np.delete(np.arange(25), item)
        assert predict_labels(blocks, LabelColumn("", other_items, values[other_items]))[
            item
        ] == pytest.approx(predictions[item])


def test_embedding_from_user_subsample_matches_full_embedding(case_factory, monkeypatch):
    case = case_factory(1500, 100)
    expected = features._compute_item_embedding(case.build_usage())
    monkeypatch.setattr(features, "_SUBSAMPLE_ENTRIES", 1)
    approximation = features._compute_item_embedding(case.build_usage())
    assert abs(np.corrcoef(expected[:, 1], approximation[:, 1])[0, 1]) > 0.9
