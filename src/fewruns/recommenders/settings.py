"""The label that identifies a model by its class and settings."""

from dataclasses import fields, is_dataclass
from numbers import Real


def format_settings(settings: object) -> str:
    """Return the constructor call for a dataclass of settings, without the default arguments."""
    if not is_dataclass(settings):
        return repr(settings)
    arguments = [
        f"{field.name}={format_settings(value)}"
        for field in fields(settings)
        if field.repr and not _is_default(value := getattr(settings, field.name), field.default)
    ]
    return f"{type(settings).__name__}({', '.join(arguments)})"


def _is_default(value: object, default: object) -> bool:
    return value is default or (isinstance(value, Real | str) and value == default)
