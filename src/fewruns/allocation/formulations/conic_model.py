"""The relaxation as a conic programme in CVXPY."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cvxpy as cp
import numpy as np

from fewruns.allocation.constraints import Constraints
from fewruns.allocation.formulations.named_rows import RowBlock, build_row_blocks
from fewruns.allocation.formulations.semidefinite import (
    build_semidefinite_form,
    estimate_model_sizes,
    multiply_in_chunks,
    select_moment_objective,
)
from fewruns.allocation.objectives.base import ConicForm, Objective
from fewruns.allocation.objectives.cones import MAX_NONZEROS
from fewruns.allocation.restrictions import Limits
from fewruns.data.study import Study
from fewruns.errors import InputError
from fewruns.numerics import Floats, Ints
from fewruns.solving import Solver

_PARTS_ATTRIBUTE = "fewruns_model_parts"


@dataclass(frozen=True, eq=False)
class ModelParts:
    """What `build_socp` put in a problem. It is stored on z, the one object that every extension shares."""

    source: Constraints | None
    objective: cp.Expression | None
    criterion_constraints: list[cp.Constraint]
    rule_constraints: list[cp.Constraint]


def build_socp(
    objective: Objective,
    constraints: Constraints,
    reference_weights: Floats,
    integer: bool = False,
    value_scale: float = 1.0,
    *,
    solver: Solver | None = None,
    study: Study | None = None,
) -> cp.Problem:
    """Minimise objective / `value_scale` over z, shaped (users, tasks), subject to the constraints.

    With `study`, the rows are those that the rules state, labelled with their names; without it they are
    presolved and scaled. A continuous problem is semidefinite instead if that form is smaller and `solver`
    takes it, or, with no `solver`, if the second-order form is too large.
    """
    z = cp.Variable(constraints.shape, name="z", boolean=integer)
    flat_z = cp.vec(z, order="C")
    value, cones = _build_criterion(objective, z, reference_weights, solver)
    for cone in cones:
        cone.set_label("the criterion")
    if study is None:
        rows = _build_presolved_rows(constraints, flat_z, integer)
    else:
        blocks = build_row_blocks(constraints, study.users.tolist(), study.tasks.tolist())
        rows = [row for block in blocks for row in _iterate_named_rows(block, flat_z)]
    rows += _iterate_bounds(constraints, flat_z)
    problem = cp.Problem(cp.Minimize(value / value_scale), [*rows, *cones])
    setattr(z, _PARTS_ATTRIBUTE, ModelParts(constraints, problem.objective.expr, cones, rows))
    return problem


def get_weights(problem: cp.Problem) -> Floats | None:
    """Return the flat value of z, or None if the problem has no solution."""
    value = get_z_variable(problem).value
    return None if value is None else np.asarray(value, dtype=float).clip(0, 1).ravel()


def get_z_variable(problem: cp.Problem) -> cp.Variable:
    """Return the assignment variable, even if the user has another variable named z."""
    variables = [variable for variable in problem.variables() if variable.name() == "z"]
    if not variables:
        raise InputError("The problem has no variable named z.", "Start from to_cvxpy().")
    return max(variables, key=lambda variable: hasattr(variable, _PARTS_ATTRIBUTE))


def get_model_parts(z: cp.Variable) -> ModelParts:
    """Return the parts that `build_socp` created with `z`; there are none if the user created it."""
    return getattr(z, _PARTS_ATTRIBUTE, ModelParts(None, None, [], []))


def _build_criterion(
    objective: Objective, z: cp.Variable, reference_weights: Floats, solver: Solver | None
) -> ConicForm:
    """Build the second-order or the semidefinite form of `objective`."""
    if not z.attributes["boolean"] and (moment_objective := select_moment_objective(objective)) is not None:
        cone_size, semidefinite_size = estimate_model_sizes(moment_objective)
        is_allowed = (
            cone_size > MAX_NONZEROS if solver is None else solver.get_interface("conic").semidefinite
        )
        if is_allowed and semidefinite_size < cone_size:
            return build_semidefinite_form(moment_objective, z, reference_weights)
    return objective.build_conic_form(cp.vec(z, order="C"), reference_weights)


def _build_presolved_rows(constraints: Constraints, z: cp.Expression, integer: bool) -> list[cp.Constraint]:
    """Build lower ≤ A z ≤ upper. A branch-and-bound solver needs the rows unsplit to derive its cuts."""
    matrix = constraints.build_matrix(np.arange(constraints.cell_count))
    sums, definitions = (matrix @ z, []) if integer else multiply_in_chunks(matrix, z)
    return [
        *_iterate_limits(lambda rows: sums[rows], Limits(constraints.lower, constraints.upper)),
        *definitions,
    ]


def _iterate_named_rows(block: RowBlock, z: cp.Expression) -> Iterator[cp.Constraint]:
    """Yield the constraints of `block`, labelled with its name. The name of each matrix lists its groups."""

    def build_sums(rows: Ints) -> cp.Expression:
        name = None if block.groups[0] is None else f"rows{[block.groups[row] for row in rows]}"
        sums: cp.Expression = cp.Constant(block.matrix[rows], name=name) @ z
        return sums

    return (constraint.set_label(block.name) for constraint in _iterate_limits(build_sums, block.limits))


def _iterate_limits(build_sums: Callable[[Ints], cp.Expression], limits: Limits) -> Iterator[cp.Constraint]:
    """Yield the equalities, the lower limits and the upper limits on the rows that have them."""
    lower, upper = limits.lower, limits.upper
    if len(rows := np.flatnonzero(lower == upper)):
        yield build_sums(rows) == lower[rows]
    if len(rows := np.flatnonzero(np.isfinite(lower) & (lower != upper))):
        yield build_sums(rows) >= lower[rows]
    if len(rows := np.flatnonzero(np.isfinite(upper) & (lower != upper))):
        yield build_sums(rows) <= upper[rows]


def _iterate_bounds(constraints: Constraints, z: cp.Expression) -> Iterator[cp.Constraint]:
    """Yield the values of the fixed cells, and 0 ≤ z ≤ 1 on the free cells."""
    is_free = constraints.is_free
    if not is_free.all():
        yield (z[~is_free] == constraints.required[~is_free].astype(float)).set_label("the fixed cells")
    if is_free.any():
        yield (z[is_free] >= 0).set_label("the lower bounds")
        yield (z[is_free] <= 1).set_label("the upper bounds")
