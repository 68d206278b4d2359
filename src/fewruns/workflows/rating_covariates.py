"""The study of the recommend workflow, built from tables of user and item covariates."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from fewruns.data.cells import ITEM_ROLES
from fewruns.data.ids import get_indices, read_unique_ids
from fewruns.data.study import Study
from fewruns.data.tables import ColumnMapping, Table, load_table
from fewruns.recommenders.id_index import IdIndex
from fewruns.recommenders.movielens import load_ratings_table
from fewruns.recommenders.reading import read_responses

type CovariatePaths = tuple[Path | None, Path | None]
"""The users' table and the items' table. None means that side has no covariates."""


def build_study(paths: CovariatePaths, ratings: Path, columns: ColumnMapping) -> Study:
    """Return the study to fit. A side without covariates has the ids in `ratings`."""
    id_index, _ = read_responses(ratings, columns=columns)
    return Study(paths[0] or id_index.users, paths[1] or id_index.items, columns=id_index.columns)


def rebuild_study(paths: CovariatePaths, id_index: IdIndex) -> Study:
    """Return a fitted model's study, extended with the tables' other rows under the same encoding."""
    users = _select_rows(paths[0], id_index.users, ("user",), id_index.columns)
    items = _select_rows(paths[1], id_index.items, ITEM_ROLES[::-1], id_index.columns)
    return Study(users, items, columns=id_index.columns).extend(*paths)


def add_rated_ids(study: Study, paths: CovariatePaths, ratings: Path, id_index: IdIndex) -> Study:
    """Extend each side of `study` that has no covariates with the ids in `ratings`."""
    table = load_ratings_table(ratings, "ratings", id_index.columns)
    rated, _ = read_responses(table, columns=id_index.get_column_mapping(table))
    return study.extend(None if paths[0] else rated.users, None if paths[1] else rated.items)


def _select_rows(
    path: Path | None, ids: pd.Index, roles: tuple[str, ...], columns: ColumnMapping
) -> Table | pd.Index:
    """Return the rows of a covariate table for `ids`, in that order, or `ids` if there is no table."""
    if path is None:
        return ids
    table = load_table(path, f"{roles[0]}s", columns)
    table_ids = read_unique_ids(table, table.get_column(roles[0], columns, roles[1:]))
    rows = get_indices(ids, table_ids, location="The saved model", kind=roles[0], source_name=table.name)
    return replace(
        table, frame=table.frame.iloc[rows].reset_index(drop=True), row_labels=table.row_labels[rows]
    )
