"""Coverage and bias of estimates.

Each simulated study has two groups of users, four charts, and a numeric task covariate `size`, and is fitted
once, with the formula `chart + size * group` and the family stated. A small study has 12 users, 12 tasks and
72 runs, and a usual one 40, 24 and 400. The generator shares nothing with the model's priors: fixed effects
are constants, the SDs of offsets and slopes are uniform, and its links are logistic. True population values
come from quadrature. A cell gives the coverage of the 95% intervals over all rows and studies, and then the
mean error over the mean standard error. The targets are 93 to 97%, a bias under 0.2, and at least 93% for
simultaneous and rank intervals. One row's coverage over n studies has a standard error of 22 / √n points.
`FEWRUNS_STUDY_COUNT` sets n for each case; the default of 500 takes about three CPU hours.
A bias has a standard error of up to 1 / √n. The pooled rows' bias is mostly that of the widest scales.
"""

import os
from dataclasses import replace
from functools import cache
from itertools import groupby, product
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.special import expit
from scipy.stats import norm, rankdata

import fewruns as fr
from fewruns.estimands import Contrasts, Means, Slopes, TopK
from fewruns.estimands.estimability import assess_estimability
from fewruns.estimands.resolution import resolve_estimand
from fewruns.estimands.sampling import sample_components
from fewruns.estimands.summarising import summarise_draws

from .frame import Case

STUDY_COUNT = int(os.environ.get("FEWRUNS_STUDY_COUNT", "500"))
SIZES = {"small": (12, 12, 6), "usual": (40, 24, 10)}
"""The numbers of users, of tasks, and of runs for each user."""

ESTIMANDS = {
    "Means by user": Means("user"),
    "Means by chart": Means("chart"),
    "Contrasts": Contrasts("chart"),
    "TopK of tasks": TopK("task", k=3),
    "Slopes": Slopes("size", by="group"),
    "Interaction": Contrasts(Slopes("size", by="group")),
}

_Z = np.linspace(-6, 6, 41)
_Z_WEIGHTS = norm.pdf(_Z) / norm.pdf(_Z).sum()
_CUT_POINTS = np.array([-2.5, -0.8, 0.6, 2.4])


class Generator(NamedTuple):
    """Functions of the linear predictor: one response in each cell, and its expectation."""

    sample_responses: object
    compute_means: object


def integrate_normal(function, means, sds):
    """Return E f(x) for x ~ N(means, sds²)."""
    return function(means[..., None] + np.multiply.outer(sds, _Z)) @ _Z_WEIGHTS


GENERATORS = {
    "gaussian": Generator(lambda eta, rng: rng.normal(eta), lambda eta: eta),
    "binary": Generator(lambda eta, rng: rng.binomial(1, expit(1.5 * eta)), lambda eta: expit(1.5 * eta)),
    "ordinal": Generator(
        lambda eta, rng: 1 + np.searchsorted(_CUT_POINTS, rng.logistic(1.5 * eta)),
        lambda eta: 1 + expit(1.5 * eta[..., None] - _CUT_POINTS).sum(axis=-1),
    ),
    "bounded": Generator(
        lambda eta, rng: 100 * expit(rng.normal(eta + 0.5, 0.8)),
        lambda eta: 100 * integrate_normal(expit, eta + 0.5, 0.8),
    ),
    "positive": Generator(
        lambda eta, rng: rng.lognormal(2 + eta / 2, 0.5), lambda eta: np.exp(2 + eta / 2 + 0.5**2 / 2)
    ),
    "counts": Generator(
        lambda eta, rng: rng.poisson(np.exp(1 + eta / 2) * rng.gamma(8, 1 / 8, eta.shape)),
        lambda eta: np.exp(1 + eta / 2),
    ),
    "zero-inflated": Generator(
        lambda eta, rng: rng.binomial(1, expit(eta)) * rng.lognormal(2 + eta / 3, 0.6),
        lambda eta: expit(eta) * np.exp(2 + eta / 3 + 0.6**2 / 2),
    ),
}

FIRST_SEEDS = {case: 1_000_000 * number for number, case in enumerate(product(GENERATORS, SIZES), start=1)}


@cache
def build_study(size):
    """Return the study of a size, and its resolved estimands."""
    user_count, task_count, _ = SIZES[size]
    users = pd.DataFrame({"user": range(user_count), "group": np.resize(["novice", "expert"], user_count)})
    sizes = np.random.default_rng(0).permutation(np.linspace(-1.7, 1.7, task_count))
    tasks = pd.DataFrame(
        {"task": range(task_count), "chart": np.resize(list("abcd"), task_count), "size": sizes}
    )
    study = fr.Study(users, tasks, formula="chart + size * group")
    return study, [resolve_estimand(estimand, study) for estimand in ESTIMANDS.values()]


def simulate_study(family, size, seed):
    """Return the runs' responses, every cell's response, and each cell's mean over all possible users."""
    rng, (user_count, task_count, runs_per_user) = np.random.default_rng(seed), SIZES[size]
    groups, charts = np.arange(user_count)[:, None] % 2, np.arange(task_count) % 4
    sizes = build_study(size)[0].task_table["size"].to_numpy()
    user_sd, chart_sd, slope_sd, task_sd = rng.uniform([0.4, 0.1, 0.1, 0.2], [1.0, 0.5, 0.4, 0.7])
    fixed = np.array([0, 0.3, 0.6, 1.0])[charts] + 0.5 * groups + (0.3 + 0.25 * groups) * sizes - 0.75
    fixed += rng.normal(0, task_sd, task_count)
    user_effects = (
        rng.normal(0, user_sd, (user_count, 1))
        + rng.normal(0, chart_sd, (user_count, 4))[:, charts]
        + rng.normal(0, slope_sd, (user_count, 1)) * sizes
    )
    generator = GENERATORS[family]
    complete = generator.sample_responses(fixed + user_effects, rng).astype(float)
    sds = np.sqrt(user_sd**2 + chart_sd**2 + (slope_sd * sizes) ** 2)
    population_means = integrate_normal(generator.compute_means, fixed[:2], sds)[groups[:, 0]]
    is_run = rng.random(complete.shape).argsort(axis=1) < runs_per_user
    run_users, run_tasks = np.nonzero(is_run)
    responses = pd.DataFrame({"user": run_users, "task": run_tasks, "response": complete[is_run]})
    return responses, complete, population_means


def estimate_all(study, resolved, responses, posterior, seed):
    """Yield each estimand's functionals and table. Those with the same errors share one simulation."""
    users, tasks = responses[["user", "task"]].to_numpy().T
    for _, (*batch,) in groupby(resolved, attrgetter("generalise_to", "is_slope")):
        stacked = replace(batch[0], weights=sp.vstack([functionals.weights for functionals in batch]))
        draws, end = sample_components(stacked, posterior, seed), 0
        for functionals in batch:
            start, end = end, end + functionals.weights.shape[0]
            estimability = assess_estimability(functionals, study, users, tasks)
            own_draws = draws._replace(values=draws.values[:, start:end])
            yield functionals, summarise_draws(functionals, own_draws, estimability=estimability).table


def score_study(family, size, seed):
    """Return one row for each estimate, with its error and whether its intervals cover the true value."""
    study, resolved = build_study(size)
    responses, complete, population_means = simulate_study(family, size, seed)
    limits = (0, 100) if family == "bounded" else None
    model = fr.MixedModel(family=family, limits=limits, regularise=False, seed=seed).fit(responses, study)
    scores = []
    for name, (functionals, table) in zip(
        ESTIMANDS, estimate_all(study, resolved, responses, model.posterior, seed), strict=True
    ):
        truth = functionals.evaluate_rows(population_means if functionals.users_are_sampled else complete)
        # TopK sorts its rows, and a task's id is its index.
        truth = np.round(truth[table["task"]] if "task" in table else truth, 9)
        score = {"seed": seed, "estimand": name, "error": table["estimate"] - truth, "se": table["se"]}
        score["covered"] = (table["lower"].round(9) <= truth) & (truth <= table["upper"].round(9))
        if "rank_lower" in table:
            ranks = rankdata(-truth, "ordinal")
            score["rank"] = (table["rank_lower"] <= ranks) & (ranks <= table["rank_upper"])
        if name == "Contrasts":
            is_missed = (truth < table["simultaneous_lower"]) | (truth > table["simultaneous_upper"])
            score["simultaneous"] = not is_missed.any()
        scores.append(pd.DataFrame(score).dropna(subset="error"))
    return pd.concat(scores)


def summarise_scores(scores):
    row = {"Studies": scores["seed"].nunique()}
    for name, group in scores.groupby("estimand", sort=False):
        row[name] = f"{group['covered'].mean():.1%}, {group['error'].mean() / group['se'].mean():+.2f}"
    rank_coverage = scores["rank"].astype(float).groupby(scores["estimand"]).mean().min()
    return row | {
        "Simultaneous": f"{scores['simultaneous'].mean():.1%}",
        "Ranks, lowest": f"{rank_coverage:.1%}",
    }


def measure_coverage():
    """Return a row for each family and size, whose studies have distinct seeds, and pooled rows."""
    scores = {
        case: pd.concat(score_study(*case, first_seed + index) for index in range(STUDY_COUNT))
        for case, first_seed in FIRST_SEEDS.items()
    }
    scores |= {("all", size): pd.concat(scores[family, size] for family in GENERATORS) for size in SIZES}
    return [{"Case": ", ".join(key)} | summarise_scores(table) for key, table in scores.items()]


CASES = [Case("coverage", measure_coverage, timeout=300 * STUDY_COUNT)]
