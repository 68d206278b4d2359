"""The primal and dual bounds of a search. Both remain valid if the search is stopped early."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fewruns.allocation.constraints import Constraints
from fewruns.allocation.objectives.base import Objective
from fewruns.allocation.restrictions import Limits
from fewruns.numerics import Floats, Ints
from fewruns.solving.interrupts import call_in_thread

# An evaluation with more operations than this runs in a thread, since one LAPACK call would delay Ctrl-C.
_MAX_BLOCKING_OPERATIONS = 1e10


@dataclass(eq=False)
class Incumbent:
    """The best feasible design found so far.

    Attributes
    ----------
    design, value
        The design and its objective value, which is infinite until `update_design` first accepts one.
    history
        The value of each successive incumbent.
    on_update
        Called with each of those values.
    """

    objective: Objective
    constraints: Constraints
    design: Ints
    value: float = np.inf
    history: list[float] = field(default_factory=list)
    on_update: Callable[[float], None] = field(default=lambda value: None, kw_only=True)

    def update_design(self, candidate: Ints | None) -> float:
        """Accept `candidate` if it is feasible and better. Return its value, or infinity if it is invalid."""
        if candidate is None:
            return np.inf
        if self.objective.estimate_value_operations(len(candidate)) > _MAX_BLOCKING_OPERATIONS:
            value = call_in_thread(lambda: self.objective.compute_value(candidate))
        else:
            value = self.objective.compute_value(candidate)
        if value < self.value:
            if not self.constraints.is_feasible(candidate):
                return np.inf
            self.design, self.value = candidate, value
            self.history.append(value)
            self.on_update(value)
        return value

    def update_from_batch(self, candidates: Ints) -> None:
        """Call `update_design` with the best row of `candidates`."""
        if len(candidates):
            self.update_design(candidates[self.objective.compute_values(candidates).argmin()])


@dataclass(frozen=True, eq=False)
class LinearRelaxation:
    """An optimal vertex of the LP of a linear objective, with its duals, in the units of `costs`.

    A design costs at least `bound` plus the absolute reduced costs of the cells where it differs from
    `weights`. Solvers receive (costs − `centre`) / `scale`, which has the same optima, and treat a difference
    in cost below `tolerance` as zero.
    """

    costs: Floats
    centre: float
    scale: float
    tolerance: float
    weights: Floats
    duals: Floats
    reduced_costs: Floats
    bound: float


@dataclass(eq=False)
class DualBound:
    """The best lower bound on the optimum so far, and the latest solution of the relaxation."""

    value: float | None = None
    relaxed_weights: Floats | None = None
    linear_relaxation: LinearRelaxation | None = None

    def update_value(self, bound: float | None) -> None:
        """Raise the lower bound to `bound`, unless that is None."""
        if bound is not None and (self.value is None or bound > self.value):
            self.value = bound


def compute_lagrangian_bound(constraints: Constraints, costs: Floats, duals: Floats) -> tuple[float, Floats]:
    """Return a lower bound on costs·z that is valid for any `duals`, and the reduced costs, in `costs`."""
    # A non-zero dual of an infinite limit is rounding error, and would make the bound infinite.
    duals = np.where(np.isfinite(np.where(duals > 0, constraints.lower, constraints.upper)), duals, 0.0)
    costs -= constraints.multiply_transposed(duals)
    dual_value = compute_dual_value(duals, Limits(constraints.lower, constraints.upper))
    required_cost = float(costs[constraints.required_cells].sum())
    free_run_count = constraints.design_size - len(constraints.required_cells)
    free_cost, marginal_cost = sum_smallest(costs[constraints.free_cells], free_run_count)
    costs -= marginal_cost
    return dual_value + required_cost + free_cost, costs


def compute_dual_value(duals: Floats, limits: Limits) -> float:
    """Return the minimum of y·Az with Az within `limits`, where y is `duals`."""
    is_active = duals != 0
    return float(duals[is_active] @ np.where(duals > 0, limits.lower, limits.upper)[is_active])


def sum_smallest(values: Floats, count: int) -> tuple[float, float]:
    """Return the sum of the `count` smallest values, and the largest of them."""
    smallest = np.partition(values, count - 1)[:count]
    return float(smallest.sum()), float(smallest[-1])
