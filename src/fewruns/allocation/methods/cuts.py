"""Cuts that exclude designs from a MILP whose first columns are the free cells."""

import numpy as np

from fewruns.allocation.objectives.information import InformationObjective
from fewruns.allocation.search.context import SearchContext
from fewruns.numerics import Floats, Ints
from fewruns.solving import LinearProgram


def add_no_good_cut(program: LinearProgram, columns: Ints) -> None:
    """Exclude the design with these `columns`. All designs have one size, so any other omits one of them."""
    row = np.zeros((1, program.shape[1]))
    row[0, columns] = 1
    program.add_rows(row, -np.inf, len(columns) - 1)


def add_rank_cut(search: SearchContext, program: LinearProgram, design: Ints) -> None:
    """Require d cells from outside the span of a singular `design` whose rank deficiency is d."""
    objective, free_cells = search.objective, search.constraints.free_cells
    assert isinstance(objective, InformationObjective)
    null_space = compute_null_space(objective, design, min_dimension=1)
    is_outside_span = (
        objective.features.compute_quadratic_forms(null_space @ null_space.T)[free_cells] > 1e-12
    )
    is_outside_span &= ~search.constraints.build_mask(design)[free_cells]
    row = np.zeros((1, program.shape[1]))
    row[0, : len(free_cells)] = is_outside_span
    program.add_rows(row, null_space.shape[1], np.inf)


def compute_null_space(objective: InformationObjective, cells: Ints, min_dimension: int = 0) -> Floats:
    """Return an orthonormal basis of the null space of the information matrix of `cells`."""
    weights = np.zeros(objective.features.cell_count)
    weights[cells] = 1
    eigenvalues, eigenvectors = np.linalg.eigh(objective.features.compute_moment(weights))
    nullity = int((eigenvalues <= 1e-12 * eigenvalues.mean()).sum())
    return eigenvectors[:, : max(min_dimension, nullity)]
