"""Linear programs over the relaxation in which every row may be violated at a penalty.

Two methods avoid a column for every cell. Sifting adds only the cells that price out, and is exact.
Aggregation sums like rows and merges the columns that become equal, which gives a bound in far less time.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from fewruns.allocation.constraints import Constraints
from fewruns.allocation.restrictions import Limits, group_into_families
from fewruns.numerics import Floats, Ints, select_smallest
from fewruns.solving import LinearProgram
from fewruns.status import Deadline, DeadlineExceeded

_MIN_BATCH_SIZE = 4000
_MIN_AGGREGATED_ROWS = 1000
_MAX_AGGREGATED_COLUMNS = 50_000
_PERTURBATION = 1e-3
_TOLERANCE = 1e-6
# Devex pricing is several times as fast as steepest edge on these nearly network matrices.
_HIGHS_OPTIONS: dict[str, str | int] = {"presolve": "off", "simplex_dual_edge_weight_strategy": 1}


@dataclass(frozen=True, eq=False)
class SlackColumns:
    """Variables in [0, `lengths`] with unit `costs`. Each adds its value, times its sign, to one row of A."""

    rows: Ints
    signs: Floats
    lengths: Floats
    costs: Floats

    @classmethod
    def create_empty(cls) -> SlackColumns:
        """Create no variables."""
        return cls(np.arange(0), *np.zeros((3, 0)))

    def build_matrix(self, row_count: int) -> sp.csc_array[np.float64]:
        """Build the coefficients of the variables in A."""
        column_count = len(self.rows)
        return sp.csc_array((self.signs, self.rows, np.arange(column_count + 1)), (row_count, column_count))


@dataclass(frozen=True, eq=False)
class ElasticSolution:
    """A solution of an elastic program.

    Attributes
    ----------
    weights
        The value of each cell.
    duals
        The dual of each row of A: positive at a lower limit and negative at an upper one.
    bound
        A lower bound on the optimum. That of sifting is computed from `duals`, without solver tolerances.
    has_violation
        Whether the solution pays a penalty for any row.
    """

    weights: Floats
    duals: Floats
    bound: float
    has_violation: bool


def solve_elastic_program(
    constraints: Constraints,
    cost: Floats,
    penalties: Floats | float,
    slacks: SlackColumns | None = None,
    deadline: Deadline | None = None,
) -> ElasticSolution:
    """Minimise cost·z, plus the cost of `slacks`, plus `penalties` times the violation of each row.

    Raises `DeadlineExceeded` if `deadline` passes.
    """
    deadline, rng = deadline or Deadline(), np.random.default_rng(0)
    slacks = slacks or SlackColumns.create_empty()
    free_cells, required_cells = constraints.free_cells, constraints.required_cells
    limits = constraints.compute_residual_limits(required_cells)
    row_count, cell_count = len(limits.lower), len(free_cells)
    penalties = np.broadcast_to(penalties, row_count)
    slack_matrix = slacks.build_matrix(row_count)
    costs = np.concatenate([cost[free_cells], slacks.costs])
    lengths = np.concatenate([np.ones(cell_count), slacks.lengths])
    # With equal costs on the cells, the LP is dual degenerate and the simplex method stalls.
    perturbation = np.pad(_PERTURBATION * rng.random(cell_count), (0, len(slacks.rows)))

    program = _build_violation_program(limits)
    batch_size = _MIN_BATCH_SIZE + row_count
    initial_count = batch_size + max(constraints.design_size - len(required_cells), 0)
    new_cells = select_smallest(np.arange(cell_count), (costs + perturbation)[:cell_count], initial_count)
    new_slacks, columns = np.flatnonzero(slacks.costs <= slacks.costs.min(initial=np.inf)), np.arange(0)
    is_perturbed = True
    while True:
        program.add_columns(constraints.build_matrix(free_cells[new_cells]))
        program.add_columns(slack_matrix[:, new_slacks], upper=slacks.lengths[new_slacks])
        columns = np.concatenate([columns, new_cells, cell_count + new_slacks])
        column_costs = costs[columns] + is_perturbed * perturbation[columns]
        result = program.solve(
            np.concatenate([penalties, penalties, column_costs]), time_limit=deadline.get_remaining_seconds()
        )
        if result.x is None or result.duals is None:
            raise DeadlineExceeded
        violations, values = np.split(result.x, [2 * row_count])
        duals = result.duals.clip(
            np.where(np.isfinite(limits.upper), -penalties, 0),
            np.where(np.isfinite(limits.lower), penalties, 0),
        )
        reduced_costs = costs - np.concatenate(
            [constraints.multiply_transposed(duals)[free_cells], slack_matrix.T @ duals]
        )
        active_limits = np.where(duals > 0, limits.lower, np.where(duals < 0, limits.upper, 0))
        bound = duals @ active_limits + reduced_costs.clip(max=0) @ lengths
        value = costs[columns] @ values + np.tile(penalties, 2) @ violations
        reduced_costs[columns] = 0
        entering = np.flatnonzero(reduced_costs < (-10 * _PERTURBATION if is_perturbed else -_TOLERANCE))
        is_zero_optimum = value <= _TOLERANCE and not cost.any()
        if is_zero_optimum or value - bound <= _TOLERANCE or not (len(entering) or is_perturbed):
            break
        is_perturbed &= len(entering) > 0
        new_cells, new_slacks = entering[entering < cell_count], entering[entering >= cell_count] - cell_count
        new_cells = select_smallest(new_cells, (reduced_costs + 10 * perturbation)[new_cells], batch_size)
    weights = constraints.required.astype(float)
    weights[free_cells[columns[columns < cell_count]]] = values[columns < cell_count]
    total_bound = float((max(bound, 0) if is_zero_optimum else bound) + cost[required_cells].sum())
    return ElasticSolution(weights, duals, total_bound, bool(violations.max() > _TOLERANCE))


def solve_aggregated_program(
    constraints: Constraints, penalty: float, slacks: SlackColumns | None = None
) -> ElasticSolution | None:
    """Relax `solve_elastic_program`, without cell costs, by summing the longer margin and each kind of rule.

    Return None if there are too few rows, or too many distinct columns, for this to save time.
    """
    row_count, free_cells = len(constraints.lower), constraints.free_cells
    if row_count < _MIN_AGGREGATED_ROWS:
        return None
    slacks = slacks or SlackColumns.create_empty()
    row_sums = _build_row_aggregation(constraints)
    matrix = sp.csc_array(
        row_sums @ sp.hstack([constraints.build_matrix(free_cells), slacks.build_matrix(row_count)])
    )
    costs = np.concatenate([np.zeros(len(free_cells)), slacks.costs])
    lengths = np.concatenate([np.ones(len(free_cells)), slacks.lengths])
    # Equal columns have equal random projections.
    keys = matrix.T @ np.random.default_rng(0).random(matrix.shape[0]) + np.pi * costs
    _, columns, classes = np.unique(keys, return_index=True, return_inverse=True)
    if len(columns) > _MAX_AGGREGATED_COLUMNS:
        return None
    limits, class_lengths = (
        constraints.compute_residual_limits(constraints.required_cells),
        np.bincount(classes, lengths),
    )
    program = _build_violation_program(Limits(row_sums @ limits.lower, row_sums @ limits.upper))
    program.add_columns(matrix[:, columns], upper=class_lengths)
    result = program.solve(np.concatenate([np.full(2 * matrix.shape[0], penalty), costs[columns]]))
    assert result.x is not None and result.duals is not None and result.objective is not None
    violations, values = np.split(result.x, [2 * matrix.shape[0]])
    weights = constraints.required.astype(float)
    weights[free_cells] = (values / class_lengths)[classes[: len(free_cells)]]
    return ElasticSolution(
        weights, row_sums.T @ result.duals, result.objective, bool(violations.max() > _TOLERANCE)
    )


def minimise_violation(constraints: Constraints, deadline: Deadline | None = None) -> ElasticSolution:
    """Minimise the violation of the rows, in the side rows where there is a choice.

    If aggregation proves infeasibility, its solution is returned instead.
    """
    if (solution := solve_aggregated_program(constraints, 1.0)) and proves_infeasibility(solution):
        return solution
    penalties = np.where(np.arange(len(constraints.lower)) > constraints.total_row, 1.0, 16.0)
    return solve_elastic_program(constraints, np.zeros(constraints.cell_count), penalties, None, deadline)


def proves_infeasibility(solution: ElasticSolution) -> bool:
    """Return whether the duals from `minimise_violation` are a Farkas certificate."""
    return solution.bound > _TOLERANCE


def bound_linear_sum(
    constraints: Constraints, coefficients: Floats, maximise: bool, deadline: Deadline | None = None
) -> tuple[float, Floats]:
    """Return a bound on `coefficients`·z over the relaxation, and the weights that attain it."""
    scale = (np.abs(coefficients[constraints.free_cells]).max(initial=0) or 1.0) * (-1 if maximise else 1)
    solution = solve_elastic_program(constraints, coefficients / scale, 1e4, None, deadline)
    return solution.bound * scale, solution.weights


def _build_violation_program(limits: Limits) -> LinearProgram:
    """Build the rows `limits` with two columns each: the shortfall, and then the excess."""
    identity = sp.eye_array(len(limits.lower))
    return LinearProgram(
        sp.hstack([identity, -identity]),
        limits.lower,
        limits.upper,
        column_upper=np.inf,
        highs_options=_HIGHS_OPTIONS,
    )


def _build_row_aggregation(constraints: Constraints) -> sp.csr_array[np.float64]:
    """Build the matrix that sums the longer margin's rows, and the rows of each family of rules."""
    row_count, side_rows = len(constraints.lower), constraints.side_rows
    labels, side_slice = np.arange(row_count), slice(constraints.total_row + 1, None)
    labels[constraints.margin_rows[int(np.argmax(constraints.shape))]] = -1
    families = group_into_families(side_rows.restrictions)
    family_indices = {member: index for index, family in enumerate(families) for member in family}
    family_labels = np.array(
        [row_count + family_indices[source] for source in side_rows.restrictions], dtype=int
    )
    labels[side_slice] = family_labels[side_rows.restriction_indices]
    groups = np.unique(labels, return_inverse=True)[1]
    return sp.csr_array((np.ones(row_count), (groups, np.arange(row_count))))
