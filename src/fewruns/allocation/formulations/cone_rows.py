"""Any convex CVXPY constraints as b − A x ∈ K, and the linear cuts that separate a point from them.

Every y in the dual cone K* gives the valid inequality yᵀ(b − A x) ≥ 0.
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import clarabel
import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.reductions.solvers.conic_solvers.clarabel_conif import CLARABEL, dims_to_solver_cones

from fewruns.numerics import Bools, Floats, Ints
from fewruns.solving.conic import compile_problem
from fewruns.solving.interrupts import call_in_thread

_CONE_TOLERANCE = 1e-7


class _MixedIntegerCones(CLARABEL):
    """A compilation target with Clarabel's cones that also accepts integer variables."""

    MIP_CAPABLE = True
    MI_SUPPORTED_CONSTRAINTS = CLARABEL.SUPPORTED_CONSTRAINTS

    def name(self) -> str:
        return "MIXED_INTEGER_CONES"


class LinearRows(NamedTuple):
    """The rows lower ≤ matrix @ x ≤ upper."""

    matrix: sp.csr_array[np.float64]
    lower: Floats
    upper: Floats


@dataclass(frozen=True, eq=False)
class ConeRows:
    """Minimise ``cost @ x`` subject to ``offsets − matrix @ x`` in Clarabel's cones of `dimensions`.

    The first columns are the cells, and the others are auxiliary.
    """

    cost: Floats
    matrix: sp.csr_array[np.float64]
    offsets: Floats
    dimensions: Any
    is_binary: Bools
    is_integer: Bools

    @classmethod
    def from_problem(cls, z: cp.Variable, cost: cp.Expression, constraints: list[cp.Constraint]) -> ConeRows:
        """Compile `constraints` and a piecewise-linear `cost`. z is binary, and so integer."""
        problem = cp.Problem(cp.Minimize(cost), [*constraints, cp.sum(z) >= 0])
        data, _, _ = compile_problem(problem, _MixedIntegerCones())
        program = data["param_prob"]
        # CVXPY flattens in column-major order.
        cell_columns = program.var_id_to_col[z.id] + np.arange(z.size).reshape(z.shape, order="F").ravel()
        all_columns = np.arange(len(data["c"]))
        columns = np.concatenate([cell_columns, np.setdiff1d(all_columns, cell_columns)])
        is_binary = np.isin(columns, np.ravel(program.x.boolean_idx)) | (all_columns < z.size)
        is_integer = np.isin(columns, np.ravel(program.x.integer_idx)) | is_binary
        matrix = sp.csr_array(data["A"])[:, columns]
        matrix.eliminate_zeros()
        return cls(data["c"][columns], matrix, data["b"], data["dims"], is_binary, is_integer)

    @property
    def linear_rows(self) -> LinearRows:
        """The rows of the zero cone and the non-negative cone."""
        row_count = self.dimensions.zero + self.dimensions.nonneg
        upper = self.offsets[:row_count]
        lower = np.where(np.arange(row_count) < self.dimensions.zero, upper, -np.inf)
        return LinearRows(self.matrix[:row_count], lower, upper)

    def separate_point(self, x: Floats) -> Floats | LinearRows:
        """Return a feasible point with the integer entries of `x`, or else cuts that exclude those entries.

        `x` satisfies the linear rows. There are no cuts if the subproblem fails numerically.
        """
        directions, cone_indices = self._build_interior_directions()
        cone_count, is_continuous = directions.shape[1], ~self.is_integer
        if not cone_count:
            return x
        # Minimise Σ t over t ≥ 0, where each cone is shifted by its t along an interior direction.
        matrix = sp.block_array(
            [[self.matrix[:, is_continuous], -directions], [None, -sp.eye_array(cone_count)]], format="csc"
        )
        residuals = self.offsets - self.matrix @ (x * self.is_integer)
        cost = np.concatenate([np.zeros(is_continuous.sum()), np.ones(cone_count)])
        cones = [*dims_to_solver_cones(self.dimensions), clarabel.NonnegativeConeT(cone_count)]
        settings = clarabel.DefaultSettings()
        settings.verbose = False
        arguments = (
            sp.csc_array((len(cost), len(cost))),
            cost,
            matrix,
            np.append(residuals, np.zeros(cone_count)),
            cones,
        )
        solution = call_in_thread(lambda: clarabel.DefaultSolver(*arguments, settings).solve())
        values, shifts = np.split(np.array(solution.x), [-cone_count])
        cone_rows = np.arange(len(residuals) - len(cone_indices), len(residuals))
        if str(solution.status) in ("Solved", "AlmostSolved") and shifts.max() <= _CONE_TOLERANCE:
            point = x.copy()
            point[is_continuous] = values
            return point
        duals = sp.csr_array(
            (np.nan_to_num(solution.z)[cone_rows], (cone_indices, cone_rows)), (cone_count, len(residuals))
        )
        coefficients = duals @ self.matrix
        scales = abs(coefficients).max(axis=1).toarray()
        rows = np.flatnonzero(scales > _CONE_TOLERANCE * scales.max())
        normalisation = sp.diags_array(1 / scales[rows])
        upper = normalisation @ (duals @ self.offsets)[rows]
        return LinearRows(
            sp.csr_array(normalisation @ coefficients[rows]), np.full(len(rows), -np.inf), upper
        )

    def _build_interior_directions(self) -> tuple[sp.csc_array[np.float64], Ints]:
        """Return an interior point of each nonlinear cone as a column, and each row's cone index."""
        dimensions = self.dimensions
        points = [
            *([1.0] + [0.0] * (size - 1) for size in dimensions.soc),
            *(np.eye(order)[np.tril_indices(order)].tolist() for order in dimensions.psd),
            *[[-1.0, 1.0, 1.0]] * dimensions.exp,
            *[[1.0, 1.0, 0.0]] * len(dimensions.p3d),
            *([1.0] * len(powers) + [0.0] for powers in dimensions.pnd),
        ]
        cone_indices = np.repeat(np.arange(len(points)), [len(point) for point in points] or 0)
        row_count, entries = len(self.offsets), np.array(list(itertools.chain.from_iterable(points)))
        rows = np.arange(row_count - len(entries), row_count)
        return sp.csc_array((entries, (rows, cone_indices)), (row_count, len(points))), cone_indices
