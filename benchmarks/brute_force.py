"""Small random allocation problems, each defined twice: as fewruns arguments, and as arrays for enumeration.

The arrays follow the manual's definitions and share no code with the package.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

import fewruns as fr

SHAPES = [(1, 6), (7, 1), (2, 2), (2, 5), (3, 3), (3, 4), (4, 3), (2, 7), (6, 2), (4, 4), (3, 5), (5, 3)]
RULES = ["PerUser", "PerTask", "Budget", "Quota", "Require", "Forbid", "Custom", "unavailable", "done"]


@dataclass
class ReferenceProblem:
    """An allocation problem: `arguments` defines it for fewruns, and the other fields independently."""

    shape: tuple[int, int]
    arguments: dict = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    predicates: list = field(default_factory=list)
    overridden_bounds: set = field(default_factory=set)

    def __post_init__(self):
        self.cell_count = self.shape[0] * self.shape[1]
        self.done_mask = np.zeros(self.cell_count, dtype=bool)
        self.excluded_mask = np.zeros(self.cell_count, dtype=bool)
        self.user_indices, self.task_indices = np.unravel_index(np.arange(self.cell_count), self.shape)

    def enumerate_designs(self):
        """Return every design that satisfies the explicit rules, one per row."""
        all_designs = (np.arange(2**self.cell_count)[:, None] & 2 ** np.arange(self.cell_count)) > 0
        is_feasible = all_designs[:, self.done_mask].all(axis=1) & ~all_designs[
            :, self.excluded_mask & ~self.done_mask
        ].any(axis=1)
        for predicate in self.predicates:
            is_feasible &= predicate(all_designs)
        new_run_counts = all_designs.sum(axis=1) - self.done_mask.sum()
        run_count = self.arguments["runs"] or max(new_run_counts[is_feasible].max(initial=0), 1)
        return all_designs[is_feasible & (new_run_counts == run_count)]

    def count_runs(self, designs, kind):
        """Return each design's run count per user if `kind` is "PerUser", and otherwise per task."""
        return designs.reshape(-1, *self.shape).sum(axis=2 if kind == "PerUser" else 1)

    def compute_imbalance(self, designs):
        """Return each user's and task's run count below (negative) or above the balance bounds."""
        deviations = []
        for kind, member_count in zip(["PerUser", "PerTask"], self.shape, strict=True):
            counts, mean = self.count_runs(designs, kind), designs[0].sum() / member_count
            has_lower_bound = (
                self.arguments["balance"] is not None and (kind, "min") not in self.overridden_bounds
            )
            has_upper_bound = (
                self.arguments["balance"] == "even" and (kind, "max") not in self.overridden_bounds
            )
            deviations.append(
                counts
                - counts.clip(np.floor(mean) * has_lower_bound, np.ceil(mean) if has_upper_bound else np.inf)
            )
        return np.hstack(deviations)


def generate_problem(seed):
    """Return a `ReferenceProblem` and its criterion function, which is None if the criterion is undefined."""
    rng = np.random.default_rng(seed)
    problem = ReferenceProblem(SHAPES[rng.integers(len(SHAPES))])
    run_count = int(rng.integers(max(1, problem.cell_count // 4), problem.cell_count * 3 // 4 + 1))
    problem.arguments = {"runs": run_count, "balance": ["even", "floor", None][rng.integers(3)], "rules": []}
    rules = rng.choice(RULES, rng.choice(4, p=[0.25, 0.35, 0.25, 0.15]), replace=False).tolist()
    terms, is_array = _add_study(problem, rng, has_unavailable_cells="unavailable" in rules)
    for rule in rules:
        _add_rule(problem, rule, rng)
    if rules and rng.random() < 0.1:
        problem.arguments["runs"] = None
    return problem, _add_criterion(problem, terms, is_array, rng)


def _add_study(problem, rng, has_unavailable_cells):
    """Add a study; return its (side, columns by cell, is_categorical) terms and whether it is an array."""
    if not has_unavailable_cells and rng.random() < 0.4:
        cells = rng.normal(size=(problem.cell_count, rng.integers(1, 4)))
        style = rng.choice(["gaussian", "integer", "badly scaled", "collinear"])
        if style == "integer":
            cells = np.where(np.arange(problem.cell_count)[:, None] == 0, 1, cells.round())
        elif style == "badly scaled":
            cells *= 10.0 ** rng.integers(-3, 4, cells.shape[1])
        elif style == "collinear":
            cells = np.column_stack([cells, cells.sum(axis=1)])
        problem.arguments["study"] = fr.Study.from_array(cells.reshape(*problem.shape, -1))
        problem.tags.append(f"{style} array")
        return [("pair", column[:, None], False) for column in cells.T], True

    tables = {
        "user": pd.DataFrame({"user": [f"u{u}" for u in range(problem.shape[0])]}),
        "task": pd.DataFrame({"task": 10 + rng.permutation(problem.shape[1])}),
    }
    tables["pair"] = tables["user"].merge(tables["task"], how="cross")
    terms = []
    for side, row_indices in [
        ("user", problem.user_indices),
        ("task", problem.task_indices),
        ("pair", np.arange(problem.cell_count)),
    ]:
        table, style = tables[side], rng.choice(["none", "numeric", "categorical"], p=[0.4, 0.3, 0.3])
        if style != "none" and len(table) > 1:
            levels = rng.permutation(np.resize(list("abc"[: rng.integers(2, 4)]), len(table)))
            values = levels if style == "categorical" else rng.normal(30, 10, len(table))
            table[f"{side}_x"] = values
            columns = values[:, None] == np.unique(values) if style == "categorical" else values[:, None]
            terms.append((side, columns[row_indices].astype(float), style == "categorical"))
            problem.tags.append(f"{style} {side} covariate")
    if has_unavailable_cells:
        problem.excluded_mask |= rng.random(problem.cell_count) < 0.25
    pairs = tables["pair"].assign(available=~problem.excluded_mask).sample(frac=1, random_state=rng)
    problem.arguments["study"] = fr.Study(tables["user"], tables["task"], pairs)
    return terms, False


def _add_rule(problem, name, rng):
    """Add the named rule with random parameters, both as an argument and as a predicate or mask."""
    study, rules, run_count = (
        problem.arguments["study"],
        problem.arguments["rules"],
        problem.arguments["runs"],
    )
    problem.tags.append(name)
    subset_mask = np.isin(
        np.arange(problem.cell_count),
        rng.choice(problem.cell_count, rng.integers(1, problem.cell_count // 3 + 1)),
    )
    pairs = pd.DataFrame(
        {
            "user": study.users[problem.user_indices[subset_mask]],
            "task": study.tasks[problem.task_indices[subset_mask]],
        }
    )
    if name in ("PerUser", "PerTask"):
        mean = run_count / problem.shape[name == "PerTask"]
        bounds = {
            "min": max(0, int(mean) - int(rng.integers(2))),
            "max": int(np.ceil(mean) + rng.integers(2)),
        }
        limits = {key: bounds[key] for key in [["min"], ["max"], ["min", "max"]][rng.integers(3)]}
        rules.append(getattr(fr.rules, name)(**limits))
        problem.overridden_bounds |= {(name, key) for key in limits}
        minimum, maximum = limits.get("min", 0), limits.get("max", np.inf)
        problem.predicates.append(
            lambda z: (
                (problem.count_runs(z, name) >= minimum) & (problem.count_runs(z, name) <= maximum)
            ).all(axis=1)
        )
    elif name == "Budget":
        unit = 10.0 ** rng.integers(-3, 5)
        cost = unit * (
            rng.integers(0, 5, problem.cell_count)
            if rng.random() < 0.5
            else rng.lognormal(0, 1, problem.cell_count)
        )
        limit = unit * round(run_count * cost.mean() / unit * rng.uniform(0.6, 1.2))
        rules.append(fr.rules.Budget(cost.reshape(problem.shape), limit))
        problem.predicates.append(lambda z: z @ cost <= limit * (1 + 1e-12))
    elif name == "Quota":
        quota_mask = rng.random(problem.cell_count) < 0.5
        minimum = int(rng.integers(min(run_count, quota_mask.sum()) + 1))
        maximum = minimum + int(rng.integers(3))
        rules.append(fr.rules.Quota(quota_mask.reshape(problem.shape), min=minimum, max=maximum))
        problem.predicates.append(
            lambda z: (z[:, quota_mask].sum(axis=1) >= minimum) & (z[:, quota_mask].sum(axis=1) <= maximum)
        )
    elif name == "Require":
        rules.append(fr.rules.Require(pairs))
        problem.predicates.append(lambda z: z[:, subset_mask].all(axis=1))
    elif name == "Forbid":
        rules.append(fr.rules.Forbid(pairs))
        problem.excluded_mask |= subset_mask
    elif name == "Custom":
        cells = rng.choice(problem.cell_count, 4, replace=False)
        a, b, c, d = (
            (study.users[problem.user_indices[cell]], study.tasks[problem.task_indices[cell]])
            for cell in cells
        )
        rules.append(fr.rules.Custom(lambda z: [z[a] == z[b], 2 * z[c] - z[d] + z[a] <= 1.5]))
        problem.predicates.append(
            lambda z: (z[:, cells] @ [1, -1, 0, 0] == 0) & (z[:, cells] @ [1, 0, 2, -1] <= 1.5)
        )
    elif name == "done":
        problem.arguments["done"], problem.done_mask = pairs, subset_mask


def _add_criterion(problem, terms, is_array, rng):
    """Add a random criterion, and return the function that evaluates it on rows of designs."""
    name = rng.choice(["prediction", "I", "V", "G", "A", "D", "weighted I", "G on a region", "V on a region"])
    problem.tags.append(f"criterion {name}")
    problem.arguments["criterion"] = str(name)
    if name == "prediction":
        return lambda designs: _compute_posterior_variance(_build_kernel(problem, terms), designs)

    x = np.hstack(
        [np.ones((problem.cell_count, int(not is_array)))]
        + [columns[:, int(is_categorical) :] for _, columns, is_categorical in terms]
    )
    basis = _compute_orthonormal_basis(x)
    if name in ("A", "D") and basis.shape[1] < x.shape[1]:
        return None
    region = (
        (rng.random(problem.cell_count) < 0.5)
        | (np.arange(problem.cell_count) == 0)
        | (not name.endswith("region"))
    )
    centred_basis = _compute_orthonormal_basis(basis - basis.mean(axis=0), rescale=False)
    weights = (
        np.exp(-(problem.cell_count - 1) * (centred_basis**2).sum(axis=1) / 2)
        if name[0] == "V"
        else np.ones(problem.cell_count)
    )
    if name == "weighted I":
        weights = rng.random(problem.cell_count)
        problem.arguments["criterion"] = fr.criteria.I(weights=weights.reshape(problem.shape))
    elif name.endswith("region"):
        problem.arguments["criterion"] = getattr(fr.criteria, name[0])(region=region.reshape(problem.shape))
    weights = weights * region / weights[region].sum()

    def compute_values(designs):
        result = np.full(len(designs), np.inf)
        is_nonsingular = np.linalg.matrix_rank(designs[:, :, None] * basis, tol=1e-9) == basis.shape[1]
        z = designs[is_nonsingular]
        inverse_factor = np.linalg.inv(
            np.linalg.qr(z[:, :, None] * (x if name in ("A", "D") else basis), mode="r")
        )
        variances = ((basis @ inverse_factor) ** 2).sum(axis=2)
        if name == "A":
            result[is_nonsingular] = (inverse_factor**2).sum(axis=(1, 2))
        elif name == "D":
            result[is_nonsingular] = abs(np.linalg.det(inverse_factor)) ** (2 / x.shape[1])
        elif name[0] == "G":
            result[is_nonsingular] = variances[:, region].max(axis=1)
        else:
            result[is_nonsingular] = (variances * (z if name == "V" else 1)) @ weights
        return result

    return compute_values


def _compute_orthonormal_basis(matrix, rescale=True):
    """Return an orthonormal basis of the column space."""
    scales = np.maximum(np.linalg.norm(matrix, axis=0), 1e-300) if rescale else 1
    left_vectors, singular_values, _ = np.linalg.svd(matrix / scales, full_matrices=False)
    return left_vectors[:, singular_values > 1e-9]


def _build_kernel(problem, terms):
    """Return the prior covariance of the cell means, under the mixed model's default prior."""

    def compute_similarity(side):
        blocks = [columns - columns.mean(axis=0) for term_side, columns, _ in terms if term_side == side]
        grams = [block @ block.T / (block**2).sum(axis=1).mean() for block in blocks if block.any()]
        return np.mean(grams, axis=0) if grams else 0

    a, b, c, prior = (
        compute_similarity("user"),
        compute_similarity("task"),
        compute_similarity("pair"),
        fr.Prior(),
    )
    same_user, same_task = (np.equal.outer(ids, ids) for ids in (problem.user_indices, problem.task_indices))
    shared_covariance = prior.user_covariates * a + prior.task_covariates * b + prior.products * a * b
    individual_covariance = same_user * (prior.user + prior.user_slopes * b) + same_task * (
        prior.task + prior.task_slopes * a
    )
    return 1e4 + shared_covariance + prior.pair_covariates * c + individual_covariance


def _compute_posterior_variance(kernel, designs):
    """Return each design's mean posterior variance over all cells, with unit noise variance."""
    cells = np.nonzero(designs)[1].reshape(len(designs), -1)
    observed_covariance = kernel[cells[:, :, None], cells[:, None, :]] + np.eye(cells.shape[1])
    explained_variance = (kernel[cells] * np.linalg.solve(observed_covariance, kernel[cells])).sum(
        axis=(1, 2)
    )
    return (np.trace(kernel) - explained_variance) / len(kernel)
