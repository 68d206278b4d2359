import numpy as np
import pandas as pd
import pytest

import fewruns as fr
from fewruns.data.selection import resolve_cell_mask, resolve_done_mask
from fewruns.rules import Custom, Forbid, PerUser, Quota

USERS = pd.DataFrame(
    {
        "user": list("abcdef"),
        "age": [22, 35, 51, 58, 64, 70],
        "years of work": [1.0, 9.5, 30.0, 2.0, 41.0, 12.0],
        "senior": [False, False, True, False, True, True],
        "joined": pd.date_range("2024-01-01", periods=6, freq="MS"),
    }
)
TASKS = pd.DataFrame(
    {"task": [1, 2, 3, 4], "points": [12, 24, 48, 21], "chart": ["a&b", "pie", "bar", "pie"]}
)
CELLS = USERS.merge(TASKS, how="cross")
STUDY = fr.Study(USERS, TASKS, formula="age")


@pytest.fixture(scope="module")
def bid_study():
    """A study whose pair table lists three of the 24 cells."""
    bids = pd.DataFrame({"user": list("aab"), "task": [1, 2, 1], "bid": [0.9, 0.2, 0.7], "team": list("xyx")})
    return fr.Study(USERS, TASKS, bids, formula="age")


@pytest.mark.parametrize(
    "condition",
    [
        "age > 50 & points > 20",
        "age < 30 | age > 60 & chart == 'pie'",
        "~(age > 50) & ~senior | chart == 'a&b'",
        "not age > 50 and points != 13",
        "`years of work` / (age - 18) > 0.5",
        "age + 2 * points >= 10**2 and -points % 5 == 1",
        "abs(age - points) < 12",
        "30 < age <= 58 and chart not in ['pie']",
        "chart == ['bar', 'pie'] and task != 2",
        "'pie' == chart and senior == True",
        "age.between(35, 58) & points.isin([12, 13])",
        "joined >= '2024-03-01' and age.notna()",
        "age > points",
    ],
)
def test_condition_matches_pandas_query(condition):
    expected = CELLS.index.isin(CELLS.query(condition, engine="python").index)
    assert resolve_cell_mask(STUDY, condition, "where").tolist() == expected.tolist()


@pytest.mark.parametrize(
    "condition",
    ["age", "age.sum() > 3", "(lambda: 1)()", "age > @limit", "age is None", "chart > 3", "'a' * 9"],
)
def test_condition_unsupported_syntax_raises(condition):
    with pytest.raises(fr.InputError, match="is not a condition"):
        resolve_cell_mask(STUDY, condition, "where")


@pytest.mark.parametrize("where", ["age > 500", "age > 60 and age < 30", {"user": "a", "senior": True}])
def test_condition_without_match_raises(where):
    with pytest.raises(fr.InputError, match=r"Forbid's pairs=.* matches no cell"):
        fr.Allocation(STUDY, 6, rules=[Forbid(where)])


@pytest.mark.parametrize(
    "where", ["bid < 0.65", "not bid >= 0.65", "bid * 2 != 1", "team != 'x'", {"team": "y"}]
)
def test_condition_on_missing_value_raises(bid_study, where):
    with pytest.raises(fr.InputError, match=r'21 available cells.*"(bid|team)" is missing.*isna\(\)'):
        fr.Allocation(bid_study, 2, rules=[Forbid(where)])


@pytest.mark.parametrize(
    ("condition", "expected_count"),
    [
        ("bid.isna() or bid < 0.65", 22),
        ("bid.fillna(0) < 0.65", 22),
        ("bid.notna() and bid < 0.65", 1),
        ("user == 'a' and task < 3 and bid > 0.5", 1),
    ],
)
def test_condition_independent_of_missing_values_selects_cells(bid_study, condition, expected_count):
    assert resolve_cell_mask(bid_study, condition, "where").sum() == expected_count


def test_condition_missing_value_in_unavailable_cell_is_ignored(bid_study):
    study = bid_study.restrict_availability(~np.isnan(bid_study.column("bid")))
    assert np.flatnonzero(resolve_cell_mask(study, "bid < 0.65", "where")).tolist() == [1]


@pytest.mark.parametrize(
    "where", ["expert", "expert == True", "not ~expert", "expert == 'yes'", {"expert": True}]
)
def test_condition_yes_no_column_is_boolean(where):
    study = fr.Study(pd.DataFrame({"user": list("abc"), "expert": ["yes", "no", "yes"]}), 1)
    assert resolve_cell_mask(study, where, "where").tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (Forbid(pd.Series({"a": True, "b": None})), 'is missing for "b"'),
        (PerUser(max={}), "has no limit"),
        (Custom(lambda z: []), "returned no constraint"),
        (Custom(lambda z: np.nan * z["a", 1] <= 1), "missing or infinite coefficient"),
        (Quota("aeg > 3", max=1), 'Quota\'s where: .* no column "aeg"'),
    ],
)
def test_rule_without_effect_raises(rule, message):
    with pytest.raises(fr.InputError, match=message):
        fr.Allocation(STUDY, 6, rules=[rule])


def test_forbid_empty_list_adds_note():
    assert "Forbid selects no cell." in fr.Allocation(STUDY, 6, rules=[Forbid([])]).solve("random").notes


def test_done_plan_with_empty_response_column_counts_every_row():
    plan = pd.DataFrame({"user": ["a", "b"], "task": [1, 2], "order": [1, 1], "response": np.nan})
    assert np.flatnonzero(resolve_done_mask(STUDY, plan)).tolist() == [0, 5]
    assert np.flatnonzero(resolve_cell_mask(STUDY, plan, "design")).tolist() == [0, 5]
    assert np.flatnonzero(resolve_done_mask(STUDY, plan.assign(response=[np.nan, 0]))).tolist() == [5]
