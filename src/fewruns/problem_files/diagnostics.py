"""Conversion of a pydantic `ValidationError` to an `InputError` that names the TOML key."""

import re
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fewruns.errors import InputError
from fewruns.validation import suggest_closest_match

type KeyPath = list[str | int]

_TOML_TYPE_BY_ERROR_TYPE = {
    "bool_type": "true or false",
    "dict_type": "a table",
    "float_type": "a number",
    "int_type": "an integer",
    "list_type": "a list",
    "model_attributes_type": "a table",
    "model_type": "a table",
    "string_type": "a string",
    "tuple_type": "a pair",
}


def convert_validation_error(error: ValidationError, document: dict[str, Any], file_name: str) -> InputError:
    """Describe the first invalid key. A union type has one error for each member; the deepest is used."""
    entries = [(_find_key_path(details, document), details) for details in error.errors()]
    first_path = entries[0][0]
    key_path, details = max(
        ((path, details) for path, details in entries if path[: len(first_path)] == first_path),
        key=lambda entry: (len(entry[0]), entry[1]["type"] not in _TOML_TYPE_BY_ERROR_TYPE),
    )
    location, context = f"{file_name}: {_format_key_path(key_path)}", details.get("ctx", {})
    match details["type"]:
        case "value_error" if isinstance(cause := context["error"], InputError):
            return InputError(f"{location}: {cause.message}", cause.hint)
        case "missing":
            return InputError(f'{location} requires "{details["loc"][-1]}".')
        case "union_tag_not_found":
            return InputError(f'{location} requires "{context["discriminator"].strip("'")}".')
        case "union_tag_invalid" | "literal_error":
            choices = re.findall(r"'(\w+)'", context.get("expected_tags") or context["expected"])
            value = str(context.get("tag", details["input"]))
            hint = f"{suggest_closest_match(value, choices)} Choose from {', '.join(choices)}."
            return InputError(f'{location} cannot be "{value}".', hint)
        case error_type if error_type in _TOML_TYPE_BY_ERROR_TYPE:
            error_types = [other["type"] for path, other in entries if path == key_path]
            expected_types = dict.fromkeys(_TOML_TYPE_BY_ERROR_TYPE[name] for name in error_types)
            return InputError(
                f"{location} must be {' or '.join(expected_types)}, not {details['input']!r:.60}."
            )
    return InputError(f"{location} is {details['input']!r:.60}.", f"{details['msg']}.")


def _find_key_path(details: ErrorDetails, document: dict[str, Any]) -> KeyPath:
    """Return the keys that lead to an error, without the union members' names that pydantic inserts."""
    key_path: KeyPath = []
    value: Any = document
    for key in details["loc"]:
        valid_keys = (
            range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
        )
        if key in valid_keys:
            key_path.append(key)
            value = value[key]
    return key_path


def _format_key_path(key_path: KeyPath) -> str:
    match key_path:
        case []:
            return "the top level"
        case ["rules", int(index), *keys]:
            table = f"rule {index + 1}"
        case _:
            table, keys = f"[{key_path[0]}]", key_path[1:]
    return f"{'.'.join(key for key in keys if isinstance(key, str))} in {table}" if keys else table
