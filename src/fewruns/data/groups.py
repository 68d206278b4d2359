"""The groups of cells that the `per` argument of a rule defines."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse as sp

from fewruns.data.columns import get_column
from fewruns.data.ids import find_indices, format_id
from fewruns.data.selection import EntityAmounts, format_cell, resolve_cell_amounts
from fewruns.data.study import Study
from fewruns.errors import InputError
from fewruns.numerics import Floats, Ints
from fewruns.validation import validate_number

type GroupColumns = str | Sequence[str] | None
"""The names "user" and "task", a column name, or a list of these."""


@dataclass(frozen=True, eq=False)
class Grouping:
    """A partition of the cells by the combinations of column values that occur in the study.

    Attributes
    ----------
    codes
        Each cell's group, broadcast to (users, tasks); -1 where a value is missing.
    labels
        The values of each group, or None if `per` is None and all cells form one group.
    """

    study: Study
    codes: Ints
    labels: pd.Index | None

    @classmethod
    def from_columns(cls, study: Study, per: GroupColumns, cells: Ints, name: str) -> Grouping:
        """Group by the columns `per`, which must have a value in each available one of `cells`."""
        codes = np.zeros((1, 1), dtype=np.int64)
        if per is None:
            return cls(study, np.broadcast_to(codes, study.shape), None)
        column_names = list(per) if isinstance(per, list | tuple) else [per]
        if not column_names or not all(isinstance(column_name, str) for column_name in column_names):
            raise InputError(f'{name}={per!r:.60} must be "user", "task", a column name or a list of these.')
        label_arrays: list[pd.Index] = []
        for column_name in column_names:
            column = get_column(study, str(column_name), name)
            is_missing = np.broadcast_to(column.is_missing, study.shape) & study.available
            for cell in cells[is_missing.ravel()[cells]][:1]:
                raise InputError(
                    f'{name}: "{column_name}" is missing for {format_cell(study, cell)}.',
                    "Fill in the missing values, or make those cells unavailable.",
                )
            keys = np.where((codes < 0) | column.is_missing, -1, codes * len(column.levels) + column.codes)
            codes, has_group = np.full(keys.shape, -1), keys >= 0
            codes[has_group], group_keys = pd.factorize(keys[has_group], sort=True)
            parent_groups, level_indices = np.divmod(group_keys, len(column.levels))
            label_arrays = [*(array[parent_groups] for array in label_arrays), column.levels[level_indices]]
        labels = pd.MultiIndex.from_arrays(label_arrays, names=column_names)
        return cls(
            study,
            np.broadcast_to(codes, study.shape),
            labels if labels.nlevels > 1 else labels.get_level_values(0),
        )

    def __len__(self) -> int:
        return 1 if self.labels is None else len(self.labels)

    def build_rows(self, cells: Ints, coefficients: Floats) -> sp.csr_array[np.float64]:
        """Build one row for each group, with the `coefficients` of its `cells`."""
        shape = len(self), self.study.cell_count
        if self.labels is None:
            return sp.csr_array((coefficients, cells, [0, len(cells)]), shape=shape)
        rows = self.codes[np.divmod(cells, self.study.shape[1])]
        has_group = rows >= 0
        entries = coefficients[has_group], (rows[has_group], cells[has_group])
        return sp.csr_array(entries, shape=shape)

    def resolve_limits(self, limit: EntityAmounts | None, name: str, default: float) -> Floats:
        """Return a limit for each group. It is `default` if `limit` is None, or omits the group."""
        if self.labels is not None and isinstance(limit, str):
            return self._read_limit_column(limit, name)
        if self.labels is not None and isinstance(limit, Mapping | pd.Series):
            limits = np.full(len(self), default)
            keys = [key for key, _ in limit.items()]
            indices = find_indices(keys, self.labels.to_flat_index())
            for index, (key, value) in zip(indices, limit.items(), strict=True):
                if index < 0:
                    raise InputError(f"{name}: {format_id(key)} is not one of the groups of per.")
                limits[index] = _validate_limit(value, f"{name}[{format_id(key)}]")
            return limits
        return np.full(len(self), default if limit is None else _validate_limit(limit, name))

    def _read_limit_column(self, column_name: str, name: str) -> Floats:
        """Return each group's value of a numeric column that is constant within the groups."""
        values = resolve_cell_amounts(self.study, column_name, name, column_name)
        cells = np.flatnonzero(self.codes >= 0)
        groups, limits = self.codes.ravel()[cells], np.empty(len(self))
        limits[groups] = values[cells]
        for cell in cells[limits[groups] != values[cells]][:1]:
            raise InputError(
                f'{name}: "{column_name}" is missing or varies in the group of '
                f"{format_cell(self.study, cell)}.",
                "Use a column with one number for each group.",
            )
        return limits


def _validate_limit(limit: object, name: str) -> float:
    """Return the limit of a row as a float, which may be infinite."""
    return limit if isinstance(limit, float) and math.isinf(limit) else validate_number(limit, name)
