"""An estimand resolved against a study: labelled linear functionals of the cells."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse as sp

from fewruns.data.ids import resolve_column_name
from fewruns.estimands.declarations import Estimand, Generalisation, Slopes
from fewruns.numerics import Floats

type SparseMatrix = sp.csr_array[np.float64]


@dataclass(frozen=True, eq=False)
class Functionals:
    """The rows of an estimand, ``combination @ weights @ cells``, with the cells numbered user by user.

    The product is kept factored, since all pairs of n groups are combinations of only n components.

    Attributes
    ----------
    estimand
        The declaration.
    labels
        The leading columns of the table of estimates, with one row for each functional.
    weights
        Shape (components, cells). The first `group_count` components are the means or the unadjusted slopes
        of disjoint groups of cells; any others adjust the slopes for the formula's other terms.
    combination
        Shape (rows, components).
    groups
        The levels of each group, with a column for each of `within` and `by`.
    shape
        The study's user count and task count.
    generalise_to
        The sides that are samples from a population, after the default is applied. With "none" the cells
        are responses, so a measured cell is known exactly; otherwise they are expected responses.
    notes
        What the resolution left out or adjusted for, for summaries.
    """

    estimand: Estimand
    labels: pd.DataFrame
    weights: SparseMatrix
    combination: SparseMatrix
    groups: pd.DataFrame
    shape: tuple[int, int]
    generalise_to: Generalisation
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def group_count(self) -> int:
        """The number of groups."""
        return len(self.groups)

    @property
    def is_slope(self) -> bool:
        """Whether the components are slopes rather than means."""
        return isinstance(self.estimand, Slopes) or isinstance(getattr(self.estimand, "by", None), Slopes)

    @property
    def has_user_rows(self) -> bool:
        """Whether each row is about individual users."""
        return "user" in find_id_columns(self.groups.columns)

    @property
    def users_are_sampled(self) -> bool:
        """Whether the rows describe the population of users."""
        return self.generalise_to in ("users", "both")

    @property
    def tasks_are_sampled(self) -> bool:
        """Whether the rows describe the population of tasks."""
        return self.generalise_to in ("tasks", "both")

    def evaluate_rows(self, cell_values: Floats) -> Floats:
        """Return the value of each row for a complete table of shape (users, tasks)."""
        return np.asarray(self.combination @ (self.weights @ cell_values.ravel()))


def find_id_columns(names: Iterable[str]) -> dict[str, str]:
    """Return those of `names` that refer to the ids, by kind: "user" or "task"."""
    kinds = ("user", "task")
    return {kind: name for name in names if (kind := resolve_column_name(name, kinds)) in kinds}


def format_level_tuples(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with text for the tuples that label a contrast by several columns."""
    if "first" not in table or not isinstance(table["first"].iloc[0], tuple):
        return table
    return table.assign(
        **{name: [", ".join(map(str, levels)) for levels in table[name]] for name in ("first", "second")}
    )
