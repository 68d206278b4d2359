"""UserCount and TaskCount, against enumeration of every design."""

import itertools

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest

import fewruns as fr
from fewruns.rules import Budget, Forbid, PerUser, TaskCount, UserCount
from fewruns.solving import solve_model

SHAPE = (5, 3)
IS_SENIOR = np.array([1, 1, 0, 0, 0], dtype=bool)


def enumerate_masks(run_count):
    cells = np.array(list(itertools.combinations(range(np.prod(SHAPE)), run_count)))
    masks = np.zeros((len(cells), np.prod(SHAPE)), dtype=bool)
    np.put_along_axis(masks, cells, True, axis=1)
    return masks.reshape(-1, *SHAPE)


def is_balanced(counts, balance, is_selective):
    """Whether each row of run counts is balanced among the participants, or among all."""
    is_counted = counts > 0 if is_selective else np.ones_like(counts, dtype=bool)
    mean = counts.sum(axis=1, keepdims=True) / is_counted.sum(axis=1, keepdims=True)
    lower = np.floor(mean) if balance else 0
    upper = np.ceil(mean) if balance == "even" else np.inf
    return (~is_counted | ((lower <= counts) & (counts <= upper))).all(axis=1)


def generate_case(seed):
    """Return the covariates, the arguments of Allocation, and every feasible mask."""
    rng = np.random.default_rng(seed)
    X, cost = rng.normal(size=(*SHAPE, 2)), rng.integers(1, 5, SHAPE)
    run_count, balance = int(rng.integers(4, 7)), ["even", "floor", None][seed % 3]
    masks = enumerate_masks(run_count)
    by_user, by_task = masks.sum(axis=2), masks.sum(axis=1)
    minimum, maximum = sorted(rng.integers(3, 5, 2).tolist())
    rules = [UserCount(minimum if seed % 2 else None, maximum)]
    user_counts = (by_user > 0).sum(axis=1)
    is_feasible = (minimum * (seed % 2) <= user_counts) & (user_counts <= maximum)
    if rng.random() < 0.5:
        rules.append(UserCount(max=1, where=IS_SENIOR[:, None]))
        is_feasible &= (by_user[:, IS_SENIOR] > 0).sum(axis=1) <= 1
    if rng.random() < 0.5:
        rules.append(Budget(cost, 2.5 * run_count))
        is_feasible &= (masks * cost).sum(axis=(1, 2)) <= 2.5 * run_count
    if has_task_count := rng.random() < 0.4:
        rules.append(TaskCount(max=2))
        is_feasible &= (by_task > 0).sum(axis=1) <= 2
    is_feasible &= is_balanced(by_user, balance, True) & is_balanced(by_task, balance, has_task_count)
    return X, {"runs": run_count, "balance": balance, "rules": rules}, masks[is_feasible]


def compute_i_values(X, masks):
    information = np.einsum("kut,utp,utq->kpq", masks, X, X)
    moment = np.einsum("utp,utq->pq", X, X) / np.prod(SHAPE)
    return np.einsum("pq,kqp->k", moment, np.linalg.inv(information))


def is_among(mask, masks):
    return (masks == mask).all(axis=(1, 2)).any()


@pytest.mark.parametrize("seed", range(9))
def test_participants_exact_method_matches_enumeration(seed):
    X, arguments, masks = generate_case(seed)
    optimum = compute_i_values(X, masks).min()
    problem = fr.Allocation(fr.Study.from_array(X), criterion="I", **arguments)
    plan = problem.solve("exact")
    assert is_among(plan.mask, masks)
    assert plan.status == "optimal"
    assert plan.value == pytest.approx(optimum, rel=1e-6)
    stopped_plan = problem.solve(time_limit=0)
    assert is_among(stopped_plan.mask, masks)
    assert (stopped_plan.bound or 0) <= optimum * (1 + 1e-9)


@pytest.mark.parametrize("method", ["auto", "pool", "sample", "random"])
def test_participants_every_method_returns_feasible_plan_and_valid_bound(method):
    X, arguments, masks = generate_case(1)
    draws = 20 if method in ("pool", "sample") else None
    plan = fr.Allocation(fr.Study.from_array(X), criterion="I", **arguments).solve(method, draws=draws)
    assert is_among(plan.mask, masks)
    assert (plan.bound or 0) <= compute_i_values(X, masks).min() * (1 + 1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_participants_total_score_and_exported_models_match_enumeration(seed):
    X, arguments, masks = generate_case(seed)
    optimum = (masks * X[..., 0]).sum(axis=(1, 2)).max()
    problem = fr.Allocation(fr.Study(*SHAPE), criterion=fr.criteria.TotalScore(X[..., 0]), **arguments)
    plan = problem.solve()
    assert (plan.status, plan.value) == ("optimal", pytest.approx(optimum))

    milp = problem.to_pyomo()
    assert solve_model(milp).objective == pytest.approx(optimum)
    selected = [round(milp.user_selected[user].value) for user in range(SHAPE[0])]
    assert selected == problem.plan_from(milp).mask.any(axis=1).tolist()
    conic = problem.to_cvxpy(integer=True)
    assert conic.solve(solver=cp.SCIPY) == pytest.approx(optimum)
    assert conic.var_dict["user_selected"].value.round().tolist() == selected


def test_participants_previous_plan_removes_fewest_assignments():
    X, arguments, masks = generate_case(3)
    previous = np.random.default_rng(0).random(SHAPE) < 0.4
    plan = fr.Allocation(fr.Study.from_array(X), criterion="I", previous_plan=previous, **arguments).solve()
    assert is_among(plan.mask, masks)
    assert (plan.changes["change"] == "removed").sum() == (previous & ~masks).sum(axis=(1, 2)).min()


def test_participants_per_user_minimum_applies_only_to_them():
    rules = [UserCount(min=2), PerUser(min=3), Forbid([(0, 0), (0, 1)])]
    plan = fr.Allocation(fr.Study(6, 4), 7, rules=rules).solve()
    assert sorted(plan.mask.sum(axis=1)) == [0, 0, 0, 0, 3, 4]
    assert not plan.mask[0].any()


def test_participants_without_runs_plans_maximum_and_counts_done_users():
    rules = [UserCount(max=3), PerUser(max=2)]
    problem = fr.Allocation(fr.Study(6, 4), rules=rules, done=[(5, 0)])
    plan = problem.solve()
    assert problem.runs == len(plan.table) == 5
    assert plan.mask[5].sum() == 2
    row = plan.constraints.set_index("rule").loc[str(rules[0])]
    assert (row["activity"], row["upper"], row["slack"]) == (3, 3, 0)


def test_participants_large_pool_selects_extreme_covariates():
    """For a straight line, the I-optimal participants are the users at both ends."""
    users = pd.DataFrame({"user": range(200), "x": np.linspace(-1, 1, 200)})
    plan = fr.Allocation(fr.Study(users, 4), 40, "I", rules=[UserCount(10, 10)]).solve()
    assert set(plan.table["user"]) == {*range(5), *range(195, 200)}


def test_participants_unattainable_balance_is_widened_with_note():
    rules = [UserCount(2, 2), Forbid([(user, task) for user in (1, 2) for task in range(4)])]
    plan = fr.Allocation(fr.Study(3, 6), 8, rules=rules).solve()
    assert plan.mask.sum(axis=1)[0] == 6
    assert any("widened" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ([UserCount()], fr.InputError, "has no limit"),
        ([UserCount(3, 2)], fr.InputError, "max=2 must be an integer of at least 3"),
        ([UserCount(max=2, where={"task": 0})], fr.InputError, "only some of a user's cells"),
        ([UserCount(min=9)], fr.InfeasibleError, "needs 9 users, and 5 can take part"),
        ([UserCount(max=1)], fr.InfeasibleError, "allows 3 runs, and 6 are needed"),
        ([UserCount(min=4), PerUser(min=2)], fr.InfeasibleError, "needs 8 runs, and 6 are allowed"),
    ],
)
def test_participants_invalid_rule_raises_with_cause(rules, error, message):
    with pytest.raises(error, match=message):
        fr.Allocation(fr.Study(*SHAPE), 6, rules=rules).solve()


def test_participants_plan_from_design_with_too_many_users_raises():
    problem = fr.Allocation(fr.Study(*SHAPE), 3, rules=[UserCount(max=2)])
    with pytest.raises(fr.InfeasibleError, match=r"UserCount\(max=2\): its count is 3"):
        problem.plan_from([(0, 0), (1, 1), (2, 2)])


@pytest.mark.parametrize(("seed", "is_linear"), [(0, False), (1, False), (5, False), (2, True), (4, True)])
def test_participants_secondary_matches_enumeration(seed, is_linear):
    X, arguments, masks = generate_case(seed)
    score, cost = np.random.default_rng(seed).random((2, *SHAPE))
    criterion = fr.criteria.TotalCost(cost) if is_linear else "I"
    values = (masks * cost).sum(axis=(1, 2)) if is_linear else compute_i_values(X, masks)
    optimum = (masks * score).sum(axis=(1, 2))[values <= 1.4 * values.min()].max()
    secondary = fr.criteria.TotalScore(score)
    problem = fr.Allocation(
        fr.Study.from_array(X), criterion=criterion, secondary=secondary, tolerance=0.4, **arguments
    )
    plan = problem.solve("exact")
    assert is_among(plan.mask, masks)
    assert plan.secondary_value == pytest.approx(optimum)


def test_participants_secondary_cost_selects_cheapest_of_equivalent_users():
    fees = pd.Series(np.random.default_rng(0).permutation(100) + 1.0).rename_axis("user")
    problem = fr.Allocation(
        fr.Study(100, 4), 20, rules=[UserCount(10, 10)], secondary=fr.criteria.TotalCost(fees)
    )
    assert problem.solve().secondary_value == 2 * sum(range(1, 11))
