"""The study's columns, factorised once so that thousands of rules can refer to them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fewruns.data.ids import canonicalise_id, find_indices, format_id
from fewruns.data.study import Study
from fewruns.errors import InputError
from fewruns.numerics import Bools, Floats, Ints
from fewruns.validation import BOOLEAN_WORDS, suggest_closest_match


@dataclass(frozen=True, eq=False)
class Column:
    """A column in a shape that broadcasts over the cells. `codes` index `levels`, and are -1 if missing."""

    name: str
    values: NDArray[Any]
    codes: Ints
    levels: pd.Index

    @cached_property
    def is_missing(self) -> Bools:
        """The mask of the missing values."""
        return self.codes < 0

    @cached_property
    def is_numeric(self) -> bool:
        """Whether the values are numbers or Booleans."""
        return self.levels.inferred_type in ("integer", "floating", "mixed-integer-float", "boolean")

    @cached_property
    def truth_values(self) -> Floats | None:
        """1, 0 or NaN for each value if all are text such as "yes" and "no"; otherwise None."""
        if not all(isinstance(level, str) and level.casefold() in BOOLEAN_WORDS for level in self.levels):
            return None
        return np.array([*(BOOLEAN_WORDS[level.casefold()] for level in self.levels), np.nan])[self.codes]

    def find_codes(self, values: Iterable[object]) -> Ints:
        """Return the code of each of `values`, or -1. Values match as ids do."""
        values = list(values)
        codes = np.array([self._code_by_id.get(canonicalise_id(value), -1) for value in values], np.int64)
        return codes if (codes >= 0).all() else find_indices(values, self.levels)

    def match_values(self, values: Iterable[object]) -> Bools:
        """Return where the column equals one of `values`. A value that never occurs raises `InputError`."""
        values = list(values)
        if all(isinstance(value, bool | np.bool_) for value in values) and self.truth_values is not None:
            return np.isin(self.truth_values, np.array(values))
        codes = self.find_codes(values)
        for index in np.flatnonzero(codes < 0)[:1]:
            raise InputError(
                f"No {self.name} in the study is {format_id(values[index])}.",
                suggest_closest_match(values[index], self.levels),
            )
        is_requested = np.zeros(len(self.levels) + 1, dtype=bool)
        is_requested[codes] = True
        return is_requested[self.codes]

    @cached_property
    def _code_by_id(self) -> dict[str, int]:
        return {canonicalise_id(level): code for code, level in enumerate(self.levels)}


_COLUMNS_BY_STUDY: WeakKeyDictionary[Study, dict[str, Column]] = WeakKeyDictionary()


def get_column(study: Study, column_name: str, argument_name: str) -> Column:
    """Return a column of `study`. The error for an unknown one names `argument_name`."""
    columns = _COLUMNS_BY_STUDY.setdefault(study, {})
    if column_name not in columns:
        try:
            values = study.column(column_name)
        except InputError as error:
            raise InputError(f"{argument_name}: {error.message}", error.hint) from None
        codes, levels = pd.factorize(values.ravel())
        columns[column_name] = Column(column_name, values, codes.reshape(values.shape), pd.Index(levels))
    return columns[column_name]
