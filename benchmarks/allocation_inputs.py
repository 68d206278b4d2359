"""Generated studies and rules for the allocation suites."""

import numpy as np
import pandas as pd
from scipy.linalg import toeplitz

import fewruns as fr


def generate_gaussian_covariates(user_count, task_count, column_count, seed=0):
    """Draw the allocation paper's covariates: Gaussian, with correlation 0.5 ** |i − j| between columns."""
    correlation = toeplitz(0.5 ** np.arange(column_count))
    return np.random.default_rng(seed).multivariate_normal(
        np.zeros(column_count), correlation, size=(user_count, task_count)
    )


def generate_entity_table(kind, row_count, rng, level_count=4):
    """Generate users or tasks with two numeric and two categorical covariates, with skewed level counts."""
    skewed_levels = rng.geometric(3 / level_count if level_count > 4 else 0.4, row_count) % level_count
    level_codes = np.where(np.arange(row_count) < level_count, np.arange(row_count), skewed_levels)
    return pd.DataFrame(
        {
            kind: [f"{kind[0]}{index}" for index in range(row_count)],
            f"{kind}_score": rng.normal(50, 10, row_count).round(1),
            f"{kind}_size": rng.lognormal(0, 0.7, row_count).round(3),
            f"{kind}_group": [f"g{level}" for level in rng.permutation(level_codes)],
            f"{kind}_kind": rng.permutation(np.resize(["a", "a", "b"], row_count)),
        }
    )


def generate_study_tables(user_count, task_count, seed=1, level_count=4, available_fraction=1.0):
    """Generate the user, task and pair tables; the pair table is None if every cell is available."""
    rng = np.random.default_rng(seed)
    user_table, task_table = (
        generate_entity_table("user", user_count, rng, level_count),
        generate_entity_table("task", task_count, rng),
    )
    if available_fraction == 1:
        return user_table, task_table, None
    rows, columns = np.nonzero(rng.random((user_count, task_count)) < available_fraction)
    pairs = {
        "user": user_table["user"].array[rows],
        "task": task_table["task"].array[columns],
        "available": True,
    }
    return user_table, task_table, pd.DataFrame(pairs)


def build_cell_table(study, cell_indices):
    """Return the user and task ids of cells given by flat index."""
    rows, columns = np.unravel_index(cell_indices, study.shape)
    return pd.DataFrame({"user": study.users[rows], "task": study.tasks[columns]})


def build_rule_arguments(rule, study, run_count, seed=2):
    """Return the `Allocation` keyword arguments for the named rule, with limits that bind on any study."""
    rng = np.random.default_rng(seed)
    user_count, task_count = study.shape
    sampled_cells = build_cell_table(study, rng.choice(study.cell_count, run_count // 5, replace=False))
    match rule:
        case "PerUser":
            return {
                "rules": [
                    fr.rules.PerUser(min=run_count // user_count // 2, max=2 * run_count // user_count + 1)
                ]
            }
        case "PerTask":
            return {
                "rules": [
                    fr.rules.PerTask(min=run_count // task_count // 2, max=2 * run_count // task_count + 1)
                ]
            }
        case "Budget":
            return {"rules": [fr.rules.Budget(rng.lognormal(0, 0.5, study.shape), 0.8 * run_count)]}
        case "Quota":
            return {"rules": [fr.rules.Quota(rng.random(study.shape) < 0.2, min=int(0.4 * run_count))]}
        case "Budget and Quota":
            return {
                "rules": build_rule_arguments("Budget", study, run_count)["rules"]
                + build_rule_arguments("Quota", study, run_count, 3)["rules"]
            }
        case "Require":
            return {"rules": [fr.rules.Require(sampled_cells)]}
        case "Forbid":
            return {
                "rules": [
                    fr.rules.Forbid(
                        build_cell_table(study, np.flatnonzero(rng.random(study.cell_count) < 0.3))
                    )
                ]
            }
        case "Custom":
            first_task, second_task = study.tasks[:2]
            return {
                "rules": [
                    fr.rules.Custom(lambda z: [z[u, first_task] == z[u, second_task] for u in study.users])
                ]
            }
        case "done":
            return {"done": sampled_cells}
    raise ValueError(f"rule={rule!r} is not a benchmark rule.")


def format_plan_metrics(plan):
    """Format the value, bound and gap to the precision of the targets."""
    gap = None if plan.gap is None else f"{plan.gap:.3%}"
    return {"Value": f"{plan.value:.7g}", "Bound": plan.bound and f"{plan.bound:.7g}", "Gap": gap}
