"""Allocation.

Cases are named users, tasks, covariates, runs, and use the allocation paper's Gaussian covariates,
criterion I and `balance="floor"` unless they say otherwise. Times cover building the study and the
problem, and solving. Lower values are better, and the gap is to a proven bound.

AlgDesign is `optFederov` with its defaults, found through `FEWRUNS_RSCRIPT`; it cannot balance.
The Clarabel rows solve the relaxation alone, stated directly in CVXPY, so they give a bound and no plan.
"""

import os
import subprocess
from functools import partial

import numpy as np

import fewruns as fr

from .allocation_inputs import (
    build_rule_arguments,
    format_plan_metrics,
    generate_gaussian_covariates,
    generate_study_tables,
)
from .frame import Case, find_executable, find_shared_data, measure_call, run_cli

TINY, SMALL, MEDIUM, LARGE = (5, 5, 3, 10), (10, 10, 12, 40), (50, 40, 12, 200), (300, 200, 20, 1500)
MILLION = (1000, 1000, 20, 10000)

ALGDESIGN_SCRIPT = """
cells <- as.data.frame(matrix(readBin("cells.bin", "double", {size}), ncol = {p}, byrow = TRUE))
library(AlgDesign)
set.seed(0)
timing <- system.time(design <- optFederov(~ . - 1, cells, nTrials = {runs}, criterion = "I"))
cat(timing[["elapsed"]], timing[["user.self"]] + timing[["sys.self"]], design$rows)
"""


def benchmark_gaussian_study(size, criterion="I", balance="floor", method="auto", rule=None):
    """Time one plan; `size` is the user, task, column and run counts."""

    def build_solve_call(user_count, task_count, column_count, run_count):
        cells = generate_gaussian_covariates(user_count, task_count, column_count)
        rules = build_rule_arguments(rule, fr.Study(user_count, task_count), run_count) if rule else {}
        settings = {"runs": run_count, "criterion": criterion, "balance": balance, **rules}
        return lambda: fr.Allocation(fr.Study.from_array(cells), **settings).solve(method=method)

    plan = measure_call(build_solve_call(*size), warm_up=build_solve_call(*min(size, MEDIUM)))
    return format_plan_metrics(plan) | {"Status": plan.status}


def benchmark_table_study(load_tables, run_count, criterion="I", balance="floor"):
    """Time one plan from the user, task and pair tables that `load_tables` returns."""

    def build_solve_call(tables, run_count):
        return lambda: fr.Allocation(fr.Study(*tables), run_count, criterion, balance).solve()

    plan = measure_call(
        build_solve_call(load_tables(), run_count),
        warm_up=build_solve_call(generate_study_tables(50, 40), 200),
    )
    return format_plan_metrics(plan) | {"Status": plan.status}


def find_study_files(name):
    """Return the user, task and pair tables of a real study, as paths or None."""
    directory = find_shared_data(f"studies/{name}")
    return directory / "users.csv", directory / "tasks.csv", None


def benchmark_cli(is_cache_empty):
    """Time `fewruns allocate` on vlat, with or without Numba's cache."""
    users, tasks, _ = find_study_files("vlat")
    if is_cache_empty:
        os.environ["NUMBA_CACHE_DIR"] = "empty-cache"
    arguments = ["allocate", "--users", users, "--tasks", tasks, "--runs", 1280, "--out", "plan.csv"]
    measure_call(lambda: run_cli(*arguments), warm_up=not is_cache_empty)
    return {}


def benchmark_algdesign(size):
    """Time R's `optFederov`, and compute the I value of its design."""
    rscript = find_executable("FEWRUNS_RSCRIPT")
    *shape, runs = size
    cells = generate_gaussian_covariates(*shape).reshape(-1, shape[-1])
    cells.tofile("cells.bin")
    script = ALGDESIGN_SCRIPT.format(size=cells.size, p=shape[-1], runs=runs)
    wall_seconds, cpu_seconds, *row_numbers = subprocess.check_output(
        [rscript, "-"], input=script, text=True
    ).split()
    design = cells[np.array(row_numbers, dtype=int) - 1]
    value = np.trace(np.linalg.solve(design.T @ design, cells.T @ cells / len(cells)))
    return {"Value": f"{value:.7g}", "Wall s": float(wall_seconds), "CPU s": float(cpu_seconds)}


def benchmark_clarabel(size):
    """Solve the relaxation as an SOCP: tr(B M⁻¹) = min Σ ‖y_i‖² / z_i over XᵀY = K, where B = K Kᵀ."""
    import cvxpy as cp

    user_count, task_count, column_count, run_count = size
    cells = generate_gaussian_covariates(user_count, task_count, column_count).reshape(-1, column_count)

    def solve_relaxation():
        z, t, y = cp.Variable(len(cells)), cp.Variable(len(cells)), cp.Variable(cells.shape)
        z_matrix = cp.reshape(z, (user_count, task_count), order="C")
        constraints = [
            cells.T @ y == np.linalg.cholesky(cells.T @ cells / len(cells)),
            cp.SOC(z + t, cp.hstack([2 * y, (z - t)[:, None]]), axis=1),
            z <= 1,
            cp.sum(z) == run_count,
            cp.sum(z_matrix, axis=1) >= run_count // user_count,
            cp.sum(z_matrix, axis=0) >= run_count // task_count,
        ]
        return cp.Problem(cp.Minimize(cp.sum(t)), constraints).solve(cp.CLARABEL, max_threads=1)

    return {"Bound": f"{measure_call(solve_relaxation, warm_up=size == SMALL):.7g}"}


def build_gaussian_case(table, size, target, **settings):
    name = ", ".join(map(str, [*size, *filter(None, settings.values())]))
    return Case(name, partial(benchmark_gaussian_study, size, **settings), table=table, target=target)


def build_peer_case(case, function, size, tool):
    return Case(case.name, partial(function, size), tool, case.table, timeout=60)


def build_balanced_cases(size, target):
    case = build_gaussian_case("Balanced", size, target)
    return [case, build_peer_case(case, benchmark_clarabel, size, "CVXPY + Clarabel")]


def build_unbalanced_cases(size, target=""):
    case = build_gaussian_case("Without balance", size, target, balance=None)
    return [case, build_peer_case(case, benchmark_algdesign, size, "AlgDesign")]


def build_study_case(
    name, load_tables, run_count, target, table="Studies with user and task covariates", **settings
):
    return Case(
        name, partial(benchmark_table_study, load_tables, run_count, **settings), table=table, target=target
    )


OTHER_TABLE = "Other criteria, methods and rules"
DEFAULT_SETTINGS = {
    "criterion": "prediction",
    "balance": "even",
    "table": 'The default criterion, "prediction"',
}

CASES = [
    *build_balanced_cases(SMALL, "≤ 0.253993 in 1 s"),
    *build_balanced_cases(MEDIUM, "gap ≤ 0.35% in 1 s"),
    *build_balanced_cases(LARGE, "gap ≤ 0.1% in 1 s"),
    build_gaussian_case("Balanced", MILLION, "gap ≤ 0.05% in 6 s and 1 GB"),
    *build_unbalanced_cases(SMALL),
    *build_unbalanced_cases(MEDIUM),
    *build_unbalanced_cases(LARGE, "≤ 0.007066 in 0.5 s"),
    build_gaussian_case(OTHER_TABLE, SMALL, "≤ 0.006546 in 1 s", criterion="V"),
    build_gaussian_case(OTHER_TABLE, SMALL, "10,000 candidates in 0.5 s", method="pool"),
    build_gaussian_case(OTHER_TABLE, TINY, "proves 0.1890833 in 2 s", method="exact"),
    *(build_gaussian_case(OTHER_TABLE, LARGE, "a bound in 5 s", criterion=criterion) for criterion in "GAD"),
    build_gaussian_case(OTHER_TABLE, LARGE, "gap ≤ 0.5% in 5 s", rule="Budget and Quota"),
    build_study_case("vlat, 1,280 runs", partial(find_study_files, "vlat"), 1280, "gap ≤ 0.1% in 1 s"),
    build_study_case("lexdec, 316 runs", partial(find_study_files, "lexdec"), 316, "gap ≤ 0.1% in 1 s"),
    build_study_case(
        "10,000 × 1,000, 100,000 runs",
        partial(generate_study_tables, 10_000, 1000),
        100_000,
        "gap ≤ 0.1% in 60 s and 2 GB",
    ),
    build_study_case("vlat, 1,280 runs", partial(find_study_files, "vlat"), 1280, "2 s", **DEFAULT_SETTINGS),
    build_study_case(
        "2,000 × 100, 20,000 runs",
        partial(generate_study_tables, 2000, 100),
        20_000,
        "30 s and 1 GB",
        **DEFAULT_SETTINGS,
    ),
    Case(
        "`fewruns allocate` on vlat",
        partial(benchmark_cli, False),
        table=DEFAULT_SETTINGS["table"],
        target="2 s",
    ),
    Case("the same, compiling", partial(benchmark_cli, True), table=DEFAULT_SETTINGS["table"], target="20 s"),
]
