"""The search tree: best-bound node selection with diving."""

import heapq
import itertools
import math
from functools import partial
from typing import NamedTuple

import numpy as np

from fewruns.allocation.search.branch_and_bound.criteria import build_local_criterion, build_node_criterion
from fewruns.allocation.search.branch_and_bound.node_solver import (
    FIXED,
    FRACTIONAL,
    MAX_ITERATIONS,
    PRUNED,
    UNFINISHED,
    solve_node,
)
from fewruns.allocation.search.branch_and_bound.presolve import PresolvedProblem
from fewruns.allocation.search.branch_and_bound.program import LOWER, MAXIMUM, UPPER, Node
from fewruns.allocation.search.context import SearchContext
from fewruns.numerics import Ints
from fewruns.solving.interrupts import call_in_thread
from fewruns.status import OPTIMALITY_TOLERANCE

_PRUNING_TOLERANCE = OPTIMALITY_TOLERANCE / 10

_MAX_QUEUE_BYTES = 3e8
# With more variables than this, the kernel returns after each iteration so that the deadline is polled.
_MAX_UNINTERRUPTED_VARIABLES = 300
# With more than this, even one iteration can take seconds, so it runs in a thread that can be abandoned.
_MAX_BLOCKING_VARIABLES = 1000
_ROOT_ACCURACY = 1e-2
_REPORT_INTERVAL = 64


class _OpenNode(NamedTuple):
    """A child that has not been solved: its `parent`, with the limit on `side` of `entities` changed."""

    bound: float
    sequence_number: int
    parent: Node
    side: int
    entities: int | Ints
    limit: float


class SearchTree:
    """Updates the incumbent and the dual bound of `search`. It can be resumed after a node limit.

    Attributes
    ----------
    node_count, operation_count
        The nodes that have been solved, and their approximate number of multiplications.
    """

    def __init__(self, search: SearchContext, problem: PresolvedProblem) -> None:
        self._search, self._problem = search, problem
        self._program, limits = problem.build_program()
        self._orbit_finder = problem.build_orbit_finder(self._program)
        relaxed_weights = search.dual_bound.relaxed_weights
        weights = search.uniform_weights if relaxed_weights is None else relaxed_weights
        # At this scale the gradient's entries are near 1, which the kernels' constants assume.
        self._scale = search.constraints.design_size / search.incumbent.value
        criterion = build_node_criterion(
            problem.objective, self._program, search.incumbent.design, self._scale
        )
        term_count = criterion.factor.shape[1] if criterion and criterion.kind == MAXIMUM else 0
        root = Node.create_root(limits, problem.compute_point(weights), term_count)
        self._criterion = criterion
        # The Python overhead of one kernel call, in the time of as many multiplications.
        self._call_operations = 1e5 + 3e5 * bool(self._orbit_finder) + 2e6 * (criterion is None)
        self._max_queue_length = _MAX_QUEUE_BYTES / (1000 + sum(array.nbytes for array in root))
        self._sequence_numbers = itertools.count(1)
        self._queue: list[_OpenNode] = []
        self._stack = [_OpenNode(0.0, 0, root, LOWER, np.arange(0), 0.0)]
        self.node_count, self.operation_count = 0, 0.0
        self._step_index = len(search.steps)
        search.steps.append("branch and bound")

    @property
    def bound(self) -> float:
        """The global dual bound: the minimum over the open nodes and the cutoff, which bounds the others."""
        return min([self._cutoff, *(node.bound for node in self._stack + self._queue[:1])]) / self._scale

    def explore_nodes(self, node_limit: float = math.inf, operation_limit: float = math.inf) -> None:
        """Solve nodes until the incumbent is proven optimal, or a total reaches its limit."""
        search, stack, queue = self._search, self._stack, self._queue
        try:
            while self.node_count < node_limit and self.operation_count < operation_limit:
                if not stack:
                    if not queue or queue[0].bound >= self._cutoff:
                        break
                    stack.append(queue[0])
                    heapq.heappop(queue)
                # A node is removed only after its children are added, so the bound is valid on Ctrl-C.
                index = len(stack) - 1
                if stack[index].bound < self._cutoff:
                    self._process_node(stack[index])
                    if self.node_count % _REPORT_INTERVAL == 1:
                        self._report_progress()
                del stack[index]
        finally:
            search.dual_bound.update_value(self.bound)
            search.steps[self._step_index] = f"branch and bound ({self.node_count:,} nodes)"

    @property
    def _cutoff(self) -> float:
        """The scaled bound at which a node is pruned."""
        return self._search.incumbent.value * self._scale * (1 - _PRUNING_TOLERANCE)

    def _report_progress(self) -> None:
        search, bound = self._search, self.bound
        search.dual_bound.update_value(bound)
        bound = max(bound, search.dual_bound.value or 0.0)
        search.monitor.report_tree(self.node_count, search.incumbent.value / bound - 1 if bound else math.inf)

    def _process_node(self, open_node: _OpenNode) -> None:
        """Solve a node, submit its point if that is nearly integral, and add its children."""
        node = open_node.parent.copy()
        node.limits[open_node.side, open_node.entities] = open_node.limit
        outcome, bound, entity, value = self._solve_relaxation(node, open_node.bound)
        self.node_count += 1
        if outcome == PRUNED:
            return
        if outcome != FRACTIONAL:
            self._search.incumbent.update_design(self._problem.build_design(node.point))
        if outcome == FIXED:
            return
        split = min(math.floor(value), node.limits[UPPER, entity] - 1)
        # If any entity of an orbit exceeds the split, a symmetric design has this one exceed it.
        orbit = self._orbit_finder.find_orbit(node.limits, entity) if self._orbit_finder else entity
        down = _OpenNode(bound, -next(self._sequence_numbers), node, UPPER, orbit, split)
        up = _OpenNode(bound, -next(self._sequence_numbers), node, LOWER, entity, split + 1)
        nearer, farther = (up, down) if value - split > 0.5 else (down, up)
        if len(self._queue) < self._max_queue_length:
            heapq.heappush(self._queue, farther)
        else:
            self._stack.append(farther)
        self._stack.append(nearer)

    def _solve_relaxation(self, node: Node, bound: float) -> tuple[int, float, int, float]:
        """Call `solve_node` until it finishes. Return the outcome, bound, branching entity and its value."""
        program, cutoff = self._program, self._cutoff
        accuracy = 1.0 if self.node_count else _ROOT_ACCURACY
        if self._criterion and len(node.point) <= _MAX_UNINTERRUPTED_VARIABLES:
            stops = [MAX_ITERATIONS]
        else:
            # The call that stops at 0 only moves the point to where the first iteration evaluates it.
            stops = list(range(MAX_ITERATIONS + 1))
        start = 0
        for stop in stops:
            self._search.monitor.poll_deadline()
            criterion = self._criterion or build_local_criterion(
                self._problem.objective, program, node.point, self._scale
            )
            run_kernel = partial(solve_node, program, criterion, node, bound, cutoff, accuracy, start, stop)
            outcome, bound, entity, value, operation_count = (
                call_in_thread(run_kernel, deadline=self._search.monitor.deadline)
                if len(node.point) > _MAX_BLOCKING_VARIABLES
                else run_kernel()
            )
            self.operation_count += operation_count + self._call_operations
            if outcome != UNFINISHED:
                break
            start = stop
        return outcome, bound, entity, value
