"""The change in tr(B H) under a move, by Sherman–Morrison updates of H = M⁻¹.

A move adds some cells and removes as many. With w = Hx and c = ±1 + xᵀw, each updates H to H − wwᵀ/c.
"""

from typing import NamedTuple

import numpy as np

from fewruns.allocation.features import Features
from fewruns.numerics import Floats, Ints, compile_without_refcounts

MAX_MOVE_LENGTH = 6

_EMPTY_VECTOR = np.zeros(0)


class TraceBlock(NamedTuple):
    """A term Σ tr(B H), with one H for all cells, or one for each user, or one for each task.

    Attributes
    ----------
    user, task, pair
        The arrays of `Features`.
    scales
        If not empty, the factor by which each cell's vector is multiplied.
    user_stride, task_stride
        Cell (u, t) is in the group ``u * user_stride + t * task_stride``.
    inverses, target
        H for each group, and B.
    groups, vectors, directions, pivots
        The group, x, w and c of each cell in the last move scored.
    """

    user: Floats
    task: Floats
    pair: Floats
    scales: Floats
    user_stride: int
    task_stride: int
    inverses: Floats
    target: Floats
    groups: Ints
    vectors: Floats
    directions: Floats
    pivots: Floats

    @classmethod
    def from_groups(
        cls,
        features: Features,
        inverses: Floats,
        target: Floats,
        strides: tuple[int, int],
        scales: Floats = _EMPTY_VECTOR,
    ) -> TraceBlock:
        """Create a block with one H for each group. `inverses` and `target` are copied."""
        max_cells = 2 * MAX_MOVE_LENGTH
        user, task, pair = map(np.ascontiguousarray, (features.user, features.task, features.pair))
        vectors, directions = np.zeros((2, max_cells, features.dimension))
        groups, pivots = np.zeros(max_cells, dtype=np.int64), np.zeros(max_cells)
        return cls(
            user,
            task,
            pair,
            scales,
            *strides,
            inverses.copy(),
            target.copy(),
            groups,
            vectors,
            directions,
            pivots,
        )

    @classmethod
    def from_shared_inverse(cls, features: Features, inverse: Floats, target: Floats) -> TraceBlock:
        """Create a block with one H for all cells."""
        return cls.from_groups(features, inverse[np.newaxis], target, (0, 0))


@compile_without_refcounts
def compute_row_dot(left: Floats, i: int, right: Floats, j: int) -> float:
    """Compute left[i]·right[j]."""
    total = 0.0
    for k in range(left.shape[1]):
        total += left[i, k] * right[j, k]
    return total


@compile_without_refcounts
def _compute_row_dot_pair(left: Floats, i: int, right: Floats, j: int) -> tuple[float, float]:
    """Compute left[i]·right[j] and left[i]·right[j + 1] in one pass."""
    first = second = 0.0
    for k in range(left.shape[1]):
        first += left[i, k] * right[j, k]
        second += left[i, k] * right[j + 1, k]
    return first, second


@compile_without_refcounts
def compute_trace_delta(block: TraceBlock, cells: Ints, cell_count: int) -> float:
    """Compute the change in Σ tr(B H) when the first half of the cells is added and the second removed."""
    x, w, pivots, groups, target = block.vectors, block.directions, block.pivots, block.groups, block.target
    additive_dimension, p = block.user.shape[1], x.shape[1]
    for j in range(cell_count):
        user, task = divmod(cells[j], len(block.task))
        groups[j] = user * block.user_stride + task * block.task_stride
        for k in range(additive_dimension):
            x[j, k] = block.user[user, k] + block.task[task, k]
        for k in range(p - additive_dimension):
            x[j, additive_dimension + k] = block.pair[cells[j], k]
        for k in range(p if len(block.scales) else 0):
            x[j, k] *= block.scales[cells[j]]
    for j in range(0, cell_count, 2):
        inverse, next_inverse = block.inverses[groups[j]], block.inverses[groups[j + 1]]
        for m in range(p):
            w[j, m], w[j + 1, m] = _compute_row_dot_pair(inverse, m, x, j)
        for m in range(p if groups[j] != groups[j + 1] else 0):
            w[j + 1, m] = compute_row_dot(next_inverse, m, x, j + 1)
    for j in range(cell_count):
        for i in range(j):
            if groups[i] == groups[j]:
                coefficient = compute_row_dot(w, i, x, j) / pivots[i]
                for k in range(p):
                    w[j, k] -= coefficient * w[i, k]
        pivots[j] = compute_row_dot(x, j, w, j) + (1.0 if 2 * j < cell_count else -1.0)
        if 2 * j >= cell_count and pivots[j] > -1e-7:
            return np.inf  # Removing this cell would make M singular.
    delta = 0.0
    for j in range(0, cell_count, 2):
        first_form = second_form = 0.0
        for m in range(len(target)):
            first_dot, second_dot = _compute_row_dot_pair(target, m, w, j)
            first_form, second_form = first_form + w[j, m] * first_dot, second_form + w[j + 1, m] * second_dot
        delta -= first_form / pivots[j] + second_form / pivots[j + 1]
    return delta
