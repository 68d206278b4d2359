"""The translation of a `ConvexCriterion` to the `NodeCriterion` that the kernels evaluate."""

from typing import TypeGuard

import numpy as np

from fewruns.allocation.features import DenseFeatureRows, compute_weighted_gram
from fewruns.allocation.objectives.information import ConvexCriterion, Determinant, Trace, invert_information
from fewruns.allocation.objectives.maximum_variance import MaximumVariance
from fewruns.allocation.search.branch_and_bound.program import (
    DETERMINANT,
    MAXIMUM,
    TRACE,
    IntegerProgram,
    NodeCriterion,
)
from fewruns.numerics import Floats, Ints


def is_evaluated_as[Class: ConvexCriterion](
    objective: ConvexCriterion, base: type[Class]
) -> TypeGuard[Class]:
    """Return whether `objective` is an instance of `base` that does not override its formula."""
    return type(objective).compute_value_and_gradient is base.compute_value_and_gradient


def build_node_criterion(
    objective: ConvexCriterion, program: IntegerProgram, design: Ints, scale: float
) -> NodeCriterion | None:
    """Return `scale` times a built-in criterion, or None for any other.

    A maximum over a large region keeps the cells of largest variance under `design`, which is a relaxation.
    """
    if is_evaluated_as(objective, Trace):
        kind, factor = TRACE, _compute_square_root(objective.target)
    elif is_evaluated_as(objective, Determinant):
        kind, factor = DETERMINANT, np.sqrt(objective.scale) * np.eye(objective.dimension)
    elif is_evaluated_as(objective, MaximumVariance):
        cells = objective.select_active_cells(objective.compute_inverse(design))
        kind, factor = MAXIMUM, objective.features.vectors(cells).T
    else:
        return None
    return NodeCriterion(
        kind, np.ascontiguousarray(np.sqrt(scale) * factor), 0.0, np.zeros(len(program.vectors))
    )


def build_local_criterion(
    objective: ConvexCriterion, program: IntegerProgram, point: Floats, scale: float
) -> NodeCriterion:
    """Return a trace plus a linear function that has the tangent plane of `scale` × `objective` at `point`.

    Bounds use only that plane, so they are valid for `objective`. The trace supplies the Hessian, and is
    scaled to match a finite difference of the gradient.
    """
    information = program.base_information + compute_weighted_gram(program.vectors, point)
    inverse, is_nonsingular = invert_information(information)
    if not is_nonsingular:
        # No tangent exists, but every criterion is non-negative.
        return NodeCriterion(TRACE, np.zeros((len(inverse), 1)), 0.0, np.zeros(len(point)))
    value, form = objective.compute_value_and_gradient(inverse)
    curvature = _estimate_curvature(objective, program.vectors, inverse, form)
    factor = information @ _compute_square_root(curvature * form)
    whitened_factor = np.linalg.solve(information, factor)
    costs = ((program.vectors @ whitened_factor) ** 2).sum(axis=1)
    costs -= DenseFeatureRows(program.vectors).compute_quadratic_forms(form)
    offset = value - float(np.vdot(factor, whitened_factor)) - float(costs @ point)
    return NodeCriterion(TRACE, np.sqrt(scale) * factor, scale * offset, scale * costs)


def _estimate_curvature(objective: ConvexCriterion, vectors: Floats, inverse: Floats, form: Floats) -> float:
    """Return the criterion's second derivative along the steepest cell, over that of the tangent trace."""
    slopes = DenseFeatureRows(vectors).compute_quadratic_forms(form)
    if not slopes.max(initial=0) > 0:
        return 1.0
    x, step = vectors[slopes.argmax()], 1e-3
    direction = inverse @ x
    # This rank-one update scales xᵀHx by 1 − step, and the slope of a trace by the square of that.
    _, next_form = objective.compute_value_and_gradient(
        inverse - step * np.outer(direction, direction) / (x @ direction)
    )
    return float(np.clip((1 - x @ next_form @ x / slopes.max()) / (2 * step), 0.25, 100))


def _compute_square_root(matrix: Floats) -> Floats:
    """Return C for which CCᵀ is the positive semidefinite part of `matrix`."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    factor: Floats = eigenvectors * np.sqrt(eigenvalues.clip(min=0))
    return factor
