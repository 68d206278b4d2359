"""The constraints as a Pyomo MILP."""

from collections.abc import Hashable, Iterator

import numpy as np
import pyomo.environ as pyo
from pyomo.core.expr import LinearExpression

from fewruns.allocation.constraints import Constraints
from fewruns.allocation.formulations.named_rows import RowBlock, build_row_blocks, unpack_group
from fewruns.allocation.pyomo_expressions import create_base_model
from fewruns.data.study import Study
from fewruns.errors import InfeasibleError, InputError
from fewruns.numerics import Floats, Ints

# Solvers accept an integer variable within 1e-5 of an integer, and a row within 1e-6 of its limit.
_INTEGRALITY_TOLERANCE = 1e-4
_FEASIBILITY_TOLERANCE = 1e-6
_SOLVE_HINT = (
    "Solve the model after the last change to it, check that the status is optimal, and load the solution."
)


def build_milp(
    study: Study, constraints: Constraints, cost: Floats, design: Ints | None = None, maximise: bool = False
) -> pyo.ConcreteModel:
    """Optimise Σ cost·z subject to ``rules[name, *group]``, in the user's units. The costs are mutable.

    The initial value of z is the indicator vector of `design`.
    """
    model = create_base_model(study)
    z = list(model.z.values())
    if design is not None:
        for variable, is_selected in zip(z, constraints.build_mask(design).tolist(), strict=True):
            variable.set_value(int(is_selected), skip_validation=True)
    blocks = build_row_blocks(constraints, list(model.users), list(model.tasks))
    rows = dict(row for block in blocks for row in _iterate_rows(block, z))
    model.rule_keys = pyo.Set(initialize=list(rows), dimen=None)
    model.rules = pyo.Constraint(model.rule_keys, rule=rows)
    model.cost = pyo.Param(
        model.users,
        model.tasks,
        initialize=dict(zip(model.z, cost.tolist(), strict=True)),
        mutable=True,
        within=pyo.Reals,
    )
    total = pyo.quicksum(model.cost[cell] * model.z[cell] for cell in model.z)
    model.objective = pyo.Objective(expr=total, sense=pyo.maximize if maximise else pyo.minimize)
    return model


def get_solution(study: Study, model: pyo.ConcreteModel) -> Floats:
    """Return the flat values of a solved model's z, matched to the study by id."""
    try:
        values = [model.z[user, task].value for user in study.users.tolist() for task in study.tasks.tolist()]
    except AttributeError, KeyError:
        raise InputError("The model has no z[user, task] for this study.", "Start from to_pyomo().") from None
    if all(value is None for value in values):
        raise InputError("The model has not been solved.", _SOLVE_HINT)
    return np.array([value or 0.0 for value in values], dtype=float)


def validate_solution(model: pyo.ConcreteModel) -> None:
    """Raise unless the variables' values satisfy their domains and every active constraint, once rounded."""
    values = pyo.ComponentMap(
        (variable, variable.value) for variable in model.component_data_objects(pyo.Var)
    )
    z_ids = set(map(id, model.z.values()))
    try:
        for variable, value in values.items():
            is_in_z = id(variable) in z_ids
            if is_in_z or (value is not None and variable.is_integer()):
                if abs((value or 0) - round(value or 0)) > _INTEGRALITY_TOLERANCE:
                    raise InputError(
                        f"{variable.name}={value:g} is fractional.", "Solve with integer variables."
                    )
                variable.set_value(round(value or 0), skip_validation=True)
            if variable.value is not None:
                _validate_limits(variable, variable.value)
        for constraint in model.component_data_objects((pyo.Constraint, pyo.LogicalConstraint), active=True):
            if (value := pyo.value(constraint.body, exception=False)) is None:
                raise InputError(
                    f"The model has not been solved: {constraint.name} has no value.", _SOLVE_HINT
                )
            if constraint.ctype is pyo.Constraint:
                _validate_limits(constraint, value)
            elif not value:
                raise InfeasibleError(f"The model's solution violates {constraint.name}.", _SOLVE_HINT)
        for sos in model.component_data_objects(pyo.SOSConstraint, active=True):
            members = sorted(sos.get_items(), key=lambda member: pyo.value(member[1]))
            support = np.flatnonzero(
                [abs(variable.value or 0) > _INTEGRALITY_TOLERANCE for variable, _ in members]
            )
            if len(support) and np.ptp(support) >= sos.level:
                raise InfeasibleError(f"The model's solution violates {sos.name}.", _SOLVE_HINT)
    finally:
        for variable, value in values.items():
            variable.set_value(value, skip_validation=True)


def _validate_limits(component: pyo.Var | pyo.Constraint, value: float) -> None:
    """Raise `InfeasibleError` if `value` is outside the bounds of a variable or a constraint."""
    for limit, sign, relation in ((component.lb, -1, "below"), (component.ub, 1, "above")):
        if limit is not None and not sign * (value - limit) <= _FEASIBILITY_TOLERANCE * max(1, abs(limit)):
            raise InfeasibleError(
                f"The model's solution violates {component.name}: {value:.10g} is {relation} {limit:.10g}.",
                _SOLVE_HINT,
            )


def _iterate_rows(block: RowBlock, variables: list[pyo.Var]) -> Iterator[tuple[Hashable, object]]:
    """Yield the key and the relation of each row of `block`, whose columns are `variables`."""
    matrix = block.matrix
    for row, group in enumerate(block.groups):
        entries = slice(*matrix.indptr[row : row + 2])
        terms = zip(matrix.data[entries].tolist(), matrix.indices[entries], strict=True)
        body = LinearExpression(
            [variables[j] if weight == 1 else weight * variables[j] for weight, j in terms]
        )
        limits = block.limits.lower[row], block.limits.upper[row]
        lower, upper = (float(limit) if np.isfinite(limit) else None for limit in limits)
        key = block.name if group is None else (block.name, *unpack_group(group))
        yield key, body == lower if lower == upper else (lower, body, upper)
