"""The tie between a label sheet and the sample that it lists."""

import hashlib
from collections.abc import Collection

import pandas as pd

from fewruns.data.ids import canonicalise_id, format_id
from fewruns.errors import InputError
from fewruns.labelling.sampling.sample import Sample
from fewruns.numerics import Bools, Ints

SHEET_ID_COLUMN = "fewruns_sample"
"""The column of a label sheet that holds `compute_sheet_id`. It is neither a label nor a feature."""

# Without a sheet id, fewer omitted or extra items than this are taken for manual edits.
_MIN_MISMATCH_COUNT = 3
# A table with more than this fraction of the unsampled items is a census, not the sheet of a sample.
_MAX_EXTRA_FRACTION = 0.9


def compute_sheet_id(sample: Sample, wave: int) -> str:
    """Return the id of a wave's sheet. It depends only on that wave's items, so later waves preserve it."""
    items = sorted(map(canonicalise_id, sample.items[sample.table["wave"] == wave]))
    return f"wave{wave}-{hashlib.sha256(ascii(items).encode()).hexdigest()[:8]}"


def validate_labels_match_sample(
    sample: Sample, indices: Ints, has_row: Bools, sheet_ids: Collection[str] = ()
) -> None:
    """Raise `InputError` if the labels omit an entire wave, or were collected for another sample.

    `has_row` marks the population's items that the label tables list, `indices` are the sampled items'
    indices in it, and `sheet_ids` are the values of `SHEET_ID_COLUMN`. Labels that list every sampled item
    are valid whatever their origin.
    """
    if has_row[indices].all():
        return
    is_listed = pd.Series(has_row[indices], sample.items)
    omitted_count, extra_count = (~is_listed).sum(), has_row.sum() - is_listed.sum()
    own_ids = {compute_sheet_id(sample, wave) for wave in range(1, sample.wave + 1)}
    # Items of wave 0 were labelled before the first draw, possibly on another sample's sheet.
    has_previous_labels = (sample.table["wave"] == 0).any() and not own_ids.isdisjoint(sheet_ids)
    if sheet_ids:
        is_foreign = not own_ids.issuperset(sheet_ids) and not has_previous_labels
    else:
        is_census = extra_count > _MAX_EXTRA_FRACTION * (len(has_row) - len(sample))
        is_foreign = min(omitted_count, extra_count) >= _MIN_MISMATCH_COUNT and not is_census
    if is_foreign:
        raise InputError(
            f"labels belongs to another sample: it omits {omitted_count:,} of this sample's "
            f"{len(sample):,} items, such as {format_id(is_listed.idxmin())}, and contains "
            f"{extra_count:,} that are not in it.",
            "Pass the sample that was saved with the sheet (--sample); one that was replaced is kept as "
            "backup-N.NAME.sample.json. If the sample is right, add a row with an empty label for each "
            "omitted item.",
        )
    for wave, is_wave_listed in is_listed.groupby(sample.table["wave"]):
        if not is_wave_listed.any() and is_listed.any():
            description = f"of wave {wave}" if wave else "that were previously labelled"
            raise InputError(
                f"labels contains none of the {len(is_wave_listed):,} items {description}, such as "
                f"{format_id(is_wave_listed.index[0])}.",
                "Pass the labels of every wave, with a missing value for each unlabelled item.",
            )
