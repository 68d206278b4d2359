"""`Usage`: users × items counts, for a regression of users' shares."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from fewruns.data.covariate_selection import read_covariates
from fewruns.data.ids import find_indices, format_id, read_unique_ids
from fewruns.data.model_terms import ModelTerms
from fewruns.data.tables import ColumnMapping, Table, TableLike
from fewruns.errors import InputError
from fewruns.labelling.populations.alignment import ValuesById, get_row_indices, load_table_by_id
from fewruns.labelling.populations.base import Population, list_named_columns
from fewruns.labelling.populations.counts import (
    CountMatrix,
    CountsLike,
    Hashes,
    compute_fingerprint,
    hash_ids,
    is_matrix,
    normalise_rows,
    read_counts,
)
from fewruns.labelling.populations.regression import ShareRegression
from fewruns.numerics import Floats, Ints
from fewruns.validation import validate_number


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Usage(Population):
    """Users × items counts, with the covariates on which each user's share of labelled usage is regressed.

    With V the counts scaled so that each user's sum to 1, and a the items' labels, the shares are y = V a
    and the coefficients β = (XᵀX)⁻¹Xᵀy. Files are read on construction, and the result is immutable.

    Parameters
    ----------
    counts : DataFrame, path, numpy.ndarray or sparse matrix
        A long table (user, item, count), a log with a row for each event, a wide table or a matrix.
        Duplicate pairs are summed, and a missing count is zero.
    users : DataFrame or path, optional
        A row of covariates for each user. By default the only term is the intercept: the mean share.
    items : DataFrame or path, optional
        A row of features for each item. `estimate` predicts labels from them, and the sheet shows them.
    formula : str, optional
        The terms, such as ``"age + gender"``. By default, an intercept and every column of `users` other
        than identifiers, free text and export metadata.
    guesses : str, Series, DataFrame or path, optional
        Proxy predictions by item, as for `ItemTable`. A string names a column of `items`.
    columns : mapping of str to str, optional
        The tables' column names for "user", "item" and "count".
    weights, clusters : str, Series, DataFrame or path, optional
        Survey weights, and clusters of dependent users. A string names a column of `users`.
    ridge : float, default 0
        A penalty added to the diagonal of XᵀX. With 0, collinear terms raise `InputError`.

    Attributes
    ----------
    users, items, terms : pandas.Index
        The ids and term names, in input order.
    dropped_users : pandas.Index
        The users with no usage, who are excluded from `users`.
    counts : scipy.sparse.csr_array
        The counts, users × items.
    features : pandas.DataFrame
        The items' features, indexed by `items`.
    fingerprint : str
        An order-independent checksum of the counts.
    notes : tuple of str
        The adjustments that were made to the input.

    Examples
    --------
    >>> import fewruns as fr
    >>> usage = fr.Usage("models/label-budget/counts.csv", "models/label-budget/users.csv", formula="age")
    >>> usage.shape
    (150, 296)
    >>> list(usage.terms)
    ['Intercept', 'age']
    """

    unit_kind = "user"
    source_name = "the counts"

    users: pd.Index
    dropped_users: pd.Index
    counts: sparse.csr_array
    regression: ShareRegression
    user_hashes: Hashes
    user_table: Table

    def __init__(
        self,
        counts: CountsLike,
        users: TableLike | None = None,
        *,
        items: TableLike | None = None,
        formula: str | None = None,
        guesses: ValuesById | None = None,
        columns: ColumnMapping = None,
        weights: ValuesById | None = None,
        clusters: ValuesById | None = None,
        ridge: float = 0.0,
    ) -> None:
        count_matrix = read_counts(counts, columns)
        if users is None:
            users = pd.DataFrame(index=count_matrix.users.rename("user"))
        user_table = load_table_by_id(users, "users", "user", count_matrix.users, columns)
        rows = self._initialise_counts(count_matrix, user_table)
        self._initialise_features(items, columns)
        self._initialise_guesses(guesses, columns)

        design_columns = list_named_columns(user_table, weights=weights, clusters=clusters)
        frame, exclusions = read_covariates(user_table, ["user", *design_columns], formula)
        frame = frame.iloc[rows].set_axis(self.users).rename(columns=str)
        if formula is None:
            is_constant = frame.drop(columns=[*exclusions]).nunique(dropna=False) == 1
            constant_columns = is_constant.index[is_constant]
            self._add_notes(*(f"{name} is constant over users and is dropped." for name in constant_columns))
            frame = frame.drop(columns=constant_columns)
        covariates = self._encode_covariates(frame, formula, dict(exclusions))
        regression = self._build_regression(covariates.matrix, ridge, covariates.shifted_matrix)
        self._initialise_regression(regression, weights, clusters)

    @classmethod
    def from_matrix(
        cls,
        C: CountsLike,
        X: pd.DataFrame | ArrayLike,
        *,
        items: TableLike | None = None,
        guesses: ValuesById | None = None,
        weights: ValuesById | None = None,
        clusters: ValuesById | None = None,
        ridge: float = 0.0,
    ) -> Self:
        """Build a `Usage` from a count matrix and a design matrix.

        Parameters
        ----------
        C : sparse matrix, numpy.ndarray or DataFrame
            The counts, users × items. The ids of an array are 0..n-1.
        X : DataFrame or array_like
            The design matrix, users × terms. No intercept is added. A DataFrame is aligned by its index,
            or by position if `C` is an array and the index is not a permutation of 0..n-1.
        items, guesses, weights, clusters, ridge
            As for `Usage`.

        Returns
        -------
        Usage
            Its terms are the columns of `X`.

        Examples
        --------
        >>> import fewruns as fr
        >>> fr.Usage.from_matrix([[3, 1, 0], [0, 2, 2]], [[1, 25], [1, 60]])
        Usage: 2 users × 3 items, 4 counts, 2 terms
        """
        count_matrix = read_counts(C)
        users = count_matrix.users
        if isinstance(X, pd.Series):
            X = X.to_frame()
        if is_matrix(C) and isinstance(X, pd.DataFrame) and not X.index.sort_values().equals(users):
            X = X.reset_index(drop=True)
            if len(X) != len(users):
                raise InputError(f"X has {len(X):,} rows for the {len(users):,} users in the counts.")
        user_table = load_table_by_id(X, "X", "user", users)

        usage = cls.__new__(cls)
        rows = usage._initialise_counts(count_matrix, user_table)
        usage._initialise_features(items, None)
        usage._initialise_guesses(guesses, None)
        terms = user_table.frame.columns.drop("user").infer_objects()
        term_values = [user_table.parse_numbers(term)[rows] for term in terms]
        covariates = np.array(term_values).reshape(len(terms), len(rows)).T
        if np.isnan(covariates).any():
            user, term = np.argwhere(np.isnan(covariates))[0]
            raise InputError(
                f"X has no value of {format_id(terms[term])} for user {format_id(usage.users[user])}.",
                "Add the value, or pass tables to Usage, which imputes missing values.",
            )
        usage._set_fields(model_terms=ModelTerms.from_names(terms.rename("term")))
        usage._initialise_regression(usage._build_regression(covariates, ridge), weights, clusters)
        return usage

    @property
    def units(self) -> pd.Index:
        """The users."""
        return self.users

    @property
    def unit_table(self) -> Table:
        """The users table."""
        return self.user_table

    @property
    def size_text(self) -> str:
        """The numbers of users and of items, for titles."""
        return f"{len(self.users):,} users × {len(self.items):,} items"

    def __repr__(self) -> str:
        sizes = f"{self.size_text}, {self.counts.nnz:,} counts"
        return "\n".join([f"Usage: {sizes}, {len(self.terms):,} terms", *self.notes])

    def _initialise_counts(self, counts: CountMatrix, user_table: Table) -> Ints:
        """Keep the users who have usage, in the order of `user_table`, and return their rows in it."""
        has_usage = np.diff(counts.matrix.indptr) > 0
        if not has_usage.any():
            raise InputError(f"{counts.name} has no usage: every count is zero or missing.")
        rows = get_row_indices(user_table, "user", counts.users, required=has_usage)
        order = np.flatnonzero(has_usage)[np.argsort(rows[has_usage])]
        table_users = user_table.parse_ids("user").rename("user")
        users, matrix = table_users[rows[order]], counts.matrix[order]
        user_hashes = hash_ids(users)
        self._set_fields(
            users=users,
            items=counts.items.rename("item"),
            dropped_users=table_users.delete(rows[order]).append(counts.users[rows < 0]),
            counts=matrix,
            fingerprint=compute_fingerprint(matrix, user_hashes, hash_ids(counts.items)),
            notes=counts.notes,
            user_hashes=user_hashes,
            user_table=user_table,
        )
        if len(self.dropped_users):
            self._add_notes(f"Users dropped for having no usage: {len(self.dropped_users):,}.")
        return rows[order]

    def _initialise_features(self, items: TableLike | None, columns: ColumnMapping) -> None:
        """Parse the items' features. They are optional, so an invalid column is skipped with a note."""
        table = None if items is None else load_table_by_id(items, "items", "item", self.items, columns)
        self._set_fields(item_table=table, features=pd.DataFrame(index=self.items))
        if table is None:
            return
        rows = find_indices(self.items, read_unique_ids(table, "item"))
        if (rows < 0).any():
            # No matching id at all means the wrong table or column, so that case raises.
            get_row_indices(table, "item", self.items, required=np.full(len(rows), (rows < 0).all()))
            self._add_notes(f"Items with no row in {table.name}: {(rows < 0).sum():,}.")
        for name in table.frame.columns.drop("item"):
            try:
                feature = replace(table, frame=table.frame[[name]]).parse_covariates()
            except InputError as error:
                self._add_notes(f"{error.message} {name} is not used to predict labels.")
            else:
                self.features[feature.columns] = feature.reindex(rows).set_axis(self.items)

    def _build_regression(
        self, covariates: Floats, ridge: float, shifted_covariates: Floats | None = None
    ) -> ShareRegression:
        return ShareRegression(
            covariates,
            np.ones(len(self.users)),
            ridge=validate_number(ridge, "ridge", minimum=0),
            shifted_covariates=shifted_covariates,
            shares=normalise_rows(self.counts),
        )
