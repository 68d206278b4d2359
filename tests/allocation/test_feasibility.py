import itertools

import numpy as np
import pandas as pd
import pytest

import fewruns as fr
from fewruns.allocation.feasibility.feasible_set import build_feasible_set
from fewruns.allocation.rules import compile_rules
from fewruns.rules import Budget, Forbid, PerUser, Quota
from fewruns.status import Deadline
from tests.allocation.budget_problems import classify_outcome


def build_set(study, runs, rules, balance="even", deadline=None):
    restrictions = compile_rules(study, rules, np.zeros(study.cell_count, dtype=bool))
    return build_feasible_set(study, restrictions, 0, runs, balance, deadline)


def build_review_study(user_count, task_count, senior_count):
    users = pd.DataFrame({"user": range(user_count), "senior": np.arange(user_count) < senior_count})
    return fr.Study(users, task_count)


def get_mask(feasible_set):
    return feasible_set.constraints.build_mask(feasible_set.design).reshape(feasible_set.constraints.shape)


def test_quota_per_equals_one_quota_for_each_group(study):
    grouped = build_set(study, 16, [Quota("age > 30", max=1, per=["user", "chart"])]).constraints.side_rows
    users, charts = np.broadcast_arrays(study.column("user"), study.column("chart"))
    assert grouped.groups == list(itertools.product(study.users, ["bar", "line", "pie"]))
    assert set(grouped.rule_names) == {str(Quota("age > 30", max=1, per=["user", "chart"]))}
    for row, (user, chart) in zip(grouped.matrix.toarray(), grouped.groups, strict=True):
        assert (row == ((users == user) & (charts == chart) & (study.column("age") > 30)).ravel()).all()


def test_budget_per_user_with_limit_for_each_group_holds(study):
    cost = np.random.default_rng(0).uniform(10, 30, study.shape)
    ages = study.user_table["age"]
    expected_counts = (np.sort(cost).cumsum(axis=1) <= ages.to_numpy()[:, None]).sum(axis=1)
    for limit in ("age", ages, dict(ages)):
        mask = fr.Allocation(study, rules=[Budget(cost, limit, per="user")]).solve("random").mask
        assert mask.sum(axis=1).tolist() == expected_counts.tolist()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (Quota(max=1, per="chrat"), 'Quota\'s per: .* no column "chrat". Did you mean "chart"'),
        (Quota(max=1, per=[]), r"per=\[\] must be"),
        (Quota(max="age", per="task"), '"age" is missing or varies'),
        (Budget(1, {"pies": 3}, per="chart"), '"pies" is not one of the groups'),
        (Budget(1, "age"), 'limit="age" must be a finite number'),
    ],
)
def test_per_invalid_argument_names_value(study, rule, message):
    with pytest.raises(fr.InputError, match=message):
        fr.Allocation(study, 8, rules=[rule])


def test_per_missing_group_raises():
    study = fr.Study(pd.DataFrame({"user": list("abc"), "site": ["x", None, "y"]}), 2, formula="1")
    with pytest.raises(fr.InputError, match='"site" is missing for user "b"'):
        fr.Allocation(study, 2, rules=[Quota(max=1, per="site")])


def test_amount_columns_lists_cost_column_only():
    rules = Budget("price", 5), Budget("prices.csv", 5), Budget(2, 5), Quota("price > 1", max=5)
    assert [rule.amount_columns for rule in rules] == [("price",), (), (), ()]


def test_badly_scaled_budgets_match_brute_force():
    assert set(map(classify_outcome, [*range(40), 1113])) == {"Feasible", "Infeasible"}


@pytest.mark.parametrize("outlier", [1e9 - 1, 1e12 - 1, 1e18])
def test_budget_with_outlier_cost_holds(outlier):
    cost = np.tile([1.0, 2, 3, 4], (5, 1))
    cost[2, 3] = outlier
    mask = fr.Allocation(fr.Study(5, 4), 11, rules=[Budget(cost, 19)]).solve().mask
    assert cost[mask].sum() <= 19


@pytest.mark.parametrize(
    ("costs", "limit", "expected_runs"),
    [([0.1, 0.2], 0.3, 2), ([0.1, 0.2], 0.3 - 1e-14, 1), ([3.3333334] * 9, 10, 2), ([1 / 3] * 9, 1, 3)],
)
def test_budget_tolerance_covers_only_rounding_error(costs, limit, expected_runs):
    problem = fr.Allocation(fr.Study(1, len(costs)), rules=[Budget([costs], limit)])
    assert len(problem.solve().table) == expected_runs


def test_budget_many_designs_just_over_limit_finds_maximum():
    budget = Budget([[6.666667, 6.666667, 10, 20]], 20)
    assert fr.Allocation(fr.Study(30, 4), rules=[budget]).solve().mask.sum() == 2


@pytest.mark.parametrize("seed", range(5))
def test_widened_balance_has_least_sum_of_squares(seed):
    cost = np.random.default_rng(seed).uniform(1, 2, (3, 4)) * [1, 2, 4, 8]
    limit = np.sort(cost.ravel())[:6].sum() * 1.25

    def compute_imbalance(mask):
        task_counts = mask.sum(axis=0)
        return np.square(mask.sum(axis=1) - 2).sum() + np.square(task_counts - task_counts.clip(1, 2)).sum()

    masks = (np.isin(np.arange(12), cells).reshape(3, 4) for cells in itertools.combinations(range(12), 6))
    expected = min(compute_imbalance(mask) for mask in masks if cost[mask].sum() <= limit)
    assert compute_imbalance(get_mask(build_set(fr.Study(3, 4), 6, [Budget(cost, limit)]))) == expected


def test_widened_balance_note_counts_users_at_each_limit():
    feasible_set = build_set(
        fr.Study(6, 8), 30, [PerUser(max={0: 8}), Forbid("user < 3 and task > user + 1")]
    )
    assert "1 user may have as few as 2 runs, 1 as few as 3, 1 as few as 4;" in feasible_set.notes[0]


@pytest.mark.parametrize(("senior_count", "min_junior_runs"), [(20, 30), (18, 28)])
def test_quota_per_task_large_study_finds_balanced_design(senior_count, min_junior_runs):
    rules = [PerUser(max=35), Quota("senior", min=1, per="task")]
    mask = get_mask(build_set(build_review_study(60, 600, senior_count), 1800, rules))
    assert (mask.sum(axis=0) == 3).all() and mask[:senior_count].any(axis=0).all()
    assert (mask[senior_count:].sum(axis=1).min(), mask.sum(axis=1).max() <= 35) == (min_junior_runs, True)


@pytest.mark.parametrize("is_grouped", [True, False])
@pytest.mark.parametrize(("task_count", "cap"), [(45, 11), (600, 140)])
def test_conflict_among_many_groups_reports_totals(is_grouped, task_count, cap):
    study = build_review_study(20, task_count, 4)
    quotas = [Quota({"senior": True, "task": task}, min=1) for task in study.tasks]
    rules = [PerUser(max=cap), *([Quota("senior", min=1, per="task")] if is_grouped else quotas)]
    with pytest.raises(fr.InfeasibleError) as error:
        build_set(study, 2 * task_count, rules)
    assert f"and {task_count - 3} more needs {task_count}, allows {4 * cap}." in error.value.message
    assert f"PerUser(max={cap})" in error.value.message and len(error.value.message) < 400


def test_conflict_in_some_groups_names_only_those():
    rules = [Quota("senior", min=1, per="task"), Forbid("senior and task >= 25")]
    expected = r"task 25 \(needs 1, allows 0\), task 26 .* and 2 more"
    with pytest.raises(fr.InfeasibleError, match=expected):
        build_set(build_review_study(8, 30, 2), 60, rules)


def test_conflict_among_many_forbids_names_the_relevant_ones():
    rules = [PerUser(min=2), *(Forbid([(user, 0)]) for user in range(300)), Forbid([(77, 1)])]
    with pytest.raises(
        fr.InfeasibleError, match=r"task 0\) and Forbid\(user 77 with task 1\) conflict: user 77 needs"
    ):
        build_set(fr.Study(300, 3), None, rules)


def test_expired_deadline_returns_feasible_design(study):
    cost = np.tile([1.0, 1.5, 2, 3, 5, 8], (8, 1))
    mask = get_mask(build_set(study, 24, [Budget(cost, 50)], deadline=Deadline(0)))
    assert mask.sum() == 24 and cost[mask].sum() <= 50


def test_plan_from_violated_group_names_group(study):
    problem = fr.Allocation(study, 2, balance=None, rules=[Quota(max=1, per=["user", "chart"])])
    with pytest.raises(fr.InfeasibleError, match='the sum of user "u1" with chart "bar" is 2'):
        problem.plan_from([("u1", "t0"), ("u1", "t3")])
