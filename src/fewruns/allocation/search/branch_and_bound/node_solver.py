"""The kernel that processes one node: propagate, bound, fix by reduced costs, and select a branch."""

import numpy as np

from fewruns.allocation.search.branch_and_bound.branching import select_branching_entity
from fewruns.allocation.search.branch_and_bound.derivatives import add_hessian, linearise_criterion
from fewruns.allocation.search.branch_and_bound.interior_point import (
    build_barrier_matrix,
    initialise_slacks,
    move_to_interior,
    take_newton_step,
)
from fewruns.allocation.search.branch_and_bound.linear_algebra import compute_cholesky_factor
from fewruns.allocation.search.branch_and_bound.program import (
    LOWER,
    UPPER,
    IntegerProgram,
    Node,
    NodeCriterion,
)
from fewruns.allocation.search.branch_and_bound.propagation import fix_by_reduced_costs, propagate_limits
from fewruns.allocation.search.branch_and_bound.relaxation import (
    Relaxation,
    build_relaxation,
    compute_dual_bound,
)
from fewruns.numerics import compile_without_refcounts, compiled

PRUNED, UNFINISHED, FRACTIONAL, NEARLY_INTEGRAL, FIXED = range(5)
MAX_ITERATIONS = 40

# Under a poor incumbent, relaxations are still solved accurately enough to guide a dive.
_MAX_RELATIVE_GAP = 0.01


@compiled
def solve_node(
    program: IntegerProgram,
    criterion: NodeCriterion,
    node: Node,
    bound: float,
    cutoff: float,
    accuracy: float,
    start: int,
    stop: int,
) -> tuple[int, float, int, float, float]:
    """Run the interior-point iterations from `start` up to `stop`, and update `node` in place.

    `bound` is the node's dual bound so far. The relaxation counts as solved once its duality gap is
    `accuracy` times the distance to `cutoff`, since the node can then no longer be pruned.

    Return the outcome, the new bound, the branching entity and its value, and the operation count.
    """
    if start == 0:
        if not propagate_limits(program, node.limits):
            return PRUNED, np.inf, -1, 0.0, 0.0
        move_to_interior(node)
    relaxation, operation_count = build_relaxation(program, node), 0.0
    for iteration in range(start, stop):
        value, whitened_vectors, covariances = linearise_criterion(program, criterion, node, relaxation)
        operation_count += _estimate_operations(program, criterion, relaxation)
        if iteration == 0 and value == np.inf:
            return PRUNED, value, -1, 0.0, operation_count
        if not len(relaxation.variables):
            return FIXED if value < cutoff else PRUNED, value, -1, 0.0, operation_count
        tangent_bound, reduced_costs = compute_dual_bound(program, relaxation, node.duals, value)
        if tangent_bound < np.inf:
            bound = max(bound, tangent_bound)
        if bound >= cutoff:
            return PRUNED, bound, -1, 0.0, operation_count
        gap = min(cutoff - bound, _MAX_RELATIVE_GAP * value) if bound > 0 else min(cutoff, value)
        if iteration == 0:
            initialise_slacks(node, relaxation, gap)
        matrix, weights = build_barrier_matrix(node, relaxation)
        add_hessian(matrix, criterion.kind, value, relaxation.gradient, whitened_vectors, covariances)
        factor = compute_cholesky_factor(matrix)
        error = value + _compute_infeasibility_penalty(node, relaxation) - tangent_bound
        if (iteration and error <= accuracy * gap) or iteration == MAX_ITERATIONS - 1 or not error < np.inf:
            if tangent_bound < cutoff:
                fix_by_reduced_costs(node.limits, relaxation.variables, reduced_costs, cutoff - tangent_bound)
            entity, entity_value = select_branching_entity(program, node, relaxation.variables, factor)
            return _classify_point(node), bound, entity, entity_value, operation_count
        take_newton_step(node, relaxation, factor, weights)
    return UNFINISHED, bound, -1, 0.0, operation_count


@compile_without_refcounts
def _estimate_operations(program: IntegerProgram, criterion: NodeCriterion, relaxation: Relaxation) -> float:
    """Estimate the multiplications in one iteration, with an allowance for its overhead."""
    (row_count, n), (p, column_count) = relaxation.jacobian.shape, criterion.factor.shape
    newton_operations = n * n * (n / 3 + row_count + p + column_count + 50)
    return float(3e4 + newton_operations + 2 * p * (p + column_count) * (len(program.vectors) + p))


@compile_without_refcounts
def _compute_infeasibility_penalty(node: Node, relaxation: Relaxation) -> float:
    """Estimate the increase in the criterion that would repair the violated rows."""
    penalty = 0.0
    for index in range(2 * len(relaxation.variables), relaxation.first_term):
        residual = relaxation.residuals[index]
        if residual < 0 or relaxation.is_equality[index]:
            penalty += abs(residual) * (abs(node.duals[relaxation.indices[index]]) + 0.1)
    return penalty


@compile_without_refcounts
def _classify_point(node: Node) -> int:
    """Clip `node.point` to the limits, and return whether it is fixed, nearly integral or fractional."""
    outcome = FIXED
    for variable in range(len(node.point)):
        lower, upper = node.limits[LOWER, variable], node.limits[UPPER, variable]
        value = node.point[variable] = min(max(node.point[variable], lower), upper)
        if lower < upper and outcome != FRACTIONAL:
            outcome = NEARLY_INTEGRAL if abs(value - np.floor(value + 0.5)) < 0.2 else FRACTIONAL
    return outcome
