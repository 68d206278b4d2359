"""Campaigns: stopping at `confidence=0.95`.

`TopK("user")` campaigns run on simulated matrices of 10 users and 150 tasks, which depart from the model in
three ways; see `simulate_matrix`. They may measure every cell.
"""

import numpy as np

from .campaign_inputs import MISFITS, simulate_matrix
from .campaign_top_k import run_campaign
from .frame import Case

SIMULATION_COUNT = 60


def benchmark_confidence():
    outcomes = []
    for seed in range(SIMULATION_COUNT):
        scores = simulate_matrix(MISFITS[seed % len(MISFITS)], np.random.default_rng([1, seed]), 10, 150)
        user, run_count = run_campaign(scores, scores.size, seed, confidence=0.95)
        outcomes.append((scores[user].sum() == scores.sum(axis=1).max(), run_count / scores.size))
    is_correct, shares = np.array(outcomes).T
    return {"Correct %": 100 * is_correct.mean(), "Median % of the cells": 100 * np.median(shares)}


CASES = [Case(f"{SIMULATION_COUNT} campaigns", benchmark_confidence, target="≥ 93%", timeout=3600)]
