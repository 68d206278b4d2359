from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

import fewruns as fr
from fewruns.experiments import simulation
from fewruns.experiments.designs import DESIGNS
from fewruns.experiments.scenarios import SCENARIOS, draw_covariates


def test_draw_covariates_large_sample_has_autoregressive_covariance():
    rows = draw_covariates(np.random.default_rng(0), 200, 200).reshape(-1, 12)
    lags = np.abs(np.subtract.outer(np.arange(12), np.arange(12)))
    np.testing.assert_allclose(np.cov(rows.T), 0.5**lags, atol=0.03)


@pytest.mark.parametrize("scenario", SCENARIOS[:8])
def test_scenario_responses_without_noise_match_rank_ratio_and_sparsity(scenario):
    covariates = draw_covariates(np.random.default_rng(1))
    responses, linear_term = (
        variant.responses(covariates, np.random.default_rng(2), noise=0)
        for variant in (scenario, type(scenario)(40, scenario.structure, 0, scenario.sparsity))
    )
    assert np.linalg.matrix_rank(responses - linear_term, tol=1e-9) == 2
    assert np.ptp(responses - linear_term) / np.ptp(linear_term) == pytest.approx(scenario.ratio)
    beta = np.linalg.lstsq(covariates.reshape(100, 12), linear_term.ravel())[0]
    assert (np.abs(beta) < 1e-9).sum() == (8 if scenario.sparsity else 0)


def test_simulation_result_all_scenarios_returns_paper_table_shapes():
    methods = [*map("-".join, product("VIG", simulation.VARIANTS)), "V-Sampled", "defaults"]
    rows = [
        vars(scenario) | {"repeat": repeat, "method": method, "seconds": 1.0, "rmse": (2 + repeat) * scale}
        for scenario, repeat, method in product(SCENARIOS, range(3), methods)
        for scale in [{40: 0.25, 60: 1}[scenario.runs] if method == "defaults" else 1]
    ]
    result = simulation.SimulationResult(pd.DataFrame(rows))
    assert result.table_2.shape == (24, 8) and result.table_3.shape == (16, 6)
    assert result.table_2.loc[("Block", 0.5, 0.66, "G"), "SF, S=60"] == "3.000 ± 0.577"
    assert result.to_html().count("<img") == 2
    assert result.ratios.loc["defaults"].tolist() == pytest.approx([0.5, 0, 8])


def test_error_spread_small_pool_reports_every_method(monkeypatch):
    monkeypatch.setattr(simulation, "POOL_SIZE", 50)
    summary = simulation.error_spread(2).tables["Figure 5"]
    assert list(summary.index) == ["SF", "V-Opt", "I-Opt", "G-Opt", "Random"]
    assert (summary["min"] < summary["max"]).all()


def test_case_study_complete_matrix_returns_rmse_for_every_method():
    rng = np.random.default_rng(3)
    study = fr.Study(pd.DataFrame({"user": range(16), "age": rng.normal(size=16)}), 12)
    table = simulation.case_study(study, rng.normal(size=(16, 12)), [100], repeats=1)
    assert list(table.columns[[0, -1]]) == ["V-Opt-SF", "defaults"] and table.shape == (1, 9)
    assert table.astype(float).stack().between(0.7, 1.5).all()


@pytest.mark.parametrize("name", ["I-Opt-SF", "I-Opt"])
def test_paper_i_criterion_is_the_density_weighted_mean_variance(name):
    rng = np.random.default_rng(4)
    covariates, mask = rng.normal(size=(4, 4, 2)), np.indices((4, 4)).sum(axis=0) % 2 == 0
    rows = covariates.reshape(16, 2)
    density = multivariate_normal(rows.mean(axis=0), np.cov(rows.T)).pdf(rows)
    variances = np.diag(rows @ np.linalg.solve(covariates[mask].T @ covariates[mask], rows.T))
    value = DESIGNS[name].build_problem(fr.Study.from_array(covariates), 8).evaluate(mask)
    assert value == pytest.approx(np.average(variances, weights=density))


def test_simulate_method_errors_do_not_depend_on_the_other_methods():
    alone, together = (fr.simulate(1, SCENARIOS[:1], methods=names).scores for names in ([], ["V-SF"]))
    assert list(together["method"]) == ["V-Opt-SF", "V-SF"]
    assert list(alone["rmse"]) == [together["rmse"][0]]


@pytest.mark.parametrize(
    "function", [fr.simulate, simulation.error_spread, partial(fr.generate_ratings, 5, 5, 5)]
)
@pytest.mark.parametrize(
    ("name", "value"), [("seed", -1), ("seed", 0.5), ("noise", -1), ("noise", np.nan), ("noise", "x")]
)
def test_invalid_seed_or_noise_raises_input_error(function, name, value):
    with pytest.raises(fr.InputError, match=f"{name}="):
        function(**{name: value})
