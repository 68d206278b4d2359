"""The feasible set of a problem with `UserCount` or `TaskCount`, as a MILP in z and auxiliary binaries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from fewruns.allocation.constraints import Constraints
from fewruns.allocation.feasibility.construction import find_feasible_design
from fewruns.allocation.participation.pool import CandidatePool
from fewruns.allocation.restrictions import Limits, Restriction, stack_limits
from fewruns.numerics import Bools, Floats, Ints
from fewruns.solving import LinearProgram, Solver
from fewruns.status import Deadline

_MAX_HEURISTIC_MILP_CELLS = 60_000
_HEURISTIC_NODE_LIMIT = 20


class LinkingRows(NamedTuple):
    """``limits.lower ≤ run_rows @ z + auxiliary_rows @ (y, c) ≤ limits.upper``, with y and c binary.

    c has one entry for each of `CandidatePool.split_by_balance`: a 1 for the range that holds Σ y.
    """

    run_rows: sp.csr_array[np.float64]
    auxiliary_rows: sp.csr_array[np.float64]
    limits: Limits


@dataclass(frozen=True, eq=False)
class ParticipationModel:
    """The designs that meet `restrictions`, and whose participants lie in each of `pools`."""

    shape: tuple[int, int]
    restrictions: tuple[Restriction, ...]
    pools: tuple[CandidatePool, ...]

    @cached_property
    def base_constraints(self) -> Constraints:
        """The constraints that hold whoever takes part."""
        return Constraints.from_restrictions(self.shape, self.restrictions)

    @cached_property
    def relaxed_restrictions(self) -> tuple[Restriction, ...]:
        """A relaxation in z alone, which is exact once the participants are fixed."""
        return *self.restrictions, *(pool.build_relaxation(self.shape) for pool in self.pools)

    @cached_property
    def relaxed_constraints(self) -> Constraints:
        """The rows of `relaxed_restrictions`."""
        return Constraints.from_restrictions(self.shape, self.relaxed_restrictions)

    def replace_pool(self, pool: CandidatePool) -> ParticipationModel:
        """Return the model with `pool` in place of the one on its axis."""
        return replace(self, pools=tuple(pool if old.axis == pool.axis else old for old in self.pools))

    def count_runs(self, design: Ints, axis: int) -> Ints:
        """Return the run count of each user (`axis` 0) or task (1)."""
        return np.bincount(np.divmod(design, self.shape[1])[axis], minlength=self.shape[axis])

    def fix_participants(self, design: Ints) -> ParticipationModel:
        """Return the model whose participants are those of `design`."""
        return self._fix_selections([self.count_runs(design, pool.axis) > 0 for pool in self.pools])

    def is_feasible(self, design: Ints) -> bool:
        """Return whether `design` meets every rule and the balance."""
        has_valid_counts = all(
            pool.contains_run_counts(self.count_runs(design, pool.axis)) for pool in self.pools
        )
        return has_valid_counts and self.base_constraints.is_feasible(design)

    def build_linking_rows(self, pool: CandidatePool) -> LinkingRows:
        """Build the rows that tie the auxiliary variables of `pool` to z."""
        incidence, ranges = pool.build_incidence_matrix(self.shape), pool.split_by_balance()
        loosest, by_range = pool.compute_run_limits(), [part.compute_run_limits() for part in ranges]
        size, ones = len(pool.selected), np.ones((1, len(pool.selected)))
        zeros, infinite = np.zeros(size), np.full(size, np.inf)
        min_counts, max_counts = (np.array([[part.counts[end] for part in ranges]]) for end in (0, -1))
        blocks = [
            (None, pool.members, None, pool.group_limits),
            (None, None, np.ones((1, len(ranges))), Limits.from_scalars(1, 1)),
            (None, ones, -min_counts, Limits.from_scalars(0, None)),
            (None, ones, -max_counts, Limits.from_scalars(None, 0)),
            (incidence, sp.diags_array(-loosest.lower), None, Limits(zeros, infinite)),
            (incidence, sp.diags_array(-loosest.upper), None, Limits(-infinite, zeros)),
        ]
        if len(ranges) > 1:
            lowers = np.column_stack([limits.lower for limits in by_range])
            uppers = np.column_stack([limits.upper for limits in by_range])
            big_m = lowers.max(axis=1)
            blocks.append((incidence, sp.diags_array(-big_m), -lowers, Limits(-big_m, infinite)))
            blocks.append((incidence, None, -uppers, Limits(-infinite, zeros)))
        grid = [[None if part is None else sp.csr_array(part) for part in block[:3]] for block in blocks]
        matrix, cell_count = sp.block_array(grid, format="csr", dtype=float), incidence.shape[1]
        limits = stack_limits([block[3] for block in blocks])
        return LinkingRows(matrix[:, :cell_count], matrix[:, cell_count:], limits)

    def find_design(
        self, participant_costs: Sequence[Floats], deadline: Deadline | None = None
    ) -> Ints | None:
        """Find a design whose participants have a low cost, or return None.

        Without a `deadline`, None proves infeasibility. With one, the search is a bounded heuristic.
        """
        counts = dict(enumerate(self.shape)) | {pool.axis: pool.counts[-1] for pool in self.pools}
        if counts[0] * counts[1] < self.base_constraints.design_size:
            return None
        selections = []
        for pool, costs in zip(self.pools, participant_costs, strict=True):
            if (participants := pool.select_participants(costs)) is None:
                return None
            selections.append(participants)
        if (design := self._complete_design(selections)) is not None:
            return design
        # The other rules exclude these participants. The costs only guide the solver to its first solution.
        scaled_costs = [costs / (np.abs(costs).max() or 1) for costs in participant_costs]
        cell_costs = np.zeros(self.base_constraints.cell_count)
        if deadline is None:
            return self.solve_milp(cell_costs, scaled_costs, gap=np.inf)[0]
        if len(cell_costs) > _MAX_HEURISTIC_MILP_CELLS:
            return None
        time_limit = deadline.get_remaining_seconds()
        return self.solve_milp(cell_costs, scaled_costs, None, time_limit, np.inf, _HEURISTIC_NODE_LIMIT)[0]

    def solve_milp(
        self,
        cell_costs: Floats,
        participant_costs: Sequence[Floats] | None = None,
        solver: Solver | None = None,
        time_limit: float | None = None,
        gap: float = 0.0,
        node_limit: int | None = None,
    ) -> tuple[Ints | None, float | None]:
        """Minimise a linear cost in z and y. Return the best design and the dual bound, each if known."""
        constraints = self.base_constraints
        if constraints.is_contradictory or any(pool.is_contradictory() for pool in self.pools):
            return None, None
        free_cells, required_cells = constraints.free_cells, constraints.required_cells
        program, y_columns = self._build_program(solver)
        if node_limit is not None:
            program.highs_options["mip_max_nodes"] = node_limit
        if np.ptp(cell_costs):
            # z ≤ y is redundant for integers, but without it the LP takes each candidate's best cell.
            for pool, columns in zip(self.pools, y_columns, strict=True):
                owners = columns[np.divmod(free_cells, self.shape[1])[pool.axis]]
                identity = sp.eye_array(program.shape[1], format="csr")
                program.add_rows(identity[: len(free_cells)] - identity[owners], -np.inf, 0)
        scale = np.abs(cell_costs[free_cells]).max(initial=0) or 1.0
        costs = np.zeros(program.shape[1])
        costs[: len(free_cells)] = cell_costs[free_cells] / scale
        for columns, pool_costs in zip(y_columns, participant_costs or (), strict=False):
            costs[columns] = pool_costs
        while True:
            result = program.solve(costs, time_limit=time_limit, gap=gap)
            bound = None if result.bound is None else result.bound * scale + cell_costs[required_cells].sum()
            if result.x is None:
                return None, bound
            is_chosen = result.x > 0.5
            design = np.union1d(required_cells, free_cells[is_chosen[: len(free_cells)]])
            if constraints.is_feasible(design):
                return design, bound
            # The design passes a limit by less than the solver's tolerance, so only it is cut off.
            cut = np.zeros((1, program.shape[1]))
            cut[0, : len(free_cells)] = np.where(is_chosen[: len(free_cells)], 1, -1)
            program.add_rows(cut, -np.inf, len(design) - len(required_cells) - 1)

    def _build_program(self, solver: Solver | None) -> tuple[LinearProgram, list[Ints]]:
        """Build the MILP in the free cells and the auxiliary variables. Return each pool's columns of y."""
        constraints = self.base_constraints
        free_cells, y_columns = constraints.free_cells, []
        program = constraints.build_program(free_cells, constraints.required_cells, solver, integer=True)
        for pool in self.pools:
            run_rows, auxiliary_rows, limits = self.build_linking_rows(pool)
            row_count, first_column = program.shape
            program.add_columns(sp.csc_array((row_count, auxiliary_rows.shape[1])), integer=True)
            y_columns.append(first_column + np.arange(len(pool.selected)))
            program.set_bounds(y_columns[-1], pool.selected, pool.eligible)
            other_pools = sp.csr_array((run_rows.shape[0], first_column - len(free_cells)))
            activity = run_rows @ constraints.required
            program.add_rows(
                sp.hstack([run_rows[:, free_cells], other_pools, auxiliary_rows]),
                limits.lower - activity,
                limits.upper - activity,
            )
        return program, y_columns

    def _fix_selections(self, selections: Sequence[Bools]) -> ParticipationModel:
        return replace(
            self, pools=tuple(map(CandidatePool.fix_participants, self.pools, selections, strict=True))
        )

    def _complete_design(self, selections: Sequence[Bools]) -> Ints | None:
        return find_feasible_design(self._fix_selections(selections).relaxed_constraints)
