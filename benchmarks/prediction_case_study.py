"""Prediction: the allocation paper's case study, and the spread of errors

The paper's case-study data are not public, so its protocol is run on vlat. Figures are RMSEs on the cells
not run. "defaults" is the prediction criterion with `MixedModel`; every other method is a design for `PRIME`.
"""

import numpy as np

import fewruns as fr
from fewruns.experiments.designs import DESIGNS
from fewruns.experiments.scenarios import SCENARIOS, draw_covariates
from fewruns.experiments.simulation import PAPER_METHOD, case_study, compute_holdout_rmse, error_spread

from .frame import Case
from .prediction import load_real_study


def benchmark_higher_noise():
    """Compare the default method with the paper's, reading its N(0, 0.1) as a variance instead of an SD."""
    errors = np.zeros((len(SCENARIOS), 2))
    methods = (DESIGNS["prediction"], fr.MixedModel()), (DESIGNS[PAPER_METHOD], fr.PRIME())
    for seed in range(10):
        rng = np.random.default_rng(seed)
        covariates = draw_covariates(rng)
        study = fr.Study.from_array(covariates)
        masks = {
            run_count: [design.build_plan(study, run_count, seed).mask for design, _ in methods]
            for run_count in (40, 60)
        }
        for scenario_errors, scenario in zip(errors, SCENARIOS, strict=True):
            responses = scenario.responses(covariates, rng, noise=0.1**0.5)
            scenario_errors += [
                compute_holdout_rmse(model, study, responses, mask)
                for (_, model), mask in zip(methods, masks[scenario.runs], strict=True)
            ]
    return {
        f"defaults over {PAPER_METHOD}, geometric mean": np.exp(np.log(errors[:, 0] / errors[:, 1]).mean())
    }


def reproduce_figure_5():
    return error_spread(workers=2).tables["Figure 5"].reset_index().to_dict("records")


def reproduce_table_4():
    return case_study(*load_real_study("vlat"), repeats=10, workers=2).reset_index().to_dict("records")


CASES = [
    Case(
        "variance 0.1, 10 repeats",
        benchmark_higher_noise,
        table="The simulation with noisier responses",
        timeout=1800,
    ),
    Case(
        "S = 40, Block, ratio 0.1, 66% zeros",
        reproduce_figure_5,
        table="Figure 5: RMSE over 500 designs of each kind, one data set",
        timeout=1800,
    ),
    Case("10 repeats", reproduce_table_4, table="Table 4: 14 users × 11 tasks", timeout=3600),
]
