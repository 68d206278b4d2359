"""Aliases for the column names that are not safe identifiers in a formula.

A name such as ``my age``, ``class`` or ``center`` is replaced by an alias that encodes it, so that it cannot
collide with another column, a keyword or a function. Aliases are decoded in every name and message.
"""

import keyword
import re
from collections.abc import Collection

from fewruns.data.ids import resolve_column_name

UFUNC_NAMES = ("abs", "cos", "exp", "log", "log1p", "log2", "log10", "maximum", "minimum", "sin", "sqrt")
FUNCTION_NAMES = ("C", "I", "bs", "center", "cr", "poly", "scale", "standardize", *UFUNC_NAMES)
_ALIAS_PATTERN = re.compile(r"_alias_([0-9a-f]*)_")
# Quoted text, a caret, or a name that is not a function or a keyword argument.
_TOKEN_PATTERN = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'|\^|(?<![\w.])[^\W\d][\w.]*+(?!\s*(?:\(|=[^=]))""")


def normalise_formula(formula: str, columns: Collection[str]) -> str:
    """Return `formula` with each column under its exact name or its alias, and ``**`` for each ``^``."""

    def replace_token(match: re.Match[str]) -> str:
        token = match[0]
        if token == "^":
            return "**"
        if token[0] in "'\"":
            return token
        name = token.strip("`")
        name = name if name in columns else resolve_column_name(name, columns)
        return encode_name(name) if name in columns or token[0] == "`" else token

    return _TOKEN_PATTERN.sub(replace_token, formula)


def encode_name(name: str) -> str:
    """Return `name` if it is a safe identifier, and otherwise its alias."""
    is_reserved = keyword.iskeyword(name) or name in (*FUNCTION_NAMES, "np", "contr") or name.startswith("_")
    # Python applies Unicode normalisation to other identifiers.
    is_safe = name.isidentifier() and name.isascii() and not is_reserved
    return name if is_safe else f"_alias_{name.encode().hex()}_"


def decode_names(text: str, *, quote: bool = False) -> str:
    """Replace each alias in `text` by its name. With `quote`, a name that needs backticks gets them."""

    def replace_alias(match: re.Match[str]) -> str:
        name = bytes.fromhex(match[1]).decode()
        return f"`{name}`" if quote and not name.isidentifier() else name

    return _ALIAS_PATTERN.sub(replace_alias, text)
