"""The Pyomo variable ``z[user, task]``, and the conversion of constraints on it to sparse rows."""

from collections.abc import Callable, Iterable

import numpy as np
import pyomo.environ as pyo
import scipy.sparse as sp
from pyomo.repn import generate_standard_repn

from fewruns.allocation.constraints import Limits
from fewruns.data.study import Study
from fewruns.errors import InputError

_MAX_CELLS = 2_000_000


def validate_model_size(study: Study) -> None:
    """Raise `InputError` if the study has too many cells for a Pyomo model."""
    if study.cell_count > _MAX_CELLS:
        raise InputError(
            f"A Pyomo model of {study.cell_count:,} cells exceeds the limit of {_MAX_CELLS:,}.",
            "Use rules from fewruns.rules other than Custom, and call solve().",
        )


def create_base_model(study: Study) -> pyo.ConcreteModel:
    """Return a model with only the sets `users` and `tasks` and the binary variable `z`."""
    validate_model_size(study)
    model = pyo.ConcreteModel(name="allocation")
    model.users = pyo.Set(initialize=study.users.tolist())
    model.tasks = pyo.Set(initialize=study.tasks.tolist())
    model.z = pyo.Var(model.users, model.tasks, domain=pyo.Binary)
    return model


def compile_linear_rows(
    study: Study, function: Callable[[pyo.Var], object], rule_name: str
) -> tuple[sp.csr_array[np.float64], Limits]:
    """Return the constraints of ``function(z)`` as a matrix with a column for each cell, and its limits."""
    model = create_base_model(study)
    model.custom = pyo.ConstraintList()
    try:
        result = function(model.z)
        # A tuple (lower, body, upper) is one constraint.
        is_ranged = isinstance(result, tuple) and not any(map(_is_relation, result))
        for relation in result if isinstance(result, Iterable) and not is_ranged else [result]:
            if relation is not True:
                model.custom.add(relation)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{rule_name} must return linear constraints on z[user, task]: {error}") from error
    if not len(model.custom):
        raise InputError(
            f"{rule_name} returned no constraint.", "Return constraints on z[user, task], or remove it."
        )
    cell_indices = {id(variable): cell for cell, variable in enumerate(model.z.values())}
    coefficients: list[float] = []
    cells: list[int] = []
    row_starts = [0]
    limits = Limits.create_unbounded(len(model.custom))
    for row, constraint in enumerate(model.custom.values()):
        terms = generate_standard_repn(constraint.body, quadratic=False)
        if not terms.is_linear() or any(id(variable) not in cell_indices for variable in terms.linear_vars):
            raise InputError(
                f"{rule_name} must be linear in z and use no other variable.",
                "For other constraints, extend the model from to_pyomo().",
            )
        coefficients += terms.linear_coefs
        cells += [cell_indices[id(variable)] for variable in terms.linear_vars]
        row_starts.append(len(cells))
        for row_limits, bound in ((limits.lower, constraint.lb), (limits.upper, constraint.ub)):
            if bound is not None:
                row_limits[row] = bound - terms.constant
    if not np.isfinite(coefficients).all() or np.isnan([limits.lower, limits.upper]).any():
        raise InputError(
            f"{rule_name} has a missing or infinite coefficient or limit.", "Use finite numbers."
        )
    shape = len(model.custom), study.cell_count
    return sp.csr_array((coefficients, cells, row_starts), shape=shape, dtype=float), limits


def _is_relation(item: object) -> bool:
    return bool(
        hasattr(item, "is_expression_type") and item.is_expression_type(pyo.expr.ExpressionType.RELATIONAL)
    )
