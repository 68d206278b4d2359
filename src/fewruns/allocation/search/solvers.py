"""The choice of solver for each kind of subproblem."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fewruns.solving import ProblemKind, Solver


@dataclass(frozen=True, eq=False)
class SolverSelector:
    """The solvers that the user requested, by problem kind, and the names of those that have been used."""

    requested: Mapping[ProblemKind, Solver] = field(default_factory=dict)
    used_names: list[str] = field(default_factory=list)
    verbose: bool = False

    def select_solver(self, kind: ProblemKind) -> Solver:
        """Return the requested solver for `kind`, or HiGHS, and record it as used."""
        solver = self.requested.get(kind) or Solver.load("highs")
        if solver.name not in self.used_names:
            self.used_names.append(solver.name)
        return replace(solver, verbose=True) if self.verbose else solver

    def select_requested_solver(self, kind: ProblemKind) -> Solver | None:
        """Like `select_solver`, for a step with a built-in algorithm: return None if none was requested."""
        return self.select_solver(kind) if kind in self.requested else None
