"""Choose which items to label, and estimate a mean or a regression from the labels."""

from fewruns.labelling.estimation.estimator import estimate
from fewruns.labelling.estimation.result import Estimate
from fewruns.labelling.planning.budget import BudgetPlan, LabelBudget
from fewruns.labelling.planning.plans import LabelPlan
from fewruns.labelling.planning.precision import PrecisionPlan, RowPrecision
from fewruns.labelling.populations.item_table import ItemTable
from fewruns.labelling.populations.usage import Usage
from fewruns.labelling.sampling.sample import Sample
from fewruns.labelling.shortcuts import (
    balanced_fixed_size,
    items_to_label,
    pi_aopt_for_budget,
    row_se_min_labels,
)

__all__ = [
    "BudgetPlan",
    "Estimate",
    "ItemTable",
    "LabelBudget",
    "LabelPlan",
    "PrecisionPlan",
    "RowPrecision",
    "Sample",
    "Usage",
    "balanced_fixed_size",
    "estimate",
    "items_to_label",
    "pi_aopt_for_budget",
    "row_se_min_labels",
]
