"""Columns that are left out of the covariates."""

import numpy as np
import pandas as pd
import pytest

import fewruns as fr

USERS = pd.DataFrame({"user": range(100, 130), "age": np.arange(30) * 7 % 41 + 20})
TASKS = pd.DataFrame({"task": list("abcd"), "size": [1.0, 4.0, 2.0, 8.0], "fee": [3.0, np.nan, 1.0, 2.0]})
HANDLES = [f"h{index}" for index in range(30)]


def assert_same_encoding(actual, expected):
    assert actual.column_names == expected.column_names
    for actual_block, expected_block in zip(actual.covariate_blocks, expected.covariate_blocks, strict=True):
        np.testing.assert_array_equal(actual_block.matrix, expected_block.matrix)


@pytest.mark.parametrize("formula", [None, "."])
def test_exclude_covariates_equals_study_without_column(formula):
    study = fr.Study(USERS, TASKS, formula=formula).exclude_covariates(["Fee"])
    assert_same_encoding(study, fr.Study(USERS, TASKS.drop(columns="fee"), formula=formula))
    np.testing.assert_array_equal(study.column("fee"), [TASKS["fee"]])
    assert len(study.notes) == 1
    assert "(used as a cost or score): fee." in study.notes[0]


def test_exclude_covariates_no_affected_covariate_returns_same_object():
    study, named = fr.Study(USERS, TASKS), fr.Study(USERS, TASKS, formula="age + fee")
    assert study.exclude_covariates(["user", "other"]) is study
    assert named.exclude_covariates(["fee", "size"]) is named
    assert "fee" in fr.Study(USERS, TASKS, formula=". + fee").exclude_covariates(["fee"]).column_names


def test_exclude_covariates_after_subset_keeps_original_means():
    study = fr.Study(USERS, TASKS).subset(tasks=["b", "c"]).exclude_covariates(["size"])
    assert study.task_covariates.matrix.tolist() == [[2.0], [1.0]]


@pytest.mark.parametrize(
    "columns",
    [
        {"handle": HANDLES},
        {"handle": [*HANDLES[:28], "h0", None]},
        {"handle": pd.Categorical(HANDLES)},
        {"feedback": [*HANDLES[:4], *[None] * 26]},
        {"First name": HANDLES[:20] + HANDLES[:10]},
        {"record_id": range(30)},
        {"phone": [*map(str, range(5550100, 5550129)), "555-0199 x2"]},
        {"StartDate": "13/01/2031", "Status": ["a", "b"] * 15, "Duration (in seconds)": range(30)},
    ],
)
def test_study_non_covariate_columns_are_left_out_with_note(columns, tmp_path):
    USERS.assign(**columns).to_csv(tmp_path / "users.csv", index=False)
    for users in (USERS.assign(**columns), tmp_path / "users.csv"):
        study = fr.Study(users, 3)
        assert study.column_names == ("Intercept", "age")
        for name in columns:
            assert name in study.notes[0]
            assert study.column(name).shape == (30, 1)


def test_study_generic_metadata_names_alone_are_covariates():
    users = USERS.assign(status=["a", "b"] * 15, timestamp=range(30), comments=range(30), site_id=[1, 2] * 15)
    assert fr.Study(users, 3).terms == ("Intercept", "age", "status", "timestamp", "comments", "site_id")


def test_study_small_table_keeps_categories_and_omits_identifiers():
    tasks = pd.DataFrame({"task": range(4), "chart": ["bar", "pie", "line", "map"], "title": list("wxyz")})
    study = fr.Study(5, tasks.assign(owner=[f"{name}@example.org" for name in "abcd"]))
    assert set(study.terms) == {"Intercept", "chart"}


def test_study_named_index_is_left_out_unless_it_holds_ids():
    assert fr.Study(USERS.rename_axis("position"), 3).column_names == ("Intercept", "age")
    assert fr.Study(USERS.set_index(["user", "age"]), 3).column_names == ("Intercept", "age")


def test_study_formula_that_names_excluded_column_includes_it():
    study = fr.Study(USERS.assign(handle=HANDLES), 3, formula="handle")
    assert (len(study.column_names), study.notes) == (30, ())


def test_study_excluded_column_in_two_tables_is_usable_in_rules():
    study = fr.Study(USERS.assign(name=HANDLES), TASKS.assign(name=list("wxyz")))
    assert "user_name, task_name" in study.notes[0]
    plan = fr.Allocation(study, 60, rules=[fr.rules.Forbid("task_name == 'x'")], balance=None).solve()
    assert "b" not in set(plan.table["task"])


def test_extend_keeps_original_covariate_selection():
    study = fr.Study(USERS.assign(handle=HANDLES, group=["a", "b"] * 15), 3)
    new_users = pd.DataFrame({"user": [1, 2], "age": [30, 40], "group": ["b", "a"]})
    for users in (new_users, new_users.assign(handle=["new", "new"])):
        assert study.extend(users).user_covariates.matrix[-2:].tolist() == [[30, 1], [40, 0]]
    with pytest.raises(fr.InputError, match='no column "age"'):
        study.extend(new_users.drop(columns="age"))


@pytest.mark.parametrize("shape", [(10**9, 10), (10, 10**30), (range(10**12), 2), (4 * 10**7, 4 * 10**7)])
def test_study_oversized_counts_raise_before_allocation(shape):
    with pytest.raises(fr.InputError, match="over the limit"):
        fr.Study(*shape)


@pytest.mark.parametrize("model", [fr.MixedModel(), fr.PRIME()], ids=["mixed", "prime"])
def test_extend_saved_model_fitted_to_left_out_column_restores_it(model, tmp_path):
    users = USERS.assign(handle=HANDLES)
    named, default = fr.Study(users, TASKS, formula="age + handle + size + fee"), fr.Study(users, TASKS)
    model.fit(np.random.default_rng(0).normal(size=named.shape), named).save(tmp_path / "model.npz")
    new_tasks = pd.DataFrame({"task": ["e"], "size": [3.0], "fee": [None]})
    actual = fr.Recommender.load(tmp_path / "model.npz").extend(default.extend(tasks=new_tasks))
    pd.testing.assert_frame_equal(actual.predict(), model.extend(named.extend(tasks=new_tasks)).predict())
