"""Interchangeable users and tasks.

Two users with equal features and equal rule coefficients are merged, so that the tree decides only how many
runs their class has. Two users with effects of their own cannot be merged, but if exchanging them leaves
the criterion unchanged, orbital branching explores only one of the mirror images. Tasks are treated alike.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fewruns.allocation.constraints import Constraints
from fewruns.allocation.features import Features
from fewruns.allocation.objectives.information import ConvexCriterion
from fewruns.numerics import Floats, Ints

type Classes = tuple[Ints, Ints]


def label_equal_rows(matrix: Floats) -> Ints:
    """Number the distinct rows in order of first appearance, and return the number of each row."""
    labels: dict[bytes, int] = {}
    # Adding zero turns −0.0 into 0.0.
    return np.array([labels.setdefault(row.tobytes(), len(labels)) for row in matrix + 0.0], dtype=np.int64)


def hash_features(features: Features) -> Floats:
    """Project each cell's features on two random directions, rounded so that equal features compare equal."""
    directions = np.random.default_rng(0).normal(size=(2, features.dimension))
    return np.column_stack([features.compute_linear_forms(direction) for direction in directions]).round(11)


def find_classes(constraints: Constraints, cell_hashes: Floats) -> Classes:
    """Label the users, and the tasks, that have equal `cell_hashes` and that no rule distinguishes."""
    side_matrix = constraints.side_matrix
    side_hashes = side_matrix.T @ np.random.default_rng(0).uniform(1, 2, (side_matrix.shape[0], 2))
    grid = np.column_stack([cell_hashes, side_hashes, constraints.required, constraints.allowed]).reshape(
        *constraints.shape, -1
    )
    users, tasks = (
        label_equal_rows(
            np.column_stack([cells.reshape(len(cells), -1), constraints.lower[rows], constraints.upper[rows]])
        )
        for cells, rows in zip((grid, grid.swapaxes(0, 1)), constraints.margin_rows, strict=True)
    )
    return users, tasks


def find_exchangeable_classes(objective: ConvexCriterion, constraints: Constraints) -> Classes:
    """Label the users, and the tasks, whose exchange changes neither the rules nor an analytic criterion.

    An analytic function that is invariant at a random point is invariant everywhere, with probability 1.
    """
    compute_tangent = objective.build_lineariser(np.arange(constraints.cell_count))

    def compute_gradient(weights: Floats) -> Floats:
        tangent = compute_tangent(weights.ravel())
        assert tangent is not None
        return tangent.gradient.reshape(constraints.shape) / tangent.value

    # Exchangeable members have equal gradients at equal weights, which leaves few pairs to test.
    uniform_gradient = compute_gradient(np.ones(constraints.shape))
    hashes = (uniform_gradient / np.abs(uniform_gradient).max()).round(8).ravel()
    users, tasks = find_classes(constraints, hashes)
    weights = np.random.default_rng(0).uniform(0.1, 1, constraints.shape)
    return (
        _split_classes(users, weights, compute_gradient),
        _split_classes(tasks, weights.T, lambda transposed: compute_gradient(transposed.T).T),
    )


def _split_classes(labels: Ints, weights: Floats, compute_gradient: Callable[[Floats], Floats]) -> Ints:
    """Keep a row of `weights` in its class only if exchanging it with the first permutes the gradient."""
    gradient, first_members = compute_gradient(weights), np.unique(labels, return_index=True)[1][labels]
    for member in np.flatnonzero(first_members != np.arange(len(labels))):
        order = np.arange(len(labels))
        order[[member, first_members[member]]] = first_members[member], member
        if np.abs(compute_gradient(weights[order]) - gradient[order]).max() > 1e-9 * np.abs(gradient).max():
            first_members[member] = member
    return first_members


def distribute_counts(classes: Classes, counts: Ints) -> Ints:
    """Return a design with `counts[a, b]` cells between user class a and task class b.

    The members of a class take runs in rotation, so their run counts differ by at most one, and they satisfy
    their common limits whenever the class satisfies the sum of those limits.
    """
    (users, user_starts), (tasks, task_starts) = (
        (np.argsort(labels, kind="stable"), np.append(0, np.cumsum(np.bincount(labels))))
        for labels in classes
    )
    user_classes, task_classes = np.nonzero(counts)
    blocks = np.repeat(np.arange(len(user_classes)), counts[user_classes, task_classes])
    a, b = user_classes[blocks], task_classes[blocks]
    run_indices = np.arange(len(blocks)) - np.searchsorted(blocks, blocks)
    user_indices = ((counts.cumsum(axis=1) - counts)[a, b] + run_indices) % np.diff(user_starts)[a]
    task_indices = ((counts.cumsum(axis=0) - counts)[a, b] + run_indices) % np.diff(task_starts)[b]
    # With a user's runs consecutive within the block, they fall on distinct tasks.
    user_indices = user_indices[np.lexsort((user_indices, blocks))]
    cells: Ints = users[user_starts[a] + user_indices] * len(tasks) + tasks[task_starts[b] + task_indices]
    return np.sort(cells)


@dataclass(frozen=True, eq=False)
class OrbitFinder:
    """Finds the entities that a node's remaining symmetry maps to each other.

    Attributes
    ----------
    entities
        The entity of each cell, shaped (users + 1, tasks + 1). The last column holds the users' count rows,
        and the last row the tasks'.
    classes
        The exchangeable users and tasks.
    fixed_keys
        Negative keys that stand for the cells that are not variables, where `entities` is −1.
    """

    entities: Ints
    classes: Classes
    fixed_keys: Floats

    def find_orbit(self, limits: Floats, entity: int) -> Ints:
        """Return `entity` and its images under exchanges of users or tasks that have equal `limits`."""
        # The limits of variables and count rows are integers, so this key identifies the pair.
        keys = np.where(
            self.entities < 0, self.fixed_keys, 2**26 * limits[0, self.entities] + limits[1, self.entities]
        )
        (user,), (task,) = np.nonzero(self.entities == entity)
        users = (self.classes[0] == self.classes[0][user]) & (keys == keys[user]).all(axis=1)
        tasks = (self.classes[1] == self.classes[1][task]) & (keys[:, task] == keys.T).all(axis=1)
        orbit: Ints = self.entities[users][:, tasks].ravel()
        return orbit
