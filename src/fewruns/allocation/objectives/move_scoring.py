"""The change in a criterion under a move. See `trace_blocks` for H, w and c."""

import math
from typing import NamedTuple

import numpy as np

from fewruns.allocation.features import Features
from fewruns.allocation.objectives.eliminated_scoring import (
    EliminatedTerm,
    compute_eliminated_delta,
    update_eliminated_term,
)
from fewruns.allocation.objectives.functional_scoring import (
    FunctionalTerm,
    compute_functional_delta,
    update_covariances,
)
from fewruns.allocation.objectives.trace_blocks import TraceBlock, compute_row_dot, compute_trace_delta
from fewruns.numerics import Floats, Ints, compile_without_refcounts

_EMPTY_VECTOR = np.zeros(0)
_EMPTY_MATRIX = np.zeros((0, 0))


class MoveScorer(NamedTuple):
    """A criterion as the sum of its first `block_count` blocks and of these terms in the first block's H.

    Attributes
    ----------
    log_determinant_weight
        The coefficient of log det H.
    density
        If not empty, the f in B = Σ z f x xᵀ, which then changes with the design.
    active_vectors, active_variances
        If not empty, the rows x whose maximum xᵀHx is added, and each xᵀHx, with the maximum first.
    functionals, eliminated
        If not None, linear functionals whose variance is added; see `functional_scoring` and
        `eliminated_scoring`.
    """

    blocks: tuple[TraceBlock, TraceBlock, TraceBlock]
    block_count: int
    log_determinant_weight: float
    density: Floats
    active_vectors: Floats
    active_variances: Floats
    functionals: FunctionalTerm | None
    eliminated: EliminatedTerm | None

    @classmethod
    def from_blocks(
        cls,
        *blocks: TraceBlock,
        log_determinant_weight: float = 0.0,
        density: Floats = _EMPTY_VECTOR,
        active_vectors: Floats = _EMPTY_MATRIX,
        functionals: FunctionalTerm | None = None,
        eliminated: EliminatedTerm | None = None,
    ) -> MoveScorer:
        """Create a scorer from up to three blocks."""
        # Padding to three blocks gives every criterion the same Numba type, so the search compiles once.
        empty_features = Features(_EMPTY_MATRIX, _EMPTY_MATRIX, _EMPTY_MATRIX)
        empty_block = TraceBlock.from_shared_inverse(empty_features, _EMPTY_MATRIX, _EMPTY_MATRIX)
        first, second, third = [*blocks, *[empty_block] * 3][:3]
        vectors = np.ascontiguousarray(active_vectors)
        variances = ((vectors @ first.inverses[0]) * vectors).sum(axis=1) if len(vectors) else _EMPTY_VECTOR
        return cls(
            (first, second, third),
            len(blocks),
            log_determinant_weight,
            density,
            vectors,
            variances,
            functionals,
            eliminated,
        )

    def estimate_operations(self) -> float:
        """Estimate the number of multiplications needed to score one move."""
        dimensions = [(block.inverses.shape[1], len(block.target)) for block in self.blocks]
        block_operations = sum(2000 + 4 * (p * p + b * b + 50 * p) for p, b in dimensions if p)
        # The early exit in `score_move` skips most of the active set.
        scanned_entries = 0.05 * self.active_vectors.size
        covariances = () if self.functionals is None else self.functionals.covariances
        functional_entries = sum(math.prod(array.shape[1:]) for array in covariances)
        eliminated_operations = 0.0 if self.eliminated is None else self.eliminated.move_operations
        return block_operations + 10 * scanned_entries + 2 * functional_entries + eliminated_operations


@compile_without_refcounts
def _compute_variance_reduction(x: Floats, i: int, w: Floats, pivots: Floats, update_count: int) -> float:
    """Compute the decrease in xᵢᵀHxᵢ under the first `update_count` rank-one updates."""
    reduction = 0.0
    for j in range(update_count):
        covariance = compute_row_dot(x, i, w, j)
        reduction += covariance * covariance / pivots[j]
    return reduction


@compile_without_refcounts
def score_move(scorer: MoveScorer, cells: Ints, cell_count: int, acceptance_threshold: float) -> float:
    """Compute the change in the criterion; above `acceptance_threshold`, it may be only a lower bound."""
    delta = 0.0
    for block_index in range(scorer.block_count):
        delta += compute_trace_delta(scorer.blocks[block_index], cells, cell_count)
    if delta == np.inf:
        return delta
    x, w, pivots = scorer.blocks[0].vectors, scorer.blocks[0].directions, scorer.blocks[0].pivots
    delta += compute_functional_delta(
        scorer.functionals, scorer.blocks, scorer.block_count, cells, cell_count
    )
    delta += compute_eliminated_delta(scorer.eliminated, cells, cell_count)
    if scorer.log_determinant_weight:
        determinant_ratio = 1.0
        for j in range(cell_count):
            determinant_ratio *= abs(pivots[j])
        delta -= scorer.log_determinant_weight * np.log(determinant_ratio)
    if len(scorer.density):
        for j in range(cell_count):
            sign = 1.0 if 2 * j < cell_count else -1.0
            total_reduction = _compute_variance_reduction(x, j, w, pivots, cell_count)
            later_reduction = total_reduction - _compute_variance_reduction(x, j, w, pivots, j)
            leverage = pivots[j] - sign - later_reduction
            delta += sign * scorer.density[cells[j]] * leverage
    if len(scorer.active_vectors):
        old_maximum, new_maximum = scorer.active_variances[0], 0.0
        for i in range(len(scorer.active_vectors)):
            reduction = _compute_variance_reduction(scorer.active_vectors, i, w, pivots, cell_count)
            new_maximum = max(new_maximum, scorer.active_variances[i] - reduction)
            if new_maximum - old_maximum > acceptance_threshold:
                break
        delta += new_maximum - old_maximum
    return delta


@compile_without_refcounts
def accept_move(scorer: MoveScorer, cells: Ints, cell_count: int) -> None:
    """Update `scorer` in place for the last move scored."""
    for block in scorer.blocks:
        w, p = block.directions, block.directions.shape[1]
        for j in range(cell_count):
            for m in range(p):
                coefficient = w[j, m] / block.pivots[j]
                for k in range(p):
                    block.inverses[block.groups[j], m, k] -= coefficient * w[j, k]
    update_covariances(scorer.functionals, scorer.blocks, scorer.block_count, cell_count)
    update_eliminated_term(scorer.eliminated, cell_count)
    first = scorer.blocks[0]
    x, vectors, variances = first.vectors, scorer.active_vectors, scorer.active_variances
    for j in range(cell_count if len(scorer.density) else 0):
        weight = scorer.density[cells[j]] * (1.0 if 2 * j < cell_count else -1.0)
        for m in range(x.shape[1]):
            for k in range(x.shape[1]):
                first.target[m, k] += weight * x[j, m] * x[j, k]
    for i in range(len(vectors)):
        variances[i] -= _compute_variance_reduction(vectors, i, first.directions, first.pivots, cell_count)
        # With the maximum first, `score_move` rejects most moves after one row.
        if variances[i] > variances[0]:
            variances[0], variances[i] = variances[i], variances[0]
            for k in range(vectors.shape[1]):
                vectors[0, k], vectors[i, k] = vectors[i, k], vectors[0, k]
