"""Select a conic solver, and solve a formulation with it."""

from typing import TYPE_CHECKING, Literal

import numpy as np

from fewruns.errors import SolverError
from fewruns.numerics import Floats
from fewruns.solving import Solver, SolverLike, assign_solvers, solve_conic
from fewruns.status import Deadline, DeadlineExceeded, TerminationReason
from fewruns.validation import validate_choice

if TYPE_CHECKING:
    import cvxpy as cp

type PlanningMethod = Literal["auto", "conic"]

# Some solvers read a time limit of 0 as no limit.
_MIN_TIME_LIMIT = 0.001


def select_conic_solver(method: PlanningMethod, solver: SolverLike | None) -> Solver | None:
    """Return the conic solver to call, or None for the problem's specialised algorithm."""
    default_solver = "clarabel" if validate_choice(method, "method", ("auto", "conic")) == "conic" else None
    return assign_solvers(solver or default_solver, ["conic"], method).get("conic")


def solve_for_probabilities(
    problem: cp.Problem, solver: Solver, deadline: Deadline
) -> tuple[Floats, TerminationReason]:
    """Return the variable "pi", which may be slightly infeasible, and the termination reason.

    Raise `DeadlineExceeded` if the time limit passes before the solver has an iterate.
    """
    seconds = deadline.get_remaining_seconds()
    result = solve_conic(
        problem, solver, time_limit=None if seconds is None else max(seconds, _MIN_TIME_LIMIT)
    )
    probabilities = np.array(problem.var_dict["pi"].value, dtype=np.float64)
    if not np.isfinite(probabilities).all():
        if result.status == "time_limit":
            raise DeadlineExceeded
        raise SolverError(
            f'{solver.name} ended with status "{result.status}" and no solution.',
            'Use method="auto" with no solver.',
        )
    return np.clip(probabilities, 0, 1), "time_limit" if result.status == "time_limit" else "completed"
