import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fewruns as fr
from fewruns.experiments.scenarios import SCENARIOS, draw_covariates
from fewruns.experiments.simulation import compute_holdout_rmse
from fewruns.recommenders.models.prime import shrinkage


def generate_study(user_count, task_count, seed):
    """Return a study with user, task and pair covariates, responses with replicates, and the model matrix."""
    rng = np.random.default_rng(seed)
    users, tasks = np.indices((user_count, task_count)).reshape(2, -1)
    study = fr.Study(
        pd.DataFrame({"user": range(user_count), "age": rng.normal(40, 10, user_count)}),
        pd.DataFrame({"task": range(task_count), "chart": np.resize(["bar", "pie", "map"], task_count)}),
        pd.DataFrame({"user": users, "task": tasks, "gap": rng.normal(size=user_count * task_count)}),
    )
    blocks = [block.matrix for block in study.covariate_blocks]
    covariates = np.hstack([blocks[0][users], blocks[1][tasks], blocks[2]])
    cells = rng.integers(user_count * task_count, size=user_count * task_count)
    means = np.outer(rng.normal(size=user_count), rng.normal(size=task_count)).ravel() + covariates @ [
        0.1,
        1,
        0,
        2,
    ]
    responses = pd.DataFrame({"user": users, "task": tasks, "response": 100 + means}).iloc[cells]
    return (
        study,
        responses.assign(response=responses["response"] + rng.normal(0, 0.3, len(cells))),
        covariates,
    )


@settings(max_examples=12)
@given(st.integers(3, 7), st.integers(3, 7), st.sampled_from([0.05, 0.7, 20]), st.sampled_from([0, 0.3, 8]))
def test_fit_with_fixed_penalties_matches_cvxpy_optimum(user_count, task_count, nuclear, lasso):
    study, responses, covariates = generate_study(user_count, task_count, seed=user_count * task_count)
    cells = (responses["user"] * task_count + responses["task"]).to_numpy()
    low_rank, beta, intercept = cp.Variable((user_count, task_count)), cp.Variable(4), cp.Variable()
    fit = cp.vec(low_rank, "C") + intercept + covariates @ beta
    objective = cp.sum_squares(responses["response"].to_numpy() - fit[cells]) / 2
    objective += nuclear * cp.normNuc(low_rank) + lasso * covariates.std(axis=0) @ cp.abs(beta)
    optimum = cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)

    model = fr.PRIME(nuclear, lasso).fit(responses, study)
    assert model.objective == pytest.approx(optimum, rel=1e-5)
    # The public attributes must reproduce the optimal value.
    low_rank.value, coefficients = model.low_rank.to_numpy(), model.coefficients
    intercept.value, beta.value = (
        coefficients["Intercept"],
        coefficients[list(study.column_names[1:])].to_numpy(),
    )
    assert objective.value == pytest.approx(optimum, rel=1e-5)
    np.testing.assert_allclose(model.predict()["prediction"], fit.value)
    assert model.rank == np.linalg.matrix_rank(low_rank.value, tol=1e-7)
    assert model.converged and model.history.iloc[-1, :2].max() < 1e-4


def test_fit_on_full_matrix_soft_thresholds_singular_values():
    responses = np.random.default_rng(0).normal(size=(9, 6))
    responses -= responses.mean(axis=0)
    left, singular_values, right = np.linalg.svd(responses, full_matrices=False)
    model = fr.PRIME(nuclear=2).fit(responses)
    np.testing.assert_allclose(model.low_rank, left * np.maximum(singular_values - 2, 0) @ right, atol=1e-3)


@pytest.mark.parametrize("nuclear", [5, 0.5])
def test_fit_with_truncated_svd_matches_full_svd(nuclear, monkeypatch):
    rng = np.random.default_rng(1)
    responses = rng.normal(size=(40, 3)) @ rng.normal(size=(3, 50)) + rng.normal(0, 0.5, (40, 50))
    responses[rng.random((40, 50)) < 0.5] = np.nan
    full = fr.PRIME(nuclear).fit(responses)
    monkeypatch.setattr(shrinkage, "_MAX_FULL_SVD_COLUMNS", 0)
    truncated = fr.PRIME(nuclear).fit(responses)
    assert truncated.objective == pytest.approx(full.objective, rel=1e-6)
    assert truncated.rank == full.rank


def test_cross_validation_rmse_is_near_grid_search_minimum():
    rng = np.random.default_rng(2)
    covariates = draw_covariates(rng, 20, 15)
    trial = (
        fr.Study.from_array(covariates),
        SCENARIOS[3].responses(covariates, rng, 0.5),
        rng.random((20, 15)) < 0.6,
    )
    min_rmse = min(
        compute_holdout_rmse(fr.PRIME(nuclear, lasso), *trial)
        for nuclear in (0.1, 0.5, 2, 8)
        for lasso in (0.1, 3, 30)
    )
    assert compute_holdout_rmse(fr.PRIME(), *trial) < 1.1 * min_rmse


def test_penalties_keep_specified_value_and_reproduce_fit():
    study, responses, _ = generate_study(8, 6, seed=3)
    model = fr.PRIME(lasso=0.5).fit(responses, study)
    assert model.penalties["lasso"] == pytest.approx(0.5)
    assert fr.PRIME(**model.penalties).fit(responses, study).objective == pytest.approx(model.objective)


def test_fit_with_rescaled_responses_returns_rescaled_predictions():
    study, responses, _ = generate_study(8, 6, seed=4)
    scaled = responses.assign(response=responses["response"] * 1e6)
    expected, scaled_predictions = (
        fr.PRIME().fit(table, study).predict()["prediction"] for table in (responses, scaled)
    )
    np.testing.assert_allclose(scaled_predictions / 1e6, expected, atol=1e-6)


def test_extend_with_new_user_predicts_from_covariates():
    study, responses, _ = generate_study(8, 6, seed=5)
    study = fr.Study(study.user_table.reset_index(), study.task_table.reset_index())
    model = fr.PRIME(1, 0.1).fit(responses, study)
    extended_model = model.extend(study.extend(users=pd.DataFrame({"user": ["new"], "age": [50]})))
    prediction = extended_model.predict(pd.DataFrame({"user": ["new"], "task": [1]}))["prediction"].item()
    assert prediction == pytest.approx(model.coefficients[["Intercept", "age", "chart[T.pie]"]] @ [1, 50, 1])


def test_fit_at_iteration_limit_issues_convergence_warning():
    study, responses, _ = generate_study(8, 6, seed=6)
    with pytest.warns(fr.ConvergenceWarning):
        model = fr.PRIME(0.1, 0.1, max_iterations=2).fit(responses, study)
    assert not model.converged and len(model.history) == 2 and "not converged" in repr(model)


def test_negative_penalty_or_oversized_grid_raises_input_error():
    with pytest.raises(fr.InputError, match="nuclear=-1"):
        fr.PRIME(nuclear=-1)
    with pytest.raises(fr.InputError, match="Use MixedModel"):
        fr.PRIME().fit(pd.DataFrame({"user": range(5000), "task": range(5000), "response": 1.0}))
