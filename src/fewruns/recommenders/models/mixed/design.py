"""The indices and covariates of the responses that the sampler conditions on."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fewruns.numerics import Bools, Floats, Ints


class StandardisedBlock(NamedTuple):
    """Standardised covariates, with the index of each column's formula term."""

    matrix: Floats
    term_indices: Ints

    @property
    def term_count(self) -> int:
        """The number of formula terms, which share a mean squared row norm of 1."""
        return len(np.unique(self.term_indices))


@dataclass(frozen=True)
class SamplerDesign:
    """The structure of a fit. It includes only the users and tasks that have a response.

    Attributes
    ----------
    users, tasks
        For each response, its row in `user_block` and in `task_block`.
    pair_block
        The pair covariates, with one row per response.
    product_mask
        Which products of a user column and a task column count as terms of the formula.
    rank
        The number of latent factors.
    has_weak_priors
        Whether the formula's coefficients have fixed, weak priors instead of estimated variances.
    """

    users: Ints
    tasks: Ints
    user_block: StandardisedBlock
    task_block: StandardisedBlock
    pair_block: StandardisedBlock
    product_mask: Bools
    rank: int
    has_weak_priors: bool = False

    @property
    def column_count(self) -> int:
        """The number of user, task and pair covariate columns."""
        return sum(len(block.term_indices) for block in (self.user_block, self.task_block, self.pair_block))

    @property
    def effect_count(self) -> int:
        """The number of per-user and per-task effects in one draw."""
        user_count, user_width = self.user_block.matrix.shape
        task_count, task_width = self.task_block.matrix.shape
        return int(user_count * (1 + task_width + self.rank) + task_count * (1 + user_width + self.rank))

    @property
    def sweep_operation_count(self) -> int:
        """The estimated cost of one Gibbs sweep, in operations of about a nanosecond."""
        feature_count = 2 + self.column_count + 2 * self.rank
        regression_operations = sum(
            block.matrix.size * (1 + len(other_block.term_indices) + self.rank)
            for block, other_block in ((self.user_block, self.task_block), (self.task_block, self.user_block))
        )
        return (
            2 * feature_count * (len(self.users) + 600) + 20 * self.effect_count + 2 * regression_operations
        )
