"""The terms of a regression: the columns of each, and the reference levels of the categorical ones."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from fewruns.data.covariates import Covariates
from fewruns.data.ids import canonicalise_id, format_id, get_indices
from fewruns.errors import InputError
from fewruns.numerics import Floats, Ints
from fewruns.validation import suggest_closest_match

_CODING_PATTERN = re.compile(r"\bC\((`[^`]*`|\w+)(?:[^()]|\([^()]*\))*\)")


@dataclass(frozen=True, eq=False)
class ModelTerms:
    """The columns of a design matrix, by term.

    A name may omit the coding: "region[T.east]" matches "C(region, contr.treatment('west'))[T.east]".

    Attributes
    ----------
    column_names : pandas.Index
        The name of each column, such as "region[T.east]".
    term_names : tuple
        The term of each column, such as "region".
    reference_levels : dict
        For each treatment-coded covariate, the level that has no column.
    """

    column_names: pd.Index
    term_names: tuple[Hashable, ...]
    reference_levels: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_names(cls, column_names: pd.Index) -> Self:
        """Return the terms of a matrix in which each column is a term."""
        return cls(column_names, tuple(column_names))

    @classmethod
    def from_covariates(cls, covariates: Covariates) -> Self:
        """Return the terms of an encoded table."""
        names, reference_levels = "\n".join(map(_remove_coding, covariates.names)), {}
        for name, levels in (covariates.encoder.list_levels() if covariates.encoder else {}).items():
            factor = _remove_coding(name)
            omitted = [level for level in map(canonicalise_id, levels) if f"{factor}[T.{level}]" not in names]
            if len(omitted) == 1 < len(levels):
                reference_levels[factor] = omitted[0]
        return cls(pd.Index(covariates.names, name="term"), covariates.terms, reference_levels)

    def find_columns(self, name: Hashable) -> Ints:
        """Return the indices of the columns of a term, or of one column. Empty if `name` is neither."""
        for compute_key in (str, _compute_term_key):
            for names in (self.term_names, self.column_names):
                if indices := [k for k, other in enumerate(names) if compute_key(other) == compute_key(name)]:
                    return np.array(indices)
        return np.arange(0)

    def get_columns(self, name: Hashable) -> Ints:
        """Like `find_columns`, but raise `InputError` for an unknown `name`."""
        if len(indices := self.find_columns(name)):
            return indices
        names = list(dict.fromkeys(map(_remove_coding, self.term_names)))
        raise InputError(
            f"The regression has no term {format_id(name)}.",
            suggest_closest_match(name, names) or f"Its terms are {', '.join(names[:12])}.",
        )

    def parse_contrast(self, contrast: Any, name: str) -> Floats:
        """Return a multiplier for each column, from a mapping by column or a sequence in column order.

        A reference level, such as "region[T.west]", has the coefficient 0.
        """
        multipliers = np.zeros(len(self.column_names))
        indices = None
        if isinstance(contrast, Mapping | pd.Series):
            references = {f"{factor}[T.{level}]" for factor, level in self.reference_levels.items()}
            contrast = {key: value for key, value in contrast.items() if key not in references}
            indices = [self._get_column(key, name) for key in contrast]
        try:
            shape = len(multipliers) if indices is None else len(indices)
            multipliers[indices] = np.reshape(pd.Series(contrast), shape)
        except TypeError, ValueError:
            multipliers[:] = np.nan
        if not (np.isfinite(multipliers).all() and multipliers.any()):
            raise InputError(
                f"{name}={contrast!s:.60} is not a finite nonzero contrast.",
                f"Pass a number for each of the {len(multipliers)} terms, or a mapping from term to number.",
            )
        return multipliers

    def _get_column(self, key: Hashable, name: str) -> int:
        if len(indices := self.find_columns(key)) > 1:
            raise InputError(
                f"{name}: the term {format_id(key)} has {len(indices)} columns.",
                f"Name one of them, such as {format_id(self.column_names[indices[0]])}.",
            )
        if not len(indices):
            known = self.column_names
            indices = get_indices([key], known, location=name, kind="term", source_name="the regression")
        return int(indices[0])


def _remove_coding(name: Hashable) -> str:
    """Replace each ``C(x, ...)`` in `name` by ``x``."""
    return _CODING_PATTERN.sub(lambda match: match[1].strip("`"), str(name))


def _compute_term_key(name: Hashable) -> object:
    """Return a key that ignores the coding and the order of an interaction's factors."""
    return sorted(factor.strip() for factor in _remove_coding(name).split(":"))
