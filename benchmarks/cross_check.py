"""Allocation against brute force.

Random problems of up to 16 cells mix every criterion, balance, rule, method and open solver. Each answer
is compared with an enumeration that shares no code with the package: the plan meets the rules, its value
is right, bound ≤ optimum ≤ value, a plan called optimal is, and a problem is rejected only if it has no
non-singular plan. `python -m benchmarks.cross_check FIRST LAST` runs a range of seeds and prints each
disagreement.
"""

import sys
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

import fewruns as fr

from .brute_force import generate_problem
from .frame import Case

RELATIVE_TOLERANCE = 3e-6
MILP_SOLVERS, CONIC_SOLVERS = ["highs", "cbc", "glpk", "scip"], ["clarabel", "scs"]
SOLVERS_BY_METHOD = {
    "auto": MILP_SOLVERS + CONIC_SOLVERS,
    "exact": MILP_SOLVERS,
    "pool": MILP_SOLVERS,
    "sample": MILP_SOLVERS + CONIC_SOLVERS,
    "random": MILP_SOLVERS,
}


@dataclass
class CheckResult:
    """The comparison of one plan with the enumeration; `mismatch` is None if they agree."""

    method: str
    description: str
    mismatch: str | None = None
    suboptimality: float | None = None
    is_timed_out: bool = False


def check_seed(seed):
    """Solve one random problem with a random method and solver, and compare the result with enumeration."""
    problem, compute_values = generate_problem(seed)
    rng = np.random.default_rng([seed, 1])
    method = str(rng.choice(list(SOLVERS_BY_METHOD), p=[0.4, 0.3, 0.1, 0.1, 0.1]))
    is_enumeration = method == "exact" and problem.arguments["criterion"] == "V"
    solver = str(rng.choice(SOLVERS_BY_METHOD[method])) if rng.random() < 0.5 and not is_enumeration else None
    solve_arguments = {
        "method": method,
        "solver": solver if solver and fr.Solver.load(solver).installed else None,
    }
    if method in ("pool", "sample"):
        solve_arguments["draws"] = 10
    settings = {name: problem.arguments[name] for name in ("runs", "balance")} | solve_arguments
    result = CheckResult(method, f"seed {seed}: {problem.shape}, {', '.join(problem.tags)}, {settings}")
    try:
        with warnings.catch_warnings(action="error"):
            plan = fr.Allocation(**problem.arguments).solve(**solve_arguments, seed=seed, time_limit=3)
    except (fr.InputError, fr.InfeasibleError) as error:
        result.mismatch = (
            f"rejected a feasible problem: {error}" if _has_feasible_plan(problem, compute_values) else None
        )
    except Exception as error:
        result.mismatch = f"raised {error!r}"
    else:
        result.mismatch, result.suboptimality = _verify_plan(plan, problem, compute_values, method)
        result.is_timed_out = plan.status == "time_limit"
    return result


def _has_feasible_plan(problem, compute_values):
    """Return whether enumeration finds a non-singular design that fewruns must also find."""
    designs = problem.enumerate_designs()
    if compute_values is None or not len(designs):
        return False
    imbalance = (problem.compute_imbalance(designs) ** 2).sum(axis=1)
    is_nonsingular = np.isfinite(compute_values(designs[imbalance == imbalance.min()]))
    # If the balance must be relaxed, any minimal relaxation may be chosen.
    return is_nonsingular.all() if imbalance.min() else is_nonsingular.any()


def _verify_plan(plan, problem, compute_values, method):
    """Return the first mismatch or None, and the plan's relative suboptimality."""
    designs, z = problem.enumerate_designs(), plan.mask.ravel()
    if compute_values is None or not (designs == z).all(axis=1).any():
        return "the plan violates a rule, or the criterion is undefined", None
    imbalance, plan_imbalance = problem.compute_imbalance(designs), problem.compute_imbalance(z[None])
    if plan_imbalance.any() and not imbalance.any(axis=1).all():
        return "the plan is unbalanced, though a balanced one exists", None
    comparable_designs = designs[
        ((imbalance >= np.minimum(plan_imbalance, 0)) & (imbalance <= np.maximum(plan_imbalance, 0))).all(
            axis=1
        )
    ]
    value, optimum = compute_values(z[None])[0], compute_values(comparable_designs).min()
    study = problem.arguments["study"]
    user_indices = study.users.get_indexer(plan.table["user"])
    table_cells = user_indices * problem.shape[1] + study.tasks.get_indexer(plan.table["task"])
    mismatches = {
        "plan.table differs from plan.mask without the done cells": sorted(table_cells)
        != list(np.flatnonzero(z & ~problem.done_mask)),
        f"the value is {value}, not {plan.value}": not np.isclose(
            plan.value, value, rtol=RELATIVE_TOLERANCE, atol=0
        ),
        f"the bound {plan.bound} is above the optimum {optimum}": (plan.bound or 0)
        > optimum * (1 + RELATIVE_TOLERANCE),
        f"the value {value} is reported as optimal, but the optimum is {optimum}": plan.status == "optimal"
        and value > optimum * (1 + RELATIVE_TOLERANCE),
        "the exact method terminated without proving optimality": method == "exact"
        and plan.status == "feasible",
    }
    return next(
        (mismatch for mismatch, is_present in mismatches.items() if is_present), None
    ), value / optimum - 1


def summarise_seeds(seeds):
    """Return one row of counts per method, and print each mismatch and each suboptimal "auto" plan."""
    results = []
    fr.Allocation(
        fr.Study(4, 4), runs=8
    ).solve()  # Compile first, so that it does not count towards a time limit.
    for result in map(check_seed, seeds):
        results.append(result)
        if result.mismatch or (result.method == "auto" and (result.suboptimality or 0) > RELATIVE_TOLERANCE):
            print(
                result.description,
                "->",
                result.mismatch or f"{result.suboptimality:.2%} above the optimum",
                flush=True,
            )
    return [
        {
            "Case": method,
            "Problems": len(group),
            "Disagreements": int(group["mismatch"].count()),
            "Plans": int(group["suboptimality"].count()),
            "Stopped at 3 s": int(group["is_timed_out"].sum()),
            "Optimal plans": int((group["suboptimality"] <= RELATIVE_TOLERANCE).sum()),
        }
        for method, group in pd.DataFrame(results).astype({"suboptimality": float}).groupby("method")
    ]


CASES = [Case("5,000 problems", lambda: summarise_seeds(range(5000)), timeout=7200)]

if __name__ == "__main__":
    first_seed, last_seed = map(int, sys.argv[1:])
    print(pd.DataFrame(summarise_seeds(range(first_seed, last_seed + 1))).to_string(index=False))
