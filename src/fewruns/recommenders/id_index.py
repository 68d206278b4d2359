"""Conversion between the ids in tables and the indices in a model's arrays."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from fewruns.data.cells import ITEM_ROLES
from fewruns.data.ids import find_indices, format_id, get_indices
from fewruns.data.study import Study
from fewruns.data.tables import ColumnMapping, Table, TableLike
from fewruns.errors import InputError
from fewruns.numerics import Bools, Ints
from fewruns.recommenders.movielens import infer_movielens_columns, load_ratings_table
from fewruns.recommenders.observations import Observations
from fewruns.recommenders.ranking import CandidateSet, CellMask
from fewruns.recommenders.serialization import serializable
from fewruns.validation import suggest_closest_match

type PairsLike = TableLike | list[tuple[Any, Any]] | Ints
type IdsLike = TableLike | Iterable[Hashable] | int


@serializable("id_index")
@dataclass(frozen=True)
class IdIndex:
    """The user and item ids of a fitted model. Index −1 denotes an unknown id.

    Attributes
    ----------
    users, items : pandas.Index
        The ids, in index order.
    item_column : str
        The name of the item column in results: "item" or "task".
    columns : dict of str to str
        The column mapping of the training table, which also applies to later tables.
    is_fixed : bool
        Whether the ids come from a study, so that an unknown id is an error.
    available : ndarray of bool or None
        The study's mask of available cells, or None if all are available.
    attributes : dict of str to pandas.Index
        The columns of the study's task table.
    """

    users: pd.Index
    items: pd.Index
    item_column: str = "item"
    columns: dict[str, str] = field(default_factory=dict)
    is_fixed: bool = False
    available: Bools | None = None
    attributes: dict[str, pd.Index] = field(default_factory=dict)

    @classmethod
    def from_study(cls, study: Study, item_column: str = "task", columns: ColumnMapping = None) -> IdIndex:
        """Return the fixed index of a study's users and tasks."""
        available = None if study.available.all() else study.available
        attributes = {str(name): pd.Index(column) for name, column in study.task_table.items()}
        return cls(study.users, study.tasks, item_column, dict(columns or {}), True, available, attributes)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of users and items."""
        return len(self.users), len(self.items)

    def build_pair_table(self, users: Ints, items: Ints) -> pd.DataFrame:
        """Return the table of the ids at the given indices."""
        return pd.DataFrame({"user": self.users[users], self.item_column: self.items[items]})

    def read_pairs(self, pairs: PairsLike) -> tuple[pd.DataFrame, Ints, Ints]:
        """Return `pairs` as a table, with the user index and the item index of each row."""
        if isinstance(pairs, list | np.ndarray):
            if np.shape(pairs)[1:] != (2,):
                raise InputError(
                    f"pairs has shape {np.shape(pairs)}.",
                    "Pass a table, or a list or array with one (user, item) pair in each row.",
                )
            pairs = pd.DataFrame(pairs, columns=["user", self.item_column])
        table = load_ratings_table(pairs, "pairs", self.columns)
        user_column, item_column = self._get_column(table, "user"), self._get_column(table, *ITEM_ROLES)
        user_ids, item_ids = table.parse_ids(user_column), table.parse_ids(item_column)
        users = self._resolve_ids(user_ids, self.users, table, "user")
        items = self._resolve_ids(item_ids, self.items, table, self.item_column)
        if isinstance(pairs, pd.DataFrame):
            return pairs, users, items
        return table.frame.assign(**{user_column: user_ids, item_column: item_ids}), users, items

    def read_users(self, users: IdsLike | None) -> tuple[pd.Index, Ints]:
        """Return the distinct ids in `users` and their indices. None selects all users."""
        if users is None:
            return self.users, np.arange(len(self.users))
        # A string is a path unless it is a known id.
        if isinstance(users, str) and find_indices([users], self.users)[0] >= 0:
            users = [users]
        table = self._load_id_table(users, "users", "user")
        ids = table.parse_ids(self._get_column(table, "user"))
        indices = self._resolve_ids(ids, self.users, table, "user")
        # A list can name new users on purpose, but a table with no known user has the wrong ids.
        if isinstance(users, pd.DataFrame | Table | str | PathLike):
            _validate_any_known(ids, indices, self.users, "users", "user")
        is_first = ~ids.duplicated()
        return ids[is_first], indices[is_first]

    def get_available_cells(self, users: Ints) -> CandidateSet:
        """Return the cells of `users` that the study marks available."""
        cells = CandidateSet.from_item_count(len(self.items))
        return cells if self.available is None else cells.intersect_mask(sp.csr_array(self.available[users]))

    def read_candidates(
        self, user_ids: pd.Index, users: Ints, candidates: IdsLike | None, exclude: IdsLike | None
    ) -> CandidateSet:
        """Return the available cells of the requested users that are in `candidates` and not in `exclude`."""
        cells = self.get_available_cells(users)
        if candidates is not None:
            cells = cells.intersect_mask(self._read_mask(candidates, "candidates", user_ids))
        if exclude is not None:
            cells = cells.subtract_mask(self._read_mask(exclude, "exclude", user_ids))
        return cells

    def group_items(self, by: str | pd.Series) -> tuple[pd.Index, list[Ints | slice]]:
        """Return each item's group label, and each group's item indices. A missing label is no group."""
        if isinstance(by, pd.Series):
            if not by.index.is_unique:
                duplicate_id = format_id(by.index[by.index.duplicated()][0])
                raise InputError(f"by has the duplicate index {duplicate_id}.", "List each item once.")
            rows = get_indices(
                self.items, by.index, location="by", kind=self.item_column, source_name="the Series' index"
            )
            labels = pd.Index(by.iloc[rows], name="group" if by.name is None else by.name)
        elif by in self.attributes:
            labels = self.attributes[by].rename(by)
        else:
            raise InputError(
                f'by="{by}" is not a column of the study\'s task table.',
                suggest_closest_match(by, self.attributes)
                or "Pass such a column, or a Series indexed by item.",
            )
        if labels.name in ("user", self.item_column, "rank", "score"):
            labels = labels.rename("group")
        codes, unique_labels = pd.factorize(labels)
        return labels, [np.flatnonzero(codes == code) for code in range(len(unique_labels))]

    def extend_to_study(self, study: Study) -> IdIndex:
        """Return the index of a study whose first users and tasks are those of this index."""
        for known_ids, study_ids in ((self.users, study.users), (self.items, study.tasks)):
            if not np.array_equal(find_indices(known_ids, study_ids), np.arange(len(known_ids))):
                raise InputError(
                    "study does not begin with the users and tasks that the model was fitted to.",
                    "Create it from the original study with study.extend(users=..., tasks=...).",
                )
        return IdIndex.from_study(study, self.item_column, self.columns)

    def get_column_mapping(self, table: Table) -> dict[str, str]:
        """Return the entries of the training or MovieLens column mapping whose columns are in `table`."""
        mapping = {**infer_movielens_columns(table), **self.columns}
        return {
            role: name for role, name in mapping.items() if not name or table.find_column(name) is not None
        }

    def _get_column(self, table: Table, role: str, *aliases: str) -> str:
        return table.get_column(role, self.get_column_mapping(table), aliases)

    def _resolve_ids(self, ids: pd.Index, known_ids: pd.Index, table: Table, kind: str) -> Ints:
        """Return the indices of `ids`. An unknown id is an error if the index is fixed, and otherwise −1."""
        if self.is_fixed:
            return get_indices(
                ids, known_ids, location=table.describe_row, kind=kind, source_name="the study"
            )
        return find_indices(ids, known_ids)

    def _read_mask(self, source: IdsLike, name: str, user_ids: pd.Index) -> Bools | CellMask:
        """Return a mask of items, or if `source` has a user column, of cells with one row per user id."""
        table = self._load_id_table(source, name, self.item_column)
        item_ids = table.parse_ids(self._get_column(table, *ITEM_ROLES))
        items = self._resolve_ids(item_ids, self.items, table, self.item_column)
        _validate_any_known(item_ids, items, self.items, name, self.item_column)
        if (user_column := table.find_column("user", self.get_column_mapping(table))) is None:
            return np.isin(np.arange(len(self.items)), items)
        table_user_ids = table.parse_ids(user_column)
        users = self._resolve_ids(table_user_ids, self.users, table, "user")
        rows = find_indices(table_user_ids, user_ids)
        _validate_any_known(table_user_ids, np.maximum(users, rows), self.users, name, "user")
        cells = Observations(rows, items, np.ones(len(rows)), (len(user_ids), len(self.items)))
        return cells[(rows >= 0) & (items >= 0)].to_mask()

    def _load_id_table(self, source: IdsLike, name: str, id_column: str) -> Table:
        """Load a table or a path, or wrap one id or an iterable of ids in a one-column table."""
        if not isinstance(source, pd.DataFrame | Table | str | PathLike):
            source = pd.DataFrame({id_column: list(source) if isinstance(source, Iterable) else [source]})
        return load_ratings_table(source, name, self.columns)


def _validate_any_known(ids: pd.Index, indices: Ints, known_ids: pd.Index, name: str, kind: str) -> None:
    """Raise `InputError` if the argument `name` has `ids`, and all of their `indices` are −1."""
    if len(ids) and (indices < 0).all():
        raise InputError(
            f"{name} has only unknown ids: no {kind} is in the model, such as {format_id(ids[0])}.",
            f"{suggest_closest_match(ids[0], known_ids)} "
            f"The model's ids have the form {format_id(known_ids[0])}.",
        )
