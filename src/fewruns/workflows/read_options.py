"""Attachment of read options, such as a sheet or a decimal mark, to the files that a config names."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from fewruns.data.io.options import ReadOptions, TablePath
from fewruns.data.tables.loading import is_table_path, list_inapplicable_options
from fewruns.errors import InputError
from fewruns.validation import suggest_closest_match

type ReadOptionsByTarget = Mapping[str, Mapping[str, Any]]
"""Fields of `ReadOptions` by target: a config field such as "users", a file name, or "" for every file."""


def apply_read_options[Config](config: Config, options: ReadOptionsByTarget) -> Config:
    """Return `config` with `options` attached to its paths. An option that reaches no file is an error."""
    known_targets: list[str] = []
    unused = [(target, name) for target, values in options.items() for name in values]

    def attach_to_path(path: Path | str, field_name: str) -> Path | str:
        table_path, values = TablePath(path), {}
        for target in ("", field_name, table_path.name, str(path)):
            known_targets.append(target)
            for name in options.get(target, {}).keys() - list_inapplicable_options(table_path):
                values[name] = options[target][name]
                if (target, name) in unused:
                    unused.remove((target, name))
        table_path.options = ReadOptions(**values)
        return table_path if values else path

    def attach_to_value(value: Any, field_name: str) -> Any:
        if isinstance(value, Path) or (isinstance(value, str) and is_table_path(value)):
            return attach_to_path(value, field_name)
        if isinstance(value, list | tuple):
            return type(value)(attach_to_value(element, field_name) for element in value)
        if is_dataclass(value) and not isinstance(value, type):
            names = [field.name for field in fields(value) if field.init]
            return replace(value, **{name: attach_to_value(getattr(value, name), name) for name in names})
        return value

    result: Config = attach_to_value(config, "") if unused else config
    for target, name in unused:
        raise InputError(
            f"{name}={options[target][name]!r} does not apply to {target or 'any input file'}.",
            "Remove it." if target in known_targets else suggest_closest_match(target, known_targets),
        )
    return result
