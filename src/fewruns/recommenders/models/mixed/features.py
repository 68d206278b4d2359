"""The covariates of a fit, and how the formula's terms map to the sampler's coefficients."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fewruns.data.covariates import Covariates
from fewruns.effects.scaling import CovariateScaling
from fewruns.numerics import Bools, Floats, Ints
from fewruns.recommenders.serialization import register_type, serializable

_MAX_SAMPLED_CELLS = 20_000
_TOLERANCE = 1e-7
# Products get weak priors if they are few, and the responses have at least this fraction of the
# information on each that a balanced design would have.
_MIN_RESPONSES_PER_PRODUCT, _MAX_WEAK_PRODUCTS, _MIN_RELATIVE_INFORMATION = 30, 100, 0.2

register_type(CovariateScaling, "covariate_scaling")


@serializable("mixed.entity_features")
@dataclass(frozen=True)
class EntityFeatures:
    """The covariates of the users or of the tasks, and their rows in the draws (−1 without a response)."""

    covariates: Floats
    scaling: CovariateScaling
    rows: Ints

    @classmethod
    def from_covariates(cls, covariates: Covariates) -> EntityFeatures:
        """Fit the scaling. No entity has a response."""
        scaling = CovariateScaling.from_covariates(covariates)
        return cls(covariates.matrix, scaling, np.full(len(covariates.matrix), -1))

    def number_entities(self, observed_indices: Ints) -> EntityFeatures:
        """Return a copy in which the entities in `observed_indices` have consecutive rows."""
        is_observed = np.bincount(observed_indices, minlength=len(self.rows)) > 0
        return replace(self, rows=np.where(is_observed, is_observed.cumsum() - 1, -1))

    @cached_property
    def basis(self) -> Floats:
        """A constant column followed by the standardised covariates."""
        return np.insert(self.scaling(self.covariates), 0, 1, axis=1)

    def compute_basis_covariance(self) -> Floats:
        """Return the covariance matrix of `basis`, whose first row and column are zero."""
        return np.atleast_2d(np.cov(self.basis.T, ddof=0))

    def extend_covariates(self, covariates: Floats) -> EntityFeatures:
        """Return a copy with `covariates`, whose additional rows are entities without a response."""
        rows = np.append(self.rows, np.full(len(covariates) - len(self.rows), -1))
        return EntityFeatures(covariates, self.scaling, rows)


@serializable("mixed.formula_terms")
@dataclass(frozen=True)
class FormulaTerms:
    """The formula's terms in the sampler's coordinates.

    Attributes
    ----------
    term_indices
        The term of each sampled user, task and pair column.
    product_mask
        The entries of W that represent the formula's interactions of user and task covariates.
    coefficient_map
        The matrix from coefficients of `Covariates.conditioned_matrix` to those of the formula's own columns,
        or None if the columns are the same.
    reference_levels
        The level of each treatment-coded factor that has no column.
    """

    term_indices: tuple[Ints, ...]
    product_mask: Bools
    coefficient_map: Floats | None
    reference_levels: dict[str, str]


def encode_features(
    blocks: tuple[Covariates, ...],
) -> tuple[EntityFeatures, EntityFeatures, CovariateScaling, FormulaTerms]:
    """Return the user features, the task features, the scaling of the pair covariates, and the terms.

    An interaction of user and task covariates is sampled as part of W, so that W cannot absorb it.
    """
    user_block, task_block, pair_block = (replace(block, matrix=block.conditioned_matrix) for block in blocks)
    users, tasks = EntityFeatures.from_covariates(user_block), EntityFeatures.from_covariates(task_block)
    is_product, product_mask = _find_products(users.basis, tasks.basis, pair_block.matrix)
    pair_terms = np.array(pair_block.terms, dtype=str)
    is_sampled = np.isin(pair_terms, pair_terms[~is_product])
    scaling = CovariateScaling.from_covariates(pair_block)
    terms = FormulaTerms(
        tuple(
            np.unique(names, return_inverse=True)[1]
            for names in (user_block.terms, task_block.terms, pair_terms[is_sampled])
        ),
        product_mask,
        _fit_coefficient_map(blocks),
        _find_reference_levels(blocks),
    )
    return users, tasks, replace(scaling, weights=scaling.weights[:, is_sampled]), terms


def are_products_estimable(user_basis: Floats, task_basis: Floats, users: Ints, tasks: Ints) -> bool:
    """Return whether the responses determine every entry of W well enough that it needs no shrinkage."""
    product_count = (user_basis.shape[1] - 1) * (task_basis.shape[1] - 1)
    if not 0 < product_count <= min(_MAX_WEAK_PRODUCTS, len(users) / _MIN_RESPONSES_PER_PRODUCT):
        return False
    stride = 1 + len(users) // _MAX_SAMPLED_CELLS
    left, right = (
        np.linalg.qr(basis).Q[rows[::stride]] * len(basis) ** 0.5
        for basis, rows in ((user_basis, users), (task_basis, tasks))
    )
    features = (left[:, :, None] * right[:, None]).reshape(len(left), -1)
    return bool(np.linalg.eigvalsh(features.T @ features / len(features))[0] >= _MIN_RELATIVE_INFORMATION)


def _find_products(user_basis: Floats, task_basis: Floats, pair_matrix: Floats) -> tuple[Bools, Bools]:
    """Return which pair columns have the form A G Bᵀ, and which entries of W they use."""
    is_product = np.zeros(pair_matrix.shape[1], bool)
    mask = np.zeros((user_basis.shape[1] - 1, task_basis.shape[1] - 1), bool)
    if is_product.size and mask.size:
        user_inverse, task_inverse = np.linalg.pinv(user_basis), np.linalg.pinv(task_basis)
        for index, column in enumerate(pair_matrix.T):
            grid = (column - column.mean()).reshape(len(user_basis), -1) / (column.std() or 1)
            shared = user_inverse @ grid @ task_inverse.T
            is_product[index] = np.abs(user_basis @ shared @ task_basis.T - grid).max() < _TOLERANCE
            mask |= is_product[index] & (np.abs(shared[1:, 1:]) > _TOLERANCE)
    return is_product, mask


def _fit_coefficient_map(blocks: tuple[Covariates, ...]) -> Floats | None:
    """Regress the conditioned columns on the formula's own, which span the same space."""
    if all(block.shifted_matrix is None for block in blocks):
        return None
    cell_count, task_count = len(blocks[2].matrix), len(blocks[1].matrix)
    cells = np.random.default_rng(0).choice(cell_count, min(cell_count, _MAX_SAMPLED_CELLS), replace=False)
    samples = [
        block.select_rows(rows)
        for block, rows in zip(blocks, (*divmod(cells, task_count), cells), strict=True)
    ]
    matrix = np.hstack([sample.matrix for sample in samples])
    differences = np.hstack([sample.conditioned_matrix for sample in samples]) - matrix
    scales = np.where(np.ptp(matrix, axis=0) > 0, matrix.std(axis=0), 1)
    solution = np.linalg.lstsq(
        (matrix - matrix.mean(axis=0)) / scales, differences - differences.mean(axis=0)
    )[0]
    return np.asarray(np.eye(len(scales)) + solution / scales[:, None])


def _find_reference_levels(blocks: tuple[Covariates, ...]) -> dict[str, str]:
    names = {part for block in blocks for name in block.names for part in name.split(":")} | {
        name for block in blocks for name in block.names
    }
    reference_levels = {}
    for block in blocks:
        for factor, levels in ({} if block.encoder is None else block.encoder.list_levels()).items():
            absent_levels = [level for level in levels if f"{factor}[T.{level}]" not in names]
            if len(absent_levels) == 1 < len(levels):
                reference_levels[factor] = str(absent_levels[0])
    return reference_levels
