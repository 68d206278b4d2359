"""The budget problem in closed form: π = clip(λ √(w / c), lower bound, 1) for one level λ."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fewruns.labelling.sampling.variance import compute_variance
from fewruns.numerics import Bools, Floats


@dataclass(frozen=True, eq=False)
class WaterFillingProblem:
    """Inputs of the water-filling problem, whose variance is `fixed_variance` + Σ weights · (1/π − 1).

    `previous_probabilities` incur no cost; each inclusion probability is at least `lower_bounds`.
    """

    weights: Floats
    costs: Floats
    previous_probabilities: Floats
    lower_bounds: Floats
    fixed_variance: float = 0.0

    def compute_cost(self, probabilities: Floats) -> float:
        """Return the expected cost of the new labels."""
        return float(self.costs @ (probabilities - self.previous_probabilities))

    def compute_total_variance(self, probabilities: Floats) -> float:
        """Return the variance, including `fixed_variance`."""
        return self.fixed_variance + compute_variance(self.weights, probabilities)

    def solve_for_budget(self, budget: float) -> Floats:
        """Return the minimum-variance probabilities whose expected new cost is within `budget`."""
        total_budget = budget + float(self.costs @ self.previous_probabilities)
        return minimise_variance(self.weights, self.costs, self.lower_bounds, total_budget)

    def compute_reserve(self, probabilities: Floats, budget: float) -> tuple[float, int]:
        """Return the reserve that keeps every cube draw within `budget`, and the costliest fractional item.

        A draw's cost equals its mean until one fractional item remains, so it exceeds the mean by less
        than that item's cost. With equal costs, an integer expected number of labels suffices.
        """
        is_new = probabilities > self.previous_probabilities
        fractional_costs = np.where(is_new & (probabilities < 1), self.costs, 0.0)
        costliest_item = int(fractional_costs.argmax())
        max_cost, new_costs = float(fractional_costs[costliest_item]), self.costs[is_new]
        if max_cost == 0 or (new_costs[new_costs > 0] != max_cost).any():
            return max_cost, costliest_item
        remainder = budget - max_cost * np.floor(budget / max_cost + 1e-9)
        return float(remainder) if remainder > 1e-9 * max_cost else 0.0, costliest_item


def minimise_variance(weights: Floats, costs: Floats, lower_bounds: Floats, budget: float) -> Floats:
    """Return the minimum-variance probabilities whose expected cost is within `budget`."""
    slopes, lower_bounds = _compute_slopes(weights, costs, lower_bounds)
    pi, is_free = _find_segment(slopes, lower_bounds, lambda pi: float(costs @ pi) >= budget)
    if is_free.any():
        level = (budget - costs[~is_free] @ pi[~is_free]) / (costs[is_free] @ slopes[is_free])
        pi[is_free] = level * slopes[is_free]
    return _clip_probabilities(pi, lower_bounds)


def minimise_cost(
    weights: Floats,
    costs: Floats,
    lower_bounds: Floats,
    max_variance: float,
    path_weights: Floats | None = None,
) -> Floats:
    """Return the cheapest probabilities within `max_variance`, on the path of `path_weights` if given."""
    slopes, lower_bounds = _compute_slopes(
        weights if path_weights is None else path_weights, costs, lower_bounds
    )
    pi, is_free = _find_segment(
        slopes, lower_bounds, lambda pi: compute_variance(weights, pi) <= max_variance
    )
    if is_free.any():
        capacity = max_variance - compute_variance(weights[~is_free], pi[~is_free]) + weights[is_free].sum()
        # The last factor keeps the variance within its limit despite rounding error.
        pi[is_free] = slopes[is_free] * (weights[is_free] / slopes[is_free]).sum() / capacity * (1 + 1e-13)
    return _clip_probabilities(pi, lower_bounds)


def _compute_slopes(weights: Floats, costs: Floats, lower_bounds: Floats) -> tuple[Floats, Floats]:
    """Return dπ/dλ = √(w / c), and the lower bounds raised to 1 for relevant items of zero cost."""
    slopes = np.sqrt(np.divide(weights, costs, out=np.zeros_like(weights), where=costs > 0))
    return slopes, np.where((costs == 0) & (weights + lower_bounds > 0), 1.0, lower_bounds)


def _find_segment(
    slopes: Floats, lower_bounds: Floats, is_sufficient: Callable[[Floats], bool]
) -> tuple[Floats, Bools]:
    """Bisect for the segment of λ where `is_sufficient` turns true. Return π there, and its free entries."""
    is_variable = (slopes > 0) & (lower_bounds < 1)
    is_bounded = is_variable & (lower_bounds > 0)
    breakpoints = np.concatenate(
        [[0.0], lower_bounds[is_bounded] / slopes[is_bounded], 1 / slopes[is_variable]]
    )
    breakpoints.sort()
    index = bisect_left(
        breakpoints, True, key=lambda level: is_sufficient(np.clip(level * slopes, lower_bounds, 1))
    )
    if index in (0, len(breakpoints)):
        return np.where(is_variable & (index > 0), 1.0, lower_bounds), np.zeros_like(is_variable)
    pi = np.clip((breakpoints[index - 1] + breakpoints[index]) / 2 * slopes, lower_bounds, 1)
    return pi, (pi > lower_bounds) & (pi < 1)


def _clip_probabilities(probabilities: Floats, lower_bounds: Floats) -> Floats:
    """Clip to [lower_bounds, 1], rounding values within rounding error of 1 up to it."""
    return np.where(probabilities > 1 - 1e-13, 1.0, np.maximum(probabilities, lower_bounds))
