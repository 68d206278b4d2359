"""Published methods for scoring users from few runs, rewritten for the campaign suites."""

import math

import numpy as np
from scipy.special import expit

_Z = 1.96


def estimate_by_aipw(trial, rng):
    """Zhang, Dorner and Hardt (2025): random tasks, a ridge on the earlier users' scores, and a correction.

    Returns the estimates and the half-widths of their intervals, from the leave-one-out residuals.
    """
    history, run_count = trial.scores[: trial.history_count], trial.runs_per_user
    task_count, results = history.shape[1], []
    for scores in trial.new_scores:
        tasks = rng.permutation(task_count)[:run_count]
        features = history.T - history[:, tasks].mean(axis=1)
        fits = []
        for penalty in (1, 10, 100, 1000):
            kernel = features[tasks] @ features[tasks].T
            smoother = features @ features[tasks].T @ np.linalg.inv(kernel + penalty * np.eye(run_count))
            predictions = scores[tasks].mean() + smoother @ (scores[tasks] - scores[tasks].mean())
            residuals = (scores - predictions)[tasks]
            held_out = residuals / (1 - smoother[tasks].diagonal() - 1 / run_count)
            fits.append((np.mean(held_out**2), predictions.mean() + residuals.mean()))
        variance, estimate = min(fits)
        results.append((estimate, _Z * math.sqrt(variance * (1 / run_count - 1 / task_count))))
    return np.array(results).T


def estimate_by_active_querying(trial, rng, rank=4):
    """After Factorized Active Querying: a logistic factor model, known probabilities, and a correction.

    Each run is drawn from the unmeasured tasks with probability ∝ √(p(1 − p)), mixed with the uniform
    distribution, and gives an unbiased estimate. Returns their means and the half-widths of the intervals.
    """
    user_factors, task_factors = _fit_logistic_factors(trial.scores[: trial.history_count], rank)
    task_count, results = len(task_factors), []
    for scores in trial.new_scores:
        mean, covariance = user_factors.mean(axis=0), np.cov(user_factors.T)
        is_measured, estimates = np.zeros(task_count, bool), []
        for _ in range(trial.runs_per_user):
            predictions = np.where(is_measured, scores, expit(task_factors @ mean))
            sds = np.sqrt(predictions * (1 - predictions))
            probabilities = 0.8 * sds / sds.sum() + 0.2 * ~is_measured / (~is_measured).sum()
            task = rng.choice(task_count, p=probabilities)
            residual, is_measured[task] = scores[task] - predictions[task], True
            estimates.append(predictions.mean() + residual / (probabilities[task] * task_count))
            gain, weight = covariance @ task_factors[task], sds[task] ** 2
            covariance = covariance - weight * np.outer(gain, gain) / (1 + weight * gain @ task_factors[task])
            mean = mean + covariance @ task_factors[task] * residual
        results.append((np.mean(estimates), _Z * np.std(estimates, ddof=1) / math.sqrt(len(estimates))))
    return np.array(results).T


def _fit_logistic_factors(scores, rank):
    """Minimise the logistic loss with a unit ridge, by alternating Newton steps."""

    def update_factors(own, other, table):
        predictions = expit(own @ other.T)
        hessians = np.einsum("ij,jk,jl->ikl", predictions * (1 - predictions), other, other, optimize=True)
        gradients = (table - predictions) @ other - own
        return own + 0.7 * np.linalg.solve(hessians + np.eye(rank), gradients[..., None])[..., 0]

    left, values, right = np.linalg.svd(4 * scores - 2, full_matrices=False)
    users, tasks = left[:, :rank] * np.sqrt(values[:rank]), right[:rank].T * np.sqrt(values[:rank])
    for _ in range(20):
        users = update_factors(users, tasks, scores)
        tasks = update_factors(tasks, users, scores.T)
    return users, tasks


def select_by_even_sampling(scores, run_count, rng):
    """Give every user the same random tasks."""
    return scores[:, rng.permutation(scores.shape[1])[: run_count // len(scores)]].mean(axis=1).argmax()


def select_by_successive_halving(scores, run_count, rng):
    """Split the runs over log₂ rounds, give the survivors the same tasks, and drop the worse half."""
    scores, users, measured_count = rng.permutation(scores, axis=1), rng.permutation(len(scores)), 0
    for remaining_rounds in range(math.ceil(math.log2(len(users))), 0, -1):
        step = min(max(run_count // remaining_rounds // len(users), 1), scores.shape[1] - measured_count)
        run_count, measured_count = run_count - step * len(users), measured_count + step
        order = np.argsort(-scores[users, :measured_count].mean(axis=1), kind="stable")
        users = users[order[: math.ceil(len(users) / 2)]]
    return users[0]


def select_by_ucb_e(scores, run_count, rng, exploration=1.0):
    """Run a new task of the user with the highest mean + √(exploration / runs); return the best mean."""
    scores = rng.permuted(scores, axis=1)
    totals, counts = scores[:, 0].copy(), np.ones(len(scores), int)
    for _ in range(run_count - len(scores)):
        bounds = totals / counts + np.sqrt(exploration / counts)
        user = np.where(counts < scores.shape[1], bounds, -np.inf).argmax()
        totals[user] += scores[user, counts[user]]
        counts[user] += 1
    return (totals / counts).argmax()
