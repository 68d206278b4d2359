"""The value types, shared tables and base classes of the problem-file schemas."""

import os
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pandas as pd
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidateAs,
    ValidationInfo,
    model_validator,
)

from fewruns import workflows
from fewruns.data.tables import build_missing_file_error
from fewruns.errors import InputError
from fewruns.validation import suggest_closest_match, validate_count
from fewruns.workflows.base import is_file_name

_MAX_COUNT = 100_000_000


def _resolve_path(name: str | Path, info: ValidationInfo) -> Path:
    """Resolve `name` relative to the problem file, whose path is the validation context."""
    assert isinstance(info.context, Path)
    # Path.expanduser raises for an unknown user; this leaves the text unchanged.
    path = info.context.parent / os.path.expanduser(str(name).replace("\\", "/"))  # noqa: PTH111
    if not path.exists():
        raise build_missing_file_error(path)
    return path


def _resolve_file_name(text: str, info: ValidationInfo) -> str:
    return str(_resolve_path(text, info)) if is_file_name(text) else text


# Accepts a scalar as a list of one element.
SCALAR_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)

type InputFile = Annotated[
    Path, ValidateAs(Annotated[str, Field(min_length=1)], Path), AfterValidator(_resolve_path)
]
type InputFiles = Annotated[list[InputFile], Field(min_length=1), SCALAR_AS_LIST]
type NameOrFile = Annotated[str, AfterValidator(_resolve_file_name)]
type Scalar = str | bool | int | float
type GroupColumns = str | list[str]
type CellSelection = NameOrFile | dict[str, Scalar | list[Scalar]]
type NumberOrName = float | NameOrFile
type Count = Annotated[int, BeforeValidator(lambda value: validate_count(value, "value", 1, _MAX_COUNT))]
type Seed = Annotated[int, BeforeValidator(lambda value: validate_count(value, "value", 0))]


class TableSchema(BaseModel):
    """A TOML table, whose fields are its keys. An omitted key keeps the config's default."""

    # defer_build compiles the validator of the requested job only.
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, table: Any) -> Any:
        valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in table if isinstance(table, dict) else ():
            if key not in valid_keys:
                is_solve_key = key in SolveSchema.model_fields and not issubclass(cls, SeedSchema)
                hint = "It belongs under [solve]." if is_solve_key else suggest_closest_match(key, valid_keys)
                raise InputError(f'unknown key "{key}".', f"{hint} Valid keys: {', '.join(valid_keys)}.")
        return table

    def to_keywords(self, *excluded_keys: str) -> dict[str, Any]:
        """Return the keys that the file sets, as keyword arguments."""
        return {key: getattr(self, key) for key in self.model_fields_set - set(excluded_keys)}


class SeedSchema(TableSchema):
    """``[solve]`` for a job with no optimisation problem."""

    seed: Seed = 0


class ParallelSchema(SeedSchema):
    """``[solve]`` for a job that can run in parallel."""

    # A count only: results from a scheduler are unpickled, and a problem file must not cause code to run.
    workers: Count | None = None


class SolveSchema(SeedSchema):
    """``[solve]`` for a job with an optimisation problem."""

    method: str | None = None
    solver: NameOrFile | list[NameOrFile] | None = None
    time_limit: float | None = None

    def to_config(self) -> workflows.SolveConfig:
        """Convert the keys that every problem's ``solve`` takes."""
        return workflows.SolveConfig(**self.to_keywords("seed", "draws"))


class StudySchema(TableSchema):
    """``[study]``."""

    users: InputFile | Count | None = None
    tasks: InputFile | Count | None = None
    pairs: InputFile | None = None
    formula: str | None = None
    columns: dict[str, str] | None = None

    def to_config(self) -> workflows.StudyConfig:
        """Convert the table to a config."""
        return workflows.StudyConfig(**self.to_keywords())


class ReadSchema(TableSchema):
    """``[read]``, or one of its subtables: the options of `read_table`, and the levels of text responses."""

    sheet: str | None = None
    missing_values: Annotated[list[str | int | float], SCALAR_AS_LIST] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    header_row: Count | None = None
    levels: list[str] | None = None


def _group_by_target(table: Any) -> Any:
    """Move the keys of ``[read]`` that apply to every file into a subtable with an empty name."""
    if not isinstance(table, dict):
        return table
    subtables = {key: value for key, value in table.items() if isinstance(value, dict)}
    return subtables | {"": {key: value for key, value in table.items() if key not in subtables}}


class ProblemFile(TableSchema):
    """A validated problem file. Each job has a subclass, whose fields are the file's tables."""

    solve_options: SeedSchema = Field(default_factory=SeedSchema, alias="solve")
    read: Annotated[dict[str, ReadSchema], BeforeValidator(_group_by_target)] = Field(default_factory=dict)
    _path: Path

    def model_post_init(self, path: Path, /) -> None:
        self._path = path

    @property
    def path(self) -> Path:
        """The path of the TOML file."""
        return self._path

    @abstractmethod
    def to_config(self) -> workflows.WorkflowConfig:
        """Convert the file to the config of its workflow.

        Returns
        -------
        WorkflowConfig
            The config that the equivalent command-line flags give.
        """

    def build_config(self, **changes: object) -> Any:
        """Return the result of `to_config`, with the options in ``[read]`` attached to its files.

        Parameters
        ----------
        **changes : object
            Fields of the config that the command line sets.

        Returns
        -------
        WorkflowConfig
        """
        options = {target: table.to_keywords() for target, table in self.read.items()}
        return workflows.apply_read_options(replace(self.to_config(), **changes), options)

    def override_solve_options(self, **options: object) -> Self:
        """Replace values in ``[solve]``.

        Parameters
        ----------
        **options : object
            The new value of each key. None leaves a key unchanged.

        Returns
        -------
        ProblemFile
            A modified copy.
        """
        overrides = {key: value for key, value in options.items() if value is not None}
        for key in overrides:
            if key not in type(self.solve_options).model_fields:
                raise InputError(f"The job in {self.path.name} has no {key} option.", "Remove the override.")
        return self.model_copy(update={"solve_options": self.solve_options.model_copy(update=overrides)})

    def run(self) -> workflows.WorkflowResult:
        """Run the job with the options in ``[solve]``. No file is written.

        Returns
        -------
        WorkflowResult
            The `report`, the main `table`, and any further artefacts.
        """
        return workflows.run_workflow(self.build_config())

    def solve(self) -> pd.DataFrame:
        """Run the job.

        Returns
        -------
        pandas.DataFrame
            The job's main table.
        """
        return self.run().table
