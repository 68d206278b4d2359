"""The labelled items whose coding errors matter most to the coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fewruns.labelling.estimation.inference import DifferenceEstimator
from fewruns.labelling.estimation.labels import LabelColumn
from fewruns.numerics import Floats

# Without a disagreement to estimate it from, a label is taken to be wrong at about this rate.
_DEFAULT_ERROR_RATE = 0.05


@dataclass(frozen=True, eq=False)
class ReviewScores:
    """The `priorities` of the labelled items of `label`, whose indices refer to `items`."""

    label: LabelColumn
    items: pd.Index
    priorities: Floats


def compute_review_priorities(estimator: DifferenceEstimator) -> Floats:
    """Return the root mean square shift from each label's error, in standard errors of the worst term."""
    design, squared_errors = estimator.design, estimator.squared_coder_errors
    if estimator.coder_errors is None:
        # A label that is far from its prediction is the likelier to be wrong.
        residuals = estimator.labels - estimator.predictions[design.observed_indices]
        squared_errors = _DEFAULT_ERROR_RATE * (residuals**2 + residuals @ residuals / len(residuals))
    se = np.sqrt(np.fmax(estimator.label_variance + estimator.user_variance, estimator.label_variance))
    influence = np.abs(estimator.regression.item_influence[design.observed_indices])
    return np.asarray(
        design.weights * np.sqrt(squared_errors) * (influence / (se + 1e-12 * influence.max())).max(axis=1)
    )


def build_review_table(scores: Sequence[ReviewScores], item_count: int) -> pd.DataFrame:
    """Return the codings and priorities of the `item_count` items with the highest priority on any label."""
    priorities = pd.concat([pd.Series(part.priorities, part.label.item_indices) for part in scores])
    priorities = priorities.groupby(level=0).max().nlargest(item_count)
    codings = pd.DataFrame(
        {k: _format_codings(part.label, priorities.index) for k, part in enumerate(scores)}
    )
    if len(scores) > 1:
        codings = [f"{part.label.name}: " for part in scores] + codings
    return pd.DataFrame({"codings": codings.agg("; ".join, axis="columns"), "priority": priorities}).set_axis(
        scores[0].items[priorities.index].rename("item")
    )


def _format_codings(label: LabelColumn, item_indices: pd.Index) -> pd.Series:
    """Return the codings of each of `item_indices` as text, such as ``ads | news``."""
    entries = (
        pd.Series(label.values[:, 0], label.item_indices) if label.codings is None else label.codings.entries
    )
    text = entries[entries.index.isin(item_indices)].map(_format_entry).astype("str")
    return text.groupby(level=0).agg(" | ".join).reindex(item_indices, fill_value="")


def _format_entry(entry: object) -> str:
    if isinstance(entry, tuple):
        return ", ".join(entry)
    return f"{entry:g}" if isinstance(entry, float) else str(entry)
