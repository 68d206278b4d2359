"""What the planner reads from a fitted `MixedModel`, matched by id to the study that is being planned."""

import math
from dataclasses import replace
from typing import Protocol

import numpy as np
import pandas as pd
import scipy.sparse as sp

from fewruns.data.ids import find_indices
from fewruns.data.study import Study
from fewruns.effects.posterior import Linearisation, Posterior
from fewruns.effects.prior import Prior
from fewruns.errors import InputError
from fewruns.estimands import TopK
from fewruns.estimands.functionals import Functionals
from fewruns.estimands.sampling import sample_components
from fewruns.numerics import Bools, Floats, Ints

_MIN_CONTENDER_SHARE = 0.1


class _Ids(Protocol):
    @property
    def users(self) -> pd.Index: ...

    @property
    def items(self) -> pd.Index: ...


class _Fit(Protocol):
    @property
    def id_index(self) -> _Ids: ...


class FittedModel(Protocol):
    """The part of `MixedModel` that `Allocation` uses."""

    @property
    def posterior(self) -> Posterior:
        """The posterior of the cells, by index."""

    @property
    def prior(self) -> Prior:
        """The fitted variances."""

    @property
    def fit_result(self) -> _Fit:
        """The ids that the indices refer to."""


def validate_model(model: object) -> None:
    """Raise `InputError` unless `model` is a fitted mixed model."""
    if not hasattr(model, "posterior"):
        raise InputError(
            f"model must be a fitted MixedModel, not {type(model).__name__}.",
            "Pass fewruns.MixedModel().fit(responses, study).",
        )


def find_fitted_indices(model: FittedModel, study: Study) -> tuple[Ints, Ints]:
    """Return the model's index of each user and each task of `study`, or −1."""
    ids = model.fit_result.id_index
    return find_indices(study.users, ids.users), find_indices(study.tasks, ids.items)


def find_observed_cells(model: FittedModel, study: Study) -> Bools:
    """Return the (users, tasks) mask of the cells of `study` that the model has a response for."""
    posterior = model.posterior
    # The extra row and column serve the index −1.
    is_observed = np.zeros(np.add(posterior.shape, 1), dtype=bool)
    is_observed[posterior.observed.users, posterior.observed.tasks] = True
    return is_observed[np.ix_(*find_fitted_indices(model, study))]


def linearise_model(model: FittedModel, study: Study) -> Linearisation:
    """Return the linearisation for `study`. A user or task that the model lacks is the average one."""
    fitted, (users, tasks) = model.posterior.linearise(), find_fitted_indices(model, study)

    def select_cells(values: Floats) -> Floats:
        return _select_rows(_select_rows(values.T, tasks).T, users)

    return replace(
        fitted,
        user_factors=_select_rows(fitted.user_factors, users),
        task_factors=_select_rows(fitted.task_factors, tasks),
        weights=select_cells(fitted.weights),
        derivatives=select_cells(fitted.derivatives),
        response_variances=select_cells(fitted.response_variances),
    )


def linearise_prior(prior: Prior, study: Study) -> Linearisation:
    """Return the Gaussian model with the variances of `prior`, which is its own linearisation."""
    if not prior.noise:
        raise InputError("Prior(noise=0) gives every plan a variance of 0.", "Set a positive noise variance.")
    return Linearisation(
        prior=replace(prior, noise=1.0),
        user_factors=np.zeros((len(study.users), 0)),
        task_factors=np.zeros((len(study.tasks), 0)),
        user_factor_variances=np.zeros(0),
        task_factor_variances=np.zeros(0),
        weights=np.ones(study.shape),
        derivatives=np.full(study.shape, prior.noise**0.5),
        response_variances=np.full(study.shape, prior.noise),
    )


def compute_contender_weights(model: FittedModel, study: Study, functionals: Functionals) -> Floats:
    """Return, for each group of a `TopK`, the posterior probability that it ranks k or k + 1.

    Those two groups decide the selection. Every group keeps a small weight, in case the model is wrong, and
    all have the same weight if the model lacks one of their users or tasks.
    """
    estimand, posterior, group_count = functionals.estimand, model.posterior, len(functionals)
    assert isinstance(estimand, TopK)
    users, tasks = find_fitted_indices(model, study)
    weights = functionals.weights.tocoo()
    cell_users, cell_tasks = users[weights.col // len(tasks)], tasks[weights.col % len(tasks)]
    if min(cell_users.min(), cell_tasks.min()) < 0:
        return np.ones(group_count)
    fitted_weights = sp.csr_array(
        (weights.data, (weights.row, cell_users * posterior.shape[1] + cell_tasks)),
        shape=(weights.shape[0], math.prod(posterior.shape)),
    )
    draws = sample_components(
        replace(functionals, weights=fitted_weights, shape=posterior.shape), posterior
    ).values
    # Ties are common among scores of 0/1 responses, and are broken at random.
    tie_breakers = np.random.default_rng(0).random(draws.shape)
    ranking = np.lexsort([tie_breakers, draws if estimand.lowest else -draws])
    counts = np.bincount(ranking[:, estimand.k - 1 : estimand.k + 1].ravel(), minlength=group_count)
    return counts / len(draws) + _MIN_CONTENDER_SHARE / group_count


def _select_rows(matrix: Floats, indices: Ints) -> Floats:
    """Return matrix[indices], with the mean row for the index −1."""
    return np.vstack([matrix, matrix.mean(axis=0)])[indices]
