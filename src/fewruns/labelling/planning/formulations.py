"""The labelling problems as second-order cone programs, in the variable "pi".

Probabilities span orders of magnitude, and solvers cannot rescale inside a cone. So each problem takes
`scales`, an estimate of every π, and states 1/π in those units. The optimum does not depend on them.
"""

from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from fewruns.errors import InputError
from fewruns.numerics import Floats

if TYPE_CHECKING:
    import cvxpy as cp

MAX_CONIC_ENTRIES = 500_000


def build_budget_problem(
    weights: Floats,
    costs: Floats,
    lower_bounds: Floats,
    scales: Floats,
    *,
    budget: float,
    fixed_variance: float,
) -> cp.Problem:
    """Minimise the labelling variance, `fixed_variance` + Σ w (1/π − 1), within the budget."""
    import cvxpy as cp

    pi, variance, cones = _build_variances(sparse.csr_array(weights[None, :]), scales)
    return cp.Problem(
        cp.Minimize(fixed_variance + variance[0]), [pi @ costs <= budget, pi >= lower_bounds, *cones]
    )


def build_minimum_cost_problem(
    weights: Floats, costs: Floats, lower_bounds: Floats, scales: Floats, *, max_variance: float
) -> cp.Problem:
    """Minimise the cost subject to Σ w (1/π − 1) ≤ `max_variance`."""
    import cvxpy as cp

    pi, variance, cones = _build_variances(sparse.csr_array(weights[None, :]), scales)
    return cp.Problem(cp.Minimize(costs @ pi), [variance <= max_variance, pi >= lower_bounds, *cones])


def build_row_problem(matrix: sparse.csr_array, costs: Floats, scales: Floats) -> cp.Problem:
    """Minimise the cost subject to Σ (v/ε)² (1/π − 1) ≤ 1 for each user, where `matrix` holds (v/ε)²."""
    import cvxpy as cp

    pi, variances, cones = _build_variances(matrix, scales)
    return cp.Problem(cp.Minimize(costs @ pi), [variances <= 1, pi >= 0, *cones])


def _build_variances(
    weights: sparse.csr_array, scales: Floats
) -> tuple[cp.Variable, cp.Expression, list[cp.Constraint]]:
    """Return π, Σ w (1/π − 1) for each row of `weights`, and the cones of the items with nonzero weight."""
    import cvxpy as cp
    from cvxpy.atoms.elementwise.inv_pos import inv_pos

    if weights.nnz > MAX_CONIC_ENTRIES:
        raise InputError(
            f"The conic form has {weights.nnz:,} entries, over the limit of {MAX_CONIC_ENTRIES:,}.",
            'Use method="auto" with no solver, which reaches the same optimum.',
        )
    pi = cp.Variable(weights.shape[1], name="pi")
    support = np.unique(weights.indices) if weights.nnz else np.arange(1)
    units = np.where(scales > 0, scales, 1.0)[support]
    # A separate variable for 1/π − 1 avoids cancellation between two large sums in the variance.
    odds = cp.Variable(len(support), name="odds", nonneg=True)
    cones = [inv_pos(pi[support] / units) <= odds + units, pi <= 1]
    return pi, weights[:, support] @ (odds / units), cones
