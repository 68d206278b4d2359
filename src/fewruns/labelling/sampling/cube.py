"""The cube method of Deville and Tillé: a balanced draw with exact inclusion probabilities.

The probabilities follow a martingale in the subspace where the balancing equations hold, until each is
0 or 1. With k equations, only k + 1 items move at a time. As in the simplex method, the inverse of the
k × k basis is updated by pivots, so a step costs O(k²).
"""

import numpy as np

from fewruns.numerics import Bools, Floats, Ints, compile_without_refcounts, compiled

_INTEGRALITY_TOLERANCE = 1e-9
_MIN_PIVOT = 1e-7
# The basis inverse is rebuilt after this many items, which bounds its accumulated rounding error.
_BATCH_SIZE = 256


def draw_cube_sample(
    probabilities: Floats,
    costs: Floats,
    balancing_variables: Floats,
    rng: np.random.Generator,
    order: Ints | None = None,
) -> Bools:
    """Return the mask of a sample that is balanced on `costs` and `balancing_variables`, items × variables.

    The landing phase drops the variables from last to first, and the cost last of all. So the sample's
    cost is within one item's cost of its mean, and with equal costs an integer Σπ is the exact size.

    The items are processed in `order`, by default a random one, and every prefix of it is nearly balanced.
    With no balancing variables this is the ordered pivotal method.
    """
    is_drawn = probabilities >= 1
    is_fractional = (probabilities > 0) & ~is_drawn
    fractional = (
        rng.permutation(np.flatnonzero(is_fractional)) if order is None else order[is_fractional[order]]
    )
    if fractional.size:
        pi = probabilities[fractional]
        matrix = np.empty((len(pi), 1 + balancing_variables.shape[1]))
        matrix[:, 0] = costs[fractional]
        if balancing_variables.size:
            matrix[:, 1:] = balancing_variables.take(fractional, axis=0) / pi[:, None]
        norms = np.sqrt(np.einsum("ij,ij->j", matrix, matrix) / len(matrix))
        matrix /= np.where(norms > 0, norms, 1.0)
        _round_probabilities(pi, matrix, rng.random(pi.size), np.arange(pi.size))
        is_drawn[fractional] = pi > 0.5
    return is_drawn


@compiled
def _round_probabilities(pi: Floats, matrix: Floats, uniforms: Floats, queue: Ints) -> None:
    """Move `pi` to a vertex in place. Each item that becomes integral uses a uniform and leaves `queue`."""
    front, equation_count = 0, matrix.shape[1]
    while equation_count > 0:
        end = min(front + _BATCH_SIZE, len(queue))
        front = _run_flight_phase(pi, matrix, uniforms, queue, front, end, equation_count)
        if end == len(queue):
            equation_count -= 1
    for index in range(front, len(queue)):
        probability = pi[queue[index]]
        pi[queue[index]] = probability > 1 - _INTEGRALITY_TOLERANCE or (
            probability > _INTEGRALITY_TOLERANCE and uniforms[index] < probability
        )


@compiled
def _run_flight_phase(
    pi: Floats, matrix: Floats, uniforms: Floats, queue: Ints, front: int, end: int, equation_count: int
) -> int:
    """Round all but at most `equation_count` items of ``queue[front:end]``, and return the new front."""
    inverse = np.zeros((equation_count, equation_count))
    for row in range(equation_count):
        inverse[row, row] = 1.0
    basis = np.full(equation_count, -1)
    direction = np.empty(equation_count)

    for index in range(front, end):
        item = queue[index]
        pivot_row, largest_pivot = -1, _MIN_PIVOT
        for row in range(equation_count):
            coordinate = 0.0
            for k in range(equation_count):
                coordinate += inverse[row, k] * matrix[item, k]
            direction[row] = coordinate
            if basis[row] < 0 and abs(coordinate) > largest_pivot:
                pivot_row, largest_pivot = row, abs(coordinate)
        if pivot_row < 0:
            pivot_row = _take_random_step(pi, matrix, basis, direction, item, uniforms[front])
            front += 1
        if pivot_row >= 0:
            basis[pivot_row] = item
            for k in range(equation_count):
                inverse[pivot_row, k] /= direction[pivot_row]
            for row in range(equation_count):
                if row != pivot_row:
                    for k in range(equation_count):
                        inverse[row, k] -= direction[row] * inverse[pivot_row, k]

    index = front
    for item in basis:
        if item >= 0:
            queue[index] = item
            index += 1
    return front


@compile_without_refcounts
def _take_random_step(
    pi: Floats, matrix: Floats, basis: Ints, direction: Floats, item: int, uniform: float
) -> int:
    """Move `item` and the basis until one is integral. Return its row of the basis, or -1 for `item`."""
    rate = 0.0
    step_up, step_down, up_row, down_row = np.inf, np.inf, -1, -1
    for row in range(len(basis)):
        if basis[row] < 0 or abs(direction[row]) < _MIN_PIVOT:
            direction[row] = 0.0
            continue
        # The rate is computed from the costs, so rounding error in the inverse cannot change the total cost.
        rate += direction[row] * matrix[basis[row], 0]
        step_to_zero = pi[basis[row]] / direction[row]
        step_to_one = step_to_zero - 1 / direction[row]
        if max(step_to_zero, step_to_one) < step_up:
            step_up, up_row = max(step_to_zero, step_to_one), row
        if -min(step_to_zero, step_to_one) < step_down:
            step_down, down_row = -min(step_to_zero, step_to_one), row
    rate = rate / matrix[item, 0] if rate > 0 else 1.0
    if (1 - pi[item]) / rate <= step_up:
        step_up, up_row = (1 - pi[item]) / rate, -1
    if pi[item] / rate <= step_down:
        step_down, down_row = pi[item] / rate, -1

    is_up = uniform * (step_up + step_down) < step_down
    step, pivot_row = (step_up, up_row) if is_up else (-step_down, down_row)
    pi[item] += step * rate
    for row in range(len(basis)):
        if basis[row] >= 0:
            pi[basis[row]] -= step * direction[row]
    return pivot_row
