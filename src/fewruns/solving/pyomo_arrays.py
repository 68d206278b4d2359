"""The adapter that passes an array-based linear program to any solver that Pyomo supports."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp

from fewruns.numerics import Bools, Floats
from fewruns.solving.profiles import Solver
from fewruns.solving.pyomo_models import solve_model
from fewruns.solving.result import SolverResult
from fewruns.status import Deadline

if TYPE_CHECKING:
    import pyomo.environ as pyo

_FEASIBILITY_TOLERANCE = 1e-9


@dataclass(frozen=True)
class ProgramArrays:
    """Minimise ``cost @ x``: ``row_lower ≤ matrix @ x ≤ row_upper``, ``column_lower ≤ x ≤ column_upper``."""

    cost: Floats
    matrix: sp.csr_array[np.float64]
    row_lower: Floats
    row_upper: Floats
    column_lower: Floats
    column_upper: Floats
    integer_mask: Bools


def solve_arrays(
    program: ProgramArrays, solver: Solver, deadline: Deadline, gap: float | None, start: Floats | None
) -> SolverResult:
    """Solve through Pyomo. If the solver reports no LP duals, compute them by solving the dual LP."""
    result = _solve_with_pyomo(program, solver, deadline, gap, start)
    if result.status != "optimal" or result.duals is not None or program.integer_mask.any():
        return result
    dual_program, row_dual_map = _build_dual_program(program)
    dual_result = _solve_with_pyomo(dual_program, solver, deadline, gap, None)
    if dual_result.status == "infeasible":
        raise solver.build_error("it reported an LP as optimal and its dual as infeasible")
    if dual_result.x is None:
        return SolverResult("time_limit")
    return replace(result, duals=row_dual_map @ dual_result.x)


def _solve_with_pyomo(
    program: ProgramArrays, solver: Solver, deadline: Deadline, gap: float | None, start: Floats | None
) -> SolverResult:
    """Solve `program` once, with row duals if it is an LP and the solver reports them."""
    import pyomo.environ as pyo

    # Pyomo rejects empty rows and crossed bounds, so check them here.
    is_empty = np.diff(program.matrix.indptr) == 0
    violations = [
        program.row_lower[is_empty],
        -program.row_upper[is_empty],
        program.row_lower - program.row_upper,
        program.column_lower - program.column_upper,
    ]
    if (np.concatenate(violations) > _FEASIBILITY_TOLERANCE).any():
        return SolverResult("infeasible")
    row_count, column_count = program.matrix.shape
    if not column_count:
        return SolverResult("optimal", 0.0, 0.0, np.zeros(0), np.zeros(row_count))

    is_bounded = np.isfinite(program.row_lower) | np.isfinite(program.row_upper)
    row_indices = np.flatnonzero(~is_empty & is_bounded)
    model = _build_model(program, row_indices.tolist())
    is_continuous = not program.integer_mask.any()
    has_duals = is_continuous and solver.get_interface("lp").duals
    if has_duals:
        model.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    if start is not None:
        for column in np.flatnonzero(np.isfinite(start)).tolist():
            model.x[column].set_value(float(start[column]), skip_validation=True)
    time_limit = deadline.get_remaining_seconds()
    result = solve_model(model, solver, time_limit=time_limit, gap=gap, warm_start=start is not None)
    if is_continuous and result.status != "optimal":
        return SolverResult(result.status)
    if result.objective is None:
        return result

    x = np.array([variable.value for variable in model.x.values()], dtype=float)
    x[program.integer_mask] = x[program.integer_mask].round()
    objective = float(program.cost @ x)
    if not is_continuous:
        bound = None if result.bound is None else min(result.bound, objective)
        return SolverResult(result.status, objective, bound, x)
    duals = None
    if has_duals:
        duals = np.zeros(row_count)
        duals[row_indices] = [model.dual.get(row, 0.0) for row in model.rows.values()]
    return SolverResult("optimal", objective, objective, x, duals)


def _build_model(program: ProgramArrays, row_indices: list[int]) -> pyo.ConcreteModel:
    """Build the Pyomo model of `program`, restricted to `row_indices`."""
    import pyomo.environ as pyo

    model = pyo.ConcreteModel()
    model.x = pyo.Var(
        range(len(program.cost)),
        domain=lambda _, j: pyo.Integers if program.integer_mask[j] else pyo.Reals,
        bounds=lambda _, j: (float(program.column_lower[j]), float(program.column_upper[j])),
    )
    x = list(model.x.values())

    def build_expression(coefficients: Floats, columns: Iterable[int]) -> Any:
        return pyo.quicksum(a * x[j] for a, j in zip(coefficients.tolist(), columns, strict=True))

    def build_row(_: pyo.ConcreteModel, i: int) -> Any:
        entries = slice(*program.matrix.indptr[i : i + 2])
        activity = build_expression(program.matrix.data[entries], program.matrix.indices[entries])
        bounds = program.row_lower[i], program.row_upper[i]
        lower, upper = (float(bound) if np.isfinite(bound) else None for bound in bounds)
        return activity == lower if lower == upper else (lower, activity, upper)

    model.rows = pyo.Constraint(row_indices, rule=build_row)
    model.cost = pyo.Objective(expr=build_expression(program.cost, range(len(x))))
    return model


def _build_dual_program(primal: ProgramArrays) -> tuple[ProgramArrays, sp.csr_array[np.float64]]:
    """Return the dual LP, and the matrix that maps its solution to the primal's row duals.

    With G = [A; I] and a multiplier for each finite bound l or u on G x, it maximises
    lᵀy⁺ − uᵀy⁻ subject to Gᵀ(y⁺ − y⁻) = cost and y⁺, y⁻ ≥ 0.
    """
    row_count, column_count = primal.matrix.shape
    bounds = np.concatenate([primal.row_lower, primal.column_lower, -primal.row_upper, -primal.column_upper])
    is_finite = np.isfinite(bounds)
    multiplier_count = int(is_finite.sum())
    identity = sp.eye_array(row_count + column_count)
    signs = sp.csr_array(sp.hstack([identity, -identity]))[:, is_finite]
    dual = ProgramArrays(
        cost=-bounds[is_finite],
        matrix=sp.csr_array(sp.vstack([primal.matrix, sp.eye_array(column_count)]).T @ signs),
        row_lower=primal.cost,
        row_upper=primal.cost,
        column_lower=np.zeros(multiplier_count),
        column_upper=np.full(multiplier_count, np.inf),
        integer_mask=np.zeros(multiplier_count, dtype=bool),
    )
    return dual, signs[:row_count]
