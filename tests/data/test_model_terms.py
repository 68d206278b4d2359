import numpy as np
import pandas as pd
import pytest

from fewruns.data.covariates import encode_covariates
from fewruns.data.model_terms import ModelTerms
from fewruns.errors import InputError

FRAME = pd.DataFrame(
    {"age": np.arange(12.0), "region": ["east", "north", "west"] * 4, "grade level": [1, 1, 2, 3] * 3}
)


def build_terms(formula):
    return ModelTerms.from_covariates(encode_covariates(FRAME, formula))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (None, {"region": "east"}),
        ("age * C(region, contr.treatment('west'))", {"region": "west"}),
        ("region + C(`grade level`)", {"region": "east", "grade level": "1"}),
        ("0 + region", {}),
        ("C(region, contr.sum)", {}),
    ],
)
def test_reference_levels_are_the_levels_without_a_column(formula, expected):
    assert build_terms(formula).reference_levels == expected


def test_term_names_match_without_coding_in_any_factor_order():
    terms = build_terms("age * C(region, contr.treatment('west'))")
    assert terms.get_columns("region").tolist() == [2, 3]
    assert terms.get_columns("region:age").tolist() == [4, 5]
    contrast = terms.parse_contrast({"region[T.north]": 1, "region[T.west]": -1, "age": 2}, "contrast")
    assert contrast.tolist() == [0, 2, 0, 1, 0, 0]


def test_unknown_or_ambiguous_term_raises_with_hint():
    terms = build_terms(None)
    with pytest.raises(InputError, match=r'no term "regoin"\. Did you mean "region"'):
        terms.get_columns("regoin")
    with pytest.raises(InputError, match=r"has 2 columns.*region\[T.north\]"):
        terms.parse_contrast({"region": 1}, "contrast")
    with pytest.raises(InputError, match="not a finite nonzero contrast"):
        terms.parse_contrast({"age": "one"}, "contrast")
