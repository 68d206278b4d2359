"""Draws of the coefficients of the formula's columns, in response units and on the link's scale."""

import numpy as np

from fewruns.effects.terms import SHARED_BLOCKS, TASK_TERMS, USER_TERMS, ModelTerm
from fewruns.numerics import Floats
from fewruns.recommenders.models.mixed.families.transformed import ResponseTransform
from fewruns.recommenders.models.mixed.posterior import MixedPosterior
from fewruns.recommenders.models.mixed.scorer import PosteriorScorer

_MAX_REGRESSION_CELLS, _MAX_REGRESSION_ENTRIES = 10_000, 2_000_000


def compute_coefficient_draws(scorer: PosteriorScorer) -> Floats:
    """Return draws of the regression of the population's expected responses on the formula's columns."""
    coefficients = scorer.typical_slope * _compute_predictor_coefficients(scorer)
    if scorer.record is not None and scorer.column_names and not has_identity_link(scorer):
        coefficients += _regress_remainder(scorer, coefficients)
    return _convert_to_formula_columns(scorer, coefficients)


def compute_link_coefficient_draws(scorer: PosteriorScorer) -> tuple[Floats, list[str]]:
    """Return draws of the coefficients on the link's scale, and their names, for each part of the family."""
    scales = scorer.scale.compute_link_scales(scorer.draws.noise[:, None])
    draws = _convert_to_formula_columns(scorer, scales * _compute_predictor_coefficients(scorer))
    if scorer.occurrence is None:
        return draws, scorer.column_names
    occurrence_draws, names = compute_link_coefficient_draws(scorer.occurrence)
    return np.hstack([draws, occurrence_draws]), [*names, *(f"nonzero: {name}" for name in names)]


def has_identity_link(scorer: PosteriorScorer) -> bool:
    """Return whether the expected response is linear in η."""
    return isinstance(scorer.scale, ResponseTransform) and not scorer.scale.skew_sign


def _convert_to_formula_columns(scorer: PosteriorScorer, coefficients: Floats) -> Floats:
    coefficient_map = None if scorer.record is None else scorer.record.terms.coefficient_map
    return coefficients if coefficient_map is None else coefficients @ coefficient_map.T


def _regress_remainder(scorer: PosteriorScorer, coefficients: Floats) -> Floats:
    """Regress the part of the expected responses that `coefficients` omit, on a subgrid of a large study.

    A coefficient that the subgrid does not determine keeps its value.
    """
    cell_count = min(_MAX_REGRESSION_CELLS, _MAX_REGRESSION_ENTRIES // len(scorer.column_names))
    (user_count, task_count), rng = scorer.shape, np.random.default_rng(0)
    users = rng.permutation(user_count)[: max(int(cell_count**0.5), cell_count // task_count)]
    tasks = rng.permutation(task_count)[: cell_count // len(users)]
    posterior = MixedPosterior(scorer).marginalise_effects(users=True, tasks=True)
    means = posterior.compute_grid(users, tasks).means.reshape(len(coefficients), -1)
    users, tasks = users.repeat(len(tasks)), np.tile(tasks, len(users))
    matrix = np.hstack(
        [
            scorer.users.covariates[users],
            scorer.tasks.covariates[tasks],
            scorer.pair_covariates[users * task_count + tasks],
        ]
    )
    scales = np.where(np.ptp(matrix, axis=0) > 0, matrix.std(axis=0), np.inf)
    matrix -= matrix.mean(axis=0)
    inverse = np.linalg.pinv(matrix / scales, rtol=1e-9) / scales[:, None]
    return np.asarray(means @ inverse.T - coefficients @ (inverse @ matrix).T)


def _compute_predictor_coefficients(scorer: PosteriorScorer) -> Floats:
    """Return draws of the regression of the shared terms A G Bᵀ + C β on the formula's columns."""
    draws = scorer.draws
    coefficients = np.hstack(
        [
            draws.shared[SHARED_BLOCKS[USER_TERMS.covariates]] @ scorer.users.scaling.weights.T,
            draws.shared[SHARED_BLOCKS[TASK_TERMS.covariates]] @ scorer.tasks.scaling.weights.T,
            draws.pairs @ scorer.pair_scaling.weights.T,
        ]
    )
    products = draws.shared[SHARED_BLOCKS[ModelTerm.PRODUCTS]].reshape(len(draws), -1)
    if scorer.record is not None and products.size and scorer.pair_covariates.size:
        coefficients += products @ _regress_products(scorer).T
    return coefficients


def _regress_products(scorer: PosteriorScorer) -> Floats:
    """Return the regression over all cells of each product in W on the formula's columns.

    The products are orthogonal to the user and task columns, so the Frisch-Waugh-Lovell theorem applies.
    """
    pairs = scorer.pair_covariates
    scales = np.where(np.ptp(pairs, axis=0) > 0, pairs.std(axis=0), 1)
    grid = ((pairs - pairs.mean(axis=0)) / scales).reshape(*scorer.shape, -1)
    bases, side_regressions = [], []
    for entities, other_axis in ((scorer.users, 1), (scorer.tasks, 0)):
        bases.append(basis := entities.basis[:, 1:] - entities.basis[:, 1:].mean(axis=0))
        regression = np.linalg.lstsq(basis, grid.mean(axis=other_axis))[0]
        grid -= np.expand_dims(basis @ regression, other_axis)
        side_regressions.append(entities.scaling.weights @ regression)
    residuals = grid.reshape(len(pairs), -1)
    moments = np.einsum("utp,ua,tb->pab", grid, *bases, optimize=True).reshape(len(scales), -1)
    gram = residuals.T @ residuals + 1e-9 * len(pairs) * np.eye(len(scales))
    solution = np.linalg.solve(gram, moments)
    return np.vstack([-np.vstack(side_regressions) @ solution, solution / scales[:, None]])
