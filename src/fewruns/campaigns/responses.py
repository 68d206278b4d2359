"""Reads a campaign's responses, and merges them into its ledger."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fewruns.campaigns.ledger import UNPLANNED_WAVE, Ledger
from fewruns.data.cells import read_cells
from fewruns.data.selection import format_cell
from fewruns.data.study import Study
from fewruns.data.tables import load_table
from fewruns.errors import InputError
from fewruns.numerics import Bools, Floats, Ints
from fewruns.recommenders.models.mixed.families.scale import ResponseScale
from fewruns.recommenders.reading import ResponsesLike, read_responses

# A spreadsheet keeps 15 significant digits of a response.
_RELATIVE_TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False)
class Responses:
    """Responses by cell index. `describe_entry` returns the location of one in its source."""

    cells: Ints
    values: Floats
    describe_entry: Callable[[int], str]


def read_campaign_responses(
    source: ResponsesLike, name: str, study: Study, scale: ResponseScale
) -> Responses:
    """Read a table, in which a missing response is skipped, or a matrix. Validate the ids and the scale."""
    if hasattr(source, "ndim") and not isinstance(source, pd.DataFrame | pd.Series):
        _, observed = read_responses(source, study)
        cells = observed.users * study.shape[1] + observed.items
        responses = Responses(cells, observed.values, lambda entry: name)
    else:
        table = load_table(source, name, study.columns)  # type: ignore[arg-type]
        table = replace(table, levels=scale.text_levels or table.levels)
        mapping = study.get_column_mapping(table)
        entries = read_cells(table, name, mapping, require_values=True, known_items=study.tasks)
        users, tasks = study.get_cell_indices(entries)
        assert entries.values is not None
        responses = Responses(users * study.shape[1] + tasks, entries.values, entries.describe_entry)
    validate_scale(responses, scale)
    return responses


def validate_scale(responses: Responses, scale: ResponseScale) -> None:
    """Raise `InputError` for the first response outside `scale`."""
    if scale.family == "binary" and scale.levels is None:
        # A single fit accepts any two values, but those of one sheet need not be those of the next.
        scale = ResponseScale("binary", None, (0.0, 1.0))
    scale.validate_responses(responses.values, responses.describe_entry)


def merge_responses(ledger: Ledger, responses: Responses, study: Study, replaces: bool) -> Ledger:
    """Return `ledger` with the responses that are new. With `replaces`, one may correct a recorded one."""
    cells, first_rows, groups = np.unique(responses.cells, return_index=True, return_inverse=True)
    entries, is_new = ledger.find_entries(cells), ~_find_recorded(ledger, responses)
    recorded_values = np.append(ledger.values, np.nan)[entries][groups]

    def raise_contradiction(row: int, other_value: str, hint: str) -> None:
        raise InputError(
            f"{responses.describe_entry(row)}: the response of {format_cell(study, responses.cells[row])} "
            f"is {responses.values[row]:.15g}, but {other_value}.",
            hint,
        )

    is_new_cell = np.bincount(groups, is_new, len(cells)) > 0
    is_inconsistent = is_new_cell[groups] & ~_are_equal(
        responses.values, responses.values[first_rows[groups]]
    )
    for row in np.flatnonzero(is_inconsistent)[:1]:
        first_row = first_rows[groups[row]]
        other_value = f"{responses.describe_entry(first_row)} has {responses.values[first_row]:.15g}"
        raise_contradiction(row, other_value, "Keep one of them: a campaign runs each cell once.")
    for row in np.flatnonzero(is_new & ~np.isnan(recorded_values) & (not replaces))[:1]:
        hint = "Restore it, or pass replace=True (on the command line, --replace) to correct the record."
        raise_contradiction(row, f"{recorded_values[row]:.15g} is recorded", hint)
    values, is_known = responses.values[first_rows], entries >= 0
    ledger = ledger.record_responses(entries[is_new_cell & is_known], values[is_new_cell & is_known])
    return ledger.append_responses(cells[~is_known], values[~is_known], UNPLANNED_WAVE)


def _find_recorded(ledger: Ledger, responses: Responses) -> Bools:
    """Return whether the ledger already has each response. `done` may have several for one cell."""
    matches = pd.merge(
        pd.DataFrame({"cell": responses.cells, "row": np.arange(len(responses.cells))}),
        pd.DataFrame({"cell": ledger.cells, "value": ledger.values}),
    )
    rows = matches["row"].to_numpy()
    is_equal = _are_equal(responses.values[rows], matches["value"].to_numpy())
    return np.bincount(rows, is_equal, len(responses.cells)) > 0


def _are_equal(first: Floats, second: Floats) -> Bools:
    return np.isclose(first, second, rtol=_RELATIVE_TOLERANCE, atol=0)
