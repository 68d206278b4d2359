"""The cell weights of group means and of least-squares slopes. `codes` holds the group of each of `cells`."""

import re

import numpy as np
import scipy.sparse as sp

from fewruns.data.ids import resolve_column_name
from fewruns.data.study import Study
from fewruns.estimands.declarations import Slopes
from fewruns.estimands.functionals import SparseMatrix
from fewruns.numerics import Bools, Floats, Ints

_RANK_TOLERANCE = 1e-8


def build_mean_weights(study: Study, cells: Ints, codes: Ints) -> SparseMatrix:
    """Return the matrix that maps the cells to the groups' means."""
    return _build_group_rows(study, cells, codes, 1 / np.bincount(codes)[codes])


def find_varying_groups(values: Floats, codes: Ints) -> Bools:
    """Return whether each group has more than one distinct value."""
    examples = np.empty(codes.max() + 1)
    examples[codes] = values
    return np.bincount(codes, values != examples[codes]) > 0


def build_slope_weights(
    study: Study, slopes: Slopes, cells: Ints, codes: Ints, values: Floats
) -> tuple[SparseMatrix, SparseMatrix, list[str]]:
    """Return the weights, the combination and the notes of the groups' slopes on `values`.

    Each group has an intercept and a slope, and all share the coefficients of the other columns Z. With W
    the weights of the unadjusted slopes and Z̃ the residuals of Z on the groups' lines, the adjusted slopes
    have the weights W − (W Z) Z̃⁺ (Frisch, Waugh and Lovell).
    """
    centred = _centre_in_groups(values, codes)
    coefficients = centred / np.bincount(codes, centred**2)[codes]
    weights = _build_group_rows(study, cells, codes, coefficients)
    identity = sp.eye_array(weights.shape[0], format="csr")
    columns, terms = _gather_other_columns(study, slopes.covariate, cells) if slopes.adjust else ([], [])
    if not terms:
        return weights, identity, []

    column_slopes = np.column_stack([np.bincount(codes, coefficients * column) for column in columns])
    residuals = np.column_stack([_centre_in_groups(column, codes) for column in columns])
    residuals -= centred[:, None] * column_slopes[codes]
    eigenvalues, eigenvectors = np.linalg.eigh(residuals.T @ residuals / len(cells))
    is_null = eigenvalues < _RANK_TOLERANCE
    if np.abs(column_slopes @ eigenvectors[:, is_null]).max(initial=0) * centred.std() > _RANK_TOLERANCE**0.5:
        note = (
            f'Slopes are not adjusted for {", ".join(terms)}, which together determine "{slopes.covariate}".'
        )
        return weights, identity, [note]

    whitening = eigenvectors[:, ~is_null] / np.sqrt(eigenvalues[~is_null] * len(cells))
    left, singular_values, right = np.linalg.svd(column_slopes @ whitening, full_matrices=False)
    is_kept = singular_values * np.linalg.norm(centred) > _RANK_TOLERANCE
    adjustments = sp.csr_array(singular_values[is_kept, None] * right[is_kept] @ whitening.T @ residuals.T)
    adjustments = sp.csr_array(
        (adjustments.data, cells[adjustments.indices], adjustments.indptr), (is_kept.sum(), study.cell_count)
    )
    return (
        sp.csr_array(sp.vstack([weights, adjustments])),
        sp.csr_array(sp.hstack([identity, sp.csr_array(-left[:, is_kept])])),
        [f"Slopes are adjusted for {', '.join(terms)}."],
    )


def _build_group_rows(study: Study, cells: Ints, codes: Ints, coefficients: Floats) -> SparseMatrix:
    return sp.csr_array((coefficients, (codes, cells)), shape=(codes.max() + 1, study.cell_count))


def _centre_in_groups(values: Floats, codes: Ints) -> Floats:
    return np.asarray(values - (np.bincount(codes, values) / np.bincount(codes))[codes])


def _gather_other_columns(study: Study, covariate: str, cells: Ints) -> tuple[list[Floats], list[str]]:
    """Return the standardised model columns at `cells` that do not involve `covariate`, and their terms."""
    source_names = [name for block in study.covariate_blocks for name in block.source_names]
    pattern = re.compile(rf"(?<![\w.]){re.escape(resolve_column_name(covariate, source_names))}(?![\w.(])")
    user_count, task_count = study.column(covariate).shape
    # In a full crossing, the columns of the other side are orthogonal to the covariate.
    is_relevant = user_count > 1, task_count > 1, True
    row_indices = *np.divmod(cells, study.shape[1]), cells
    columns, terms = [], []
    for block, rows, is_used in zip(study.covariate_blocks, row_indices, is_relevant, strict=True):
        for index, term in enumerate(block.terms if is_used else ()):
            if not pattern.search(term) and np.ptp(column := block.conditioned_matrix[rows, index]):
                columns.append((column - column.mean()) / column.std())
                terms.append(term)
    return columns, list(dict.fromkeys(terms))
