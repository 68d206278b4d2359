"""The default criterion, "prediction": its bound, block designs, and studies too large for an exact value.

"Gain" is over the median random plan under the same rules, and "SE" is the standard error of the value.
"""

from functools import partial

import numpy as np
import pandas as pd

import fewruns as fr

from .allocation_inputs import format_plan_metrics
from .frame import Case, measure_call
from .frame.cases import REPOSITORY_ROOT

CHART_STUDY_DIRECTORY = REPOSITORY_ROOT / "models" / "chart-study"
# Each side is its size, its number of numeric covariates, and the levels of its categorical one.
LARGE_STUDIES = {
    "3,000 × 3,000, three covariates a side": ((3000, 3, 0), (3000, 3, 0), 60_000, "20 s and 2 GB"),
    "2,000 × 20, 300 towns": ((2000, 1, 300), (20, 1, 0), 8000, "5 s"),
    "1,000 × 100, 50 states and 12 topics": ((1000, 1, 50), (100, 1, 12), 10_000, "5 s"),
}
# The number of tasks, the number of users, and the runs per user.
BLOCK_DESIGNS = [(7, 7, 3), (9, 12, 3), (16, 20, 4), (19, 57, 3), (25, 30, 5), (31, 31, 6), (25, 50, 4)]


def generate_side_table(kind, size, numeric_count, level_count, rng):
    table = pd.DataFrame(rng.normal(size=(size, numeric_count))).add_prefix(f"{kind}_x")
    if level_count:
        table[f"{kind}_group"] = [f"level{index}" for index in rng.integers(level_count, size=size)]
    return table.assign(**{kind: [f"{kind}{index}" for index in range(size)]})


def load_chart_study():
    return fr.Study(CHART_STUDY_DIRECTORY / "users.csv", CHART_STUDY_DIRECTORY / "tasks.csv")


def format_metrics(plan):
    return format_plan_metrics(plan) | {"SE": f"{plan.value_se:.2g}", "Gain": f"{plan.gain:.2%}"}


def benchmark_chart_study(run_count):
    return format_metrics(measure_call(lambda: fr.Allocation(load_chart_study(), run_count).solve()))


def benchmark_block_design(task_count, user_count, block_size):
    study = fr.Study(user_count, task_count)
    plan = measure_call(lambda: fr.Allocation(study, user_count * block_size).solve())
    return format_metrics(plan) | {"Status": plan.status}


def benchmark_large_study(user_side, task_side, run_count):
    rng = np.random.default_rng(0)
    tables = generate_side_table("user", *user_side, rng), generate_side_table("task", *task_side, rng)
    plan = measure_call(
        lambda: fr.Allocation(fr.Study(*tables), run_count).solve(),
        warm_up=lambda: fr.Allocation(load_chart_study(), 10).solve(),
    )
    return format_metrics(plan)


CASES = [
    Case("240 runs", partial(benchmark_chart_study, 240), table="The chart study", target="gap ≤ 5% in 3 s"),
    *(
        Case(f"{run_count} runs", partial(benchmark_chart_study, run_count), table="The chart study")
        for run_count in (2, 20, 100, 300)
    ),
    *(
        Case(
            "{} tasks in {} blocks of {}".format(*size),
            partial(benchmark_block_design, *size),
            table="Block designs",
        )
        for size in BLOCK_DESIGNS
    ),
    *(
        Case(
            f"{name}, {runs:,} runs",
            partial(benchmark_large_study, users, tasks, runs),
            table="Large studies",
            target=target,
            timeout=120,
        )
        for name, (users, tasks, runs, target) in LARGE_STUDIES.items()
    ),
]
