"""The losses whose variance `LabelBudget` minimises."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from fewruns.errors import InputError
from fewruns.external_types import FloatSeries
from fewruns.labelling.populations.base import Population
from fewruns.numerics import Floats
from fewruns.validation import suggest_closest_match

type Loss = Literal["fitted", "coefficients"] | str | Mapping[Any, float] | FloatSeries | ArrayLike


def compute_loss_influence(population: Population, loss: Loss) -> Floats:
    """Return each item's influence on the quantities in `loss`. Its weight w is its row's squared norm."""
    regression, terms = population.regression, population.model_terms
    if not isinstance(loss, str):
        return regression.item_influence @ terms.parse_contrast(loss, "loss")[:, None]
    if loss in ("fitted", "coefficients"):
        return regression.fitted_influence if loss == "fitted" else regression.item_influence
    if not len(columns := terms.find_columns(loss)):
        raise InputError(
            f'loss="{loss}" must be "fitted", "coefficients", a term\'s name, or a contrast such as '
            f'{{"{population.terms[-1]}": 1}}.',
            suggest_closest_match(loss, ["fitted", "coefficients", *terms.term_names, *population.terms]),
        )
    influence = regression.item_influence[:, columns]
    if len(columns) > 1 and all(str(name).count("[T.") == 1 for name in population.terms[columns]):
        # The mean variance of the differences between levels does not depend on the reference level.
        levels = np.column_stack([np.zeros(len(influence)), influence])
        return np.asarray((levels - levels.mean(axis=1, keepdims=True)) * np.sqrt(2 / len(columns)))
    return influence
