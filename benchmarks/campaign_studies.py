"""Campaigns: continuous scores, and studies with covariates.

Each study is cut at random to at most 40 users with complete responses, ten times, and a quarter of the cells
are run. The truth is the estimand of the complete cut. The ratio is of the campaign's mean squared error to
that of a random balanced plan with `MixedModel`, and its standard error is over the cuts. The target is a
ratio below 1 plus its standard error. Coverage applies only to users' scores.
"""

from functools import partial

import numpy as np
import pandas as pd

import fewruns as fr
from fewruns.estimands import Contrasts, Means
from fewruns.estimands.resolution import resolve_estimand

from .frame import Case, find_shared_data

SEED_COUNT, USER_COUNT, RUN_SHARE = 10, 40, 0.25
STUDIES = ["trec-web2010", "carrots", "cocktail", "lexdec", "tvbo", "verbagg", "vlat"]
COMPARISONS = [*((name, Means("user")) for name in STUDIES), ("verbagg", Contrasts("btype"))]


def cut_study(name, rng):
    """Return a study and its complete table of responses."""
    if name == "trec-web2010":
        table = pd.read_csv(find_shared_data(f"scores/{name}/responses.csv"), index_col=0)
        users, tasks = pd.DataFrame({"user": table.index}), pd.DataFrame({"task": table.columns})
    else:
        directory = find_shared_data(f"studies/{name}")
        users, tasks, responses = (
            pd.read_csv(directory / f"{part}.csv") for part in ("users", "tasks", "responses")
        )
        table = responses.pivot_table("response", "user", "task").dropna()
    users = users[users["user"].isin(rng.permutation(table.index)[:USER_COUNT])]
    study = fr.Study(users, tasks)
    return study, table.loc[study.users, study.tasks]


def score_cut(name, estimand, seed):
    """Return the squared errors of the campaign and of the random plan, and the campaign's coverage."""
    study, table = cut_study(name, np.random.default_rng(seed))
    responses, run_count = table.stack(), round(RUN_SHARE * table.size)
    truth = resolve_estimand(estimand, study).evaluate_rows(table.to_numpy(float))

    def measure_runs(runs):
        return responses[pd.MultiIndex.from_frame(runs[["user", "task"]])].to_numpy()

    adaptive = fr.Campaign(study, estimand, run_count, seed=seed).run_waves(measure_runs).table
    plan = fr.Allocation(study, run_count).solve("random", seed=seed).table[["user", "task"]]
    model = fr.MixedModel(seed=seed, regularise=False).fit(plan.assign(response=measure_runs(plan)), study)
    errors = [
        ((estimates["estimate"] - truth) ** 2).mean(skipna=False)
        for estimates in (adaptive, model.compute_estimates(estimand).table)
    ]
    return *errors, np.mean((adaptive["lower"] <= truth + 1e-9) & (truth - 1e-9 <= adaptive["upper"]))


def compare_with_random_plan(name, estimand):
    errors, baselines, coverages = np.transpose(
        [score_cut(name, estimand, seed) for seed in range(SEED_COUNT)]
    )
    ratio = errors.mean() / baselines.mean()
    row = {
        "Ratio": ratio,
        "SE": np.std(errors - ratio * baselines, ddof=1) / baselines.mean() / SEED_COUNT**0.5,
    }
    return row | ({"Coverage %": 100 * coverages.mean()} if isinstance(estimand, Means) else {})


CASES = [
    Case(f"{name}, {estimand}", partial(compare_with_random_plan, name, estimand), timeout=1800)
    for name, estimand in COMPARISONS
]
