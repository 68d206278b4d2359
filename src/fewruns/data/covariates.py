"""Encoding of a covariate table as a matrix with named columns."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fewruns.data.imputation import CovariateImputer, validate_finite_covariates
from fewruns.errors import InputError
from fewruns.numerics import Floats, Ints

# formulaic is slow to import, so `formulas` is loaded only when there is a formula.
if TYPE_CHECKING:
    from fewruns.data.formulas import FormulaEncoder, ParsedTerm

type ColumnTerms = Sequence[str] | Counter[str]
"""The term of each column, or the number of columns of each term."""

INTERCEPT = "Intercept"
MAX_ENTRIES = 400_000_000
"""The maximum size (rows × columns) of one covariate matrix: 3.2 GB."""

_MAX_FORMULA_COLUMNS = 25_000


@dataclass(frozen=True, eq=False)
class Covariates:
    """An encoded covariate matrix with named columns.

    Attributes
    ----------
    matrix : numpy.ndarray of float
        One row for each row of the table.
    names, terms : tuple of str
        Each column's name, and the model term that it belongs to.
    notes : tuple of str
        How missing values were imputed, for summaries.
    encoder : CovariateEncoder or None
        The fitted encoding, or None if `matrix` was not encoded from a table.
    shifted_matrix : numpy.ndarray of float or None
        The encoding after centring the covariates that are in products or powers, or None if there are none.
    """

    matrix: Floats
    names: tuple[str, ...]
    terms: tuple[str, ...]
    notes: tuple[str, ...] = ()
    encoder: CovariateEncoder | None = None
    shifted_matrix: Floats | None = None

    @property
    def conditioned_matrix(self) -> Floats:
        """`matrix`, with products and powers independent of their covariates' origins.

        The model's column space and the determinant of its information matrix are the same for both.
        """
        return self.matrix if self.shifted_matrix is None else self.shifted_matrix

    @property
    def source_names(self) -> tuple[str, ...]:
        """The names of the table columns that the encoding reads."""
        return () if self.encoder is None else self.encoder.imputer.column_names

    def select_rows(self, indices: Ints) -> Covariates:
        """Return the covariates of the rows at `indices`."""
        shifted_matrix = None if self.shifted_matrix is None else self.shifted_matrix[indices]
        return replace(self, matrix=self.matrix[indices], shifted_matrix=shifted_matrix)

    def encode_rows(self, frame: pd.DataFrame) -> Covariates:
        """Return the covariates of the rows of `frame`, encoded with the fitted levels and means."""
        if self.encoder is None:
            raise InputError(
                "The covariates were passed as an array, so rows cannot be added from a table.",
                "Call Study.from_array with an array that includes the new rows.",
            )
        return _build_covariates(frame, self.encoder)


@dataclass(frozen=True)
class CovariateEncoder:
    """Imputation followed by a formula's encoding, or by treatment coding if there is no formula."""

    imputer: CovariateImputer
    formula_encoder: FormulaEncoder | None = None
    has_intercept: bool = False
    """Whether treatment coding prepends a column of ones."""
    shiftable_names: frozenset[str] = frozenset()
    """The numeric covariates that `encode_frame` can centre."""

    def list_columns(self) -> list[tuple[str, str]]:
        """Return the name and the term of each encoded column."""
        if self.formula_encoder is not None:
            return [(name, INTERCEPT if term == "1" else term) for name, term in self.formula_encoder.columns]
        columns = [(INTERCEPT, INTERCEPT)] if self.has_intercept else []
        for name in self.imputer.column_names:
            if name in self.imputer.means:
                columns.append((name, name))
            else:
                columns += [(f"{name}[T.{level}]", name) for level in self.imputer.levels[name][1:]]
        return columns

    def list_levels(self) -> dict[str, list[object]]:
        """Return the levels of each categorical factor, by its name in the columns."""
        if self.formula_encoder is not None:
            return self.formula_encoder.list_levels()
        return {name: list(levels) for name, levels in self.imputer.levels.items()}

    def encode_frame(self, frame: pd.DataFrame, *, shift: bool = False) -> Floats:
        """Return the encoded matrix of `frame`, after centring `shiftable_names` if `shift` is true."""
        imputed = self.imputer.impute_frame(frame)
        for name in self.shiftable_names if shift else ():
            imputed[name] -= self.imputer.means[name]
        if self.formula_encoder is not None:
            return self.formula_encoder.encode_frame(imputed)
        blocks = [np.ones((len(frame), int(self.has_intercept)))]
        for name in self.imputer.column_names:
            if name in self.imputer.means:
                blocks.append(imputed[name].to_numpy()[:, None])
            else:
                codes = imputed[name].cat.codes.to_numpy()
                blocks.append(codes[:, None] == np.arange(1, len(self.imputer.levels[name])))
        return np.hstack(blocks, dtype=np.float64)


def encode_covariates(
    frame: pd.DataFrame,
    formula: str | None = None,
    intercept: bool = True,
    excluded_names: Collection[str] = (),
) -> Covariates:
    """Encode a covariate table that is indexed by id.

    Without a `formula`, numeric columns are kept and the others are treatment-coded. `intercept=False`
    omits the intercept column, but still drops each reference level. A column in `excluded_names` is
    encoded only if `formula` names it.
    """
    if formula is not None:
        from fewruns.data.formulas import parse_formula

        terms = parse_formula(formula, list(frame.columns), excluded_names)
        omitted_terms = [] if intercept else [term for term in terms if term.is_intercept]
        return encode_terms(
            frame, [term for term in terms if intercept or not term.is_intercept], omitted_terms
        )
    frame = frame[[name for name in frame.columns if name not in excluded_names]]
    encoder = CovariateEncoder(CovariateImputer.from_frame(frame), has_intercept=intercept)
    validate_matrix_size(len(frame), [term for _, term in encoder.list_columns()])
    return _build_covariates(frame, encoder)


def encode_terms(frame: pd.DataFrame, terms: list[ParsedTerm], spanned_terms: list[ParsedTerm]) -> Covariates:
    """Encode `terms`, omitting the columns that `spanned_terms`, which are encoded elsewhere, span."""
    from fewruns.data.formulas import FormulaEncoder

    if not terms:
        return encode_covariates(pd.DataFrame(index=pd.RangeIndex(len(frame))), intercept=False)
    used_names = {name for term in terms + spanned_terms for name in term.covariate_names}
    imputer = CovariateImputer.from_frame(frame[[name for name in frame.columns if name in used_names]])
    if absent_names := sorted(used_names.difference(imputer.column_names)):
        raise InputError(
            f'The formula uses "{absent_names[0]}", which is missing in every row.',
            "Enter its values, or remove it from formula.",
        )
    imputed = imputer.impute_frame(frame)
    widths = Counter({term.name: term.estimate_width(imputed) for term in terms})
    validate_matrix_size(len(frame), widths)
    if widths.total() > _MAX_FORMULA_COLUMNS:
        raise InputError(
            f"The formula has about {widths.total():,} columns, over the limit of {_MAX_FORMULA_COLUMNS:,} "
            f"({format_widest_terms(widths)}).",
            "Use fewer interactions, levels or degrees of freedom.",
        )
    formula_encoder = FormulaEncoder.from_terms(imputed, terms, spanned_terms)
    shiftable_names = frozenset(
        name for term in terms for name in term.shiftable_names if name in imputer.means
    )
    return _build_covariates(
        frame, CovariateEncoder(imputer, formula_encoder, shiftable_names=shiftable_names)
    )


def _build_covariates(frame: pd.DataFrame, encoder: CovariateEncoder) -> Covariates:
    columns = encoder.list_columns()
    names, terms = tuple(name for name, _ in columns), tuple(term for _, term in columns)
    matrix = validate_finite_covariates(encoder.encode_frame(frame), frame.index, names)
    shifted_matrix = encoder.encode_frame(frame, shift=True) if encoder.shiftable_names else None
    return Covariates(matrix, names, terms, encoder.imputer.notes, encoder, shifted_matrix)


def validate_matrix_size(row_count: int, column_terms: ColumnTerms) -> None:
    """Raise `InputError` if a matrix with the columns of `column_terms` exceeds `MAX_ENTRIES`."""
    if row_count * (column_count := Counter(column_terms).total()) > MAX_ENTRIES:
        raise InputError(
            f"{row_count:,} rows × {column_count:,} covariate columns is over the limit of "
            f"{MAX_ENTRIES:,} entries ({format_widest_terms(column_terms)}).",
            "Drop columns of names or free text, or select terms with a formula.",
        )


def format_widest_terms(column_terms: ColumnTerms) -> str:
    """Return the three terms with the most columns and their column counts, for messages."""
    return ", ".join(f"{term} has {count:,}" for term, count in Counter(column_terms).most_common(3))
