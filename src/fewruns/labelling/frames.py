"""Construction of small DataFrames, which would otherwise dominate the time of a draw or an estimate."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.internals import create_dataframe_from_blocks  # type: ignore[import-not-found, unused-ignore]


def build_frame(index: pd.Index, /, **columns: NDArray[Any]) -> pd.DataFrame:
    """Return a DataFrame with a copy of each of the numeric `columns`."""
    blocks = [(np.array(values, ndmin=2), np.array([k])) for k, values in enumerate(columns.values())]
    frame: pd.DataFrame = create_dataframe_from_blocks(blocks, index.view(), _build_index(*columns).view())
    return frame


@cache
def _build_index(*names: str) -> pd.Index:
    return pd.Index(names)
