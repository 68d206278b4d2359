"""What the user states about the responses: their family, limits and levels."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf
from typing import Literal, get_args

import numpy as np

from fewruns.errors import InputError
from fewruns.numerics import Bools, Floats
from fewruns.validation import BOOLEAN_WORDS, validate_choice, validate_number

type FamilyName = Literal[
    "auto", "gaussian", "binary", "ordinal", "bounded", "positive", "counts", "zero-inflated"
]
type Limits = tuple[float | None, float | None]
type Levels = tuple[str, ...] | tuple[float, ...]

MAX_LEVEL_COUNT = 101


def validate_family(family: object) -> FamilyName:
    """Return the name of a family. An underscore may replace the hyphen."""
    name = family.lower().replace("_", "-") if isinstance(family, str) else family
    names: tuple[FamilyName, ...] = get_args(FamilyName.__value__)
    return validate_choice(name, "family", names)


def validate_limits(limits: object) -> Limits:
    """Return the lower and upper limit, with None for an open end."""
    ends = list(limits) if isinstance(limits, Iterable) and not isinstance(limits, str) else []
    if len(ends) != 2:
        raise InputError(f"limits={limits!r} must be a lower and an upper limit.", "Pass limits=(0, 100).")
    lower, upper = (
        None if end is None or end == open_end else validate_number(end, "limits")
        for end, open_end in zip(ends, (-inf, inf), strict=True)
    )
    if lower is not None and upper is not None and lower >= upper:
        raise InputError(f"limits={limits!r} must be increasing.", "Pass the lower limit first.")
    return lower, upper


def validate_levels(levels: object) -> Levels:
    """Return distinct levels from lowest to highest: all text, or all numbers."""
    entries = list(levels) if isinstance(levels, Iterable) and not isinstance(levels, str | set) else []
    names = tuple(str(entry) for entry in entries)
    if not 2 <= len({name.strip().lower() for name in names}) == len(names) <= MAX_LEVEL_COUNT:
        raise InputError(
            f"levels={levels!r} must be a list of 2 to {MAX_LEVEL_COUNT} distinct answers.",
            'List them from lowest to highest, as in levels=["low", "medium", "high"].',
        )
    try:
        numbers = tuple(float(name) for name in names)
    except ValueError:
        return names
    if not (np.isfinite(numbers).all() and (np.diff(numbers) > 0).all()):
        raise InputError(
            f"levels={levels!r} must be finite and increasing.", "List them from lowest to highest."
        )
    return numbers


@dataclass(frozen=True)
class ResponseScale:
    """The validated settings `family`, `limits` and `levels` of a `MixedModel`."""

    family: FamilyName
    limits: Limits | None
    levels: Levels | None

    def __post_init__(self) -> None:
        if self.levels is not None:
            if self.family not in ("auto", "ordinal", "binary") or (
                self.family == "binary" and len(self.levels) > 2
            ):
                raise InputError(
                    f'family="{self.family}" cannot have the {len(self.levels)} levels {list(self.levels)}.',
                    'Use family="ordinal", or remove levels.',
                )
            if self.limits is not None:
                raise InputError(f"limits={self.limits} conflicts with levels.", "Pass only one of them.")
        if self.family == "bounded" and self.limits is not None and None in self.limits:
            raise InputError(f'family="bounded" needs two finite limits, not {self.limits}.', "Pass both.")
        if self.family in ("counts", "zero-inflated") and self.interval[1] < inf:
            raise InputError(
                f'family="{self.family}" has no upper limit, but limits={self.limits}.',
                'Use family="bounded", or remove limits.',
            )

    @property
    def interval(self) -> tuple[float, float]:
        """The limits, with infinity for an open end."""
        lower, upper = self.limits or (None, None)
        return -inf if lower is None else lower, inf if upper is None else upper

    @property
    def text_levels(self) -> tuple[str, ...]:
        """The levels if they are text, and otherwise none."""
        return tuple(level for level in self.levels or () if isinstance(level, str))

    @property
    def level_values(self) -> Floats | None:
        """The number that codes each level. Text is coded 1, 2, …, except that no and yes are 0 and 1."""
        if not (names := self.text_levels):
            return None if self.levels is None else np.array(self.levels)
        is_boolean = len(names) == 2 and all(name.lower() in BOOLEAN_WORDS for name in names)
        return np.arange(len(names), dtype=np.float64) + (0 if is_boolean else 1)

    def validate_responses(self, values: Floats, describe_entry: Callable[[int], str]) -> None:
        """Raise `InputError`, with the location from `describe_entry`, for the first invalid response."""

        def raise_if_any(is_invalid: Bools, reason: str, setting: str) -> None:
            if is_invalid.any():
                entry, count = int(is_invalid.argmax()), int(is_invalid.sum())
                raise InputError(
                    f"{describe_entry(entry)}: the response {values[entry]:.10g} is {reason}"
                    + (f" ({count:,} responses are)." if count > 1 else "."),
                    f"Correct it, leave the field empty, or change {setting}.",
                )

        lower, upper = self.interval
        raise_if_any((values < lower) | (values > upper), f"outside limits=({lower:g}, {upper:g})", "limits")
        requirement = f', which family="{self.family}" does not allow'
        if (levels := self.level_values) is not None:
            raise_if_any(~np.isin(values, levels), f"not one of levels={list(self.levels or ())}", "levels")
        elif self.family == "binary" and len(np.unique(values)) != 2:
            raise_if_any(~np.isin(values, (0, 1)), f"neither 0 nor 1{requirement}", "family")
        elif self.family == "positive":
            raise_if_any(values <= 0, f"not positive{requirement}", 'family to "zero-inflated"')
        elif self.family in ("counts", "zero-inflated"):
            raise_if_any(values < 0, f"negative{requirement}", "family")
            raise_if_any((values % 1 != 0) & (self.family == "counts"), f"fractional{requirement}", "family")
