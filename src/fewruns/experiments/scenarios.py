"""The data-generating process of the allocation paper's simulation (its section 4.1)."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.linalg import toeplitz

from fewruns.numerics import Floats

_COVARIATE_COUNT = 12
_CORRELATION = 0.5
_RANK = 2

NOISE_SD = 0.1
"""The paper's N(0, 0.1), read as an SD: its RMSEs of 0.2 are impossible with a variance of 0.1."""


@dataclass(frozen=True)
class Scenario:
    """A distribution of the responses Y = R + 𝒜(Xβ) + E, and the number of runs that observe them.

    Parameters
    ----------
    runs : int
        The number of cells to observe.
    structure : {"QV", "Block"}
        The low-rank matrix R: a product of Gaussian factors, or two rectangular blocks of ones.
    ratio : float
        The range of R divided by the range of Xβ.
    sparsity : float
        The fraction of the entries of β that are zero.

    Examples
    --------
    >>> import numpy as np
    >>> from fewruns.experiments.scenarios import Scenario, draw_covariates
    >>> rng = np.random.default_rng(0)
    >>> scenario = Scenario(runs=60, structure="Block", ratio=0.1, sparsity=0.66)
    >>> scenario.responses(draw_covariates(rng), rng).shape
    (10, 10)
    """

    runs: int
    structure: str
    ratio: float
    sparsity: float

    def responses(self, covariates: Floats, rng: np.random.Generator, noise: float = NOISE_SD) -> Floats:
        """Sample a response for every cell.

        Parameters
        ----------
        covariates : numpy.ndarray of float, shape (user_count, task_count, covariate_count)
            The covariates X.
        rng : numpy.random.Generator
            The source of β, R and E.
        noise : float, default 0.1
            The standard deviation of E.

        Returns
        -------
        numpy.ndarray of float, shape (user_count, task_count)
        """
        user_count, task_count, covariate_count = covariates.shape
        coefficients = np.asarray(rng.normal(rng.choice([-1, 1]), 1, covariate_count))
        coefficients[rng.permutation(covariate_count)[: round(self.sparsity * covariate_count)]] = 0
        linear_term = covariates @ coefficients
        if self.structure == "Block":
            low_rank = _build_block_matrix(user_count, task_count)
        else:
            low_rank = rng.standard_normal((user_count, _RANK)) @ rng.standard_normal((_RANK, task_count))
        low_rank *= self.ratio * np.ptp(linear_term) / np.ptp(low_rank)
        return np.asarray(rng.normal(linear_term + low_rank, noise))


SCENARIOS = tuple(
    Scenario(*parameters) for parameters in product((40, 60), ("QV", "Block"), (0.1, 0.5), (0.0, 0.66))
)
"""The paper's 16 scenarios, in the order of its Table 3."""


def draw_covariates(rng: np.random.Generator, user_count: int = 10, task_count: int = 10) -> Floats:
    """Sample 12 Gaussian covariates for every cell, where columns i and j have correlation 0.5^|i − j|.

    Parameters
    ----------
    rng : numpy.random.Generator
        The source of randomness.
    user_count, task_count : int, default 10
        The shape of the study.

    Returns
    -------
    numpy.ndarray of float, shape (user_count, task_count, 12)
    """
    cholesky_factor = np.linalg.cholesky(toeplitz(_CORRELATION ** np.arange(_COVARIATE_COUNT)))
    return np.asarray(rng.standard_normal((user_count, task_count, _COVARIATE_COUNT)) @ cholesky_factor.T)


def _build_block_matrix(user_count: int, task_count: int) -> Floats:
    """Build a rank-2 matrix of two blocks of ones. The paper defines it only by a figure."""
    matrix = np.zeros((user_count, task_count))
    matrix[user_count // 10 : user_count // 2, task_count // 10 : 6 * task_count // 10] = 1
    matrix[user_count // 2 : 9 * user_count // 10, 4 * task_count // 10 : 9 * task_count // 10] = 1
    return matrix
