"""The built-in models by their names on the command line and in problem files."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from fewruns.errors import InputError
from fewruns.recommenders.base import Recommender
from fewruns.recommenders.models.baselines import MostPopular, SlopeOne, UserCF
from fewruns.recommenders.models.ease import EASE
from fewruns.recommenders.models.ordrec.model import OrdRec
from fewruns.recommenders.models.svdpp.model import FactorModel, SVDpp
from fewruns.recommenders.models.svdpp.schemes import NeighbourSample, RandomSample, Weighted
from fewruns.validation import suggest_closest_match

MODELS: dict[str, Callable[[], Recommender[Any]]] = {
    "weighted": lambda: SVDpp(missing=Weighted()),
    "random-sample": lambda: SVDpp(missing=RandomSample()),
    "neighbour-sample": lambda: SVDpp(missing=NeighbourSample()),
    "svdpp": SVDpp,
    "ordrec": OrdRec,
    "ease": EASE,
    "popular": MostPopular,
    "user-cf": UserCF,
    "slope-one": SlopeOne,
}


def create_model(name: str, /, seed: int = 0, **settings: object) -> Recommender[Any]:
    """Return the model `name` with the given model or scheme settings. SVD++ and OrdRec use `seed`."""
    model = MODELS[name]()
    if isinstance(model, FactorModel):
        settings["seed"] = seed
    return replace_settings(model, **settings)


def replace_settings(model: Any, /, **settings: object) -> Recommender[Any]:
    """Return an unfitted copy of `model` with the given model or scheme settings replaced."""
    scheme: Any = getattr(model, "missing", None)
    model_fields = [field.name for field in fields(model)]
    scheme_fields = [field.name for field in fields(scheme)] if scheme else []
    valid_names = model_fields + scheme_fields
    for name in settings:
        if name not in valid_names:
            raise InputError(
                f'{model.label} has no setting "{name}".',
                f"{suggest_closest_match(name, valid_names)} It has {', '.join(valid_names) or 'none'}.",
            )
    if scheme:
        scheme_settings = {name: value for name, value in settings.items() if name in scheme_fields}
        model = replace(model, missing=replace(scheme, **scheme_settings))
    model_settings = {name: value for name, value in settings.items() if name in model_fields}
    new_model: Recommender[Any] = replace(model, **model_settings)
    return new_model
