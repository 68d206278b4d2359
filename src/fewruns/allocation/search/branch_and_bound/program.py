"""The arrays that the kernels read: an integer programme, its criterion, and the state of one node.

An *entity* is a variable or a row. Entities are numbered with the variables first, and each has a lower and
an upper limit at every node, so that the tree branches on a cell and on a run count in the same way.
"""

from typing import NamedTuple

import numpy as np

from fewruns.numerics import Bools, Floats, Ints

LOWER, UPPER = 0, 1
TRACE, DETERMINANT, MAXIMUM = range(3)


class IntegerProgram(NamedTuple):
    """Integer variables z with M = `base_information` + Σ z x xᵀ, and the rows A z.

    Attributes
    ----------
    vectors
        The feature vector x of each variable.
    row_starts, columns, coefficients
        A in compressed sparse row format.
    row_tolerances
        The violation of each row that a feasible design may have.
    is_count_row
        Whether a row is a sum of variables, which makes it a branching candidate.
    """

    vectors: Floats
    base_information: Floats
    row_starts: Ints
    columns: Ints
    coefficients: Floats
    row_tolerances: Floats
    is_count_row: Bools


class NodeCriterion(NamedTuple):
    """The criterion `offset` + `costs`·z + φ(H), where H = M⁻¹.

    With c a column of `factor`, φ is Σ cᵀHc for TRACE, max cᵀHc for MAXIMUM, and det(CᵀHC)^(1/p) for
    DETERMINANT, whose factor C is a multiple of the identity.
    """

    kind: int
    factor: Floats
    offset: float
    costs: Floats


class Node(NamedTuple):
    """A subproblem, and the interior-point iterate from which its relaxation starts or resumes.

    Attributes
    ----------
    limits
        The limits of the entities, shaped (2, entity count).
    point
        The value of each variable.
    duals, slacks
        One for each entry of ``limits.ravel()``, and then one for each term of a maximum.
    """

    limits: Floats
    point: Floats
    duals: Floats
    slacks: Floats

    @classmethod
    def create_root(cls, limits: Floats, point: Floats, term_count: int) -> Node:
        """Create a node with no dual information."""
        duals = np.concatenate([np.zeros(limits.size), np.ones(term_count) / max(term_count, 1)])
        return cls(limits.copy(), point.copy(), duals, np.zeros(len(duals)))

    def copy(self) -> Node:
        """Return a node that shares no array with this one."""
        return Node(self.limits.copy(), self.point.copy(), self.duals.copy(), self.slacks.copy())
