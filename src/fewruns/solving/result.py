"""The solver-independent result of one solver call."""

from dataclasses import dataclass
from typing import Literal

from fewruns.numerics import Floats

type SolverStatus = Literal["optimal", "inaccurate", "infeasible", "time_limit"]

SOLVER_INFINITY = 1e20
"""The magnitude from which a reported bound means that there is none."""

_BOUND_TOLERANCE = 1e-5


@dataclass(frozen=True)
class SolverResult:
    """The result of one solver call. A failed call raises `SolverError` instead.

    Attributes
    ----------
    status : {"optimal", "inaccurate", "infeasible", "time_limit"}
        "optimal" means within the requested gap. Only conic solvers return "inaccurate": near the
        optimum, but outside their tolerances.
    objective : float or None
        The objective value of the incumbent, or None if there is no incumbent.
    bound : float or None
        The dual bound on the optimum, valid to the solver's tolerances, or None if there is none.
    x : ndarray of float or None
        The solution of a `LinearProgram`. Pyomo and CVXPY models store theirs in their variables.
    duals : ndarray of float or None
        The row duals of an optimal continuous `LinearProgram`. The reduced costs are
        ``cost - matrix.T @ duals``, so a dual is positive at a lower bound and negative at an upper bound.
    """

    status: SolverStatus
    objective: float | None = None
    bound: float | None = None
    x: Floats | None = None
    duals: Floats | None = None


def compute_dual_bound(
    status: SolverStatus, objective: float | None, reported_bound: float | None, gap: float, sense: int
) -> float | None:
    """Clip `reported_bound` at `objective`, or derive it from `gap`. `sense` is 1 to minimise, else −1."""
    if objective is None:
        return reported_bound
    # A value well beyond the incumbent's is no dual bound, and clipping it would claim optimality.
    tolerance = _BOUND_TOLERANCE * max(1.0, abs(objective))
    if reported_bound is not None and sense * (reported_bound - objective) <= tolerance:
        return sense * min(sense * reported_bound, sense * objective)
    return objective - sense * gap * abs(objective) if status == "optimal" else None
