"""The study config of the allocate, predict and backtest workflows."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fewruns.data.cells import read_user_ids
from fewruns.data.study import Study
from fewruns.data.tables import ColumnMapping, TableLike, load_table
from fewruns.errors import InputError


@dataclass(frozen=True, kw_only=True)
class StudyConfig:
    """The arguments of `Study`. `users` and `tasks` are each a path, a count, or None to infer the ids."""

    users: Path | int | None = None
    tasks: Path | int | None = None
    pairs: Path | None = None
    formula: str | None = None
    columns: ColumnMapping = None


def load_study(config: StudyConfig, responses: TableLike | None = None) -> Study:
    """Read the study. Where `users` or `tasks` is None, its ids are those in `responses`."""
    if config.users is not None and config.tasks is not None:
        return Study(config.users, config.tasks, config.pairs, config.formula, config.columns)
    if responses is None:
        raise InputError(
            f"{'users' if config.users is None else 'tasks'} is not set, and there are no responses to "
            "infer the ids from.",
            "Set both users and tasks.",
        )
    from fewruns.recommenders.movielens import load_ratings_table
    from fewruns.recommenders.reading import read_responses

    table = load_ratings_table(responses, "responses", config.columns)
    if config.tasks is not None:
        users = read_user_ids(table, config.columns)
        return Study(users, config.tasks, config.pairs, config.formula, config.columns)
    id_index, _ = read_responses(table, None, config.columns)
    return Study(config.users or id_index.users, id_index.items, config.pairs, config.formula, config.columns)


def load_task_ids(config: StudyConfig) -> pd.Index | None:
    """Return the ids in the tasks table, or None if `config` names no file."""
    if not isinstance(config.tasks, Path):
        return None
    table = load_table(config.tasks, "tasks", config.columns)
    return table.parse_ids(table.get_column("task", config.columns, ["item"]))
