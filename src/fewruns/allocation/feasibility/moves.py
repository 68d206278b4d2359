"""Moves between feasible designs.

A move follows an alternating path in the user-task graph: remove a run, assign its user another task,
remove that task from another user, and so on until the first task's count is restored. Where a count has
slack, the path may jump to any user or task. Single exchanges, 2 × 2 switches and longer cycles are all
special cases.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fewruns.allocation.constraints import FEASIBILITY_TOLERANCE, Constraints
from fewruns.allocation.objectives.trace_blocks import MAX_MOVE_LENGTH
from fewruns.numerics import Bools, Floats, Ints, compile_without_refcounts

type Int32s = NDArray[np.int32]


class MoveState(NamedTuple):
    """A mutable design, indexed so that each step of a move takes constant time.

    Attributes
    ----------
    runs
        The selected cells that are not required. A run index is an index into this array.
    is_addable
        Whether each cell is free and not selected.
    task_runs, task_run_counts
        For each task, the run indices of its cells, and their number.
    task_run_offsets
        For each run index, its column in `task_runs`.
    candidates, candidate_starts
        The sorted cells that paths sample from, and the index at which each user's cells start.
    reduced_costs
        The reduced cost of each cell. Empty if moves are sampled without regard to cost.
    activity, lower, upper
        A z and its bounds.
    side_starts, side_rows, side_coefficients
        The side constraints in CSC form.
    cells
        The cells that the last move found adds, followed by those that it removes.
    removed_run_indices
        The run indices of the cells that it removes. Its length limits that of a move.
    """

    runs: Ints
    is_addable: Bools
    task_runs: Int32s
    task_run_counts: Ints
    task_run_offsets: Ints
    candidates: Int32s
    candidate_starts: Ints
    reduced_costs: Floats
    activity: Floats
    lower: Floats
    upper: Floats
    side_starts: Int32s
    side_rows: Int32s
    side_coefficients: Floats
    cells: Ints
    removed_run_indices: Ints

    @classmethod
    def from_design(
        cls,
        constraints: Constraints,
        design: Ints,
        candidates: Ints | None = None,
        reduced_costs: Floats | None = None,
        max_move_length: int = MAX_MOVE_LENGTH,
    ) -> MoveState:
        """Index a feasible `design`. By default every free cell is a candidate."""
        user_count, task_count = constraints.shape
        runs = design[constraints.is_free[design]]
        is_addable = constraints.is_free.copy()
        is_addable[runs] = False
        tasks = runs % task_count
        counts = np.bincount(tasks, minlength=task_count)
        offsets = np.empty(len(runs), dtype=np.int64)
        task_starts = np.cumsum(counts) - counts
        offsets[np.argsort(tasks, kind="stable")] = np.arange(len(runs)) - np.repeat(task_starts, counts)
        max_task_runs = int(constraints.upper[user_count : user_count + task_count].max())
        task_runs = np.empty((task_count, max_task_runs), dtype=np.int32)
        task_runs[tasks, offsets] = np.arange(len(runs))
        candidates = constraints.free_cells if candidates is None else candidates
        side_matrix = constraints.side_matrix
        return cls(
            runs=runs,
            is_addable=is_addable,
            task_runs=task_runs,
            task_run_counts=counts,
            task_run_offsets=offsets,
            candidates=candidates.astype(np.int32),
            candidate_starts=np.searchsorted(candidates, np.arange(user_count + 1) * task_count),
            reduced_costs=np.zeros(0) if reduced_costs is None else reduced_costs,
            activity=constraints.compute_activity(design),
            lower=constraints.lower,
            upper=constraints.upper,
            side_starts=side_matrix.indptr.astype(np.int32, copy=False),
            side_rows=side_matrix.indices.astype(np.int32, copy=False),
            side_coefficients=side_matrix.data,
            cells=np.zeros(2 * MAX_MOVE_LENGTH, dtype=np.int64),
            removed_run_indices=np.zeros(max_move_length, dtype=np.int64),
        )


def assemble_design(runs: Ints, constraints: Constraints) -> Ints:
    """Add the required cells to `runs`, or to each row of it, and sort."""
    required_cells = constraints.required_cells
    required_cells = np.broadcast_to(required_cells, (*runs.shape[:-1], len(required_cells)))
    return np.sort(np.concatenate([runs, required_cells], axis=-1), axis=-1)


def sample_random_walk(
    constraints: Constraints, design: Ints, sample_count: int, stride: int, rng: Generator
) -> Ints:
    """Sample designs, about `stride` moves apart, from the Markov chain that starts at `design`."""
    state = MoveState.from_design(constraints, design)
    samples = np.empty((sample_count, len(state.runs)), dtype=np.int64)
    _run_random_walk(state, samples, stride, rng)
    return assemble_design(samples, constraints)


@compile_without_refcounts
def _run_random_walk(state: MoveState, samples: Ints, stride: int, rng: Generator) -> None:
    """Fill each row of `samples` with the runs after 4·`stride` further move attempts."""
    for row in range(len(samples)):
        # Counting accepted moves instead would bias the chain towards designs with many neighbours.
        attempts = 4 * stride
        while attempts > 0:
            cell_count, attempts = find_move(state, 0.0, attempts, rng)
            apply_move(state, cell_count)
        for run_index in range(len(state.runs)):
            samples[row, run_index] = state.runs[run_index]


@compile_without_refcounts
def find_move(state: MoveState, cost_scale: float, attempts: int, rng: Generator) -> tuple[int, int]:
    """Sample a feasible move; return the number of cells it changes (0 if none) and the remaining attempts.

    A path is rejected once its reduced cost exceeds an exponential threshold with mean `cost_scale`.
    """
    runs, candidates, starts = state.runs, state.candidates, state.candidate_starts
    costs, removed_run_indices, cells = state.reduced_costs, state.removed_run_indices, state.cells
    activity, lower, upper, is_addable = state.activity, state.lower, state.upper, state.is_addable
    user_count, task_count, has_costs = len(starts) - 1, len(state.task_runs), len(costs) > 0
    while attempts > 0 and len(runs) and len(candidates):
        attempts -= 1
        run_index = int(rng.random() * len(runs))
        first_task = runs[run_index] % task_count
        cost_budget = -cost_scale * np.log(rng.random()) if has_costs else 0.0
        for step in range(len(removed_run_indices)):
            removed_run_indices[step] = run_index
            cost_budget += costs[runs[run_index]] if has_costs else 0.0
            user = runs[run_index] // task_count
            candidate_count = starts[user + 1] - starts[user]
            if cost_budget < 0:
                break
            if not candidate_count or (activity[user] > lower[user] and rng.random() < 0.6):
                cell = int(candidates[int(rng.random() * len(candidates))])
            else:
                cell = int(candidates[starts[user] + int(rng.random() * candidate_count)])
            user, task = divmod(cell, task_count)

            first_row = user_count + first_task
            is_open_path = activity[first_row] > lower[first_row] and rng.random() < 0.6
            last_cell = cells[step] = cell if is_open_path else user * task_count + first_task
            is_admissible = is_addable[last_cell] and (not has_costs or costs[last_cell] <= cost_budget)
            # Skipping some closures lets long cycles be sampled even where short ones are common.
            if is_admissible and rng.random() < 0.8 and _is_move_feasible(state, step + 1):
                return 2 * step + 2, attempts

            cells[step] = cell
            cost_budget -= costs[cell] if has_costs else 0.0
            if not is_addable[cell] or cost_budget < -cost_scale:
                break
            run_count, task_row = state.task_run_counts[task], user_count + task
            if not run_count or (activity[task_row] < upper[task_row] and rng.random() < 0.3):
                run_index = int(rng.random() * len(runs))
            else:
                run_index = int(state.task_runs[task, int(rng.random() * run_count)])
    return 0, 0


@compile_without_refcounts
def apply_move(state: MoveState, cell_count: int) -> None:
    """Apply the last move found, which changes `cell_count` cells."""
    task_runs, counts, offsets = state.task_runs, state.task_run_counts, state.task_run_offsets
    task_count = len(task_runs)
    _update_activity(state, cell_count, 1.0)
    for run_index in state.removed_run_indices[: cell_count // 2]:
        state.is_addable[state.runs[run_index]] = True
        task = state.runs[run_index] % task_count
        counts[task] -= 1
        last_run_index = task_runs[task, offsets[run_index]] = task_runs[task, counts[task]]
        offsets[last_run_index] = offsets[run_index]
    for step in range(cell_count // 2):
        run_index = state.removed_run_indices[step]
        cell = state.runs[run_index] = state.cells[step]
        state.is_addable[cell] = False
        task = cell % task_count
        task_runs[task, counts[task]] = run_index
        offsets[run_index] = counts[task]
        counts[task] += 1


@compile_without_refcounts
def _is_move_feasible(state: MoveState, length: int) -> bool:
    """Write the removed cells after the `length` added ones, and check the rows that the move changes."""
    cells, run_indices = state.cells, state.removed_run_indices
    activity, lower, upper = state.activity, state.lower, state.upper
    user_count, task_count = len(state.candidate_starts) - 1, len(state.task_runs)
    for step in range(length):
        cells[length + step] = state.runs[run_indices[step]]
        for previous_step in range(step):
            if cells[previous_step] == cells[step] or run_indices[previous_step] == run_indices[step]:
                return False
    _update_activity(state, 2 * length, 1.0)
    is_feasible, tolerance = True, FEASIBILITY_TOLERANCE / 2
    for j in range(2 * length):
        user, task = divmod(cells[j], task_count)
        for row in (user, user_count + task):
            is_feasible &= lower[row] <= activity[row] <= upper[row]
        for k in range(state.side_starts[cells[j]], state.side_starts[cells[j] + 1]):
            row = user_count + task_count + 1 + state.side_rows[k]
            is_feasible &= lower[row] - tolerance <= activity[row] <= upper[row] + tolerance
    _update_activity(state, 2 * length, -1.0)
    return is_feasible


@compile_without_refcounts
def _update_activity(state: MoveState, cell_count: int, direction: float) -> None:
    """Apply the move to A z if `direction` is 1, or revert it if -1."""
    user_count, task_count = len(state.candidate_starts) - 1, len(state.task_runs)
    for j in range(cell_count):
        cell, sign = state.cells[j], direction if 2 * j < cell_count else -direction
        user, task = divmod(cell, task_count)
        state.activity[user] += sign
        state.activity[user_count + task] += sign
        for k in range(state.side_starts[cell], state.side_starts[cell + 1]):
            row = user_count + task_count + 1 + state.side_rows[k]
            state.activity[row] += sign * state.side_coefficients[k]
