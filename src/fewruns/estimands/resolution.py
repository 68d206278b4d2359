"""Resolves an estimand against a study into `Functionals`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse as sp

from fewruns.data.columns import Column, get_column
from fewruns.data.groups import Grouping
from fewruns.data.ids import find_indices, format_id, resolve_column_name
from fewruns.data.selection import resolve_cell_mask
from fewruns.data.study import Study
from fewruns.errors import InputError
from fewruns.estimands.declarations import (
    Contrasts,
    Estimand,
    Generalisation,
    Means,
    Slopes,
    TopK,
    list_column_names,
)
from fewruns.estimands.functionals import Functionals, SparseMatrix, find_id_columns
from fewruns.estimands.parsing import parse_estimand
from fewruns.estimands.regression import build_mean_weights, build_slope_weights, find_varying_groups
from fewruns.numerics import Bools, Ints
from fewruns.validation import suggest_closest_match

_MAX_CONTRAST_COUNT = 1_000_000
_RESULT_COLUMNS = (
    *("first", "second", "estimate", "se", "lower", "upper", "rank_lower", "rank_upper"),
    *("simultaneous_lower", "simultaneous_upper", "top_k_probability"),
)


@dataclass(frozen=True)
class _Groups:
    """The selected cells, the group of each, and a row of `labels` for each group."""

    cells: Ints
    codes: Ints
    labels: pd.DataFrame

    def select_groups(self, is_kept: Bools) -> _Groups:
        has_group = is_kept[self.codes]
        codes = (np.cumsum(is_kept) - 1)[self.codes[has_group]]
        return _Groups(self.cells[has_group], codes, self.labels[is_kept].reset_index(drop=True))


def resolve_estimand(estimand: Estimand | str, study: Study) -> Functionals:
    """Return the linear functionals of the cells of `study` that `estimand` declares."""
    estimand = parse_estimand(estimand)
    inner = estimand.by if isinstance(estimand, Contrasts) and isinstance(estimand.by, Slopes) else estimand
    assert isinstance(inner, Means | Contrasts | Slopes | TopK)
    within = list_column_names(getattr(estimand, "within", None) or (), "within")
    by = [name for name in list_column_names(inner.by or (), "by") if name not in within]
    columns = [get_column(study, name, f"{estimand}") for name in (*within, *by)]
    covariates = [_get_numeric_column(study, inner)] if isinstance(inner, Slopes) else []
    cells, notes = _select_cells(study, [estimand, inner], [*columns, *covariates])
    groups = _group_cells(study, [*within, *by], cells)

    if isinstance(inner, Slopes):
        values = np.broadcast_to(covariates[0].values, study.shape).flat[cells].astype(float)
        is_varying = find_varying_groups(values, groups.codes)
        if not is_varying.any():
            raise InputError(
                f'{estimand}: "{inner.covariate}" has a single value in each group, so it has no slope.',
                "Widen where, or group by a column within which it varies.",
            )
        if constant_count := int((~is_varying).sum()):
            notes.append(f'{constant_count:,} groups in which "{inner.covariate}" is constant are left out.')
        values, groups = values[is_varying[groups.codes]], groups.select_groups(is_varying)
        weights, combination, slope_notes = build_slope_weights(
            study, inner, groups.cells, groups.codes, values
        )
        notes += slope_notes
    else:
        weights = build_mean_weights(study, groups.cells, groups.codes)
        combination = sp.eye_array(len(groups.labels), format="csr")
        _validate_group_count(inner, len(groups.labels))

    labels = groups.labels.rename(columns=_rename_label_column)
    if isinstance(estimand, Contrasts):
        labels, differences = _build_differences(estimand, groups.labels, within, by)
        combination = sp.csr_array(differences @ combination)
    generalise_to = _resolve_generalisation(estimand.generalise_to or inner.generalise_to, [*within, *by])
    return Functionals(
        estimand, labels, weights, combination, groups.labels, study.shape, generalise_to, tuple(notes)
    )


def _rename_label_column(name: str) -> str:
    return f"{name}_level" if name in _RESULT_COLUMNS else name


def _get_numeric_column(study: Study, slopes: Slopes) -> Column:
    column = get_column(study, slopes.covariate, f"{slopes}")
    if not column.is_numeric:
        raise InputError(
            f'{slopes}: the column "{slopes.covariate}" is not numeric.',
            f"Use Contrasts({slopes.covariate!r}) to compare its levels.",
        )
    return column


def _select_cells(
    study: Study, estimands: Sequence[Estimand], columns: Sequence[Column]
) -> tuple[Ints, list[str]]:
    """Return the cells that every `where` selects and that have a value in all `columns`, with notes."""
    is_selected, notes = np.ones(study.shape, dtype=bool), []
    for where in (getattr(estimand, "where", None) for estimand in estimands):
        if where is not None:
            is_selected &= resolve_cell_mask(study, where, "where").reshape(study.shape)
    for column in columns:
        if missing_count := int((is_selected & column.is_missing).sum()):
            notes.append(f'{missing_count:,} cells in which "{column.name}" is missing are left out.')
        is_selected &= ~column.is_missing
    if not is_selected.any():
        raise InputError(
            f"{estimands[0]} selects no cell.", " ".join([*notes, "Correct where, or remove it."])
        )
    return np.flatnonzero(is_selected), notes


def _group_cells(study: Study, names: list[str], cells: Ints) -> _Groups:
    """Group `cells` by the columns `names`. Ids and categories keep their order; other levels are sorted."""
    if not names:
        return _Groups(cells, np.zeros_like(cells), pd.DataFrame(index=range(1)))
    grouping = Grouping.from_columns(study, names, cells[:0], "by")
    assert grouping.labels is not None
    labels = grouping.labels.set_names(names).to_frame(index=False)
    order = np.lexsort([_rank_levels(study, labels[name], name) for name in reversed(names)])
    codes = np.argsort(order)[grouping.codes.flat[cells]]
    return _Groups(cells, codes, labels.iloc[order]).select_groups(
        np.bincount(codes, minlength=len(order)) > 0
    )


def _rank_levels(study: Study, levels: pd.Series, name: str) -> Ints:
    for table in (study.user_table, study.task_table, study.pair_table):
        dtype = table.dtypes.get(resolve_column_name(name, table.columns))
        if isinstance(dtype, pd.CategoricalDtype):
            levels = levels.astype(dtype)
    if not find_id_columns([name]):
        # Levels of mixed types have no order.
        with suppress(TypeError):
            return pd.factorize(levels, sort=True)[0]
    return pd.factorize(levels)[0]


def _validate_group_count(estimand: Means | Contrasts | TopK, group_count: int) -> None:
    if group_count == 1 and (estimand.by or isinstance(estimand, TopK)):
        hint = "Means([]) gives the overall mean." if isinstance(estimand, Means) else ""
        raise InputError(
            f"{estimand}: the selected cells have a single level.",
            f"Widen where, or group by another column. {hint}",
        )
    if isinstance(estimand, TopK) and estimand.k >= group_count:
        raise InputError(
            f"{estimand}: k={estimand.k} selects all of the {group_count:,} groups.",
            f"Set k to at most {group_count - 1}.",
        )


def _build_differences(
    contrasts: Contrasts, groups: pd.DataFrame, within: list[str], by: list[str]
) -> tuple[pd.DataFrame, SparseMatrix]:
    """Return the labels of the contrasts, and the matrix that maps the groups' values to them."""
    levels = pd.MultiIndex.from_frame(groups[by]).to_flat_index() if len(by) > 1 else pd.Index(groups[by[0]])
    strata = groups.groupby(within, sort=False).ngroup().to_numpy() if within else np.zeros(len(groups), int)
    sizes = np.bincount(strata)
    if contrasts.against is not None:
        is_control = _find_control(contrasts, levels)
        controls = np.full(len(sizes), -1)
        controls[strata[is_control]] = np.flatnonzero(is_control)
        first = np.flatnonzero(~is_control & (controls[strata] >= 0))
        second = controls[strata[first]]
    elif (row_count := int(sizes @ (sizes - 1)) // 2) > _MAX_CONTRAST_COUNT:
        raise InputError(
            f"{contrasts} has {row_count:,} pairs; the maximum is {_MAX_CONTRAST_COUNT:,}.",
            "Set against or where, or use Means, whose rank intervals compare every pair.",
        )
    else:
        starts = np.cumsum(sizes) - sizes
        first, second = np.hstack(
            [start + np.array(np.triu_indices(size, 1)) for start, size in zip(starts, sizes, strict=True)]
        )
    if not len(first):
        raise InputError(
            f"{contrasts}: {' × '.join(by)} has a single level"
            f"{' in each level of ' + ' × '.join(within) if within else ''}, so there is nothing to compare.",
            "Widen where, or change within.",
        )
    labels = (
        groups[within]
        .rename(columns=_rename_label_column)
        .iloc[first]
        .reset_index(drop=True)
        .assign(first=levels[first], second=levels[second])
    )
    identity = sp.eye_array(len(groups), format="csr")
    return labels, identity[first] - identity[second]


def _find_control(contrasts: Contrasts, levels: pd.Index) -> Bools:
    """Return where `levels` equals `against`. Values match as ids do."""
    codes, distinct_levels = pd.factorize(levels)
    (control,) = find_indices([contrasts.against], distinct_levels)
    if control < 0:
        raise InputError(
            f"{contrasts}: against={format_id(contrasts.against)} is not a level of the selected cells.",
            suggest_closest_match(contrasts.against, distinct_levels)
            or f"The levels include {', '.join(map(format_id, distinct_levels[:5]))}.",
        )
    return np.asarray(codes == control)


def _resolve_generalisation(requested: Generalisation | None, names: Sequence[str]) -> Generalisation:
    """Apply the default. A side whose ids label the rows is fixed, since each row is about one of them."""
    id_columns = find_id_columns(names)
    if requested in (None, "users", "both") and "user" not in id_columns:
        return "both" if requested == "both" and "task" not in id_columns else "users"
    return "tasks" if requested in ("tasks", "both") and "task" not in id_columns else "none"
