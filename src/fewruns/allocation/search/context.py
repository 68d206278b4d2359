"""The objects that the steps of one solve share."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from numpy.random import Generator

from fewruns.allocation.constraints import Constraints
from fewruns.allocation.feasibility.rounding import compute_uniform_weights
from fewruns.allocation.objectives.base import Objective
from fewruns.allocation.search.bounds import DualBound, Incumbent
from fewruns.allocation.search.monitor import SearchMonitor
from fewruns.allocation.search.solvers import SolverSelector
from fewruns.numerics import Floats, Ints
from fewruns.status import Deadline


@dataclass(frozen=True, eq=False)
class SearchContext:
    """The argument of every method. It has no mutable state of its own: each component updates itself.

    Attributes
    ----------
    draw_count
        The number of designs that "pool" or "sample" compares; None for the method's default.
    steps
        A description of each step that has started, in order.
    """

    incumbent: Incumbent
    rng: Generator
    monitor: SearchMonitor = field(default_factory=lambda: SearchMonitor(Deadline()))
    solvers: SolverSelector = field(default_factory=SolverSelector)
    draw_count: int | None = None
    dual_bound: DualBound = field(default_factory=DualBound)
    steps: list[str] = field(default_factory=list)

    @property
    def objective(self) -> Objective:
        """The function to minimise."""
        return self.incumbent.objective

    @property
    def constraints(self) -> Constraints:
        """The rows that every design satisfies."""
        return self.incumbent.constraints

    @property
    def free_run_count(self) -> int:
        """The number of free cells in each design."""
        return self.constraints.design_size - len(self.constraints.required_cells)

    @property
    def has_one_design(self) -> bool:
        """Whether the fixed cells determine the design."""
        return self.free_run_count in (0, len(self.constraints.free_cells))

    @property
    def is_trivial(self) -> bool:
        """Whether there is only one design, or all designs have the same value."""
        return self.objective.is_constant or self.has_one_design

    @cached_property
    def uniform_weights(self) -> Floats:
        """The point of the relaxation that is nearest to equal weights on the free cells."""
        return compute_uniform_weights(self.constraints)

    def is_within_gap(self, gap: float) -> bool:
        """Return whether the incumbent is within the relative `gap` of the dual bound."""
        if self.incumbent.value <= self.objective.minimum_value:
            return True
        bound = self.dual_bound.value
        return bound is not None and self.incumbent.value <= bound + gap * abs(bound)

    def derive_search(self, objective: Objective, design: Ints) -> SearchContext:
        """Return a search for another objective, from the feasible `design`, with the same deadline."""
        incumbent = Incumbent(objective, self.constraints, design, objective.compute_value(design))
        return replace(self, incumbent=incumbent, dual_bound=DualBound())
