"""The rules as named blocks of rows in the user's units, which the Pyomo and CVXPY models both state."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from fewruns.allocation.constraints import Constraints
from fewruns.allocation.restrictions import Limits, Restriction
from fewruns.numerics import Bools, Ints


@dataclass(frozen=True, eq=False)
class RowBlock:
    """The rows ``limits.lower ≤ matrix @ z ≤ limits.upper`` of one rule, and each row's group, or None."""

    name: str
    matrix: sp.csr_array[np.float64]
    limits: Limits
    groups: Sequence[Hashable]


def build_row_blocks(
    constraints: Constraints, users: Sequence[Hashable], tasks: Sequence[Hashable]
) -> list[RowBlock]:
    """Build a block for each rule that has a nontrivial row. Repeated names end in " #2", " #3", …."""
    count_matrix = constraints.build_matrix(np.arange(constraints.cell_count)).tocsr()[
        : constraints.total_row + 1
    ]
    blocks, name_counts = [], Counter[str]()
    for restriction in constraints.restrictions:
        parts = list(_iterate_parts(restriction, count_matrix, users, tasks))
        if not parts:
            continue
        matrix = sp.csr_array(sp.vstack([part.matrix for part in parts]))
        lower, upper = np.hstack([[part.limits.lower, part.limits.upper] for part in parts])
        # With several kinds of rows, as in the balance, the kind is the first level of the groups.
        groups = [
            group if len(parts) == 1 else (part.name, *unpack_group(group))
            for part in parts
            for group in part.groups
        ]
        rows = np.flatnonzero((np.diff(matrix.indptr) > 0) & (np.isfinite(lower) | np.isfinite(upper)))
        if len(rows):
            name_counts[restriction.name] += 1
            suffix = f" #{count}" if (count := name_counts[restriction.name]) > 1 else ""
            limits = Limits(lower[rows], upper[rows])
            blocks.append(
                RowBlock(restriction.name + suffix, matrix[rows], limits, [groups[row] for row in rows])
            )
    return blocks


def unpack_group(group: Hashable) -> tuple[Hashable, ...]:
    """Return the levels of a row's group; there are none for None."""
    return group if isinstance(group, tuple) else () if group is None else (group,)


def _iterate_parts(
    restriction: Restriction,
    count_matrix: sp.csr_array[np.float64],
    users: Sequence[Hashable],
    tasks: Sequence[Hashable],
) -> Iterator[RowBlock]:
    """Yield a block for each kind of constraint in `restriction`, named after that kind."""
    if restriction.per_user is not None:
        yield RowBlock("user", count_matrix[: len(users)], restriction.per_user, users)
    if restriction.per_task is not None:
        yield RowBlock("task", count_matrix[len(users) : -1], restriction.per_task, tasks)
    if restriction.total is not None:
        yield RowBlock("total", count_matrix[-1:], restriction.total, [None])
    for kind, cells, value in (
        ("required", restriction.required, 1),
        ("forbidden", restriction.forbidden, 0),
    ):
        if cells is not None:
            row = _build_indicator_row(cells, count_matrix.shape[1])
            yield RowBlock(kind, row, Limits.from_scalars(value * row.nnz, value * row.nnz), [None])
    if restriction.rows is not None:
        yield RowBlock("row", restriction.rows, restriction.row_limits, restriction.list_groups())


def _build_indicator_row(cells: Bools | Ints, cell_count: int) -> sp.csr_array[np.float64]:
    """Build the row that counts `cells`, which is a mask or a list of indices."""
    indices = np.flatnonzero(cells) if cells.dtype == bool else np.unique(cells).astype(int)
    return sp.csr_array((np.ones(len(indices)), indices, [0, len(indices)]), shape=(1, cell_count))
