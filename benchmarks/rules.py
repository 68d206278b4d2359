"""Rules.

The first table compares random small problems with brute force in rational arithmetic. Their costs span
twelve orders of magnitude, and each limit is a sum of costs or within 10⁻⁷ of one. The second table times
`solve(time_limit=5)` with criterion I, including rule compilation and any explanation of a conflict.
"""

from collections import Counter
from functools import partial

import numpy as np
import pandas as pd

import fewruns as fr
from fewruns.rules import Budget, Custom, Forbid, PerUser, Quota
from tests.allocation.budget_problems import classify_outcome

from .allocation_inputs import generate_study_tables
from .frame import Case, find_shared_data, measure_call
from .frame.cases import REPOSITORY_ROOT

OUTCOMES = ("Feasible", "Infeasible", "Rule broken", "False InfeasibleError", "Too few runs")


def benchmark_exactness(problem_count):
    """Count the outcomes of `problem_count` seeded problems."""
    counts = Counter(map(classify_outcome, range(problem_count)))
    return {outcome: counts[outcome] for outcome in OUTCOMES}


def benchmark_rules(build_arguments):
    """Time one plan, or the error that explains why there is none."""

    def solve_problem(arguments):
        try:
            plan = fr.Allocation(criterion="I", **arguments).solve(time_limit=5)
        except fr.InfeasibleError as error:
            return {"Status": "infeasible", "Message characters": len(str(error))}
        return {"Status": plan.status, "Runs": len(plan.table)}

    warm_up = partial(solve_problem, build_tight_budget(500))
    return measure_call(partial(solve_problem, build_arguments()), warm_up=warm_up)


def build_tight_budget(limit):
    """The costs-and-quotas model, with a budget that forces the balance to widen."""
    paths = (REPOSITORY_ROOT / f"models/costs-and-quotas/{name}.csv" for name in ("users", "tasks", "pairs"))
    rules = [
        Budget("cost", limit),
        Quota("age >= 60 and chart == 'pie'", min=12),
        PerUser(min=3, max=8),
        Forbid({"experience": "novice", "task": "heat_map-see_trend"}),
    ]
    study = fr.Study(*paths, formula="age + experience + chart + question + points")
    return {"study": study, "runs": 200, "rules": rules}


def build_session_limits():
    """As many of VLAT's tasks as fit in 160 s for each of 30 users, with no chart twice."""
    directory = find_shared_data("studies/vlat")
    study = fr.Study(30, directory / "tasks.csv", formula="question")
    seconds = np.exp(pd.read_csv(directory / "responses.csv").groupby("task")["response"].median())
    charts = study.task_table.groupby("chart").groups.values()

    def limit_sessions(z):
        for user in study.users:
            yield sum(seconds[task] * z[user, task] for task in study.tasks) <= 160
            yield from (sum(z[user, task] for task in tasks) <= 1 for tasks in charts)

    return {"study": study, "rules": [Custom(limit_sessions)]}


def build_reviewers(paper_count, senior_count, is_grouped=True):
    """150 reviewers with a cap, 1% conflicts, and three reviews of each paper, one by a senior."""
    rng = np.random.default_rng(0)
    users = pd.DataFrame({"user": range(150), "senior": np.arange(150) < senior_count})
    study = fr.Study(
        users, pd.DataFrame({"task": range(paper_count), "length": rng.normal(size=paper_count)})
    )
    quotas = (
        [Quota("senior", min=1, per="task")]
        if is_grouped
        else [Quota({"senior": True, "task": task}, min=1) for task in study.tasks]
    )
    rules = [PerUser(max=14 * paper_count // 600), Forbid(rng.random(study.shape) < 0.01), *quotas]
    return {"study": study, "runs": 3 * paper_count, "rules": rules}


def build_many_forbids():
    """2,000 rules that each forbid one pair."""
    study = fr.Study(*generate_study_tables(2000, 500))
    rules = [Forbid([(user, study.tasks[index % 500])]) for index, user in enumerate(study.users)]
    return {"study": study, "runs": 6000, "rules": rules}


def build_many_quotas():
    """4,000 rules that each allow a user one task of one chart."""
    users = pd.DataFrame({"user": range(1000), "age": np.random.default_rng(0).uniform(18, 80, 1000)})
    study = fr.Study(users, pd.DataFrame({"task": range(24), "chart": list("abcd") * 6}))
    rules = [Quota({"user": user, "chart": chart}, max=1) for user in study.users for chart in "abcd"]
    return {"study": study, "runs": 3000, "rules": rules}


TIMED_PROBLEMS = {
    **{f"costs-and-quotas, budget {limit}": partial(build_tight_budget, limit) for limit in (500, 470, 400)},
    "30 × 53, Custom session limits, runs maximised": build_session_limits,
    "150 × 600, 50 seniors": partial(build_reviewers, 600, 50),
    "150 × 6,000, 50 seniors": partial(build_reviewers, 6000, 50),
    "150 × 6,000, 45 seniors": partial(build_reviewers, 6000, 45),
    "150 × 600, 42 seniors, 600 Quotas": partial(build_reviewers, 600, 42, is_grouped=False),
    "150 × 6,000, 42 seniors": partial(build_reviewers, 6000, 42),
    "2,000 × 500, 2,000 Forbids": build_many_forbids,
    "1,000 × 24, 4,000 Quotas": build_many_quotas,
}

CASES = [
    Case("2,000 problems", partial(benchmark_exactness, 2000), table="Exactness", timeout=1200),
    *(
        Case(name, partial(benchmark_rules, build_arguments), table="Hard cases", target="7 s")
        for name, build_arguments in TIMED_PROBLEMS.items()
    ),
]
