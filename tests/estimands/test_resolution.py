import numpy as np
import pandas as pd
import pytest

import fewruns as fr
from fewruns.estimands import Contrasts, Means, Slopes, TopK, parse_estimand
from fewruns.estimands.resolution import resolve_estimand

RNG = np.random.default_rng(0)
USERS = pd.DataFrame({"user": list("fedcba"), "age": [22, 35, 51, 58, 64, 70], "group": list("yxyxyy")})
TASKS = pd.DataFrame(
    {
        "task": range(9),
        "chart": ["pie", "bar", "line"] * 3,
        "size": RNG.normal(size=9),
        "ink": RNG.normal(size=9),
    }
)
STUDY = fr.Study(USERS, TASKS)
VALUES = RNG.normal(size=STUDY.shape)
CELLS = USERS.merge(TASKS, how="cross").assign(value=VALUES.ravel())


def evaluate_estimand(estimand, study=STUDY):
    functionals = resolve_estimand(estimand, study)
    return functionals.labels.assign(value=functionals.evaluate_rows(VALUES))


def test_means_equal_grouped_averages():
    expected = CELLS.query("age > 30").groupby(["group", "chart"], as_index=False)["value"].mean()
    pd.testing.assert_frame_equal(evaluate_estimand(Means(["group", "chart"], where="age > 30")), expected)
    assert evaluate_estimand(Means([]))["value"].tolist() == pytest.approx([VALUES.mean()])


def test_ids_and_categories_keep_their_order():
    tasks = TASKS.astype({"chart": pd.CategoricalDtype(["line", "pie", "bar"])})
    assert evaluate_estimand(Means("chart"), fr.Study(USERS, tasks))["chart"].tolist() == [
        "line",
        "pie",
        "bar",
    ]
    assert evaluate_estimand(Means("user"))["user"].tolist() == list("fedcba")


@pytest.mark.parametrize(("against", "row_count"), [(None, 6), ("line", 4)])
def test_contrasts_are_first_minus_second(against, row_count):
    means = CELLS.groupby(["group", "chart"])["value"].mean()
    table = evaluate_estimand(Contrasts("chart", against=against, within="group"))
    assert list(table) == ["group", "first", "second", "value"]
    assert len(table) == row_count
    assert against is None or set(table["second"]) == {against}
    for group, first, second, value in table.itertuples(index=False):
        assert value == pytest.approx(means[group, first] - means[group, second])


def test_contrasts_of_several_columns_are_labelled_by_tuples():
    table = evaluate_estimand(Contrasts(["group", "chart"], against=["x", "bar"]))
    assert table["second"].tolist() == [("x", "bar")] * 5


def test_slopes_equal_regression_coefficients():
    indicators = pd.get_dummies(CELLS["chart"]).to_numpy(float)
    design = np.column_stack([indicators * CELLS[["size"]].to_numpy(), indicators, CELLS[["ink", "age"]]])
    expected = np.linalg.lstsq(design, CELLS["value"])[0][:3]
    assert evaluate_estimand(Slopes("size", by="chart"))["value"].tolist() == pytest.approx(expected)
    interaction = evaluate_estimand(Contrasts(Slopes("size", by="chart"), against="bar"))
    assert interaction["value"].tolist() == pytest.approx(expected[1:] - expected[0])
    unadjusted = np.polyfit(CELLS["size"], CELLS["value"], 1)[0]
    assert evaluate_estimand(Slopes("size", adjust=False))["value"].item() == pytest.approx(unadjusted)


def test_slope_is_not_adjusted_for_collinear_terms():
    study = fr.Study(USERS, TASKS.assign(size=[1.0, 2.0, 4.0] * 3), formula="chart")
    assert "not adjusted for chart" in resolve_estimand(Slopes("size"), study).notes[0]


def test_cells_with_missing_level_are_left_out_with_note():
    study = fr.Study(USERS.assign(group=["x", "y", None, "x", "y", "y"]), TASKS)
    assert evaluate_estimand(Means("group"), study)["value"][0] == pytest.approx(VALUES[[0, 3]].mean())
    assert resolve_estimand(Means("group"), study).notes == (
        '9 cells in which "group" is missing are left out.',
    )


@pytest.mark.parametrize(
    ("estimand", "expected"),
    [
        (Means("chart"), "users"),
        (Means("task", generalise_to="both"), "users"),
        (Means("user"), "none"),
        (Contrasts("chart", within="user"), "none"),
        (TopK("user", generalise_to="both"), "tasks"),
        (Contrasts(Slopes("size", by="group", generalise_to="both")), "both"),
        (Slopes("size", generalise_to="none"), "none"),
    ],
)
def test_generalisation_defaults_and_text_form(estimand, expected):
    assert resolve_estimand(estimand, STUDY).generalise_to == expected
    assert parse_estimand(str(estimand)) == estimand


def test_text_form_needs_no_quotes():
    expected = TopK(["group", "chart"], 2, True, where="age > 30")
    assert parse_estimand("topk([group, chart], 2, lowest=true, where=age > 30)") == expected


def test_estimand_does_not_share_its_arguments():
    by, where = ["chart"], {"group": ["x"]}
    estimand = Means(by, where)
    by.append("user")
    where["group"].append("y")
    assert {estimand} == {Means(["chart"], {"group": ["x"]})}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Means(chrt)", 'no column "chrt". Did you mean "chart"'),
        ("Means(chart, where='age > 99')", "matches no cell"),
        ("Means(chart, where=[])", "selects no cell"),
        ("Means(chart, where={chart: bar})", "single level"),
        ("Contrasts(chart, where={chart: bar})", "single level"),
        ("Contrasts(chart, within=task)", "single level in each level of task"),
        ("Contrasts(chart, against=bars)", 'Did you mean "bar"'),
        ("Contrasts(Slopes(size))", "no groups to compare"),
        ("Slopes(chart)", "not numeric"),
        ("Slopes(size, by=task)", "single value in each group"),
        ("TopK(chart, k=3)", "at most 2"),
        ("TopK(chart, k=0)", "k=0 must be an integer"),
        ("Means(chart, generalise_to=user)", 'Did you mean "users"'),
        ("Means(chart, generalize_to=users)", 'Did you mean "generalise_to"'),
        ("Means(3)", "by=3 must be"),
        ("Mean(chart)", 'Did you mean "Means"'),
        ("Means(chart", "cannot be parsed"),
        ("Means(open('x'))", 'estimand="open" must be one of'),
        ("chart", "must be Means, Contrasts, Slopes or TopK"),
    ],
)
def test_invalid_estimand_raises(text, message):
    with pytest.raises(fr.InputError, match=message):
        resolve_estimand(text, STUDY)
