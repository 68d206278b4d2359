"""Prediction: the allocation paper's experiments

Each figure is a mean RMSE on the cells not run, ± its standard error. "defaults" is the
prediction criterion with `MixedModel`, and every other column is a design for `PRIME`. The simulation's
table holds the paper's Tables 2 and 3, with one of the three replicates of SF and of Random;
`fewruns simulate` prints them in the paper's shape.
"""

import fewruns as fr
from fewruns.experiments.simulation import DEFAULT_METHOD, PAPER_METHOD, SAMPLED_METHOD

from .frame import Case

REPORTED_METHODS = [
    DEFAULT_METHOD,
    PAPER_METHOD,
    "I-Opt-SF",
    "G-Opt-SF",
    "V-Opt",
    "I-Opt",
    "G-Opt",
    "V-SF",
    "V-Random",
    SAMPLED_METHOD,
]


def benchmark_simulation():
    result = fr.simulate(workers=2)
    table, ratios = result.table, result.ratios

    def build_row(label, values):
        return {"Scenario": label} | {method: values[method] for method in REPORTED_METHODS}

    def format_with_se(means, standard_errors):
        return means.map("{:.3f}".format) + standard_errors.map(" ± {:.3f}".format)

    scenarios = table.set_index("method").groupby(["runs", "structure", "ratio", "sparsity"], sort=False)
    return [
        *(
            build_row(
                "S = {}, {}, ratio {}, {:.0%} zeros".format(*settings),
                format_with_se(group["rmse"], group["se"]),
            )
            for settings, group in scenarios
        ),
        build_row(f"over {PAPER_METHOD}, geometric mean", format_with_se(ratios["ratio"], ratios["se"])),
        build_row(f"scenarios ahead of {PAPER_METHOD}", ratios["wins"]),
        build_row("CPU seconds to plan", table.groupby("method")["seconds"].mean()),
    ]


CASES = [
    Case(
        "30 repeats",
        benchmark_simulation,
        table="Tables 2 and 3",
        target="defaults ≤ 0.7 of V-Opt-SF",
        timeout=5400,
    ),
]
