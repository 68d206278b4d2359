"""An estimand as a criterion: the mean posterior variance of its rows under the mixed model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import scipy.sparse as sp

from fewruns.allocation.criteria import (
    MAX_DENSE_CELLS,
    MAX_DENSE_RANK,
    Criterion,
    Prediction,
    parse_criterion,
    validate_prior,
    validate_weights,
)
from fewruns.allocation.fitted_model import (
    FittedModel,
    compute_contender_weights,
    linearise_model,
    linearise_prior,
    validate_model,
)
from fewruns.allocation.objectives.base import Objective
from fewruns.allocation.objectives.cones import factorise_psd
from fewruns.allocation.objectives.functional_dense import build_dense_objective
from fewruns.allocation.objectives.functional_model import FunctionalModel
from fewruns.allocation.objectives.functional_variance import FunctionalVariance
from fewruns.allocation.objectives.mixed_features import MixedModelFeatures
from fewruns.data.study import Study
from fewruns.effects.posterior import Linearisation
from fewruns.effects.prior import Prior
from fewruns.errors import InputError
from fewruns.estimands import Estimand, TopK, parse_estimand
from fewruns.estimands.functionals import Functionals, SparseMatrix
from fewruns.estimands.resolution import resolve_estimand
from fewruns.numerics import Floats

# `MixedModel` estimates with weak priors on the formula's terms, so a plan must not count on shrinkage.
_WEAK_VARIANCE = 100.0
_MIN_FISHER_WEIGHT = 1e-9
_MAX_FACTORISED_COMPONENTS = 2000
MAX_COVARIANCE_ENTRIES = 20_000_000
_SKETCH_SIZE = 32


@dataclass(frozen=True, eq=False)
class EstimandVariance(Criterion):
    """The posterior variance of an estimand's rows, averaged, in squared response units.

    ``Allocation(study, runs, estimand)`` uses this criterion with its defaults. For `TopK`, the rows are the
    differences between two contenders, which are all the groups unless there is a `model`.

    Parameters
    ----------
    estimand : Means, Contrasts, Slopes, TopK, str or Functionals
        What the study is to estimate. `Functionals` are already resolved against the study.
    prior : Prior, optional
        The variances of the model's terms. The coefficients of the user and task covariates have weak priors
        instead, as in the fit.
    model : MixedModel or Linearisation, optional
        A fit whose variances, latent factors and Fisher weights replace `prior`.
    weights : sequence of float, optional
        The weight of each row of the table of estimates; equal by default. For `TopK`, the weight of each
        group as a contender, in the order of `Means`.

    Examples
    --------
    >>> import fewruns as fr
    >>> from fewruns.estimands import Contrasts
    >>> study = fr.Study("models/chart-study/users.csv", "models/chart-study/tasks.csv")
    >>> criterion = fr.criteria.EstimandVariance(Contrasts("chart"), fr.Prior(user_slopes=0.1))
    >>> fr.Allocation(study, runs=120, criterion=criterion).solve("exchange").gain > 0
    True
    """

    estimand: Estimand | Functionals | str
    prior: Prior = field(default_factory=Prior)
    model: FittedModel | Linearisation | None = field(default=None, kw_only=True)
    weights: Sequence[float] | Floats | None = field(default=None, kw_only=True)

    @property
    def name(self) -> str:
        """The name in a plan's summary."""
        estimand = self.estimand
        return str(estimand.estimand if isinstance(estimand, Functionals) else parse_estimand(estimand))

    def bind(self, study: Study) -> Objective:
        """Return the mean variance, in dense form for a small study; see `Criterion.bind`."""
        estimand = self.estimand
        functionals = estimand if isinstance(estimand, Functionals) else resolve_estimand(estimand, study)
        model = self.build_functional_model(study, functionals)
        loadings, is_sketched = self._build_loadings(study, functionals, model.features.dimension)
        is_used = loadings.any(axis=1)
        model = replace(model, weights=model.weights[:, is_used], loadings=loadings[is_used])
        objective = FunctionalVariance(model, is_sketched)
        rank = model.features.dimension + model.includes_noise * loadings.shape[1]
        if rank <= MAX_DENSE_RANK and study.cell_count <= MAX_DENSE_CELLS:
            return build_dense_objective(objective)
        return objective

    def build_functional_model(self, study: Study, functionals: Functionals) -> FunctionalModel:
        """Return the linearised model of the components of `functionals`, with no loadings yet."""
        if self.model is None:
            fit = linearise_prior(validate_prior(self.prior, "EstimandVariance"), study)
        elif isinstance(self.model, Linearisation):
            fit = self.model
        else:
            validate_model(self.model)
            fit = linearise_model(self.model, study)
        prior = replace(fit.prior, user_covariates=_WEAK_VARIANCE, task_covariates=_WEAK_VARIANCE)
        features = MixedModelFeatures.from_study(study, prior).append_factors(
            fit.user_factors * np.sqrt(fit.task_factor_variances),
            fit.task_factors * np.sqrt(fit.user_factor_variances),
        )
        return FunctionalModel(
            features,
            fit.weights.ravel().clip(min=_MIN_FISHER_WEIGHT),
            sp.csr_array((functionals.weights @ sp.diags_array(fit.derivatives.ravel())).T),
            np.zeros((functionals.weights.shape[0], 0)),
            functionals.users_are_sampled,
            functionals.tasks_are_sampled,
        )

    def _build_loadings(self, study: Study, functionals: Functionals, dimension: int) -> tuple[Floats, bool]:
        """Return a matrix L with few columns, such that the criterion is tr(Lᵀ Cov(components) L)."""
        weights = self._resolve_row_weights(study, functionals)
        rows: SparseMatrix = sp.csr_array(sp.diags_array(np.sqrt(weights)) @ functionals.combination)[
            weights > 0
        ]
        row_count, component_count = rows.shape
        if component_count < row_count and component_count <= _MAX_FACTORISED_COMPONENTS:
            rows = sp.csr_array(factorise_psd((rows.T @ rows).toarray()).T)
        row_count = rows.shape[0]
        is_sketched = (
            row_count > _SKETCH_SIZE and row_count * max(dimension, component_count) > MAX_COVARIANCE_ENTRIES
        )
        if is_sketched:
            signs = np.random.default_rng(0).choice([-1.0, 1.0], (row_count, _SKETCH_SIZE))
            loadings = rows.T @ signs / np.sqrt(_SKETCH_SIZE)
        else:
            loadings = rows.T.toarray()
        if isinstance(functionals.estimand, TopK):
            # The mean squared difference between two contenders is twice the variance about their mean.
            loadings -= np.outer(weights, loadings.sum(axis=0))
            loadings *= np.sqrt(2 / (1 - weights @ weights))
        return np.ascontiguousarray(loadings), is_sketched

    def _resolve_row_weights(self, study: Study, functionals: Functionals) -> Floats:
        """Return a weight for each row of `functionals`. They sum to 1."""
        weights = np.ones(len(functionals))
        if self.weights is not None:
            if np.shape(self.weights) != weights.shape:
                raise InputError(
                    f"weights has shape {np.shape(self.weights)}, but {self.name} has {len(weights):,} rows.",
                    "Pass one weight for each row.",
                )
            weights = validate_weights(np.array(self.weights, dtype=float))
            if isinstance(functionals.estimand, TopK) and np.count_nonzero(weights) < 2:
                raise InputError(f"weights leaves {self.name} one contender.", "Make two weights positive.")
        elif isinstance(functionals.estimand, TopK) and not isinstance(self.model, Linearisation | None):
            weights = compute_contender_weights(self.model, study, functionals)
        return weights / float(weights.sum())


def resolve_criterion(criterion: str | Criterion | Estimand, model: FittedModel | None) -> Criterion:
    """Return the criterion for a name, an estimand or its text form, under the posterior of any `model`."""
    if isinstance(criterion, Estimand) or (isinstance(criterion, str) and "(" in criterion):
        criterion = EstimandVariance(parse_estimand(criterion))
    criterion = parse_criterion(criterion)
    if model is None:
        return criterion
    validate_model(model)
    if isinstance(criterion, EstimandVariance):
        return replace(criterion, model=model)
    if isinstance(criterion, Prediction):
        return Prediction(model.prior)
    raise InputError(
        f"criterion={criterion.name!r} does not depend on a fitted model, so model has no effect.",
        'Use an estimand or "prediction" as the criterion, or omit model.',
    )
