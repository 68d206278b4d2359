import pickle
import weakref

import pytest

import fewruns as fr
from fewruns.allocation.objectives.information import Trace


def test_plan_default_solve_has_order_summary_and_charts(study):
    plan = fr.Allocation(study, 24).solve()
    assert plan.table.groupby("user")["order"].agg(list).tolist() == [[1, 2, 3]] * 8
    assert all(label in str(plan) for label in ("value", "bound", "gap", "random balanced", "runs per user"))
    assert len(plan.plot().axes) >= 4
    assert plan.termination_reason == "completed"
    assert plan.gap == pytest.approx(plan.value / plan.bound - 1)


def test_plan_with_unpicklable_rule_survives_pickling(study):
    rule = fr.rules.Custom(lambda z: z["u0", "t0"] == 1)
    plan = fr.Allocation(study, 24, rules=[rule]).solve("random")
    assert str(pickle.loads(pickle.dumps(plan))) == str(plan)


def test_plan_problem_deleted_holds_no_reference(study):
    problem = fr.Allocation(study, 24)
    plan, reference = problem.solve("random"), weakref.ref(problem)
    del problem
    assert reference() is None
    assert plan.gain == 1 - plan.value / plan.random_value


def test_baseline_repeated_printing_is_evaluated_once(study, monkeypatch):
    batch_sizes, compute_values = [], Trace.compute_values

    def record_batch_size(objective, designs):
        batch_sizes.append(len(designs))
        return compute_values(objective, designs)

    monkeypatch.setattr(Trace, "compute_values", record_batch_size)
    problem = fr.Allocation(study, 24, "I")
    plans = [problem.solve("random", seed=seed) for seed in range(2)]
    assert set(batch_sizes) == {1}
    batch_sizes.clear()
    assert all("gain" in str(plan) for plan in 2 * plans)
    assert batch_sizes == [51]
