"""The reduction of an allocation problem to the integer programme at the root of the tree."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from fewruns.allocation.constraints import FEASIBILITY_TOLERANCE, Constraints
from fewruns.allocation.objectives.information import ConvexCriterion, Determinant, Trace
from fewruns.allocation.search.branch_and_bound.criteria import is_evaluated_as
from fewruns.allocation.search.branch_and_bound.program import IntegerProgram
from fewruns.allocation.search.branch_and_bound.symmetry import (
    Classes,
    OrbitFinder,
    distribute_counts,
    find_classes,
    find_exchangeable_classes,
    hash_features,
    label_equal_rows,
)
from fewruns.allocation.search.context import SearchContext
from fewruns.allocation.search.relaxation import RelaxedSolution
from fewruns.numerics import Floats, Ints

_MAX_ORBITAL_CELLS = 2000


@dataclass(frozen=True, eq=False)
class PresolvedProblem:
    """A problem in which each variable counts the runs in one block: a user class times a task class.

    Attributes
    ----------
    cell_blocks
        The block of each cell.
    free_blocks
        The block of each variable.
    fixed_counts
        The run count of each block; 0 for the free blocks.
    """

    objective: ConvexCriterion
    constraints: Constraints
    classes: Classes
    cell_blocks: Ints
    free_blocks: Ints
    fixed_counts: Ints
    variable_limits: Floats
    cell_hashes: Floats

    @classmethod
    def from_relaxation(
        cls, search: SearchContext, objective: ConvexCriterion, relaxation: RelaxedSolution | None
    ) -> PresolvedProblem:
        """Fix the cells whose reduced costs exceed the gap, and merge the interchangeable users and tasks.

        `objective` has the same values as `search.objective`.
        """
        constraints = search.constraints
        required, allowed = constraints.required, constraints.allowed
        if relaxation is not None:
            gap = max(search.incumbent.value - relaxation.bound, 0.0)
            required = required | (constraints.is_free & (relaxation.reduced_costs < -gap))
            allowed = allowed & ~(constraints.is_free & (relaxation.reduced_costs > gap))
        cell_hashes = hash_features(objective.features)
        users, tasks = classes = find_classes(constraints, cell_hashes)
        cell_blocks = np.add.outer(users * (tasks.max() + 1), tasks).ravel()
        limits = np.array([np.bincount(cell_blocks, mask) for mask in (required, allowed)], dtype=float)
        is_free = limits[0] < limits[1]
        fixed_counts = np.where(is_free, 0, limits[0]).astype(np.int64)
        free_blocks = np.flatnonzero(is_free)
        return cls(
            objective,
            constraints,
            classes,
            cell_blocks,
            free_blocks,
            fixed_counts,
            limits[:, is_free],
            cell_hashes,
        )

    def build_program(self) -> tuple[IntegerProgram, Floats]:
        """Return the programme and the limits of its entities.

        Its rows are those of the user classes, the task classes, the total and the side constraints, and
        then one for each set of variables with equal features.
        """
        constraints, features = self.constraints, self.objective.features
        block_cells = np.unique(self.cell_blocks, return_index=True)[1]
        cells, fixed_blocks = block_cells[self.free_blocks], np.flatnonzero(self.fixed_counts)
        fixed_cells, fixed_counts = block_cells[fixed_blocks], self.fixed_counts[fixed_blocks].astype(float)
        users, tasks = self.classes
        count_row_count = users.max() + tasks.max() + 3
        other_rows = np.arange(len(constraints.lower) - constraints.total_row) + count_row_count - 1
        merged_rows = np.concatenate([users, users.max() + 1 + tasks, other_rows])
        merge_matrix = _build_indicator_matrix(merged_rows)
        fixed_activity = merge_matrix @ (constraints.build_matrix(fixed_cells) @ fixed_counts)
        lower, upper = constraints.lower.copy(), constraints.upper.copy()
        counts = slice(constraints.total_row + 1)
        lower[counts], upper[counts] = np.ceil(lower[counts]), np.floor(upper[counts])
        row_limits = np.array([merge_matrix @ lower, merge_matrix @ upper])

        groups = _build_indicator_matrix(label_equal_rows(self.cell_hashes[cells]))
        groups = groups[np.flatnonzero(np.diff(groups.indptr) > 1)]
        matrix = sp.vstack([merge_matrix @ constraints.build_matrix(cells), groups], format="csr")
        group_limits = np.repeat([[0], [np.inf]], groups.shape[0], axis=1)
        rows = np.arange(matrix.shape[0])
        magnitudes = np.ones(len(rows))
        magnitudes[: len(fixed_activity)] += np.abs(np.where(np.isfinite(row_limits), row_limits, 0)).max(
            axis=0
        )
        is_count_row = (rows < count_row_count) | (rows >= len(fixed_activity))
        program = IntegerProgram(
            features.vectors(cells),
            self.objective.prior + features.select_rows(fixed_cells).compute_moment(fixed_counts),
            matrix.indptr.astype(np.int64),
            matrix.indices.astype(np.int64),
            matrix.data,
            np.where(is_count_row, 1e-12, FEASIBILITY_TOLERANCE * magnitudes),
            is_count_row,
        )
        limits = np.hstack([self.variable_limits, row_limits - fixed_activity, group_limits])
        return program, np.ascontiguousarray(limits)

    def build_orbit_finder(self, program: IntegerProgram) -> OrbitFinder | None:
        """Return the finder, or None if there is no symmetry or merging and group rows already use it."""
        constraints, variable_count = self.constraints, len(self.free_blocks)
        is_merged = len(self.fixed_counts) < constraints.cell_count
        if (
            is_merged
            or len(program.is_count_row) > len(constraints.lower)
            or constraints.cell_count > _MAX_ORBITAL_CELLS
            or not (is_evaluated_as(self.objective, Trace) or is_evaluated_as(self.objective, Determinant))
        ):
            return None
        users, tasks = find_exchangeable_classes(self.objective, constraints)
        if len(set(users)) + len(set(tasks)) == constraints.total_row:
            return None
        cell_entities = np.full(constraints.cell_count, -1)
        cell_entities[self.free_blocks] = np.arange(variable_count)
        row_entities = variable_count + np.arange(constraints.total_row + 1)
        entities = np.vstack(
            [
                np.column_stack([cell_entities.reshape(constraints.shape), row_entities[: len(users)]]),
                row_entities[len(users) :],
            ]
        )
        fixed_keys = -1.0 - np.pad(self.fixed_counts.reshape(constraints.shape), (0, 1)).astype(np.float64)
        return OrbitFinder(entities, (np.append(users, -1), np.append(tasks, -1)), fixed_keys)

    def compute_point(self, weights: Floats) -> Floats:
        """Sum the cells' `weights` for each variable."""
        return np.bincount(self.cell_blocks, weights)[self.free_blocks].astype(float)

    def build_design(self, point: Floats) -> Ints:
        """Round `point`, and return a design with those run counts."""
        counts = self.fixed_counts.copy()
        counts[self.free_blocks] = point.round()
        if len(counts) == len(self.cell_blocks):
            return np.flatnonzero(counts)
        return distribute_counts(self.classes, counts.reshape(self.classes[0].max() + 1, -1))


def _build_indicator_matrix(labels: Ints) -> sp.csr_array[np.float64]:
    """Build the matrix whose row k sums the entries that have the label k."""
    shape = labels.max(initial=-1) + 1, len(labels)
    return sp.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))), shape=shape)
