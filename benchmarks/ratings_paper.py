"""The missing-data paper's experiments.

Five-fold cross-validation on MovieLens 100K (GroupLens Research). Each test fold is halved: sweeps are
scored on one half and the table on the other, so these NDCGs are lower than those on whole folds. The
table's first nine rows use the paper's settings and update rule; the rest are this package's defaults.
A dash is a model that collapsed in training on some fold.
"""

from functools import partial

import fewruns as fr
from fewruns.experiments.cross_validation import PAPER_METRICS, paper_models
from fewruns.recommenders.registry import replace_settings

from .frame import Case
from .ratings_inputs import load_movielens

MODELS = paper_models()


def format_score(value):
    return f"{value:.3f}" if value == value else "–"


def compute_table_row(name):
    return (
        fr.cross_validate(load_movielens(), [MODELS[name]], PAPER_METRICS)
        .table.iloc[0]
        .map(format_score)
        .to_dict()
    )


def sweep_setting(name, setting, values, **fixed_settings):
    table = fr.sweep(
        load_movielens(), replace_settings(MODELS[name], **fixed_settings), {setting: values}
    ).table
    return {str(value): format_score(score) for value, score in zip(values, table["tuning"], strict=True)}


WEIGHTS_OR_SHARES, IMPUTED_VALUES = [0, 0.1, 0.2, 0.5, 1], [-5, -2, 0, 2, 4]
WEIGHT_TABLE, VALUE_TABLE = "NDCG@5 by weight or share", "NDCG@5 by the value of a missing cell"
CASES = [
    *(Case(name, partial(compute_table_row, name), table="Table 1") for name in MODELS),
    Case(
        "WSVD++ (Figure 1)",
        partial(sweep_setting, "WSVD++", "weight", WEIGHTS_OR_SHARES),
        table=WEIGHT_TABLE,
        timeout=900,
    ),
    Case(
        "RSSVD++ (Figure 3)",
        partial(sweep_setting, "RSSVD++", "share", WEIGHTS_OR_SHARES),
        table=WEIGHT_TABLE,
        timeout=900,
    ),
    *(
        Case(
            f"NSSVD++, {neighbour_count} neighbours (Figures 5 to 7)",
            partial(sweep_setting, "NSSVD++", "share", WEIGHTS_OR_SHARES, neighbours=neighbour_count),
            table=WEIGHT_TABLE,
            timeout=900,
        )
        for neighbour_count in (5, 50)
    ),
    Case("Weighted()", partial(sweep_setting, "Weighted()", "weight", WEIGHTS_OR_SHARES), table=WEIGHT_TABLE),
    *(
        Case(
            f"{name} (Figure {figure_number})",
            partial(sweep_setting, name, "value", IMPUTED_VALUES),
            table=VALUE_TABLE,
            timeout=900,
        )
        for name, figure_number in (("WSVD++", 2), ("RSSVD++", 4), ("NSSVD++", 8))
    ),
]
