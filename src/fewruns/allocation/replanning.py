"""Re-planning: keep as many assignments of a previous plan as the rules allow, and report the changes."""

from dataclasses import dataclass, replace
from os import PathLike

import numpy as np
import pandas as pd

from fewruns.allocation.constraints import Constraints
from fewruns.allocation.feasibility.feasible_set import FeasibleSet
from fewruns.allocation.objectives.linear import LinearObjective
from fewruns.allocation.restrictions import Restriction
from fewruns.data.ids import find_indices
from fewruns.data.selection import Where, resolve_design_mask
from fewruns.data.study import Study
from fewruns.data.tables import Table, is_table_path, load_table
from fewruns.numerics import Bools, Floats, Ints

RETENTION_NAME = "previous_plan"


@dataclass(frozen=True, eq=False)
class PreviousPlan:
    """The assignments that have been issued.

    Attributes
    ----------
    mask
        The flat mask of their cells.
    positions
        Each cell's position in its user's sequence; infinite if it has none.
    """

    mask: Bools
    positions: Floats

    @classmethod
    def from_design(cls, study: Study, design: Where, name: str) -> PreviousPlan:
        """Read a mask or a table of runs, with its `order` column if it has one."""
        positions = np.full(study.shape, np.inf)
        if isinstance(design, pd.DataFrame | Table | PathLike) or (
            isinstance(design, str) and is_table_path(design)
        ):
            design = table = load_table(design, name, study.columns)
            if (column := table.find_column("order", {})) is not None:
                positions[study.cells(table)] = np.nan_to_num(table.parse_numbers(column), nan=np.inf)
        return cls(resolve_design_mask(study, design), positions.ravel())

    def build_objective(self) -> LinearObjective:
        """Return minus the number of assignments that are kept."""
        return LinearObjective(np.where(self.mask, -1.0, 0.0))

    def list_changes(self, study: Study, mask: Bools, done_mask: Bools) -> pd.DataFrame:
        """Return the cells in which `mask` differs, by user and task. A done cell is not an addition."""
        cells = np.flatnonzero((mask != self.mask) & ~done_mask)
        return build_change_table(study, cells, is_added=mask[cells])

    def restore_order(self, study: Study, table: pd.DataFrame) -> pd.DataFrame:
        """Reorder each user's runs: the kept ones in their issued order, and then the added ones."""
        users, tasks = find_indices(table["user"], study.users), find_indices(table["task"], study.tasks)
        sort_order = np.lexsort((self.positions[users * len(study.tasks) + tasks], users))
        return table.iloc[sort_order].reset_index(drop=True).assign(order=table["order"])


def build_change_table(study: Study, cells: Ints, is_added: Bools) -> pd.DataFrame:
    """Return the columns `user`, `task` and `change`."""
    users, tasks = np.divmod(cells, len(study.tasks))
    changes = np.where(is_added, "added", "removed")
    return pd.DataFrame({"user": study.users[users], "task": study.tasks[tasks], "change": changes})


def restrict_feasible_set(feasible_set: FeasibleSet, restriction: Restriction, design: Ints) -> FeasibleSet:
    """Add a restriction that `design` satisfies."""
    restrictions = [*feasible_set.restrictions, restriction]
    constraints = Constraints.from_restrictions(feasible_set.constraints.shape, restrictions)
    return replace(feasible_set, constraints=constraints, restrictions=restrictions, design=design)
