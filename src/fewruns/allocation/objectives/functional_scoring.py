"""The change in the summed variance of linear functionals Q under a move.

Let r be the covariance of Q with a cell's standardised response, and v that response's variance. Adding the
cell lowers the criterion by ‖r‖²/v. The covariances of Q with the effects are updated block by block, and the
covariances between blocks are dropped. The gradient is therefore exact at the first design, and the curvature
is approximate. The cost of a move does not depend on the study's size.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from fewruns.allocation.objectives.trace_blocks import MAX_MOVE_LENGTH, TraceBlock, compute_row_dot
from fewruns.numerics import Floats, Ints, compile_without_refcounts

type Blocks = tuple[TraceBlock, TraceBlock, TraceBlock]


class CellModel(NamedTuple):
    """What a cell's response, divided by its noise SD, holds besides its features.

    Attributes
    ----------
    scales
        The factor on each cell's features: the square root of its Fisher weight.
    starts, components, coefficients, loadings
        The covariance of Q with each cell's own noise, as the product of a CSR matrix and `loadings`. It is
        zero unless measured cells count as measured.
    """

    scales: Floats
    starts: Ints
    components: Ints
    coefficients: Floats
    loadings: Floats

    @classmethod
    def from_matrix(cls, scales: Floats, matrix: sp.csr_array[np.float64], loadings: Floats) -> CellModel:
        """Create the model in which the covariances are the rows of `matrix` @ `loadings`."""
        starts, components = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64)
        return cls(scales, starts, components, matrix.data, np.ascontiguousarray(loadings))


class FunctionalTerm(NamedTuple):
    """The state of the functionals, beside the blocks that hold the effects' covariance matrices.

    Attributes
    ----------
    covariances
        For each block, the covariances of its effects with Q, shaped (groups, effects, functionals).
    residuals, step_sizes, couplings
        For each cell of the last move scored: r, the multiple of w rᵀ that each block's `covariances`
        lose, and its covariances with the earlier cells, with v on the diagonal.
    """

    cells: CellModel
    covariances: tuple[Floats, Floats, Floats]
    residuals: Floats
    step_sizes: Floats
    couplings: Floats

    @classmethod
    def from_covariances(cls, cells: CellModel, *covariances: Floats) -> FunctionalTerm:
        """Create the term for up to three blocks. `covariances` are copied."""
        padding, max_cells = np.zeros((0, 0, 0)), 2 * MAX_MOVE_LENGTH
        first, second, third = (array.copy() for array in [*covariances, padding, padding, padding][:3])
        residuals = np.zeros((max_cells, cells.loadings.shape[1]))
        return cls(
            cells,
            (first, second, third),
            residuals,
            np.zeros((max_cells, 3)),
            np.zeros((max_cells, max_cells)),
        )


@compile_without_refcounts
def write_noise_covariance(model: CellModel, cell: int, residuals: Floats, row: int) -> None:
    """Set residuals[row] to the covariance of Q with the cell's own noise."""
    for k in range(residuals.shape[1]):
        residuals[row, k] = 0.0
    for entry in range(model.starts[cell], model.starts[cell + 1]):
        coefficient, component = model.coefficients[entry], model.components[entry]
        for k in range(residuals.shape[1]):
            residuals[row, k] += coefficient * model.loadings[component, k]


@compile_without_refcounts
def compute_functional_delta(
    term: FunctionalTerm | None, blocks: Blocks, block_count: int, cells: Ints, cell_count: int
) -> float:
    """Compute the change in the summed variance, once `compute_trace_delta` has run on each block."""
    # Numba resolves this test on an argument at compile time, so other criteria do not pay for the term.
    if term is None:
        return 0.0
    r, step_sizes, couplings, delta = term.residuals, term.step_sizes, term.couplings, 0.0
    for j in range(cell_count):
        write_noise_covariance(term.cells, cells[j], r, j)
        for i in range(j + 1):
            couplings[j, i] = 1.0 if i == j else 0.0
    for b in range(block_count):
        block, covariances = blocks[b], term.covariances[b]
        for j in range(cell_count):
            ratio, pivot = term.cells.scales[cells[j]] / block.scales[cells[j]], block.pivots[j]
            # A removal uses each block's covariance without the cell, which keeps v above 1.
            is_added, group = 2 * j < cell_count, block.groups[j]
            step_sizes[j, b] = ratio if is_added else -ratio / pivot
            couplings[j, j] += ratio * step_sizes[j, b] * (pivot - 1 if is_added else pivot + 1)
            for m in range(covariances.shape[1]):
                feature = ratio * block.vectors[j, m]
                for k in range(r.shape[1]):
                    r[j, k] += feature * covariances[group, m, k]
            for i in range(j):
                if block.groups[i] == group:
                    covariance = compute_row_dot(block.directions, i, block.vectors, j)
                    couplings[j, i] += ratio * step_sizes[i, b] * covariance
    for j in range(cell_count):
        is_added, variance = 2 * j < cell_count, couplings[j, j]
        multiplier = 1 / variance if is_added else -1.0
        for b in range(block_count):
            step_sizes[j, b] *= multiplier
        for i in range(j + 1, cell_count):
            coefficient = couplings[i, j] * multiplier
            for k in range(r.shape[1]):
                r[i, k] -= coefficient * r[j, k]
        delta += compute_row_dot(r, j, r, j) * (-1 / variance if is_added else variance)
    return delta


@compile_without_refcounts
def update_covariances(
    term: FunctionalTerm | None, blocks: Blocks, block_count: int, cell_count: int
) -> None:
    """Update `term` in place for the last move scored."""
    if term is None:
        return
    for b in range(block_count):
        block, covariances = blocks[b], term.covariances[b]
        for j in range(cell_count):
            for m in range(covariances.shape[1]):
                group, coefficient = block.groups[j], term.step_sizes[j, b] * block.directions[j, m]
                for k in range(covariances.shape[2]):
                    covariances[group, m, k] -= coefficient * term.residuals[j, k]
