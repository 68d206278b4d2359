"""The plan as a sheet to hand out and fill in."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fewruns.data.ids import resolve_column_name
from fewruns.data.study import Study
from fewruns.data.tables import load_table
from fewruns.errors import InputError
from fewruns.workflows.study import StudyConfig


@dataclass(frozen=True, kw_only=True)
class SheetConfig:
    """`include` names study columns to show. `original_headers` names the ids as the input tables do."""

    include: Sequence[str] = ()
    original_headers: bool = False


def build_plan_sheet(
    runs: pd.DataFrame, study: Study, config: SheetConfig, study_config: StudyConfig
) -> pd.DataFrame:
    """Return the runs with the included columns and an empty response column."""
    users, tasks = (study.get_id_indices(kind, runs[kind], "the plan") for kind in ("user", "task"))
    included = {
        name: np.broadcast_to(study.column(name), study.shape)[users, tasks]
        for name in resolve_included_columns(study, config)
    }
    sheet = runs.assign(**included, **{study.columns.get("response") or "response": np.nan})
    return sheet.rename(columns=_read_id_headers(study_config)) if config.original_headers else sheet


def resolve_included_columns(study: Study, config: SheetConfig) -> list[str]:
    """Return the study's names for the included columns, or raise `InputError` for an unusable one."""
    known_names = [
        str(name) for table in (study.user_table, study.task_table, study.pair_table) for name in table
    ]
    names = [resolve_column_name(name, known_names) for name in config.include]
    for name in names:
        if name in ("user", "task", "order", "response"):
            raise InputError(f'include="{name}" is already a column of the sheet.', "Remove or rename it.")
        study.column(name)
    return names


def _read_id_headers(config: StudyConfig) -> dict[str, str]:
    sources = ("user", config.users, ()), ("task", config.tasks, ("item",))
    return {
        role: load_table(source, f"{role}s", config.columns).get_column(role, config.columns, aliases)
        for role, source, aliases in sources
        if isinstance(source, Path)
    }
