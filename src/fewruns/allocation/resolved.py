"""An allocation problem as arrays: the input of `planner.solve_allocation`."""

from dataclasses import dataclass, field

from fewruns.allocation.baseline import RandomBaseline
from fewruns.allocation.feasibility.feasible_set import Balance, FeasibleSet, build_feasible_set
from fewruns.allocation.objectives.base import Objective
from fewruns.allocation.objectives.linear import LinearObjective
from fewruns.allocation.replanning import PreviousPlan
from fewruns.allocation.restrictions import Restriction
from fewruns.allocation.rules import Rule
from fewruns.allocation.sequencing import RunOrder
from fewruns.data.study import Study
from fewruns.numerics import Bools
from fewruns.status import Deadline

# Designs whose criteria differ by less than this fraction are tied, so a tolerance of 0 admits them.
_TIE_TOLERANCE = 1e-11


@dataclass(frozen=True, eq=False)
class SecondaryObjective:
    """A linear objective, for which the criterion may worsen by the fraction `tolerance`.

    `best_value` is the criterion's reference value, where that comes from outside the solve.
    """

    objective: LinearObjective
    name: str
    tolerance: float
    best_value: float | None = None

    def compute_limit(self, value: float) -> float:
        """Return the highest admissible criterion, given the best `value` of this solve."""
        reference = value if self.best_value is None else self.best_value
        return max(value, reference + (self.tolerance + _TIE_TOLERANCE) * abs(reference))


@dataclass(frozen=True, eq=False, kw_only=True)
class ResolvedProblem:
    """The parsed arguments of `Allocation`. ``dataclasses.replace`` derives a variant without reading files.

    Attributes
    ----------
    restrictions
        One for each of `rules`, in order, followed by any others, such as the availability.
    run_count
        The number of new runs; None for the maximum that the restrictions allow.
    """

    study: Study
    objective: Objective
    criterion_name: str
    rules: tuple[Rule, ...]
    restrictions: tuple[Restriction, ...]
    done_mask: Bools
    run_count: int | None
    balance: Balance
    secondary: SecondaryObjective | None
    previous_plan: PreviousPlan | None
    order: RunOrder
    _feasible_sets: list[FeasibleSet] = field(default_factory=list, init=False, repr=False)
    _baselines: dict[FeasibleSet, RandomBaseline] = field(default_factory=dict, init=False, repr=False)

    def get_feasible_set(self, deadline: Deadline | None = None) -> FeasibleSet:
        """Build the feasible set on first use. It is not cached if `deadline` may have affected it."""
        if self._feasible_sets:
            return self._feasible_sets[0]
        done_count = int(self.done_mask.sum())
        feasible_set = build_feasible_set(
            self.study, self.restrictions, done_count, self.run_count, self.balance, deadline
        )
        if deadline is None or not deadline.is_expired:
            self._feasible_sets.append(feasible_set)
        return feasible_set

    def get_baseline(self, feasible_set: FeasibleSet) -> RandomBaseline:
        """Return the random baseline. Plans from the cached feasible set share one, and so its value."""
        baseline = RandomBaseline(self.objective, feasible_set.constraints, feasible_set.design)
        return (
            self._baselines.setdefault(feasible_set, baseline)
            if feasible_set in self._feasible_sets
            else baseline
        )
