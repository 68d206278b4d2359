"""Invariance of plans and rank decisions to the origin and the units of a covariate."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fewruns as fr
from fewruns.allocation.features import orthonormal_features
from fewruns.effects.scaling import standardise_covariates

RNG = np.random.default_rng(5)
USERS = pd.DataFrame({"user": range(14), "x": RNG.permutation(40)[:14] * 1.0, "group": list("ab") * 7})
TASKS = pd.DataFrame({"task": range(5), "z": [0.0, 1, 3, 7, 12]})
COUNTS = RNG.poisson(2.0, (14, 30))
USER_FORMULAS = [
    None,
    "0 + group + x",
    "group * x",
    "x + I(x**2) + I(x**3) + I(x**4)",
    "poly(x, 3, raw=True)",
]
STUDY_FORMULAS = [*USER_FORMULAS, "x * z", "(x + I(x**2)) * z + group"]
ORIGINS = st.integers(-(2 * 10**12), 2 * 10**12)
# A power of two scales without rounding, so the transformed values hold the same information.
UNITS = st.integers(-40, 40).map(lambda exponent: 2.0**exponent)


def build_study(formula, origin=0, unit=1.0):
    users, tasks = USERS.assign(x=(USERS["x"] + origin) * unit), TASKS.assign(z=(TASKS["z"] - origin) / unit)
    return fr.Study(users, tasks, formula=formula)


def build_model_matrix(study):
    user, task, pair = (block.matrix for block in study.covariate_blocks)
    ones = np.ones((study.cell_count, int(study.has_intercept)))
    return np.hstack([ones, np.repeat(user, len(task), axis=0), np.tile(task, (len(user), 1)), pair])


def compute_hat_matrix(study):
    vectors = orthonormal_features(study)[0].vectors(np.arange(study.cell_count))
    return vectors @ vectors.T / study.cell_count


@pytest.mark.parametrize("formula", STUDY_FORMULAS)
@settings(max_examples=4, deadline=None, derandomize=True)
@given(origin=ORIGINS, unit=UNITS)
@example(origin=1_700_000_000, unit=1e-9)
def test_features_any_origin_and_unit_match_projection_of_original_columns(formula, origin, unit):
    original, study = build_study(formula), build_study(formula, origin, unit)
    basis, _ = np.linalg.qr(build_model_matrix(original))
    np.testing.assert_allclose(compute_hat_matrix(study), basis @ basis.T, atol=1e-6)
    for actual, expected in zip(study.covariate_blocks, original.covariate_blocks, strict=True):
        np.testing.assert_allclose(
            standardise_covariates(actual), standardise_covariates(expected), atol=1e-3
        )


@pytest.mark.parametrize("formula", [*STUDY_FORMULAS, "x:z", "0 + x + I(x**2)", "x * z + log(x + 1)"])
def test_loadings_reproduce_model_matrix_and_its_determinant(formula):
    study = build_study(formula)
    (features, loadings), matrix = orthonormal_features(study), build_model_matrix(study)
    np.testing.assert_allclose(features.vectors(np.arange(70)) @ loadings, matrix, atol=1e-7)
    _, conditioned_loadings = orthonormal_features(study, conditioned=True)
    expected = np.prod(np.diag(np.linalg.qr(matrix / np.sqrt(70), mode="r")))
    assert abs(np.linalg.det(conditioned_loadings)) == pytest.approx(abs(expected))


@pytest.mark.parametrize("criterion", ["prediction", "I", "D"])
def test_plan_shifted_polynomial_has_same_value(criterion):
    values = [
        fr.Allocation(build_study("(x + I(x**2)) * z", origin), 14, criterion).solve().value
        for origin in (0, 1_700_000_000)
    ]
    assert values[1] == pytest.approx(values[0], rel=1e-6)


@pytest.mark.parametrize("formula", USER_FORMULAS)
@settings(max_examples=4, deadline=None, derandomize=True)
@given(origin=ORIGINS, unit=UNITS)
def test_label_plan_any_origin_and_unit_has_same_probabilities(formula, origin, unit):
    expected, actual = (
        fr.LabelBudget(fr.Usage(COUNTS, users, formula=formula), 10).solve().probabilities
        for users in (USERS, USERS.assign(x=(USERS["x"] + origin) * unit))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_estimate_timestamp_covariate_matches_closed_form():
    origin, labels = 1.7e12, np.arange(30) % 2
    usage = fr.Usage(COUNTS, USERS.assign(x=USERS["x"] + origin), formula="x")
    result = fr.estimate(usage, fr.LabelBudget(usage, 30).solve().draw(), labels)
    slope, intercept = np.polyfit(USERS["x"], COUNTS @ labels / COUNTS.sum(axis=1), 1)
    assert result.coefficients["estimate"].tolist() == pytest.approx(
        [intercept - slope * origin, slope], 1e-9
    )


def test_from_matrix_precomputed_powers_of_years_have_full_rank():
    assert len(fr.Usage.from_matrix(COUNTS, np.vander(USERS["x"] + 1985, 5)).terms) == 5


@pytest.mark.parametrize("origin", [0, 1.7e9])
def test_collinear_columns_with_rounding_error_are_detected(origin):
    users = USERS.assign(copy=USERS["x"] * 0.1 + origin)
    assert orthonormal_features(fr.Study(users, 3))[0].dimension == 3
    with pytest.raises(fr.InputError, match=r'collinear.*"x", "copy"'):
        fr.Usage(COUNTS, users)


def test_usage_identifier_columns_are_left_out_with_note():
    usage = fr.Usage(COUNTS, USERS.assign(contact=[f"c{row}" for row in range(14)]).rename_axis("position"))
    assert list(usage.terms) == ["Intercept", "x", "group[T.b]"]
    assert "position" in usage.notes[0]
    assert "contact" in usage.notes[1]
