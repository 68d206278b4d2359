import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fewruns as fr
from fewruns.allocation.search.bounds import Incumbent
from fewruns.status import Deadline
from tests.allocation.reference import (
    compute_reference_value,
    enumerate_balanced_masks,
    generate_gaussian_cells,
    generate_tables,
)

METHODS = ["auto", "pool", "sample", "exact", "random"]


@pytest.mark.parametrize("criterion", "IVGAD")
def test_auto_and_exact_small_problem_match_brute_force(criterion):
    cells = generate_gaussian_cells(4, 3, 3, seed=2)
    optimum = min(
        compute_reference_value(criterion, cells, mask) for mask in enumerate_balanced_masks((4, 3), 6)
    )
    problem = fr.Allocation(fr.Study.from_array(cells), 6, criterion)
    assert problem.solve().value == pytest.approx(optimum)
    for solver in {"V": [None], "G": [None, "highs"]}.get(criterion, [None, "highs", "scip"]):
        plan = problem.solve("exact", solver)
        assert plan.status == "optimal"
        assert [plan.value, plan.bound] == pytest.approx([optimum, optimum])


@given(st.integers(0, 10_000), st.sampled_from(METHODS), st.sampled_from([*"IVGAD", "prediction"]))
def test_solve_random_rules_returns_feasible_plan_with_valid_bound(seed, method, criterion):
    rng = np.random.default_rng(seed)
    cost, region, forbidden = rng.uniform(1, 3, (4, 4)), rng.random((4, 4)) < 0.5, np.eye(4, dtype=bool)
    feasible_mask = np.roll(forbidden, 1, axis=0) | np.roll(forbidden, 2, axis=0)
    limit, quota = cost[feasible_mask].sum(), int((region & feasible_mask).sum())
    rules = [fr.rules.Budget(cost, limit), fr.rules.Quota(region, min=quota), fr.rules.Forbid(forbidden)]
    problem = fr.Allocation(
        fr.Study.from_array(generate_gaussian_cells(4, 4, 2, seed)), 8, criterion, rules=rules
    )
    plan = problem.solve(method, seed=seed, draws=20)
    assert (plan.mask.sum(axis=0) == 2).all() and (plan.mask.sum(axis=1) == 2).all()
    assert cost[plan.mask].sum() <= limit + 1e-9 and region[plan.mask].sum() >= quota
    assert not plan.mask[forbidden].any()
    assert plan.value == problem.evaluate(plan.table)
    assert (plan.bound or 0) <= problem.evaluate(feasible_mask) * (1 + 1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_solve_same_seed_returns_same_table(method):
    problem = fr.Allocation(fr.Study.from_array(generate_gaussian_cells(5, 4, 3)), 9, "I")
    first, second = (problem.solve(method, seed=3, draws=30) for _ in range(2))
    pd.testing.assert_frame_equal(first.table, second.table)


def test_random_method_many_seeds_samples_uniformly():
    problem, draw_count = fr.Allocation(fr.Study(3, 3), 4, "I"), 900
    counts = Counter(problem.solve("random", seed=seed).mask.tobytes() for seed in range(draw_count))
    design_count = len(list(enumerate_balanced_masks((3, 3), 4)))
    expected_count = draw_count / design_count
    chi_square = sum((count - expected_count) ** 2 for count in counts.values()) / expected_count
    assert len(counts) == design_count
    assert chi_square < design_count + 4 * np.sqrt(2 * design_count)


def test_working_set_large_study_closes_gap():
    plan = fr.Allocation(fr.Study.from_array(generate_gaussian_cells(200, 150, 8)), 900, "I", "floor").solve()
    assert 0 <= plan.gap < 1e-3
    assert plan.weights.sum() == pytest.approx(900, abs=0.5)


def test_auto_designs_disconnected_by_moves_finds_optimum():
    ring = np.eye(9, dtype=bool) | np.roll(np.eye(9, dtype=bool), 1, axis=0)
    problem = fr.Allocation(
        fr.Study.from_array(generate_gaussian_cells(9, 9, 2)), 9, "V", rules=[fr.rules.Forbid(~ring)]
    )
    optimum = min(problem.evaluate(mask) for mask in (np.eye(9), ring & ~np.eye(9, dtype=bool)))
    assert [problem.solve(seed=seed).value for seed in range(3)] == pytest.approx([optimum] * 3)


@pytest.mark.parametrize("method", ["auto", "random"])
def test_solve_single_nonsingular_design_finds_it(method):
    cells = np.zeros((7, 7, 7))
    cells[np.arange(7), np.arange(7), np.arange(7)] = 1
    plan = fr.Allocation(fr.Study.from_array(cells), 7, "I").solve(method)
    assert (plan.mask == np.eye(7)).all()


def test_solve_all_designs_singular_raises_infeasible_error():
    cells = np.zeros((2, 2, 2))
    cells[0, 0, 0] = cells[0, 1, 1] = 1
    with pytest.raises(fr.InfeasibleError, match="singular"):
        fr.Allocation(fr.Study.from_array(cells), 2, "I").solve()


def test_solve_zero_time_limit_returns_incumbent(study):
    plan = fr.Allocation(study, 16, "I").solve(time_limit=0)
    assert (plan.status, plan.mask.sum(axis=1).tolist()) == ("time_limit", [2] * 8)


def test_solve_timeout_during_relaxation_still_rounds(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(Deadline, "elapsed_seconds", property(lambda _: next(clock)))
    plan = fr.Allocation(fr.Study.from_array(generate_gaussian_cells(40, 30, 6)), 120, "I").solve(
        time_limit=40
    )
    assert (plan.status, plan.termination_reason) == ("time_limit", "time_limit")
    assert plan.gain > 0.3


def test_relaxation_slack_in_balance_converges():
    assert fr.Allocation(fr.Study(*generate_tables(400, 130)), 4100, "D").solve().gap < 2e-4


def test_solve_keyboard_interrupt_returns_incumbent(monkeypatch):
    update_design = Incumbent.update_design

    def interrupt_after_improvement(incumbent, candidate):
        value = update_design(incumbent, candidate)
        if len(incumbent.history) > 1:
            raise KeyboardInterrupt
        return value

    monkeypatch.setattr(Incumbent, "update_design", interrupt_after_improvement)
    plan = fr.Allocation(fr.Study.from_array(generate_gaussian_cells(9, 9, 4)), 27, "I").solve()
    assert (plan.status, plan.termination_reason) == ("time_limit", "interrupted")
    assert plan.bound < plan.value == pytest.approx(min(plan.history))


def test_solve_requested_solver_is_not_substituted(study):
    problem = fr.Allocation(study, 16, "I")
    assert set(problem.solve(solver=["scs", "scip"]).solver.split(", ")) == {"scs", "scip"}
    with pytest.raises(fr.SolverError, match="no step"):
        problem.solve("pool", solver="clarabel")


def test_exact_oversized_problem_raises_input_error():
    with pytest.raises(fr.InputError, match="enumerates up to 3,000,000 designs"):
        fr.Allocation(fr.Study.from_array(generate_gaussian_cells(10, 10, 2)), 40, "V").solve("exact")
    with pytest.raises(fr.InputError, match="up to 5,000"):
        fr.Allocation(fr.Study.from_array(generate_gaussian_cells(80, 80, 2)), 400, "I").solve(
            "exact", "highs"
        )


def test_auto_large_maximum_variance_closes_gap():
    plan = fr.Allocation(fr.Study(*generate_tables(300, 150)), 9000, "G").solve()
    assert 0 <= plan.gap < 5e-3
