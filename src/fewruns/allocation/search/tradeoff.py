"""Simulated annealing on a linear cost, subject to a limit on a variance criterion.

Moves are accepted on cost + μ·criterion. The multiplier μ grows while the criterion exceeds its limit and
decays otherwise, so the chain oscillates across the limit, and the cheapest design within it is recorded.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from fewruns.allocation.feasibility.moves import MoveState, apply_move, assemble_design, find_move
from fewruns.allocation.objectives.linear import ConstrainedCost
from fewruns.allocation.objectives.move_scoring import MoveScorer, accept_move, score_move
from fewruns.allocation.search.context import SearchContext
from fewruns.allocation.search.exchange import (
    OPERATIONS_PER_ATTEMPT,
    UPHILL_SAMPLE_SIZE,
    ReducedCostFilter,
    ScorerFactory,
    create_move_state,
    estimate_temperature,
)
from fewruns.numerics import Floats, Ints, compile_without_refcounts

_MIN_BATCH_COUNT = 30
_MIN_EVALUATION_COUNT = 2
_MAX_FINAL_BATCH_COUNT = 5
_MAX_BATCH_OPERATIONS = 1e9
_ACCEPTANCE_RATES = 1e-2, 2e-4
# The largest change in log μ during the first batch, and during the last.
_LOG_MULTIPLIER_STEPS = 0.5, 0.1
_FINAL_LOG_MULTIPLIER_STEP = 0.7
_FILTER_SCALE_FACTOR = 0.2
_MAX_MULTIPLIER_RATIO = 1e3


class _ChainSettings(NamedTuple):
    """The parameters of one batch. log μ changes by `adaptation_rate` for each attempt."""

    temperature: float
    adaptation_rate: float
    min_multiplier: float
    max_multiplier: float
    max_violation: float
    reduced_cost_scale: float
    attempts_per_score: int


@dataclass(eq=False)
class _ChainState:
    """A design, the estimated slack of its criterion, and the adaptive parameters.

    `mean_step` is the mean absolute change in the criterion over the moves that the last batch scored.
    """

    design: Ints
    slack: float
    multiplier: float
    mean_step: float = 0.0
    uphill_deltas: Floats = field(default_factory=lambda: np.zeros(UPHILL_SAMPLE_SIZE))


@dataclass(frozen=True, eq=False)
class TradeoffAnnealer:
    """Improves the incumbent of `search`, whose objective is `objective`.

    Attributes
    ----------
    multiplier
        An estimate of the cost that one unit of the criterion is worth.
    cost_filter
        The reduced costs that select the candidate cells, and their minimum scale; None for all cells.
    """

    search: SearchContext
    objective: ConstrainedCost
    multiplier: float
    cost_filter: ReducedCostFilter | None

    def run_cooling_cycle(
        self, design: Ints, build_scorer: ScorerFactory, operation_budget: float, is_hard_limit: bool = False
    ) -> None:
        """Anneal from `design`. With `is_hard_limit`, no move may exceed the limit on the criterion."""
        objective = self.objective
        chain = _ChainState(design, objective.limit - objective.evaluate_criterion(design), self.multiplier)
        batch_count = max(_MIN_BATCH_COUNT, int(operation_budget / _MAX_BATCH_OPERATIONS))
        attempt_count = int(operation_budget / batch_count / OPERATIONS_PER_ATTEMPT) + 1
        # A short first batch measures the steps and the uphill deltas.
        self._run_batch(chain, build_scorer, attempt_count // 10, is_hard_limit, 0.0, 0.0)
        run_batch = partial(self._run_batch, chain, build_scorer, attempt_count, is_hard_limit)
        # A scorer may be a surrogate, so evaluations correct the slack, as often as their cost allows.
        affordable_count = operation_budget / objective.estimate_value_operations(len(design)) / 2
        evaluation_interval = math.ceil(batch_count / max(affordable_count, _MIN_EVALUATION_COUNT))
        acceptance_rates = np.geomspace(*_ACCEPTANCE_RATES, batch_count)
        log_steps = np.geomspace(*_LOG_MULTIPLIER_STEPS, batch_count)
        for index, (acceptance_rate, log_step) in enumerate(zip(acceptance_rates, log_steps, strict=True)):
            temperature = estimate_temperature(chain.uphill_deltas[chain.uphill_deltas > 0], acceptance_rate)
            best_design = run_batch(temperature, log_step)
            if evaluation_interval == 1:
                self._update_incumbent(best_design)
            if index % evaluation_interval == evaluation_interval * 2 // 3:
                chain.slack = objective.limit - objective.evaluate_criterion(chain.design)
                if chain.slack == -np.inf:
                    return
                self._update_incumbent(chain.design)
        # The descent ends on the limit. If the scorer's error leaves it outside, the margin increases.
        margin = 0.0
        for _ in range(_MAX_FINAL_BATCH_COUNT):
            chain.slack -= margin
            chain.design = run_batch(0.0, _FINAL_LOG_MULTIPLIER_STEP)
            chain.slack = objective.limit - objective.evaluate_criterion(chain.design)
            self._update_incumbent(chain.design)
            if chain.slack >= 0 or chain.slack == -np.inf:
                return
            margin = 2 * margin + abs(chain.slack) / 4

    def _run_batch(
        self,
        chain: _ChainState,
        build_scorer: ScorerFactory,
        attempt_count: int,
        is_hard_limit: bool,
        temperature: float,
        log_step: float,
    ) -> Ints:
        """Advance `chain`. Return the cheapest design within the limit, or the last one if there is none."""
        constraints = self.search.constraints
        self.search.monitor.poll_deadline()
        cost_filter, scorer = self._widen_filter(chain), build_scorer(chain.design)
        state = create_move_state(constraints, chain.design, cost_filter)
        settings = _ChainSettings(
            temperature=temperature,
            adaptation_rate=log_step / min(attempt_count, 300 * len(state.runs)),
            min_multiplier=self.multiplier / _MAX_MULTIPLIER_RATIO,
            max_multiplier=self.multiplier * _MAX_MULTIPLIER_RATIO,
            max_violation=0.0 if is_hard_limit else np.inf,
            reduced_cost_scale=0.0 if cost_filter is None else cost_filter.scale,
            attempts_per_score=int(scorer.estimate_operations() / OPERATIONS_PER_ATTEMPT),
        )
        best_runs = state.runs.copy()
        chain.slack, chain.multiplier, chain.mean_step = _run_adaptive_chain(
            state,
            scorer,
            self.objective.costs,
            settings,
            chain.slack,
            chain.multiplier,
            attempt_count,
            best_runs,
            chain.uphill_deltas,
            self.search.rng,
        )
        chain.design = assemble_design(state.runs, constraints)
        return assemble_design(best_runs, constraints)

    def _update_incumbent(self, design: Ints) -> None:
        """Evaluate the criterion only if `design` is cheaper than the incumbent."""
        if self.objective.costs[design].sum() < self.search.incumbent.value:
            self.search.incumbent.update_design(design)

    def _widen_filter(self, chain: _ChainState) -> ReducedCostFilter | None:
        """Return the filter, scaled to the reduced cost that a move's effect on the criterion offsets."""
        if self.cost_filter is None:
            return None
        constraints, reduced_costs = self.search.constraints, self.cost_filter.reduced_costs
        if self.objective.criterion.has_dense_optimum:
            scale = _FILTER_SCALE_FACTOR * chain.multiplier * chain.mean_step
        else:
            # These reduced costs include the criterion's gradient, so the design itself shows the scale.
            penalties = np.where(constraints.build_mask(chain.design), reduced_costs, -reduced_costs)
            penalties = penalties[constraints.is_free & (penalties > 0)]
            scale = 1.5 * float(penalties.mean()) if len(penalties) else 0.0
        return ReducedCostFilter(reduced_costs, max(scale, self.cost_filter.scale))


@compile_without_refcounts
def _run_adaptive_chain(
    state: MoveState,
    scorer: MoveScorer,
    costs: Floats,
    settings: _ChainSettings,
    slack: float,
    multiplier: float,
    remaining_attempts: int,
    best_runs: Ints,
    uphill_deltas: Floats,
    rng: Generator,
) -> tuple[float, float, float]:
    """Return the final slack of the criterion, the final multiplier, and the mean absolute step.

    Writes the cheapest runs with non-negative slack to `best_runs`, and rejected deltas to `uphill_deltas`.
    """
    total_cost, best_cost, is_best_unsaved, rejection_count = 0.0, 0.0 if slack >= 0 else np.inf, False, 0
    previous_attempts, step_sum, step_count = remaining_attempts, 0.0, 0
    while remaining_attempts > 0:
        cell_count, remaining_attempts = find_move(
            state, settings.reduced_cost_scale, remaining_attempts, rng
        )
        if not cell_count:
            break
        remaining_attempts -= settings.attempts_per_score
        log_step = settings.adaptation_rate * (previous_attempts - remaining_attempts)
        multiplier *= np.exp(log_step if slack < 0 else -log_step)
        multiplier = min(max(multiplier, settings.min_multiplier), settings.max_multiplier)
        previous_attempts, cost_delta = remaining_attempts, 0.0
        for j in range(cell_count):
            cost_delta += costs[state.cells[j]] if 2 * j < cell_count else -costs[state.cells[j]]
        max_delta = (-settings.temperature * np.log(1.0 - rng.random()) - cost_delta) / multiplier
        max_delta = min(max_delta, max(slack, 0.0) + settings.max_violation)
        delta = score_move(scorer, state.cells, cell_count, max_delta)
        if delta < np.inf:
            step_sum, step_count = step_sum + abs(delta), step_count + 1
        if not delta < max_delta:
            if delta < np.inf:
                uphill_deltas[rejection_count % len(uphill_deltas)] = cost_delta + multiplier * delta
                rejection_count += 1
            continue
        slack, total_cost = slack - delta, total_cost + cost_delta
        if slack >= 0 and total_cost < best_cost:
            best_cost, is_best_unsaved = total_cost, True
        elif is_best_unsaved:
            is_best_unsaved = False
            for index in range(len(best_runs)):
                best_runs[index] = state.runs[index]
        accept_move(scorer, state.cells, cell_count)
        apply_move(state, cell_count)
        remaining_attempts -= settings.attempts_per_score
    for index in range(len(best_runs) if is_best_unsaved or best_cost == np.inf else 0):
        best_runs[index] = state.runs[index]
    return slack, multiplier, step_sum / max(step_count, 1)
