"""Small test inputs, and direct implementations of the criteria to compare the package with."""

import itertools

import numpy as np
import pandas as pd


def generate_gaussian_cells(user_count, task_count, dimension, seed=0):
    return np.random.default_rng(seed).normal(size=(user_count, task_count, dimension))


def generate_tables(user_count=8, task_count=6, seed=0):
    """Return a user table with an age, and a task table with a chart type."""
    ages = np.random.default_rng(seed).uniform(18, 80, user_count)
    charts = np.resize(["bar", "line", "pie"], task_count)
    users = pd.DataFrame({"user": [f"u{index}" for index in range(user_count)], "age": ages})
    tasks = pd.DataFrame({"task": [f"t{index}" for index in range(task_count)], "chart": charts})
    return users, tasks


def compute_reference_value(criterion, cells, mask):
    """Evaluate a criterion from its definition, for covariates shaped (users, tasks, p)."""
    x = cells.reshape(-1, cells.shape[-1])
    selected = x[mask.ravel()]
    if np.linalg.matrix_rank(selected) < x.shape[1]:
        return np.inf
    inverse = np.linalg.inv(selected.T @ selected)
    variances = np.einsum("ip,pq,iq->i", x, inverse, x)
    centred, precision = x - x.mean(axis=0), np.linalg.pinv(np.atleast_2d(np.cov(x.T)))
    density = np.exp(-np.einsum("ip,pq,iq->i", centred, precision, centred) / 2)
    return {
        "I": variances.mean(),
        "G": variances.max(),
        "V": (variances * density)[mask.ravel()].sum() / density.sum(),
        "A": np.trace(inverse),
        "D": np.linalg.det(inverse) ** (1 / x.shape[1]),
    }[criterion]


def enumerate_balanced_masks(shape, run_count):
    """Yield every mask with `run_count` cells whose row sums, and column sums, differ by at most one."""
    for cells in itertools.combinations(range(shape[0] * shape[1]), run_count):
        mask = np.isin(np.arange(shape[0] * shape[1]), cells).reshape(shape)
        if np.ptp(mask.sum(axis=0)) <= 1 and np.ptp(mask.sum(axis=1)) <= 1:
            yield mask
