"""Choosing participants from a pool, and counterbalancing the run order.

The pool is generated: 2,000 users with an age, a skill, a sex and one of five regions, and 24 tasks with a
chart type and a size. Thirty users do 300 runs. "A random 30" is the median over five non-singular random
choices, each with the default method's plan for them. Order counts give their range, with the even value in
brackets.
"""

from functools import partial

import numpy as np
import pandas as pd

import fewruns as fr
from fewruns.allocation.sequencing import build_run_table

from .frame import Case, measure_call

POOL_SIZE, PARTICIPANT_COUNT, RUN_COUNT = 2000, 30, 300


def generate_pool(seed=1):
    """Return the study of the whole pool."""
    rng = np.random.default_rng(seed)
    users = pd.DataFrame(
        {
            "user": range(POOL_SIZE),
            "age": rng.integers(18, 80, POOL_SIZE),
            "skill": rng.normal(size=POOL_SIZE),
            "female": rng.integers(0, 2, POOL_SIZE),
            "region": rng.choice(list("abcde"), POOL_SIZE, p=[0.4, 0.25, 0.2, 0.1, 0.05]),
        }
    )
    tasks = pd.DataFrame(
        {"task": range(24), "chart": np.repeat(list("abcdef"), 4), "size": rng.integers(5, 50, 24)}
    )
    return fr.Study(users, tasks)


def benchmark_screening(criterion):
    study, rule = generate_pool(), fr.rules.UserCount(PARTICIPANT_COUNT, PARTICIPANT_COUNT)
    plan = measure_call(lambda: fr.Allocation(study, RUN_COUNT, criterion, rules=[rule]).solve())
    random_values = []
    for seed in range(5):
        mask = fr.Allocation(study, RUN_COUNT, criterion, rules=[rule]).solve("random", seed=seed).mask
        others = fr.rules.Forbid(~mask.any(axis=1, keepdims=True))
        random_values.append(fr.Allocation(study, RUN_COUNT, criterion, rules=[rule, others]).solve().value)
    gain = abs(1 - plan.value / np.median(random_values))
    return {"Value": plan.value, "Gap": f"{plan.gap:.2%}", "Gain over a random 30": f"{gain:.1%}"}


def benchmark_order(user_count, task_count, length):
    study = fr.Study(user_count, task_count)
    cells = np.flatnonzero(fr.Allocation(study, user_count * length, "I").solve("random").mask)
    table = measure_call(lambda: build_run_table(study, cells, np.random.default_rng(0)))
    sequences = table["task"].to_numpy().reshape(user_count, length)
    positions, transitions = np.zeros((task_count, length), int), np.zeros((task_count, task_count), int)
    np.add.at(positions, (sequences, np.arange(length)), 1)
    np.add.at(transitions, (sequences[:, :-1], sequences[:, 1:]), 1)
    counts = {"By position": positions, "By previous task": transitions[~np.eye(task_count, dtype=bool)]}
    return {name: f"{x.min()} to {x.max()} ({x.mean():.1f})" for name, x in counts.items()}


ORDER_SIZES = [
    (14, 7, 7),
    (1000, 25, 25),
    (7, 7, 7),
    (24, 8, 4),
    (30, 12, 12),
    (40, 24, 6),
    (128, 53, 10),
    (150, 600, 12),
    (1000, 24, 6),
    (1000, 100, 50),
]
CASES = [
    *(
        Case(criterion, partial(benchmark_screening, criterion), table="30 users of 2,000", target="5 s")
        for criterion in ("prediction", "I", "D")
    ),
    *(
        Case(
            "{:,} users × {} tasks, {} each".format(*size), partial(benchmark_order, *size), table="Run order"
        )
        for size in ORDER_SIZES
    ),
]
