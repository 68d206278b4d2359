"""The order in which each user does their tasks."""

from typing import Literal

import numpy as np
import pandas as pd

from fewruns.allocation.sequencing.annealing import counterbalance_sequences
from fewruns.allocation.sequencing.williams import build_williams_sequences
from fewruns.data.study import Study
from fewruns.numerics import Ints

type RunOrder = Literal["counterbalanced", "random"]

RUN_ORDERS: tuple[RunOrder, ...] = ("counterbalanced", "random")


def build_run_table(
    study: Study, cells: Ints, rng: np.random.Generator, order: RunOrder = "counterbalanced"
) -> pd.DataFrame:
    """Return the runs grouped by user, with each run's position in the user's sequence.

    "counterbalanced" spreads each task evenly over the positions and over the tasks that precede it.
    """
    users, tasks = np.divmod(rng.permutation(cells), len(study.tasks))
    sort_order = np.argsort(users, kind="stable")
    users, tasks = users[sort_order], tasks[sort_order]
    if order == "counterbalanced" and len(cells):
        starts = np.append(np.flatnonzero(np.diff(users, prepend=-1)), len(users))
        tasks, is_balanced = build_williams_sequences(tasks, starts, rng)
        tasks = counterbalance_sequences(tasks, starts, is_balanced, rng)
    positions = np.arange(1, len(users) + 1) - np.searchsorted(users, users)
    return pd.DataFrame({"user": study.users[users], "task": study.tasks[tasks], "order": positions})
