"""The terms of the mixed model and the layout of their coefficients.

With A = [1, user covariates], B = [1, task covariates] and pair covariates C, the cell means are

    A G Bᵀ + S Bᵀ + A Rᵀ + C β.

G holds the shared coefficients. A row of S holds one user's offset and slopes, and a row of R one task's.
"""

from collections.abc import Mapping
from enum import StrEnum, auto
from types import EllipsisType, MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray


class ModelTerm(StrEnum):
    """A group of coefficients. The value names its field in `Prior` and its row in the components table."""

    USER = auto()
    TASK = auto()
    USER_COVARIATES = auto()
    TASK_COVARIATES = auto()
    USER_SLOPES = auto()
    TASK_SLOPES = auto()
    PRODUCTS = auto()
    PAIR_COVARIATES = auto()


class SideTerms(NamedTuple):
    """The terms of one side of the study: the users or the tasks.

    Attributes
    ----------
    offset, slopes
        The terms of the first column of S or R, and of its other columns.
    covariates
        The term of the shared coefficients of this side's covariates.
    """

    offset: ModelTerm
    slopes: ModelTerm
    covariates: ModelTerm


USER_TERMS = SideTerms(ModelTerm.USER, ModelTerm.USER_SLOPES, ModelTerm.USER_COVARIATES)
TASK_TERMS = SideTerms(ModelTerm.TASK, ModelTerm.TASK_SLOPES, ModelTerm.TASK_COVARIATES)

SHARED_BLOCKS: Mapping[ModelTerm, tuple[EllipsisType, int | slice, int | slice]] = MappingProxyType(
    {
        ModelTerm.USER_COVARIATES: np.s_[..., 1:, 0],
        ModelTerm.TASK_COVARIATES: np.s_[..., 0, 1:],
        ModelTerm.PRODUCTS: np.s_[..., 1:, 1:],
    }
)
"""The index of each term in G, or in a stack of draws of G. The remaining entry is the intercept."""


def build_shared_matrix[Scalar: np.generic](
    shape: tuple[int, int], intercept: Scalar, term_values: Mapping[str, ArrayLike]
) -> NDArray[Scalar]:
    """Return an array with the layout of G, holding `intercept` and each term's value in its block."""
    matrix = np.full(shape, intercept)
    for term, block in SHARED_BLOCKS.items():
        matrix[block] = term_values[term]
    return matrix
