"""Arguments that a model cannot use are reported."""

import numpy as np
import pandas as pd
import pytest

import fewruns as fr
from fewruns.errors import FewrunsWarning

RATINGS = fr.generate_ratings(users=20, items=12, count=120)
USERS = pd.DataFrame({"user": range(20), "age": np.arange(20) + 30})


@pytest.mark.parametrize(
    "model",
    [fr.EASE(), fr.MostPopular(), fr.UserCF(), fr.SlopeOne(), fr.Blend([fr.EASE()], [1])],
    ids=lambda model: model.label,
)
def test_fit_unused_covariates_warns_and_saves_note(model, tmp_path, recwarn):
    model.fit(RATINGS, fr.Study(USERS, 12, formula="1"))
    assert not recwarn
    with pytest.warns(FewrunsWarning, match=r"does not use the study's covariates \(age\)"):
        model.fit(RATINGS, fr.Study(USERS, 12)).save(tmp_path / "model.npz")
    assert "covariates (age)" in fr.Recommender.load(tmp_path / "model.npz").report().notes[0]


def test_blend_of_covariate_models_extends_without_warning(recwarn):
    study = fr.Study(USERS, 12)
    extended = study.extend(pd.DataFrame({"user": [20], "age": [41]}))
    blend, single = fr.Blend([fr.PRIME(2, 0)], [1]).fit(RATINGS, study), fr.PRIME(2, 0).fit(RATINGS, study)
    pd.testing.assert_frame_equal(blend.extend(extended).predict(), single.extend(extended).predict())
    assert not recwarn


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("exclude", ["i1", "i2"]),
        ("exclude", pd.DataFrame({"item": [98, 99]})),
        ("exclude", pd.DataFrame({"user": ["u1"], "item": [1]})),
        ("candidates", pd.DataFrame({"user": ["u1"], "item": [1]})),
        ("users", pd.DataFrame({"user": ["u1", "u2"]})),
    ],
)
def test_recommend_only_unknown_ids_raises_input_error(name, value):
    with pytest.raises(fr.InputError, match=f"{name} has only unknown ids"):
        fr.MostPopular().fit(RATINGS).recommend(**{name: value})


def test_recommend_listed_new_user_applies_exclusions_to_baseline():
    exclude = pd.DataFrame({"user": "new", "item": range(11)})
    assert fr.MostPopular().fit(RATINGS).recommend(users=["new"], exclude=exclude)["item"].tolist() == [11]


def test_recommend_empty_result_warns_with_cause():
    with pytest.warns(FewrunsWarning, match="each user has a response to every available item"):
        assert fr.MostPopular().fit(np.eye(3)).recommend().empty


def test_svdpp_step_with_alternating_least_squares_raises_input_error():
    with pytest.raises(fr.InputError, match="step=2 has no effect"):
        fr.SVDpp(missing=fr.missing.Weighted(), step=2).fit(RATINGS)
