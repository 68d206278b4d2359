"""Proofs of optimality.

Cases are named users, tasks, covariates, runs, and use `method="exact"` on the allocation paper's Gaussian
covariates with `balance="floor"`. Each has one row per seed; times include the heuristics. SCIP solves
`to_cvxpy(integer=True)` on the same input, with 100 times the CPU time of fewruns as its limit. Its value
is true only to its cone tolerance, so it can be slightly below the exact value of its design.
"""

import time
from functools import partial

import fewruns as fr
from fewruns.solving import solve_conic

from .allocation import find_study_files
from .allocation_inputs import (
    build_rule_arguments,
    format_plan_metrics,
    generate_gaussian_covariates,
    generate_study_tables,
)
from .frame import Case, measure_call

SEEDS = range(5)
SCIP_TIME_FACTOR = 100


def build_gaussian_problem(size, criterion, rule, seed):
    """Build one problem; `size` is the user, task, column and run counts."""
    *shape, run_count = size
    study = fr.Study.from_array(generate_gaussian_covariates(*shape, seed))
    rules = build_rule_arguments(rule, study, run_count) if rule else {}
    return fr.Allocation(study, run_count, criterion, "floor", **rules)


def build_tvbo_problem():
    return fr.Allocation(fr.Study(*find_study_files("tvbo")), 40, "I", "floor")


def benchmark_proof(build_problem, time_limit=120, compare_with_scip=False):
    """Time one proof, and optionally give SCIP a multiple of that time."""
    build_gaussian_problem((8, 8, 8, 32), "I", None, 0).solve("exact")
    cpu_times = []

    def solve_problem():
        start_time = time.process_time()
        plan = build_problem().solve("exact", time_limit=time_limit)
        cpu_times.append(time.process_time() - start_time)
        return plan

    plan = measure_call(solve_problem, warm_up=False)
    metrics = format_plan_metrics(plan) | {"Status": plan.status, "Last step": plan.steps[-1]}
    return metrics | (run_scip(build_problem(), max(cpu_times)) if compare_with_scip else {})


def run_scip(problem, reference_seconds):
    """Solve the mixed-integer conic model on SCIP, from no initial design."""
    model, start_time = problem.to_cvxpy(integer=True), time.process_time()
    result = solve_conic(model, fr.Solver.load("scip"), time_limit=SCIP_TIME_FACTOR * reference_seconds)
    return {
        "SCIP status": result.status,
        "SCIP value": result.objective and f"{result.objective:.7g}",
        "SCIP bound": result.bound and f"{result.bound:.7g}",
        "SCIP CPU s": round(time.process_time() - start_time, 1),
    }


def benchmark_large_maximum_variance():
    """Time the default method for G on user and task tables."""

    def solve_problem(user_count, task_count, run_count):
        return fr.Allocation(fr.Study(*generate_study_tables(user_count, task_count)), run_count, "G").solve()

    return format_plan_metrics(
        measure_call(partial(solve_problem, 950, 630, 15_000), warm_up=partial(solve_problem, 95, 63, 150))
    )


def build_gaussian_cases(size, target, criterion="I", rule=None, compare_with_scip=False):
    table = f"{', '.join(map(str, [*size, *filter(None, [criterion, rule])]))}"
    return [
        Case(
            f"seed {seed}",
            partial(
                benchmark_proof,
                partial(build_gaussian_problem, size, criterion, rule, seed),
                compare_with_scip=compare_with_scip,
            ),
            table=table,
            target=target,
            timeout=1800,
        )
        for seed in SEEDS
    ]


CASES = [
    *(
        case
        for criterion in "IAD"
        for case in build_gaussian_cases(
            (10, 10, 12, 40), "1 s; 100 × SCIP's speed", criterion, compare_with_scip=True
        )
    ),
    *build_gaussian_cases((12, 12, 12, 48), "5 s"),
    *build_gaussian_cases((15, 15, 12, 60), "120 s, or the gap"),
    *build_gaussian_cases((10, 10, 12, 40), "5 s", rule="Budget and Quota", compare_with_scip=True),
    Case(
        "tvbo, 40 runs, I",
        partial(benchmark_proof, build_tvbo_problem, compare_with_scip=True),
        table="Studies from tables",
        target="10 s",
    ),
    Case(
        'G, "auto": 950 × 630, 15,000 runs',
        benchmark_large_maximum_variance,
        table="Studies from tables",
        target="3 s",
    ),
]
