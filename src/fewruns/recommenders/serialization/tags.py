"""Stable tags for the dataclasses in a saved model, so that classes can be renamed or moved."""

from collections.abc import Callable
from dataclasses import is_dataclass
from importlib import import_module
from inspect import isabstract

# Importing these registers every built-in tag. They import this module, so `find_type` imports them lazily.
_BUILT_IN_MODULES = (
    "fewruns.recommenders.registry",
    "fewruns.recommenders.models.blend",
    "fewruns.recommenders.models.mixed",
    "fewruns.recommenders.models.mixed.families.selection",
    "fewruns.recommenders.models.prime",
)
_TYPES_BY_TAG: dict[str, type] = {}
_TAGS_BY_TYPE: dict[type, str] = {}


def register_type(cls: type, tag: str | None = None) -> None:
    """Register `cls`, but not its subclasses, under `tag`, which defaults to its qualified name.

    A class has one tag. A class that is redefined, as in a notebook, replaces its previous definition.
    """
    if cls in _TAGS_BY_TYPE:
        _TYPES_BY_TAG.pop(_TAGS_BY_TYPE[cls], None)
    tag = tag or f"{cls.__module__}.{cls.__qualname__}"
    _TYPES_BY_TAG[tag], _TAGS_BY_TYPE[cls] = cls, tag


def serializable[Class: type](tag: str) -> Callable[[Class], Class]:
    """Return a class decorator that saves a dataclass under a stable tag.

    Subclasses of `Recommender` and `Scorer` need it only to be renamed or moved after saving: without it,
    their tag is their qualified name.

    Parameters
    ----------
    tag : str
        The class's name in saved files, such as "my_package.item_means". The tag and the field names are
        part of the file format.

    Returns
    -------
    callable
        The decorator, which returns its class unchanged.
    """

    def decorate_class(cls: Class) -> Class:
        register_type(cls, tag)
        return cls

    return decorate_class


def find_tag(cls: type) -> str | None:
    """Return the tag of a registered, concrete dataclass, or None."""
    return _TAGS_BY_TYPE.get(cls) if is_dataclass(cls) and not isabstract(cls) else None


def find_type(tag: str) -> type | None:
    """Return the concrete dataclass registered under `tag`, or None. The tag is never imported."""
    if tag not in _TYPES_BY_TAG:
        for module in _BUILT_IN_MODULES:
            import_module(module)
    # Scorers and models are registered before @dataclass runs, so their kind can only be checked here.
    cls = _TYPES_BY_TAG.get(tag)
    return cls if cls is not None and find_tag(cls) == tag else None
