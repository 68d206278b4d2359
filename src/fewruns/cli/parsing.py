"""Parsers for flag values that have their own syntax."""

from collections.abc import Sequence
from contextlib import suppress

from fewruns.errors import InputError


def parse_assignments(assignments: Sequence[str], flag: str, example: str) -> dict[str, str]:
    """Parse the NAME=VALUE arguments of a repeatable flag."""
    for assignment in assignments:
        if "=" not in assignment:
            raise InputError(f"{flag} {assignment} is not NAME=VALUE.", f"For example: {flag} {example}.")
    return dict(assignment.split("=", 1) for assignment in assignments)


def parse_number_or_name(text: str) -> float | str:
    """Return `text` as a float if it is numeric; otherwise it names a column or a file."""
    try:
        return float(text)
    except ValueError:
        return text


def parse_scalar(text: str) -> int | float | str:
    """Return `text` as an int, a float or a string: the first type that can represent it."""
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return text


def parse_list(arguments: Sequence[str]) -> tuple[str, ...]:
    """Split `arguments` at spaces and commas, and drop duplicates."""
    return tuple(dict.fromkeys(" ".join(arguments).replace(",", " ").split()))


def parse_counts(arguments: Sequence[str], flag: str) -> tuple[int, ...]:
    """Parse a list of positive integers. A leading zero indicates a thousands separator, as in 1,000."""
    tokens = parse_list(arguments)
    for token in tokens:
        if not token.isdecimal() or token.startswith("0"):
            raise InputError(
                f'{flag} has "{token}", which is not a positive integer.',
                f"Use no thousands separators, as in {flag} 500 1000.",
            )
    return tuple(map(int, tokens))
