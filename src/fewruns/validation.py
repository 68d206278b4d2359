"""Argument validation for every package. It imports no third-party library, so the CLI can use it."""

import difflib
import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from types import MappingProxyType

from fewruns.errors import InputError

BOOLEAN_WORDS = MappingProxyType(
    dict.fromkeys(("true", "t", "yes", "y", "correct", "1", "1.0"), True)
    | dict.fromkeys(("false", "f", "no", "n", "incorrect", "wrong", "0", "0.0"), False)
)
"""The lower-case strings that a table may use for a Boolean value."""

# Bounds the time spent on a hint when there are millions of ids.
_MAX_FUZZY_CANDIDATES = 20_000


def validate_count(value: object, name: str, minimum: int = 1, maximum: float = math.inf) -> int:
    """Return `value` as an int in [minimum, maximum]. An integral float such as 120.0 is accepted."""
    if isinstance(value, Real) and not isinstance(value, bool):
        is_integral = isinstance(value, Integral) or float(value).is_integer()
        if is_integral and minimum <= (count := int(math.floor(value))) <= maximum:  # noqa: RUF046
            return count
    raise InputError(f"{name}={_format_value(value)} must be an integer{_format_range(minimum, maximum)}.")


def validate_number(value: object, name: str, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Return `value` as a finite float in [minimum, maximum]."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if is_number and math.isfinite(number := float(value)) and minimum <= number <= maximum:  # type: ignore[arg-type]
        return number
    raise InputError(
        f"{name}={_format_value(value)} must be a finite number{_format_range(minimum, maximum)}."
    )


def validate_positive(value: object, name: str, maximum: float = math.inf) -> float:
    """Return `value` as a float in (0, maximum]. Without a maximum, infinity is valid."""
    if isinstance(value, float) and value == maximum:
        return value
    number = validate_number(value, name, minimum=0, maximum=maximum)
    if number == 0:
        raise InputError(f"{name}=0 must be positive.")
    return number


def validate_seed(seed: object) -> int | None:
    """Return a non-negative integer seed, or None for a nondeterministic one."""
    return None if seed is None else validate_count(seed, "seed", minimum=0)


def validate_time_limit(time_limit: object) -> float:
    """Return `time_limit` in seconds; None means infinity."""
    if time_limit is None or time_limit == math.inf:
        return math.inf
    return validate_number(time_limit, "time_limit", minimum=0)


def validate_choice[Choice: str | None](value: object, name: str, choices: Collection[Choice]) -> Choice:
    """Return the member of `choices` that equals `value`."""
    for choice in choices:
        if isinstance(value, str | None) and value == choice:
            return choice
    raise InputError(
        f"{name}={_format_value(value)} must be one of {', '.join(map(_format_value, choices))}.",
        suggest_closest_match(value, choices),
    )


def find_closest_match[Candidate](value: object, candidates: Iterable[Candidate]) -> Candidate | None:
    """Return the id or name that `value` is most likely a typo of, or None."""
    by_key = {_compute_match_key(candidate): candidate for candidate in candidates}
    key = _compute_match_key(value)
    if key in by_key:
        return by_key[key]
    if not isinstance(value, str):
        return None
    matches = difflib.get_close_matches(key, list(by_key)[:_MAX_FUZZY_CANDIDATES], n=1)
    return by_key[matches[0]] if matches else None


def suggest_closest_match(value: object, candidates: Iterable[object]) -> str:
    """Return the hint ``Did you mean …?``, or an empty string if no candidate is close."""
    match = find_closest_match(value, candidates)
    return "" if match is None else f" Did you mean {_format_value(match)}?"


def _compute_match_key(value: object) -> str:
    return str(value).strip().casefold().lstrip("0").removesuffix(".0")


def _format_value(value: object) -> str:
    return f'"{value}"' if isinstance(value, str) else f"{value!s:.60}"


def _format_range(minimum: float, maximum: float) -> str:
    if maximum < math.inf:
        return f" from {minimum:,.10g} to {maximum:,.10g}"
    return f" of at least {minimum:,.10g}" if minimum > -math.inf else ""
