"""Resolves the arguments that select cells, or give them numbers, into arrays.

Error messages refer to an argument by `name`.
"""

import os
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeGuard, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_list_like

from fewruns.data.cells import read_cells
from fewruns.data.columns import Column, get_column
from fewruns.data.conditions import compute_conjunction, evaluate_condition
from fewruns.data.ids import find_indices, format_id
from fewruns.data.study import Study
from fewruns.data.study_reading import EntityKind
from fewruns.data.tables import Table, TableLike, is_table_path, load_table
from fewruns.errors import InputError
from fewruns.numerics import Bools, Floats, Ints

type Pairs = Collection[tuple[Hashable, Hashable]]
type Numbers = float | Sequence[float] | Sequence[Sequence[float]] | NDArray[np.bool_ | np.number[Any]]

type Where = TableLike | Pairs | Mapping[str, object] | pd.Series | Numbers
"""A set of cells, as one of:

- a table with the columns `user` and `task`, or one of them, or a list of (user, task);
- a mapping from covariates to their values, such as ``{"chart": ["bar", "pie"]}``;
- a condition, such as ``"age > 60 and chart == 'pie'"``;
- a Boolean Series by user or by task, or a Boolean array shaped (users, tasks).
"""

type EntityAmounts = str | Mapping[Any, float] | pd.Series | Numbers
"""A number for each user or each task: one number, a column name, a Series or mapping by id, or an array."""

type Amounts = EntityAmounts | TableLike
"""A number for each cell, as one of:

- one number for all, or the name of one of the study's columns;
- a Series or a mapping by user or by task;
- a table with `user`, `task` or both, and a column of numbers;
- an array that broadcasts to (users, tasks).
"""

_ENTITY_KINDS: tuple[EntityKind, ...] = ("user", "task")


def resolve_cells(study: Study, where: Where, name: str) -> Ints:
    """Return the sorted indices of the cells that `where` selects."""
    flags: NDArray[Any]
    if isinstance(where, Mapping):
        columns = [get_column(study, str(column_name), name) for column_name in where]
        truths = [
            np.where(
                column.is_missing,
                np.nan,
                column.match_values(cast(Iterable[object], values) if is_list_like(values) else [values]),
            )
            for column, values in zip(columns, where.values(), strict=True)
        ]
        return _select_true_cells(study, truths, columns, f"{name}={dict(where)!r:.200}")
    if _is_table(where):
        return _parse_table_cells(study, load_table(where, name, study.columns), name)
    if isinstance(where, str):
        return _select_true_cells(study, *evaluate_condition(study, where, name), f'{name}="{where:.200}"')
    if _is_pair_collection(where):
        return _resolve_pairs(study, where, name)
    if isinstance(where, pd.Series):
        for label in where.index[where.isna()][:1]:
            raise InputError(
                f"{name} is missing for {format_id(label)}.", "Use fillna(False) or fillna(True)."
            )
        flags = np.nan_to_num(_align_series_to_cells(study, where, name))
    else:
        flags = _to_broadcastable_array(study, where, name)
    return _find_flagged_cells(study, flags, name)


def resolve_cell_mask(study: Study, where: Where, name: str) -> Bools:
    """Return the flat mask of the cells that `where` selects."""
    mask = np.zeros(study.cell_count, dtype=bool)
    mask[resolve_cells(study, where, name)] = True
    return mask


def resolve_cell_amounts(study: Study, amounts: Amounts, name: str, value_column: str) -> Floats:
    """Return a flat array, with NaN for missing values. A table has its numbers in `value_column`."""
    if _is_table(amounts):
        values = _parse_table_amounts(study, load_table(amounts, name, study.columns), value_column)
    elif isinstance(amounts, str):
        values = _to_float_array(study.column(amounts), f'{name}: the column "{amounts}"')
    elif isinstance(amounts, Mapping | pd.Series):
        values = _align_series_to_cells(study, pd.Series(amounts), name)
    else:
        values = _to_broadcastable_array(study, amounts, name)
    if np.isinf(values).any():
        raise InputError(f"{name} must be finite.")
    return np.broadcast_to(values, study.shape).astype(float).ravel()


def resolve_entity_amounts(study: Study, kind: EntityKind, amounts: EntityAmounts, name: str) -> Floats:
    """Return a number for each user or each task, with NaN for missing values."""
    if isinstance(amounts, Mapping | pd.Series):
        return _align_series_to_entities(study, kind, pd.Series(amounts), name)
    count = len(_get_ids(study, kind))
    values = _to_float_array(study.column(amounts) if isinstance(amounts, str) else amounts, name)
    if values.shape not in ((), (count,), (count, 1) if kind == "user" else (1, count)):
        raise InputError(f"{name} must be one number, or a number for each of the {count:,} {kind}s.")
    return np.broadcast_to(values.ravel(), count).copy()


def resolve_done_mask(study: Study, done: Where | None) -> Bools:
    """Return the flat mask of the cells that have been run.

    A row with a missing response was not run, unless every response is missing: that table is a plan.
    """
    if not _is_table(done):
        return resolve_cell_mask(study, False if done is None else done, "done")
    table = load_table(done, "done", study.columns)
    mask = np.zeros(study.shape, dtype=bool)
    cells = read_cells(table, "done", study.get_column_mapping(table))
    if not len(cells) and not cells.is_wide:
        cells = read_cells(table, "done", study.get_column_mapping(table), values=())
    # A wide Boolean table is a mask, so False means not run, and is not a response.
    is_mask = cells.is_wide and (table.frame.dtypes.iloc[1:] == "bool").all()
    mask[study.get_cell_indices(cells)] = cells.values if is_mask else True
    return mask.ravel()


def resolve_design_mask(study: Study, design: Where) -> Bools:
    """Return the flat mask of a design. A table that repeats a cell raises `InputError`."""
    if _is_table(design):
        design = table = load_table(design, "design", study.columns)
        if not _is_wide_table(study, table):
            users, tasks = study.cells(table)
            cells = pd.Index(users * len(study.tasks) + tasks)
            for row in np.flatnonzero(cells.duplicated())[:1]:
                raise InputError(
                    f"{table.describe_row(row)}: {format_cell(study, cells[int(row)])} is repeated.",
                    "List each cell once.",
                )
    return resolve_cell_mask(study, design, "design")


def format_cell(study: Study, cell: int) -> str:
    """Return the user and task ids of a flat cell index, for an error message."""
    user, task = divmod(int(cell), len(study.tasks))
    return f"user {format_id(study.users[user])} with task {format_id(study.tasks[task])}"


def _get_ids(study: Study, kind: EntityKind) -> pd.Index:
    return study.users if kind == "user" else study.tasks


def _is_table(source: object) -> TypeGuard[TableLike]:
    """Return whether `source` is a table or its path. Any other string is a condition or a column name."""
    is_path = isinstance(source, str) and is_table_path(source)
    return is_path or isinstance(source, pd.DataFrame | os.PathLike | Table)


def _is_pair_collection(source: object) -> TypeGuard[Pairs]:
    return isinstance(source, list | tuple | set) and all(isinstance(pair, tuple) for pair in source)


def _is_wide_table(study: Study, table: Table) -> bool:
    """Return whether every column of `table`, apart from one for the users, is a task id."""
    columns = table.frame.columns
    return int((find_indices(columns, study.tasks) >= 0).sum()) >= max(len(columns) - 1, 1)


def _select_true_cells(
    study: Study, truths: Sequence[Floats], columns: Sequence[Column], subject: str
) -> Ints:
    """Return the cells in which all `truths` are 1. Raise if none is, or an available one is unknown."""
    is_candidate = [np.ones(count, dtype=bool) for count in study.shape]
    for truth in map(np.atleast_2d, truths):
        for axis in (0, 1):
            is_candidate[axis] &= (truth != 0).any(axis=1 - axis)
    users, tasks = block = np.ix_(*is_candidate)
    cells = users * study.shape[1] + tasks
    blocks = (np.broadcast_to(truth, study.shape)[block] for truth in truths)
    conjunction = reduce(compute_conjunction, blocks, np.ones(cells.shape))
    if len(unknown_cells := cells[np.isnan(conjunction) & study.available[block]]):
        raise _build_missing_value_error(study, unknown_cells, columns, subject)
    if not (is_selected := conjunction == 1).any():
        raise InputError(f"{subject} matches no cell.", "Correct it, or remove it.")
    selected_cells: Ints = cells[is_selected].astype(np.int64)
    return selected_cells


def _build_missing_value_error(
    study: Study, cells: Ints, columns: Sequence[Column], subject: str
) -> InputError:
    """Return the error for `cells`, in which a condition on `columns` is neither true nor false."""
    location = f"for {len(cells):,} available cells, such as {format_cell(study, cells[0])}"
    for column in columns:
        if np.broadcast_to(column.is_missing, study.shape).flat[cells[0]]:
            name = column.name if column.name.isidentifier() else f"`{column.name}`"
            return InputError(
                f'{subject} is undecided {location}, where "{column.name}" is missing.',
                f"Fill in the missing values, or write a condition that includes them with "
                f'"{name}.isna() or …" or excludes them with "{name}.notna() and …".',
            )
    return InputError(f"{subject} is undefined {location}.", "Check its arithmetic for 0 / 0.")


def _find_flagged_cells(study: Study, flags: NDArray[Any], name: str) -> Ints:
    if flags.dtype != bool and not np.isin(flags, (0, 1)).all():
        raise InputError(f"{name} must be True or False (or 1 or 0) for each cell.")
    return np.flatnonzero(np.broadcast_to(flags, study.shape))


def _resolve_pairs(study: Study, pairs: Pairs, name: str) -> Ints:
    """Return the sorted cells of a collection of (user, task)."""
    if any(len(pair) != 2 for pair in pairs):
        raise InputError(f"{name} must list pairs of the form (user, task).")
    indices = []
    for side, kind in enumerate(_ENTITY_KINDS):
        ids = [pair[side] for pair in pairs]
        codes = get_column(study, kind, name).find_codes(ids)
        indices.append(codes if (codes >= 0).all() else study.get_id_indices(kind, ids, name))
    return np.unique(indices[0] * study.shape[1] + indices[1])


def _parse_id_columns(study: Study, table: Table) -> tuple[dict[str, Ints], list[str]]:
    """Return the rows' user and task indices, for the id columns that exist, and those columns' names."""
    mapping = study.get_column_mapping(table)
    matches = {
        "user": table.find_column("user", mapping),
        "task": table.find_column("task", mapping, ("item",)),
    }
    columns = {kind: column for kind, column in matches.items() if column is not None}
    if not columns:
        raise table.build_missing_column_error(["user", "task"])
    indices = {
        kind: study.get_id_indices(kind, table.parse_ids(column), table.describe_row)
        for kind, column in columns.items()
    }
    return indices, list(columns.values())


def _parse_wide_table(study: Study, table: Table) -> Floats:
    """Return the values of a table with a column for each task, shaped (users, tasks)."""
    cells = read_cells(table, table.name, study.get_column_mapping(table))
    values = np.full(study.shape, np.nan)
    values[study.get_cell_indices(cells)] = cells.values
    return values


def _parse_table_cells(study: Study, table: Table, name: str) -> Ints:
    """Return the cells that a wide table flags, or that a long one lists by user, by task or by both."""
    if _is_wide_table(study, table):
        return _find_flagged_cells(study, np.nan_to_num(_parse_wide_table(study, table)), name)
    indices, _ = _parse_id_columns(study, table)
    user_count, task_count = study.shape
    users = indices.get("user", np.arange(user_count)[:, None])
    tasks = indices.get("task", np.arange(task_count)[:, None])
    return np.unique(users * task_count + tasks)


def _parse_table_amounts(study: Study, table: Table, value_column: str) -> Floats:
    """Return the numbers of a wide or long table, in a shape that broadcasts over the cells."""
    if _is_wide_table(study, table):
        return _parse_wide_table(study, table)
    indices, id_columns = _parse_id_columns(study, table)
    if (is_duplicate := pd.DataFrame(indices).duplicated()).any():
        location = table.describe_row(int(is_duplicate.argmax()))
        raise InputError(f"{location} repeats an earlier row's {' and '.join(indices)}.")
    other_columns = table.frame.columns.drop(id_columns)
    column = other_columns[0] if len(other_columns) == 1 else table.get_column(value_column)
    shape = [len(_get_ids(study, kind)) if kind in indices else 1 for kind in _ENTITY_KINDS]
    values = np.full(shape, np.nan)
    values[indices.get("user", 0), indices.get("task", 0)] = table.parse_numbers(column)
    return values


def _align_series_to_cells(study: Study, series: pd.Series, name: str) -> Floats:
    """Return a Series by user, by task or by both, in a shape that broadcasts over the cells."""
    if isinstance(series.index, pd.MultiIndex):
        level_names = series.index.names if set(series.index.names) == {"user", "task"} else ["user", "task"]
        table = load_table(series.rename_axis(level_names).to_frame("value"), name)
        return _parse_table_amounts(study, table, "value")
    kind = _infer_entity_kind(study, series.index, name)
    values = _align_series_to_entities(study, kind, series, name)
    return values[:, None] if kind == "user" else values[None, :]


def _infer_entity_kind(study: Study, index: pd.Index, name: str) -> EntityKind:
    """Decide whether `index` holds users or tasks: by its name, an exact match, or the most matching ids."""
    ids = {kind: _get_ids(study, kind) for kind in _ENTITY_KINDS}
    match_counts = {kind: int((find_indices(index, ids[kind]) >= 0).sum()) for kind in ids}
    kinds = (
        [kind for kind in ids if index.name in (kind, study.columns.get(kind, kind))]
        or [kind for kind in ids if match_counts[kind] == len(ids[kind]) == len(index)]
        or [kind for kind in ids if match_counts[kind] == max(match_counts.values())]
    )
    if len(kinds) > 1 and match_counts["user"]:
        raise InputError(
            f"{name}: its ids could be users or tasks.", 'Name the index, as in rename_axis("task").'
        )
    return kinds[-1]


def _align_series_to_entities(study: Study, kind: EntityKind, series: pd.Series, name: str) -> Floats:
    """Return the values of `series` in the order of the study's users or tasks, with NaN for absent ids."""
    indices = study.get_id_indices(kind, series.index, name)
    if (is_duplicate := pd.Index(indices).duplicated()).any():
        raise InputError(f"{name}: {kind} {format_id(series.index[int(is_duplicate.argmax())])} is repeated.")
    values = np.full(len(_get_ids(study, kind)), np.nan)
    values[indices] = _to_float_array(series.fillna(np.nan), name)
    return values


def _to_broadcastable_array(study: Study, source: object, name: str) -> NDArray[Any]:
    """Return a Boolean or float array whose shape broadcasts unambiguously to (users, tasks)."""
    array = (
        source if isinstance(source, np.ndarray) and source.dtype == bool else _to_float_array(source, name)
    )
    user_count, task_count = study.shape
    if array.shape in ((), study.shape, (user_count, 1), (1, task_count)):
        return array
    if array.ndim == 1 and user_count != task_count and len(array) in study.shape:
        return array[:, None] if len(array) == user_count else array
    raise InputError(
        f"{name} has shape {array.shape}.",
        f"Use {study.shape} for cells, ({user_count}, 1) for users or (1, {task_count}) for tasks.",
    )


def _to_float_array(source: object, name: str) -> Floats:
    try:
        return np.asarray(source, dtype=np.float64)
    except TypeError, ValueError:
        raise InputError(f"{name} must be numeric.") from None
