"""Products of the cells' features with a matrix that has one column for each functional.

No array of cells × functionals is formed.
"""

from typing import NamedTuple

import numpy as np

from fewruns.allocation.objectives.effect_space import Coefficients
from fewruns.allocation.objectives.functional_scoring import CellModel, write_noise_covariance
from fewruns.allocation.objectives.mixed_features import MixedModelFeatures
from fewruns.numerics import Floats, Ints, compile_without_refcounts, compiled


class CellFeatures(NamedTuple):
    """Some cells with their rows and columns, the features of all cells, and the order in which to visit."""

    cells: Ints
    rows: Ints
    columns: Ints
    order: Ints
    phi: Floats
    psi: Floats
    pairs: Floats

    @classmethod
    def from_cells(cls, features: MixedModelFeatures, cells: Ints) -> CellFeatures:
        """Order `cells` by row. The rows have the most coefficients, and the rest then stay in the cache."""
        rows, columns = features.to_grid_indices(cells)
        phi, psi, pairs = map(
            np.ascontiguousarray, (features.phi, features.psi, features.cell_pair_features.pair)
        )
        return cls(cells, rows, columns, np.argsort(rows, kind="stable"), phi, psi, pairs)


@compile_without_refcounts
def _add_product(scale: float, features: Floats, index: int, matrix: Floats, vector: Floats) -> None:
    """Add `scale` × features[index] @ `matrix` to `vector`."""
    for m in range(len(matrix)):
        feature = scale * features[index, m]
        for k in range(len(vector)):
            vector[k] += feature * matrix[m, k]


@compile_without_refcounts
def _add_outer_product(scale: float, features: Floats, index: int, vector: Floats, matrix: Floats) -> None:
    """Add `scale` times the outer product of features[index] and `vector` to `matrix`."""
    for m in range(len(matrix)):
        feature = scale * features[index, m]
        for k in range(len(vector)):
            matrix[m, k] += feature * vector[k]


@compiled
def compute_squared_covariances(x: CellFeatures, model: CellModel, coefficients: Coefficients) -> Floats:
    """Return ‖Θᵀx̃ᵢ + cᵢ‖² for each cell, where Θ is `coefficients`."""
    squares, workspace = np.zeros(len(x.cells)), np.empty((1, model.loadings.shape[1]))
    r = workspace[0]
    for index in x.order:
        cell, row, column = x.cells[index], x.rows[index], x.columns[index]
        write_noise_covariance(model, cell, workspace, 0)
        _add_product(model.scales[cell], x.phi, column, coefficients.row[row], r)
        _add_product(model.scales[cell], x.psi, row, coefficients.column[column], r)
        _add_product(model.scales[cell], x.pairs, cell, coefficients.pair, r)
        total = 0.0
        for k in range(len(r)):
            total += r[k] * r[k]
        squares[index] = total
    return squares


@compiled
def accumulate_projections(x: CellFeatures, model: CellModel, z: Floats, sums: Coefficients) -> None:
    """Add Σ zᵢxᵢcᵢᵀ to `sums`, with the unscaled features xᵢ and the vectors cᵢ of `model`."""
    workspace = np.empty((1, model.loadings.shape[1]))
    c = workspace[0]
    for index in x.order:
        cell, row, column = x.cells[index], x.rows[index], x.columns[index]
        write_noise_covariance(model, cell, workspace, 0)
        _add_outer_product(z[index], x.phi, column, c, sums.row[row])
        _add_outer_product(z[index], x.psi, row, c, sums.column[column])
        _add_outer_product(z[index], x.pairs, cell, c, sums.pair)
