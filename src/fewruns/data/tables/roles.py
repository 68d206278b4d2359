"""Column roles, and the `columns=` mapping from roles to column names."""

import shlex
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from fewruns.data.io.text import normalise_name
from fewruns.errors import InputError

type ColumnMapping = Mapping[str, str] | None

ID_ROLES = ("user", "task", "item")
VALUE_ROLES = ("response", "rating", "count")
TIME_ROLES = ("timestamp", "time")
ROLES = (*ID_ROLES, *VALUE_ROLES, "label")

_KIND_BY_ROLE = dict.fromkeys(VALUE_ROLES, "value") | {
    "user": "user",
    "task": "item",
    "item": "item",
    "label": "label",
}
_KINDS_BY_TABLE = {
    "users": {"user"},
    **dict.fromkeys(("tasks", "items"), frozenset({"item"})),
    "pairs": {"user", "item"},
    "labels": {"item", "label"},
    **dict.fromkeys(("responses", "ratings", "counts", "done"), frozenset({"user", "item", "value"})),
}


def validate_column_mapping(columns: ColumnMapping) -> dict[str, str]:
    """Return `columns` as a new dict. Raise `InputError` for a reversed entry or a misspelt role."""
    if not isinstance(columns, Mapping | None):
        raise InputError(
            f"columns={columns!r} must map roles to column names.", 'Pass a dict such as {"user": "Subject"}.'
        )
    mapping = dict(columns or {})
    for role, name in mapping.items():
        if role in ROLES:
            continue
        if name in ROLES:
            raise InputError(
                f'columns has the role "{name}" as a value, but roles are its keys.',
                f"Pass {format_column_option(name, role)}.",
            )
        if matches := get_close_matches(normalise_name(role), ROLES, n=1, cutoff=0.75):
            raise InputError(f'columns has the unknown role "{role}".', f'Did you mean "{matches[0]}"?')
    return mapping


def score_sheet(
    table_name: str, columns: Mapping[str, str], sheet_name: str, header: Sequence[object]
) -> int:
    """Return how well a sheet's name and header fit the table `table_name`; 0 if it has no id column."""
    names = {normalise_name(field).removesuffix("id") for field in header}
    names |= {role for role, name in columns.items() if normalise_name(name).removesuffix("id") in names}
    kinds = {_KIND_BY_ROLE[role] for role in names & _KIND_BY_ROLE.keys()}
    if not kinds & {"user", "item"}:
        return 0
    is_named = normalise_name(sheet_name) == table_name
    return 10 + 10 * is_named - len(kinds.symmetric_difference(_KINDS_BY_TABLE.get(table_name, kinds)))


def format_column_option(role: str, column: str) -> str:
    """Return the Python and command-line syntax that maps `role` to `column`, for hints."""
    return (
        f'columns={{"{role}": "{column}"}} (on the command line, --column {role}={shlex.quote(str(column))})'
    )
