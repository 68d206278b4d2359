"""Solver profiles, and adapters that give every solver the same interface and result type.

Pyomo, CVXPY and pydantic are imported on first use.
"""

from fewruns.solving.conic import solve_conic
from fewruns.solving.linear import LinearProgram
from fewruns.solving.profiles import ProblemKind, Solver, SolverLike, assign_solvers
from fewruns.solving.pyomo_models import PyomoSolver, solve_model
from fewruns.solving.result import SolverResult

__all__ = [
    "LinearProgram",
    "ProblemKind",
    "PyomoSolver",
    "Solver",
    "SolverLike",
    "SolverResult",
    "assign_solvers",
    "solve_conic",
    "solve_model",
]
