"""An ensemble that averages the output of several models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fewruns.data.study import Study
from fewruns.errors import InputError
from fewruns.numerics import Floats, Ints
from fewruns.recommenders.base import Recommender
from fewruns.recommenders.observations import Observations
from fewruns.recommenders.ranking import CellMask
from fewruns.recommenders.scoring import Scorer, Scores
from fewruns.recommenders.serialization import serializable
from fewruns.validation import validate_number


def standardise_scores(scores: Scores) -> Scores:
    """Shift and scale each row in place to mean 0 and variance 1, and return `scores`."""
    scores -= scores.mean(axis=1, keepdims=True)
    standard_deviations = np.sqrt(np.einsum("ij,ij->i", scores, scores) / scores.shape[1])
    scores /= np.where(standard_deviations > 0, standard_deviations, 1)[:, None]
    return scores


@serializable("blend.scorer")
@dataclass(frozen=True)
class BlendScorer(Scorer):
    """The mean of `scorers`, with `weights` that sum to 1, optionally standardised within each user."""

    scorers: list[Scorer]
    weights: Floats
    standardise: bool

    @property
    def is_ranking_only(self) -> bool:
        return self.standardise

    @property
    def supports_updates(self) -> bool:
        return all(scorer.supports_updates for scorer in self.scorers)

    def rows(self, users: Ints) -> Scores:
        raw_scores = (scorer.rows(users) for scorer in self.scorers)
        model_scores = map(standardise_scores, raw_scores) if self.standardise else raw_scores
        return np.asarray(
            sum(float(weight) * scores for weight, scores in zip(self.weights, model_scores, strict=True))
        )

    def predict_cells(self, users: Ints, items: Ints) -> Floats:
        if self.standardise:
            return super().predict_cells(users, items)
        predictions = [scorer.predict_cells(users, items) for scorer in self.scorers]
        return np.average(predictions, axis=0, weights=self.weights)

    def extend(self, study: Study) -> BlendScorer:
        return replace(self, scorers=[scorer.extend(study) for scorer in self.scorers])

    def update(self, observed: Observations, seen: CellMask) -> BlendScorer:
        return replace(self, scorers=[scorer.update(observed, seen) for scorer in self.scorers])


@serializable("blend")
@dataclass(repr=False, eq=False)
class Blend(Recommender[BlendScorer]):
    """The weighted mean of several models' predictions.

    Parameters
    ----------
    models : sequence of Recommender
        The models. Each is fitted to the same responses.
    weights : sequence of float
        One non-negative weight for each model. They are normalised to sum to 1.
    ranking : bool, default False
        Standardise each model's scores within each user before averaging, so that the output is a
        ranking score. This is always done if any model is ranking-only.

    Examples
    --------
    >>> import fewruns as fr
    >>> ratings = fr.generate_ratings(users=30, items=20, count=200)
    >>> model = fr.Blend([fr.EASE(), fr.MostPopular()], weights=[3, 1]).fit(ratings)
    >>> model.recommend(2, users=[0])["rank"].tolist()
    [1, 2]
    """

    models: Sequence[Recommender[Any]]
    weights: Sequence[float]
    ranking: bool = False

    def __post_init__(self) -> None:
        self.models = list(self.models)
        self.weights = [validate_number(weight, "weight", 0) for weight in self.weights]
        self.ignores_pair_covariates = all(
            model.ignores_covariates or model.ignores_pair_covariates for model in self.models
        )
        self.ignores_covariates = all(model.ignores_covariates for model in self.models)
        self.reads_events = any(model.reads_events for model in self.models)
        if len(self.models) != len(self.weights) or not sum(self.weights) > 0:
            raise InputError(
                f"weights={self.weights} is invalid for {len(self.models)} models.",
                "Pass one weight for each model, of which at least one is positive.",
            )

    @property
    def label(self) -> str:
        """The number of models, as in "Blend of 2 models"."""
        return f"Blend of {len(self.models)} models"

    def learn(self, observed: Observations, study: Study | None = None) -> BlendScorer:
        scorers = [model.learn(observed, study) for model in self.models]
        standardise = self.ranking or any(scorer.is_ranking_only for scorer in scorers)
        return BlendScorer(scorers, np.divide(self.weights, sum(self.weights)), standardise)
