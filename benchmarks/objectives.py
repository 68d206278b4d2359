"""Linear and secondary objectives, re-planning and shadow prices.

The reviewer study is generated: 150 reviewers, a third of them senior, and papers in 12 topics. Each paper
needs three reviews, one by a senior; 2% of the pairs conflict; a reviewer's capacity is 7/6 of the mean load.
Affinity is the mean over the plan's runs. Times cover building the study and the problem, and solving.
"""

from functools import partial

import numpy as np
import pandas as pd
import scipy.optimize
import scipy.sparse as sp

import fewruns as fr

from .frame import Case, measure_call

REVIEWER_COUNT, TOPIC_COUNT, REVIEWS_PER_PAPER = 150, 12, 3
AFFINITY = fr.criteria.TotalScore("affinity")


def generate_reviewer_tables(paper_count, reviewer_count=REVIEWER_COUNT, seed=0):
    """Return the reviewers, the papers, and the pairs with their affinity and availability."""
    rng = np.random.default_rng(seed)
    expertise, content = (rng.dirichlet(np.full(TOPIC_COUNT, 0.3), n) for n in (reviewer_count, paper_count))
    expertise, content = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (expertise, content))
    reviewers = pd.DataFrame({"user": range(reviewer_count), "senior": np.arange(reviewer_count) % 3 == 0})
    papers = pd.DataFrame({"task": range(paper_count), "topic": [f"T{k}" for k in content.argmax(axis=1)]})
    pairs = reviewers[["user"]].merge(papers[["task"]], how="cross")
    pairs["affinity"], pairs["available"] = (expertise @ content.T).ravel(), rng.random(len(pairs)) > 0.02
    return reviewers, papers, pairs


def compute_capacity(tables):
    """Return the maximum number of reviews for each reviewer."""
    return 7 * REVIEWS_PER_PAPER * len(tables[1]) // (6 * len(tables[0]))


def build_problem(tables, extra_rules=(), formula=None, **settings):
    """Return the reviewer assignment problem."""
    rules = [
        fr.rules.PerTask(min=REVIEWS_PER_PAPER, max=REVIEWS_PER_PAPER),
        fr.rules.PerUser(max=compute_capacity(tables)),
        fr.rules.Quota({"senior": True}, min=1, per="task"),
        *extra_rules,
    ]
    study = fr.Study(*tables, formula=formula)
    return fr.Allocation(study, REVIEWS_PER_PAPER * len(tables[1]), balance=None, rules=rules, **settings)


def solve_with_scipy(tables, scores, is_allowed, integer):
    """Return the maximum total of `scores` under the rules of `build_problem`."""
    reviewers, papers, _ = tables
    per_reviewer = sp.kron(sp.eye_array(len(reviewers)), np.ones((1, len(papers))))
    per_paper, seniors_per_paper = (
        sp.kron(weights[np.newaxis], sp.eye_array(len(papers)))
        for weights in (np.ones(len(reviewers)), reviewers["senior"].to_numpy(float))
    )
    rows = [
        (per_reviewer, 0, compute_capacity(tables)),
        (per_paper, REVIEWS_PER_PAPER, REVIEWS_PER_PAPER),
        (seniors_per_paper, 1, np.inf),
    ]
    return -scipy.optimize.milp(
        -scores, constraints=rows, bounds=(0, is_allowed), integrality=int(integer)
    ).fun


def benchmark_secondary(paper_count, tolerance=0.01, **settings):
    """Time the criterion followed by affinity, and compare with each objective alone."""

    def solve(tables, tolerance):
        return build_problem(tables, secondary=AFFINITY, tolerance=tolerance, **settings).solve()

    tables = generate_reviewer_tables(paper_count)
    plan = measure_call(
        partial(solve, tables, tolerance), warm_up=partial(solve, generate_reviewer_tables(60, 24), 1e-4)
    )
    problem, run_count = build_problem(tables, secondary=AFFINITY, **settings), len(plan.table)
    linear_plan, best_value = build_problem(tables, criterion=AFFINITY).solve(), plan.history[-1]
    return {
        "Affinity": plan.secondary_value / run_count,
        "Its bound": plan.secondary_bound / run_count,
        "Pure LP's affinity": linear_plan.value / run_count,
        "Extra variance": f"{plan.value / best_value - 1:.3%}",
        "Pure LP's extra variance": f"{problem.evaluate(linear_plan) / best_value - 1:.3%}",
    }


def benchmark_total_score():
    """Time TotalScore alone."""
    tables = generate_reviewer_tables(600)
    return {"Total": f"{measure_call(lambda: build_problem(tables, criterion=AFFINITY).solve()).value:.9f}"}


def benchmark_scipy():
    """Time the LP in SciPy."""
    tables = generate_reviewer_tables(600)
    scores, is_allowed = (tables[2][column].to_numpy(float) for column in ("affinity", "available"))
    return {
        "Total": f"{measure_call(partial(solve_with_scipy, tables, scores, is_allowed, False), False):.9f}"
    }


def benchmark_pyomo():
    """Time the same model written in Pyomo with continuous variables, which is its fastest form."""
    import pyomo.environ as pyo

    def solve(tables):
        reviewers, _, pairs = tables
        pairs, is_senior = pairs[pairs["available"]].reset_index(), reviewers["senior"].tolist()
        model = pyo.ConcreteModel()
        model.z = pyo.Var(range(len(pairs)), bounds=(0, 1))
        model.rows, users = pyo.ConstraintList(), pairs["user"].tolist()
        for rows in pairs.groupby("user").indices.values():
            model.rows.add(pyo.quicksum(model.z[row] for row in rows) <= compute_capacity(tables))
        for rows in pairs.groupby("task").indices.values():
            model.rows.add(pyo.quicksum(model.z[row] for row in rows) == REVIEWS_PER_PAPER)
            model.rows.add(pyo.quicksum(model.z[row] for row in rows if is_senior[users[row]]) >= 1)
        total = pyo.quicksum(score * model.z[row] for row, score in enumerate(pairs["affinity"].tolist()))
        model.total = pyo.Objective(expr=total, sense=pyo.maximize)
        pyo.SolverFactory("highs").solve(model)
        return pyo.value(model.total)

    warm_up = partial(solve, generate_reviewer_tables(60, 24))
    return {"Total": f"{measure_call(partial(solve, generate_reviewer_tables(600)), warm_up):.9f}"}


def benchmark_replanning():
    """Time a new plan after 12 reviewers drop out, and compare its removals with a MILP's minimum."""
    tables = generate_reviewer_tables(600)
    issued, dropouts = build_problem(tables, secondary=AFFINITY).solve(), list(range(1, 37, 3))
    rules = [fr.rules.Forbid({"user": dropouts})]
    plan = measure_call(
        lambda: build_problem(tables, rules, secondary=AFFINITY, previous_plan=issued).solve()
    )
    is_allowed = (tables[2]["available"] & ~tables[2]["user"].isin(dropouts)).to_numpy(float)
    max_kept = solve_with_scipy(tables, issued.mask.ravel().astype(float), is_allowed, integer=True)
    return {
        "Removed": int((plan.changes["change"] == "removed").sum()),
        "MILP's minimum": round(len(issued.table) - max_kept),
        "Affinity": plan.secondary_value / len(plan.table),
    }


def benchmark_shadow_price(criterion, shape, run_count):
    """Compare a budget's shadow price with Clarabel's dual of the same row."""
    import cvxpy as cp

    rng = np.random.default_rng(0)
    users, tasks = (
        pd.DataFrame({kind: range(n), f"{kind}_x": rng.normal(size=n)})
        for kind, n in zip(("user", "task"), shape, strict=True)
    )
    study, cost = fr.Study(users, tasks, formula="user_x * task_x"), rng.uniform(1, 9, shape)
    budget = fr.rules.Budget(cost, 2.6 * run_count)
    plan = fr.Allocation(study, run_count, criterion, None, [budget]).solve()
    price = plan.constraints["shadow_price"].item()
    socp = fr.Allocation(study, run_count, criterion, None).to_cvxpy()
    row = cp.sum(cp.multiply(cost, socp.var_dict["z"])) <= budget.limit
    cp.Problem(socp.objective * (1 / plan.value), [*socp.constraints, row]).solve(cp.CLARABEL)
    dual = -float(row.dual_value) * plan.value
    return {
        "Shadow price": f"{price:.5g}",
        "Clarabel": f"{dual:.5g}",
        "Difference": f"{abs(price / dual - 1):.3%}",
    }


SECONDARY_TABLE, SCORE_TABLE = "Affinity within a tolerance of the best variance", "TotalScore alone"
CASES = [
    Case("150 × 600", partial(benchmark_secondary, 600), table=SECONDARY_TABLE, target="5 s and 1 GB"),
    Case("150 × 6,000", partial(benchmark_secondary, 6000), table=SECONDARY_TABLE, target="15 times that"),
    Case("150 × 600, no covariates", partial(benchmark_secondary, 600, formula="1"), table=SECONDARY_TABLE),
    Case("150 × 600, tolerance 0.1%", partial(benchmark_secondary, 600, 1e-3), table=SECONDARY_TABLE),
    Case("150 × 600", benchmark_total_score, table=SCORE_TABLE, target="no slower than Pyomo"),
    Case("150 × 600", benchmark_pyomo, tool="Pyomo and HiGHS", table=SCORE_TABLE),
    Case("150 × 600", benchmark_scipy, tool="SciPy", table=SCORE_TABLE),
    Case("12 of 150 drop out", benchmark_replanning, table="Re-planning", target="the MILP's minimum"),
    *(
        Case(
            f"{criterion}, {shape[0]} × {shape[1]}",
            partial(benchmark_shadow_price, criterion, shape, run_count),
            table="A budget's shadow price",
            target="within 2%",
        )
        for criterion, shape, run_count in [
            ("I", (120, 40), 400),
            ("A", (40, 20), 120),
            ("D", (40, 20), 120),
            ("G", (8, 6), 16),
            ("prediction", (10, 6), 14),
        ]
    ),
]
