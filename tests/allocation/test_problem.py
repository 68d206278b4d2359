import numpy as np
import pandas as pd
import pytest

import fewruns as fr
from fewruns.rules import Budget, Forbid


@pytest.mark.parametrize("attribute", ["study", "runs", "criterion", "balance", "rules", "unknown"])
def test_allocation_attribute_assignment_raises(study, attribute):
    with pytest.raises(AttributeError):
        setattr(fr.Allocation(study, 16), attribute, None)


def test_allocation_files_deleted_after_construction_solves(study, tmp_path):
    tables = {
        "done": {"user": ["u0"], "task": ["t0"], "response": [1.0]},
        "forbidden": {"user": ["u1"], "task": ["t1"]},
        "cost": {"task": study.tasks, "cost": [1, 1, 1, 1, 1, 20]},
        "region": {"task": ["t0", "t1"]},
    }
    paths = {name: tmp_path / f"{name}.csv" for name in tables}
    for name, columns in tables.items():
        pd.DataFrame(columns).to_csv(paths[name], index=False)
    rules = [Forbid(paths["forbidden"]), Budget(paths["cost"], 30)]
    problem = fr.Allocation(study, 15, fr.criteria.I(region=paths["region"]), None, rules, paths["done"])
    for path in paths.values():
        path.unlink()
    plan = problem.solve("random")
    assert plan.mask[0, 0] and not plan.mask[1, 1] and not plan.mask[:, 5].any()


def test_allocation_mask_mutated_after_construction_is_unaffected(study):
    forbidden = np.eye(*study.shape, dtype=bool)
    problem = fr.Allocation(study, balance=None, rules=[Forbid(forbidden)])
    forbidden[:] = False
    assert problem.runs == 48 - 6


def test_allocation_integral_float_runs_stores_int(study):
    assert repr(fr.Allocation(study, 16.0).runs) == "16"


def test_budget_infinite_limit_allows_every_cell(study):
    assert fr.Allocation(study, rules=[Budget(1, np.inf)]).runs == 48


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"method": "exat"}, 'Did you mean "exact"'),
        ({"seed": -1}, "seed=-1"),
        ({"time_limit": -1}, "time_limit=-1"),
        ({"draws": 0}, "draws=0"),
    ],
)
def test_solve_invalid_argument_reports_name_and_value(study, keywords, message):
    with pytest.raises(fr.InputError, match=message):
        fr.Allocation(study, 16).solve(**keywords)
