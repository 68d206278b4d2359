"""Column names, operators, size limits and error messages in formulas."""

import numpy as np
import pandas as pd
import pytest

import fewruns as fr

X, Y = np.array([1.0, 2, 4, 7, 11, 16]), np.array([3.0, 1, 4, 1, 5, 9])
USERS = pd.DataFrame({"user": range(6), "x": X, "y": Y, "group": list("aabbcc")})


def encode_users(formula, **columns):
    return fr.Study(USERS.assign(**columns), 2, formula=formula).user_covariates


@pytest.mark.parametrize(
    ("formula", "columns", "name", "expected"),
    [
        ("I(`a b` - a_b)", {"a b": X, "a_b": Y}, "I(`a b` - a_b)", X - Y),
        ("I(`a-b` * `a+b`)", {"a-b": X, "a+b": Y}, "I(`a-b` * `a+b`)", X * Y),
        ("`a b`:log(`a b`)", {"a b": X}, "a b:log(`a b`)", X * np.log(X)),
        ("center(x)", {"center": Y}, "center(x)", X - X.mean()),
        ("log(log)", {"log": X}, "log(log)", np.log(X)),
        ("I(np.sqrt(np))", {"np": X}, "I(np.sqrt(np))", np.sqrt(X)),
        ("I(lambda + `a~b^c`)", {"lambda": X, "a~b^c": Y}, "I(lambda + `a~b^c`)", X + Y),
        ("sqrt(dose.µg)", {"dose.µg": X}, "sqrt(`dose.µg`)", np.sqrt(X)),
        ("C(class)", {"class": [1, 2] * 3}, "C(class)[T.2]", [0, 1] * 3),
        ("C(`class`)", {"class": [1, 2] * 3}, "C(class)[T.2]", [0, 1] * 3),
        ("I(y + 2 * x^2)", {}, "I(y + 2 * x ** 2)", Y + 2 * X**2),
        ("-1 + x", {}, "x", X),
    ],
)
def test_formula_unusual_names_and_operators_match_direct_computation(formula, columns, name, expected):
    covariates = encode_users(formula, **columns)
    assert covariates.names == (name,)
    assert covariates.matrix[:, 0] == pytest.approx(expected)


def test_formula_caret_on_sum_gives_interactions():
    assert encode_users("(x + y)^2").names == ("x", "y", "x:y")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("C(x, 'z')", r"C\(x, 'z'\).*contr.sum"),
        ("C(group, contr.treatment('z'))", "reference level"),
        ("C(group, levels=['a', 'b'])", "not one of its levels"),
        ("x + x^2", r"write I\(x\*\*2\)"),
        ("(x + y)**x", "interaction order"),
        ("log(group)", "group is categorical"),
        ("bs(x, df=1)", r"bs\(x, df=4\)"),
        ("center(x, y, x)", "Check its arguments"),
        ("x +", "cannot be parsed"),
        ("log(x", "cannot be parsed"),
        ("`no such`", '"no such", which is not a covariate'),
        ("empty", "missing in every row"),
        (["x"], "must be a string"),
    ],
)
def test_formula_invalid_raises_input_error_with_advice(formula, message):
    with pytest.raises(fr.InputError, match=message) as error:
        encode_users(formula, empty=np.nan)
    assert "Error" not in str(error.value)


@pytest.mark.parametrize(
    "template", ["({sum})**5", "({sum})^99", "{product}", "({sum}):({sum}):({sum})", ".**6", "(x + y)**40"]
)
def test_formula_oversized_expansion_raises_input_error(template):
    columns = {f"v{index}": X for index in range(25)}
    formula = template.format(sum=" + ".join(columns), product=" * ".join(columns))
    with pytest.raises(fr.InputError, match="the limit is"):
        encode_users(formula, **columns)


@pytest.mark.parametrize("formula", ["C(x)", "poly(x, 40):bs(x, df=40):cr(x, df=40)"])
def test_formula_oversized_encoding_raises_before_evaluation(formula):
    with pytest.raises(fr.InputError, match="over the limit"):
        fr.Study(pd.DataFrame({"user": range(30_000), "x": range(30_000)}), 2, formula=formula)


def test_extend_unknown_level_of_numeric_category_raises_input_error():
    with pytest.raises(fr.InputError, match="not one of its levels"):
        fr.Study(USERS, 2, formula="C(y)").extend(pd.DataFrame({"user": [9], "y": [2]}))
