"""Campaigns: users' scores from few runs.

Five 0/1 matrices are cut at random to at most 80 users and 500 tasks, ten times each. The truth is a user's
mean over those tasks. An error is the mean squared error over that of sampling each user's tasks at random,
and "Width" is the same ratio for the squared standard error. Coverage is that of the 95% intervals. With no
history the budget is 10% of the cells, and at least 15 for each user. Otherwise it is 50 runs for each new
user, and the history is every cell of a random three quarters of the users, or of the weaker half, in which
case the new users are the top 30%. The peers are rewritten: AIPW (Zhang, Dorner and Hardt 2025), and a
simplified Factorized Active Querying (FAQ), without its tuning. Both need a history. The campaign's
constants were chosen on simulated matrices and on cells that these cuts exclude; see `split_matrix`.
"""

from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import gmean

from .campaign_inputs import BINARY_MATRICES, PROTOCOLS, build_trial, cut_matrix, split_matrix
from .campaign_peers import estimate_by_active_querying, estimate_by_aipw
from .frame import Case

SEED_COUNT = 10
PEERS = {"AIPW": estimate_by_aipw, "FAQ": estimate_by_active_querying}
TARGETS = ["≤ 0.33; each covers ≥ 92%", "≤ 0.28; each covers ≥ 92%", "≤ 0.35; each covers ≥ 90%"]


def score_trial(trial, seed, rng):
    truth = trial.new_scores.mean(axis=1)
    table = trial.build_campaign(seed).run_waves(trial.measure_wave).table[trial.history_count :]
    metrics = {
        "Baseline": trial.compute_baseline_error(),
        "Error": np.mean((table["estimate"] - truth) ** 2),
        "Coverage %": 100 * np.mean((table["lower"] <= truth + 1e-9) & (truth - 1e-9 <= table["upper"])),
        "Width": np.mean(table["se"] ** 2),
    }
    for name, estimate_scores in PEERS.items() if trial.history_count else ():
        estimates, half_widths = estimate_scores(trial, rng)
        metrics[f"{name} error"] = np.mean((estimates - truth) ** 2)
        metrics[f"{name} coverage %"] = 100 * np.mean(np.abs(estimates - truth) <= half_widths)
    return metrics


def benchmark_protocol(protocol):
    rows = {}
    for name in BINARY_MATRICES:
        scores, trials = split_matrix(name)[0], []
        for seed in range(SEED_COUNT):
            rng = np.random.default_rng(seed)
            trials.append(score_trial(build_trial(cut_matrix(scores, rng), protocol), seed, rng))
        rows[name] = pd.DataFrame(trials).mean()
    table = pd.DataFrame(rows).T
    baselines, is_ratio = table.pop("Baseline"), ~table.columns.str.endswith("%")
    table.loc[:, is_ratio] = table.loc[:, is_ratio].div(baselines, axis=0)
    table.loc["Geometric mean; lowest coverage"] = np.where(is_ratio, gmean(table), table.min())
    return table.rename_axis("Matrix").reset_index().to_dict("records")


CASES = [
    Case(protocol, partial(benchmark_protocol, protocol), table=protocol, target=target, timeout=3600)
    for protocol, target in zip(PROTOCOLS, TARGETS, strict=True)
]
