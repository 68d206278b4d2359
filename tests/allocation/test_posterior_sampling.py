"""The matrix-free values of "prediction", against the dense Gaussian process."""

import numpy as np
import pandas as pd
import pytest

import fewruns as fr
from fewruns.allocation.objectives import posterior_sampling
from fewruns.allocation.objectives.effect_space import DesignOperator
from fewruns.allocation.objectives.mixed_features import MixedModelFeatures
from fewruns.allocation.objectives.posterior import PosteriorVariance
from tests.allocation.reference import generate_tables
from tests.allocation.test_criteria import compute_gaussian_process_variances


def generate_study(shape, has_pairs):
    users, tasks = generate_tables(*shape)
    pairs = users[["user"]].merge(tasks[["task"]], how="cross")
    pairs[["p", "q"]] = np.random.default_rng(0).normal(size=(len(pairs), 2))
    return fr.Study(users, tasks, pairs if has_pairs else None)


def build_operator(study, prior, mask):
    objective = PosteriorVariance(MixedModelFeatures.from_study(study, prior))
    return DesignOperator(objective.effect_space, np.flatnonzero(mask))


@pytest.mark.parametrize("shape", [(9, 4), (3, 12)])
@pytest.mark.parametrize("has_pairs", [False, True])
@pytest.mark.parametrize("run_count", [0, 1, 14])
@pytest.mark.parametrize("prior", [fr.Prior(), fr.Prior(task=0, user_slopes=0, products=2)])
def test_compute_kernel_value_matches_gaussian_process(shape, has_pairs, run_count, prior):
    study, mask = generate_study(shape, has_pairs), np.random.default_rng(0).permutation(36) < run_count
    value = posterior_sampling.compute_kernel_value(build_operator(study, prior, mask))
    assert value == pytest.approx(compute_gaussian_process_variances(study, prior, mask).mean(), rel=1e-8)


@pytest.mark.parametrize(("shape", "has_pairs"), [((30, 12), True), ((8, 45), False)])
@pytest.mark.parametrize("prior", [fr.Prior(), fr.Prior(user=30, task=10, user_slopes=5)])
def test_estimate_value_independent_random_numbers_is_unbiased_with_calibrated_error(
    shape, has_pairs, prior, monkeypatch
):
    study, rng = generate_study(shape, has_pairs), np.random.default_rng(0)
    mask = rng.random(study.cell_count) < 0.3
    expected_variances = compute_gaussian_process_variances(study, prior, mask)
    operator, hash_to_signs = build_operator(study, prior, mask), posterior_sampling._hash_to_signs
    estimates, variances = [], []
    for offset in range(0, 40_000_000, 1_000_000):
        monkeypatch.setattr(
            posterior_sampling, "_hash_to_signs", lambda keys, count, n=offset: hash_to_signs(keys + n, count)
        )
        estimates.append(posterior_sampling.estimate_value(operator))
        variances.append(posterior_sampling.estimate_variances(operator))
    values, standard_errors = np.transpose(estimates)
    assert abs(values.mean() - expected_variances.mean()) < 4 * standard_errors.mean() / np.sqrt(40)
    # The SD of 40 values has a relative error of 11%.
    assert values.std(ddof=1) == pytest.approx(standard_errors.mean(), rel=0.4)
    mean_variances = operator.space.features.to_cell_vector(np.mean(variances, axis=0))
    assert np.abs(mean_variances / expected_variances - 1).mean() < 0.05


def test_compute_value_large_study_is_repeatable_and_within_error_of_closed_form():
    # In a union of complete 20 × 20 blocks, the incidence matrix has the singular values 20 and 0.
    size, block_size, prior = 3000, 20, fr.Prior()
    blocks = np.arange(size) // block_size
    design = np.flatnonzero(np.equal.outer(blocks, blocks))
    a, b = block_size + 1 / prior.user, block_size + 1 / prior.task
    contrast_count = size // block_size - 1
    trace = contrast_count * (a + b) / (a * b - block_size**2) + (size - 1 - contrast_count) * (1 / a + 1 / b)
    objective = fr.criteria.Prediction().bind(fr.Study(size, size))
    value, standard_error = objective.compute_value(design), objective.compute_standard_error(design)
    assert abs(value - trace / size - 1 / len(design)) < 4 * standard_error < 0.03 * value
    assert fr.criteria.Prediction().bind(fr.Study(size, size)).compute_value(design) == value


def test_compute_standard_error_small_study_is_zero():
    objective = fr.criteria.Prediction().bind(generate_study((30, 12), has_pairs=False))
    assert objective.compute_standard_error(np.arange(0, 360, 5)) == 0


def test_bind_effect_count_over_limit_raises_input_error():
    tasks = pd.DataFrame(np.random.default_rng(0).normal(size=(110, 105))).add_prefix("x")
    study = fr.Study(200_000, tasks.assign(task=range(110)))
    with pytest.raises(fr.InputError, match="21,200,110 effects, over the limit of 20,000,000"):
        fr.criteria.Prediction().bind(study)


def test_solve_large_block_design_reports_standard_error_and_is_not_optimal():
    plan = fr.Allocation(fr.Study(1800, 1800), 5400).solve()
    assert (plan.status, plan.value_se > 0) == ("feasible", True)
    assert 0 < plan.value - plan.bound < 10 * plan.value_se
    assert "standard error" in str(plan)
