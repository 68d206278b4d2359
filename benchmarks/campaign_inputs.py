"""Score matrices and protocols for the campaign suites, with the development data held apart."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr

import fewruns as fr
from fewruns.estimands import Means

from .frame import find_shared_data

BINARY_MATRICES = ["helm-mmlu", "swebench-verified", "openllm-arc", "terminal-bench", "helm-gsm8k"]
MISFITS = ["topics", "emergence", "families"]
PROTOCOLS = ["No history", "Like newcomers", "Stronger newcomers"]
USER_COUNT, TASK_COUNT, RUNS_PER_NEW_USER = 80, 500, 50


class Trial(NamedTuple):
    """A complete table, whose first `history_count` rows are known, and the runs for each other row."""

    scores: np.ndarray
    history_count: int
    runs_per_user: int

    @property
    def new_scores(self):
        return self.scores[self.history_count :]

    def compute_baseline_error(self):
        """Return the mean squared error of the mean of `runs_per_user` random tasks."""
        return self.new_scores.var(axis=1, ddof=1).mean() * (
            1 / self.runs_per_user - 1 / self.scores.shape[1]
        )

    def build_campaign(self, seed, estimand=None, **options):
        users, tasks = np.indices(self.scores[: self.history_count].shape).reshape(2, -1)
        done = pd.DataFrame({"user": users, "task": tasks, "response": self.scores[users, tasks]})
        return fr.Campaign(
            fr.Study(*self.scores.shape),
            estimand or Means("user"),
            runs=self.runs_per_user * len(self.new_scores),
            done=done if self.history_count else None,
            seed=seed,
            **options,
        )

    def measure_wave(self, wave):
        return self.scores[wave["user"], wave["task"]]


def split_matrix(name):
    """Return the scored and the development part of a matrix. They share no cell.

    A matrix with 1,000 tasks or more is split by task, and swebench-verified by user. The others are scored.
    """
    scores = pd.read_csv(find_shared_data(f"scores/{name}/responses.csv"), index_col=0).to_numpy(float)
    rng = np.random.default_rng(0)
    users, tasks = rng.permutation(len(scores)), rng.permutation(scores.shape[1])
    if len(tasks) >= 2 * TASK_COUNT:
        return scores[:, tasks[:TASK_COUNT]], scores[:, tasks[TASK_COUNT:]]
    if name == "swebench-verified":
        return scores[users[:USER_COUNT]], scores[users[USER_COUNT:]]
    return scores, None


def cut_matrix(scores, rng, user_count=USER_COUNT, task_count=TASK_COUNT):
    return scores[rng.permutation(len(scores))[:user_count]][:, rng.permutation(scores.shape[1])[:task_count]]


def simulate_matrix(misfit, rng, user_count=USER_COUNT, task_count=TASK_COUNT):
    """Return 0/1 scores from a two-parameter probit model, with a departure that `MixedModel` lacks.

    "topics" has abilities by topic, guessing and wrong labels; "emergence" has tasks that only strong users
    solve, among tasks that none does; "families" has clusters of users with the same strengths.
    """
    abilities, discriminations = rng.normal(0, 0.7, user_count), rng.lognormal(0, 0.4, task_count)
    predictors = rng.normal(size=task_count) + np.outer(abilities, discriminations)
    if misfit == "topics":
        topic_effects = rng.normal(0, 0.5, (user_count, 8)) + rng.normal(-0.5, 0.5, 8)
        probabilities = 0.25 + 0.75 * ndtr(predictors + topic_effects[:, rng.integers(8, size=task_count)])
        probabilities = np.where(rng.random(task_count) < 0.05, 1 - probabilities, probabilities)
    elif misfit == "emergence":
        emergent = np.outer(4 * (abilities - 0.2).clip(min=0), rng.random(task_count) < 0.6) - 2.5
        predictors = np.where(rng.random(task_count) < 0.25, emergent, predictors)
        probabilities = ndtr(
            predictors + rng.normal(0, 0.3, (user_count, 3)) @ rng.normal(size=(3, task_count))
        )
    else:
        family_effects = rng.normal(-1, 0.8, (6, task_count))[rng.integers(6, size=user_count)]
        probabilities = ndtr(predictors * rng.lognormal(0, 0.3, (user_count, 1)) + family_effects)
    return (rng.random(probabilities.shape) < probabilities).astype(float)


def build_trial(scores, protocol):
    """Return the trial of a protocol on `scores`, whose rows are in random order."""
    user_count, task_count = scores.shape
    if protocol == "No history":
        return Trial(scores, 0, max(15, task_count // 10))
    if protocol == "Like newcomers":
        return Trial(scores, 3 * user_count // 4, RUNS_PER_NEW_USER)
    order = np.argsort(scores.mean(axis=1), kind="stable")
    users = np.concatenate([order[: user_count // 2], order[-int(0.3 * user_count) :]])
    return Trial(scores[users], user_count // 2, RUNS_PER_NEW_USER)
