"""Repair an infeasible design by swaps, with a weight on each row that grows while the row stays violated.

This is the breakout method. It takes time proportional to the number of violated rows, which makes it much
faster than a MILP when there are thousands of sparse rows, but it proves nothing when it fails.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from fewruns.allocation.constraints import Constraints
from fewruns.allocation.feasibility.moves import Int32s
from fewruns.numerics import Bools, Floats, Ints, compile_without_refcounts

_MAX_SCANNED_CELLS = 8192
_MAX_SCORED_CELLS = 64
_MAX_SAMPLED_ROWS = 48
_MAX_STALLED_STEPS = 2000
_PRIORITY_WEIGHT = 1e-3
_TABU_STEPS = 3
_TOLERANCE = 1e-11
_WEIGHT_INCREMENT = 0.25


class _RepairState(NamedTuple):
    """A mutable design, with its violated rows.

    Attributes
    ----------
    flip_signs
        The change in z from flipping each cell: 1 if it is unselected, −1 if selected, and 0 if fixed.
    tabu_steps
        The step until which each cell may not be flipped.
    row_starts, row_cells, row_coefficients, cell_starts, cell_rows, cell_coefficients
        The side rows in CSR form and in CSC form.
    queue, is_queued, queue_length
        A list that contains every violated row, its membership mask, and its length in a one-element array.
    """

    user_count: int
    task_count: int
    flip_signs: Floats
    priorities: Floats
    tabu_steps: Ints
    activity: Floats
    lower: Floats
    upper: Floats
    row_weights: Floats
    row_starts: Int32s
    row_cells: Int32s
    row_coefficients: Floats
    cell_starts: Int32s
    cell_rows: Int32s
    cell_coefficients: Floats
    queue: Ints
    is_queued: Bools
    queue_length: Ints


def repair_by_local_search(
    constraints: Constraints, design: Ints, priorities: Floats, rng: Generator
) -> Ints:
    """Return a design near `design` that is feasible, or else has few violations.

    Among equally good swaps, cells with high `priorities` are selected.
    """
    rows, columns, row_count = constraints.side_matrix_by_row, constraints.side_matrix, len(constraints.lower)
    flip_signs = np.where(constraints.build_mask(design), -1.0, 1.0) * constraints.is_free
    state = _RepairState(
        *constraints.shape,
        flip_signs=flip_signs,
        priorities=priorities,
        tabu_steps=np.zeros(constraints.cell_count, dtype=np.int64),
        activity=constraints.compute_activity(design).astype(float),
        lower=constraints.lower,
        upper=constraints.upper,
        # One swap repairs a side row and violates two count rows, so a side row starts with their weight.
        row_weights=np.where(np.arange(row_count) > constraints.total_row, 2.0, 1.0),
        row_starts=rows.indptr.astype(np.int32, copy=False),
        row_cells=rows.indices.astype(np.int32, copy=False),
        row_coefficients=rows.data,
        cell_starts=columns.indptr.astype(np.int32, copy=False),
        cell_rows=columns.indices.astype(np.int32, copy=False),
        cell_coefficients=columns.data,
        queue=np.arange(row_count),
        is_queued=np.ones(row_count, dtype=bool),
        queue_length=np.array([row_count]),
    )
    _run_breakout(state, rng)
    return np.flatnonzero((flip_signs < 0) | constraints.required)


@compile_without_refcounts
def _run_breakout(state: _RepairState, rng: Generator) -> None:
    """Swap cells in random violated rows until there are none, or their number stops decreasing."""
    total_row = state.user_count + state.task_count
    step, improvement_step, min_queue_length = 0, 0, len(state.queue)
    while state.queue_length[0] and step - improvement_step < _MAX_STALLED_STEPS + 10 * min(
        min_queue_length, 200
    ):
        index = int(rng.random() * state.queue_length[0])
        row = state.queue[index]
        if _compute_penalty(state, row, 0.0) == 0:
            state.queue_length[0] -= 1
            state.queue[index], state.is_queued[row] = state.queue[state.queue_length[0]], False
            if state.queue_length[0] < min_queue_length:
                improvement_step, min_queue_length = step, state.queue_length[0]
            continue
        step += 1
        direction = 1.0 if state.activity[row] < state.lower[row] else -1.0
        cell, gain = _select_flip(state, row, direction, step, rng)
        if cell < 0:
            continue
        sign, partner, partner_gain = state.flip_signs[cell], -1, 0.0
        _flip_cell(state, cell)
        state.tabu_steps[cell] = step
        if _compute_penalty(state, total_row, 0.0) > _compute_penalty(state, total_row, -sign):
            partner, partner_gain = _select_partner(state, cell, step, rng)
        if gain + partner_gain < 0.25:
            state.row_weights[row] += _WEIGHT_INCREMENT
        if gain + partner_gain < -0.25:
            _flip_cell(state, cell)
            continue
        state.tabu_steps[cell] = step + int(rng.random() * _TABU_STEPS) + 1
        if partner >= 0:
            _flip_cell(state, partner)
            state.tabu_steps[partner] = state.tabu_steps[cell]


@compile_without_refcounts
def _select_partner(state: _RepairState, cell: int, step: int, rng: Generator) -> tuple[int, float]:
    """Return the best opposite flip after that of `cell`, and its gain. It restores the total."""
    user, task = divmod(cell, state.task_count)
    sign, total_row = state.flip_signs[cell], state.user_count + state.task_count
    best_cell, best_gain = -1, -np.inf
    for row in (state.user_count + task, user, total_row):
        candidate, gain = _select_flip(state, row, sign, step, rng)
        if gain > best_gain:
            best_cell, best_gain = candidate, gain
    # A sample of a long row seldom has the cell where it crosses a violated row, which repairs both.
    offset = int(rng.random() * state.queue_length[0])
    for index in range(min(state.queue_length[0], _MAX_SAMPLED_ROWS)):
        row = state.queue[(offset + index) % state.queue_length[0]]
        candidate = (
            row * state.task_count + task if row < state.user_count else cell - task + row - state.user_count
        )
        if row < total_row and state.flip_signs[candidate] == sign and state.tabu_steps[candidate] < step:
            gain = _compute_gain(state, candidate) + _PRIORITY_WEIGHT * sign * state.priorities[candidate]
            if gain > best_gain:
                best_cell, best_gain = candidate, gain
    return best_cell, best_gain


@compile_without_refcounts
def _select_flip(
    state: _RepairState, row: int, direction: float, step: int, rng: Generator
) -> tuple[int, float]:
    """Return the best of a sample of the flips that move `row` in `direction`, and its gain; -1 if none."""
    user_count, task_count = state.user_count, state.task_count
    side_row = row - user_count - task_count - 1
    if row < user_count:
        start, stride, length = row * task_count, 1, task_count
    elif side_row < -1:
        start, stride, length = row - user_count, task_count, user_count
    elif side_row == -1:
        start, stride, length = 0, 1, user_count * task_count
    else:
        start, stride, length = (
            state.row_starts[side_row],
            1,
            state.row_starts[side_row + 1] - state.row_starts[side_row],
        )
    # Ignoring the priorities in some steps prevents cycling among the same cells.
    priority_weight = _PRIORITY_WEIGHT if rng.random() < 0.8 else 0.0
    offset, scored_count, best_cell, best_gain = int(rng.random() * length), 0, -1, -np.inf
    for _ in range(min(length, _MAX_SCANNED_CELLS)):
        offset = offset + 1 if offset + 1 < length else 0
        entry = start + offset * stride
        cell, coefficient = (
            (entry, 1.0) if side_row < 0 else (state.row_cells[entry], state.row_coefficients[entry])
        )
        sign = state.flip_signs[cell]
        if sign * coefficient * direction <= 0 or state.tabu_steps[cell] >= step:
            continue
        gain = _compute_gain(state, cell) + priority_weight * sign * state.priorities[cell]
        if gain > best_gain:
            best_cell, best_gain = cell, gain
        scored_count += 1
        if scored_count == _MAX_SCORED_CELLS:
            break
    return best_cell, best_gain


@compile_without_refcounts
def _compute_gain(state: _RepairState, cell: int) -> float:
    """Compute the decrease in the total penalty if `cell` is flipped."""
    user, task = divmod(cell, state.task_count)
    sign, total_row, gain = state.flip_signs[cell], state.user_count + state.task_count, 0.0
    for row in (user, state.user_count + task, total_row):
        gain += _compute_penalty(state, row, 0.0) - _compute_penalty(state, row, sign)
    for entry in range(state.cell_starts[cell], state.cell_starts[cell + 1]):
        row, change = total_row + 1 + state.cell_rows[entry], sign * state.cell_coefficients[entry]
        gain += _compute_penalty(state, row, 0.0) - _compute_penalty(state, row, change)
    return gain


@compile_without_refcounts
def _compute_penalty(state: _RepairState, row: int, change: float) -> float:
    """Compute the weighted violation of `row` after a `change` in its activity.

    The jump at 0 makes small violations count. Above 0 the penalty is convex, or violations would
    accumulate in a few rows that cannot be repaired.
    """
    activity = state.activity[row] + change
    violation = max(state.lower[row] - activity, activity - state.upper[row])
    penalty = max(0.5 + 0.5 * violation, 1.5 * violation - 0.5)
    return float(state.row_weights[row] * penalty) if violation > _TOLERANCE else 0.0


@compile_without_refcounts
def _flip_cell(state: _RepairState, cell: int) -> None:
    """Flip `cell`, and update its rows."""
    user, task = divmod(cell, state.task_count)
    sign, total_row = state.flip_signs[cell], state.user_count + state.task_count
    state.flip_signs[cell] = -sign
    for row in (user, state.user_count + task, total_row):
        _update_row(state, row, sign)
    for entry in range(state.cell_starts[cell], state.cell_starts[cell + 1]):
        _update_row(state, total_row + 1 + state.cell_rows[entry], sign * state.cell_coefficients[entry])


@compile_without_refcounts
def _update_row(state: _RepairState, row: int, change: float) -> None:
    """Add `change` to the activity of `row`, and queue the row if it becomes violated."""
    state.activity[row] += change
    if not state.is_queued[row] and _compute_penalty(state, row, 0.0) > 0:
        state.queue[state.queue_length[0]], state.is_queued[row] = row, True
        state.queue_length[0] += 1
