"""Complete enumeration of a small problem. A design is a 64-bit set over the free cells."""

import numpy as np
from numpy.typing import NDArray

from fewruns.allocation.constraints import FEASIBILITY_TOLERANCE
from fewruns.allocation.feasibility.moves import assemble_design
from fewruns.allocation.search.context import SearchContext
from fewruns.numerics import Floats

MAX_ENUMERATED_CELLS = 64
_BATCH_SIZE = 20_000

type Bitsets = NDArray[np.uint64]


def solve_by_enumeration(search: SearchContext, max_design_count: int) -> bool:
    """Evaluate every design to prove the optimum. Return False if there are too many designs or cells."""
    constraints, free_cells = search.constraints, search.constraints.free_cells
    if len(free_cells) > MAX_ENUMERATED_CELLS:
        return False
    bitsets = _enumerate_feasible_bitsets(search, max_design_count)
    if bitsets is None:
        return False
    search.steps.append(f"enumeration of all {len(bitsets):,} designs")
    bit_indices = np.arange(len(free_cells), dtype=np.uint64)
    for batch in np.array_split(bitsets, len(bitsets) // _BATCH_SIZE + 1):
        search.monitor.poll_deadline()
        _, columns = np.nonzero((batch[:, None] >> bit_indices) & np.uint64(1))
        designs = assemble_design(free_cells[columns].reshape(len(batch), -1), constraints)
        search.incumbent.update_from_batch(designs)
    search.dual_bound.update_value(search.incumbent.value)
    return True


def _enumerate_feasible_bitsets(search: SearchContext, max_design_count: int) -> Bitsets | None:
    """Branch on one cell at a time, and prune the partial designs that can no longer satisfy a row."""
    constraints = search.constraints
    limits = constraints.compute_residual_limits(constraints.required_cells)
    columns = constraints.build_matrix(constraints.free_cells).toarray().T
    bitsets = np.zeros(1, dtype=np.uint64)
    for index, column in enumerate(columns):
        search.monitor.poll_deadline()
        bitsets = np.concatenate([bitsets, bitsets | np.uint64(1 << index)])
        for row in np.flatnonzero(column):
            activities = _compute_activities(bitsets, columns[: index + 1, row])
            remaining = columns[index + 1 :, row]
            bitsets = bitsets[
                (activities + remaining.clip(min=0).sum() >= limits.lower[row] - FEASIBILITY_TOLERANCE)
                & (activities + remaining.clip(max=0).sum() <= limits.upper[row] + FEASIBILITY_TOLERANCE)
            ]
        # Some partial designs have no feasible completion, so their limit is higher.
        if len(bitsets) > 3 * max_design_count:
            return None
    return bitsets if len(bitsets) <= max_design_count else None


def _compute_activities(bitsets: Bitsets, coefficients: Floats) -> Floats:
    """Return the sum of `coefficients` over each bitset, with one population count per distinct value."""
    activities = np.zeros(len(bitsets))
    for coefficient in np.unique(coefficients[coefficients != 0]):
        bitmask = sum(1 << int(index) for index in np.flatnonzero(coefficients == coefficient))
        activities += coefficient * np.bitwise_count(bitsets & np.uint64(bitmask))
    return activities
