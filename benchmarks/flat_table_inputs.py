"""Simulated flat tables, on which the constants of guess-steered labelling were chosen."""

from itertools import product

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit

FORMULA = "length + group"
PREVALENCES, SIGNAL_SCALES, CONFIDENCE_FACTORS = (0.05, 0.15, 0.5), (1.2, 2.5, 5.0), (0.7, 1.0, 2.5)
SCENARIOS = list(product(PREVALENCES, SIGNAL_SCALES, CONFIDENCE_FACTORS))


def generate_table(prevalence, signal_scale, confidence_factor, item_count=8_000, seed=0):
    """Return covariates, a label with its true probability, and a guess whose logit is scaled and shifted."""
    rng = np.random.default_rng(seed)
    length, group = rng.normal(size=item_count), 1.0 * (rng.random(item_count) < 0.3)
    signal = signal_scale * rng.normal(size=item_count) + 0.4 * length - 0.4 * group
    logits = signal + brentq(lambda offset: expit(signal + offset).mean() - prevalence, -30, 30)
    columns = {
        "length": length,
        "group": group,
        "guess": expit(confidence_factor * logits + rng.normal(0, 0.4)),
        # No classifier anticipates the 0.5% of labels that are wrong.
        "probability": 0.005 + 0.99 * expit(logits),
    }
    table = pd.DataFrame(columns).rename_axis("item")
    return table.assign(label=1.0 * (rng.random(item_count) < table["probability"]))
