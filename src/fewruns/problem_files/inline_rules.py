"""One ``[[rules]]`` table written on one line, as the value of ``--rule``."""

import tomllib
from pathlib import Path

from pydantic import ValidationError

from fewruns.errors import InputError
from fewruns.problem_files.allocate import AnyRuleSchema
from fewruns.problem_files.diagnostics import convert_validation_error
from fewruns.problem_files.schema import TableSchema
from fewruns.rules import Rule


class InlineRuleSchema(TableSchema):
    rule: AnyRuleSchema


def parse_inline_rule(text: str) -> Rule:
    """Parse the keys of a TOML inline table. File names are relative to the working directory."""
    try:
        document = tomllib.loads(f"rule = {{ {text} }}")
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"--rule {text!r} is not valid TOML: {error.msg}.",
            """Separate the keys with commas and quote text, as in 'kind="Quota", max=1, per="user"'.""",
        ) from None
    try:
        return InlineRuleSchema.model_validate(document, context=Path("rule.toml")).rule.to_rule()
    except ValidationError as error:
        raise convert_validation_error(error, document, f"--rule {text!r}") from None
