"""Small problems with badly scaled costs and near-tied limits, and their solution in rational arithmetic."""

import itertools
from fractions import Fraction

import numpy as np

import fewruns as fr
from fewruns.rules import Budget, Custom

STATED_TOLERANCE = Fraction(1, 10**15)


def generate_problem(seed):
    """Return the arguments of an Allocation, and its rules as rows (coefficients, upper limit)."""
    rng = np.random.default_rng(seed)
    shape = [(2, 4), (3, 3), (3, 4), (4, 3)][rng.integers(4)]
    study = fr.Study(*shape)
    run_count = int(rng.integers(2, study.cell_count - 1))
    design = rng.permutation(study.cell_count).reshape(shape) < run_count
    rules, rows = [], []
    for _ in range(rng.integers(1, 3)):
        cost = 10 ** (rng.uniform(-6, 6, shape) + rng.choice([0, 6]))
        if rng.random() < 0.4:  # Repeated costs put many designs next to the limit.
            cost = rng.choice(cost.ravel()[:3].round(6), shape)
        kind = rng.choice(["total", "per user", "minimum", "signed"], p=[0.55, 0.15, 0.15, 0.15])
        cost *= {"minimum": -1, "signed": rng.choice([-1, 1], shape)}.get(kind, 1)
        masks = np.eye(shape[0])[:, :, None] if kind == "per user" else [1]
        total = max((cost * mask)[design].sum() for mask in masks)
        if kind == "total" and rng.random() < 0.5:
            total = np.sort(cost.ravel())[:run_count].sum()
        offset = rng.choice([-1, 0, 1]) * 10 ** rng.uniform(-12, -7) * rng.choice([1, abs(total)])
        limit = float(total + offset)
        rows += [((cost * mask).ravel(), limit) for mask in masks]
        if kind in ("total", "per user"):
            rules.append(Budget(cost, limit, per="user" if kind == "per user" else None))
        else:
            rules.append(Custom(lambda z, a=cost, b=limit: sum(float(a[cell]) * z[cell] for cell in z) <= b))
    runs = None if rng.random() < 0.25 else run_count
    balance = [None, "even", "floor"][rng.integers(3)]
    return {"study": study, "runs": runs, "balance": balance, "rules": rules}, rows


def satisfies_rows(cells, rows, tolerance=0):
    for coefficients, limit in rows:
        terms = [Fraction(coefficients[cell]) for cell in cells]
        if sum(terms) - Fraction(limit) > tolerance * sum(map(abs, terms)):
            return False
    return True


def find_largest_size(cell_count, sizes, rows):
    """Return the largest of `sizes` that some design has without any tolerance, or 0."""
    for size in sorted(sizes, reverse=True):
        if any(satisfies_rows(cells, rows) for cells in itertools.combinations(range(cell_count), size)):
            return size
    return 0


def classify_outcome(seed):
    """Solve one problem with the default method, and compare the result with brute force."""
    arguments, rows = generate_problem(seed)
    cell_count, runs = arguments["study"].cell_count, arguments["runs"]
    expected_size = find_largest_size(cell_count, [runs] if runs else range(1, cell_count + 1), rows)
    try:
        cells = np.flatnonzero(fr.Allocation(**arguments).solve().mask)
    except fr.InfeasibleError:
        return "False InfeasibleError" if expected_size else "Infeasible"
    if not satisfies_rows(cells, rows, STATED_TOLERANCE):
        return "Rule broken"
    return "Too few runs" if len(cells) < expected_size else "Feasible"
