"""The config base class, the result type and the dispatcher that all workflows share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import singledispatch
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import pandas as pd

from fewruns.data.tables import is_table_path
from fewruns.reports import Reportable

if TYPE_CHECKING:
    from fewruns.allocation.plan import Plan
    from fewruns.allocation.problem import Allocation
    from fewruns.labelling import Sample
    from fewruns.recommenders.base import Recommender

type Artefact = Literal[
    "sample", "model", "shares", "covariance", "review", "problem", "changes", "constraints"
]


@dataclass(frozen=True, kw_only=True)
class WorkflowConfig:
    """Base class of the configs. Constructing a config reads no file."""

    artefacts: ClassVar[tuple[Artefact, ...]] = ()
    """The optional fields of `WorkflowResult` that this workflow sets."""

    def list_artefacts(self) -> tuple[Artefact, ...]:
        """Return what this config's run can output besides its report and table."""
        return self.artefacts

    @property
    def input_paths(self) -> list[Path]:
        """Every file named in this config, its nested configs and its rules."""
        return list(_find_paths(self))


@dataclass(frozen=True, kw_only=True)
class SolveConfig:
    """The arguments that ``solve`` takes for every optimisation problem."""

    method: str = "auto"
    solver: str | Sequence[str] | None = None
    time_limit: float | None = None


@dataclass(frozen=True)
class WorkflowResult:
    """The result of running a job.

    Attributes
    ----------
    report : Reportable
        The summary, tables and charts.
    table : pandas.DataFrame
        The main table, which ``--out`` writes.
    sample : Sample or None
        For a labelling job, the sample that the label sheet in `table` lists.
    model : Recommender or None
        For a prediction or recommendation job, the fitted model.
    shares : pandas.DataFrame or None
        For an estimation job, each user's share and its standard error.
    covariance, review : pandas.DataFrame or None
        For an estimation job, the coefficients' covariance, and a sheet of the items to code again.
    problem : Allocation or None
        For an allocation job, the problem that was solved.
    plan : Plan or None
        For an allocation job, the plan that `table` lists.
    """

    report: Reportable
    table: pd.DataFrame
    sample: Sample | None = None
    model: Recommender[Any] | None = None
    shares: pd.DataFrame | None = None
    covariance: pd.DataFrame | None = None
    review: pd.DataFrame | None = None
    problem: Allocation | None = None
    plan: Plan | None = None


@singledispatch
def run_workflow(config: WorkflowConfig) -> WorkflowResult:
    """Call the run function registered for the type of `config`. No file is written."""
    raise TypeError(f"No run function is registered for {type(config).__name__}.")


def is_file_name(text: str) -> bool:
    """Return whether `text` names a table or a solver profile, rather than a column or a condition."""
    return is_table_path(text) or text.lower().endswith(".toml")


def _find_paths(value: object) -> Iterator[Path]:
    if isinstance(value, Path) or (isinstance(value, str) and is_file_name(value)):
        yield Path(value)
    elif isinstance(value, list | tuple):
        for element in value:
            yield from _find_paths(element)
    elif is_dataclass(value):
        for field in fields(value):
            yield from _find_paths(getattr(value, field.name))
