"""The random design that a plan is compared with."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fewruns.allocation.constraints import Constraints
from fewruns.allocation.feasibility.moves import sample_random_walk
from fewruns.allocation.objectives.base import Objective
from fewruns.numerics import Floats, Ints

_OPERATION_BUDGET = 2e8
_MAX_DESIGN_COUNT = 51


@dataclass(frozen=True, eq=False)
class RandomBaseline:
    """The design of median value in a random walk from `initial_design`, with a fixed seed.

    It is computed on first use and cached, because it can cost more than the solve itself.
    """

    objective: Objective
    constraints: Constraints
    initial_design: Ints

    @property
    def value(self) -> float:
        """The median value; infinite if most of the designs are singular."""
        return self._median[0]

    def compare_variances(self, design: Ints) -> dict[str, Floats]:
        """Return each cell's prediction variance under `design` and, unless it is singular, the baseline."""
        median_value, median_design = self._median
        variances = {"this plan": self.objective.compute_variances(design)}
        if np.isfinite(median_value):
            variances["a random plan"] = self.objective.compute_variances(median_design)
        return variances

    @cached_property
    def _median(self) -> tuple[float, Ints]:
        run_count, rng = self.constraints.design_size, np.random.default_rng(0)
        design_operations = self.objective.estimate_value_operations(run_count) + 5000 * run_count
        median_rank = int(np.clip(_OPERATION_BUDGET / design_operations, 1, _MAX_DESIGN_COUNT)) // 2
        design_count, stride = 2 * median_rank + 1, run_count // 2 + 50
        designs = sample_random_walk(self.constraints, self.initial_design, design_count, stride, rng)
        values = self.objective.compute_values(designs)
        median_index = np.argsort(values)[median_rank]
        return float(values[median_index]), designs[median_index].copy()
