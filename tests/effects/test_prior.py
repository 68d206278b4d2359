from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fewruns as fr
from fewruns.data.covariates import encode_covariates
from fewruns.effects.scaling import standardise_covariates
from fewruns.effects.terms import ModelTerm, build_shared_matrix


def compute_gram_matrix(frame):
    matrix = standardise_covariates(encode_covariates(frame, intercept=False))
    return matrix @ matrix.T


@given(
    st.lists(st.sampled_from("abcde"), min_size=2, max_size=20).filter(lambda levels: len(set(levels)) > 1)
)
def test_scaling_categorical_term_matches_full_indicator_coding(levels):
    indicators = pd.get_dummies(pd.Series(levels)).to_numpy(float)
    centred = indicators - indicators.mean(axis=0)
    expected = centred @ centred.T / (centred**2).sum(axis=1).mean()
    np.testing.assert_allclose(compute_gram_matrix(pd.DataFrame({"chart": levels})), expected, atol=1e-12)


def test_scaling_in_any_units_splits_unit_norm_equally_among_terms():
    frame = pd.DataFrame({"age": [20.0, 35, 50, 31], "chart": list("abca"), "constant": 0.1})
    matrix = standardise_covariates(encode_covariates(frame, intercept=False))
    mean_squares = (matrix**2).mean(axis=0)
    np.testing.assert_allclose([mean_squares[0], mean_squares[1:3].sum(), mean_squares[3]], [0.5, 0.5, 0])
    np.testing.assert_allclose(
        compute_gram_matrix(frame.assign(age=frame["age"] * 365 + 7)), matrix @ matrix.T
    )


@pytest.mark.parametrize("variance", [-1, np.nan, np.inf, "large"])
def test_prior_invalid_variance_raises_input_error(variance):
    with pytest.raises(fr.InputError, match="user_slopes="):
        fr.Prior(user_slopes=variance)


def test_prior_fields_are_model_terms_and_noise():
    assert {field.name for field in fields(fr.Prior)} == {*ModelTerm, "noise"}


def test_shared_matrix_has_user_rows_and_task_columns():
    term_values = {"user_covariates": [1, 2], "task_covariates": [3, 4, 5], "products": 6}
    expected = [[9, 3, 4, 5], [1, 6, 6, 6], [2, 6, 6, 6]]
    np.testing.assert_array_equal(build_shared_matrix((3, 4), np.int64(9), term_values), expected)
