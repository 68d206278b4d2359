"""The data that every renderer reads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

type Chart = Callable[[Axes], object]


@dataclass(frozen=True, repr=False)
class ReportContent:
    """The fields of a `Report`, which documents them, without its rendering methods."""

    title: str
    summary: Mapping[str, object] = field(default_factory=dict)
    notes: Sequence[str] = ()
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    charts: Mapping[str, Chart] = field(default_factory=dict)
    printed_tables: Sequence[str] = ()
    personal_tables: Sequence[str] = ()
