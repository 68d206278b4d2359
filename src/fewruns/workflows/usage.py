"""The population configs of the label and estimate workflows."""

from dataclasses import dataclass
from pathlib import Path

from fewruns.data.tables import ColumnMapping
from fewruns.labelling import ItemTable, Usage


@dataclass(frozen=True, kw_only=True)
class UsageConfig:
    """The arguments of `Usage`."""

    counts: Path
    users: Path | None = None
    items: Path | None = None
    formula: str | None = None
    guesses: str | None = None
    columns: ColumnMapping = None
    weights: str | None = None
    clusters: str | None = None
    ridge: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ItemTableConfig:
    """The arguments of `ItemTable`."""

    table: Path
    formula: str | None = None
    guesses: str | None = None
    columns: ColumnMapping = None
    weights: str | None = None
    clusters: str | None = None


type PopulationConfig = UsageConfig | ItemTableConfig


def load_population(config: PopulationConfig) -> Usage | ItemTable:
    """Read the counts or the table, with the covariates and guesses."""
    return Usage(**vars(config)) if isinstance(config, UsageConfig) else ItemTable(**vars(config))
