"""Campaigns: finding the best user.

Six matrices are cut at random to 60 users and at most 500 tasks, ten times each. The budget is 5% of the
cells, or 15% on terminal-bench. Regret is the best user's score less the chosen user's, in points. The peers
are rewritten, and each is averaged over 20 runs on every cut, so the campaign's mean is the noisiest.
"""

import numpy as np
import pandas as pd

import fewruns as fr
from fewruns.estimands import TopK

from .campaign_inputs import BINARY_MATRICES, Trial, cut_matrix, split_matrix
from .campaign_peers import select_by_even_sampling, select_by_successive_halving, select_by_ucb_e
from .frame import Case

SEED_COUNT, PEER_REPEAT_COUNT = 10, 20
PEERS = {"Halving": select_by_successive_halving, "UCB-E": select_by_ucb_e, "Even": select_by_even_sampling}


def run_campaign(scores, run_count, seed, **options):
    """Return the chosen user and the number of runs."""
    campaign = fr.Campaign(fr.Study(*scores.shape), TopK("user"), run_count, seed=seed, **options)
    return campaign.run_waves(Trial(scores, 0, 0).measure_wave).table["user"][0], len(campaign.responses)


def benchmark_regret():
    trials = []
    for name in [*BINARY_MATRICES, "trec-web2010"]:
        for seed in range(SEED_COUNT):
            rng = np.random.default_rng(seed)
            scores = cut_matrix(split_matrix(name)[0], rng, 60)
            run_count = round(scores.size * (0.15 if name == "terminal-bench" else 0.05))
            regrets = 100 * (scores.mean(axis=1).max() - scores.mean(axis=1))
            trial = {"Matrix": name, "Campaign": regrets[run_campaign(scores, run_count, seed)[0]]}
            for peer, select_user in PEERS.items():
                trial[peer] = regrets[
                    [select_user(scores, run_count, rng) for _ in range(PEER_REPEAT_COUNT)]
                ].mean()
            trials.append(trial)
    groups = pd.DataFrame(trials).groupby("Matrix", sort=False)
    table = groups.mean()
    table.loc["Mean"] = table.mean()
    table.loc["Its standard error"] = np.sqrt((groups.sem() ** 2).sum()) / groups.ngroups
    return table.reset_index().to_dict("records")


CASES = [Case("Regret", benchmark_regret, target="≤ Halving and UCB-E", timeout=3600)]
