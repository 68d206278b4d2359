"""The text form of an estimand, which is its Python call. The syntax tree is interpreted, so no code runs."""

import ast
import inspect
from collections.abc import Callable

from fewruns.errors import InputError
from fewruns.estimands.declarations import Contrasts, Estimand, Means, Slopes, TopK
from fewruns.validation import find_closest_match, suggest_closest_match, validate_choice

ESTIMAND_TYPES: dict[str, Callable[..., Estimand]] = {
    kind.__name__: kind for kind in (Means, Contrasts, Slopes, TopK)
}

_SYNTAX_HINT = (
    """Write a call such as "Contrasts(chart, against=bar)", and quote text that is not one word."""
)


def parse_estimand(estimand: str | Estimand) -> Estimand:
    """Convert the text form of an estimand, which the command line and problem files use, to its value.

    Parameters
    ----------
    estimand : str or Estimand
        A call of `Means`, `Contrasts`, `Slopes` or `TopK`, in which single words need no quotes.
        An `Estimand` is returned unchanged.

    Returns
    -------
    Estimand

    Examples
    --------
    >>> from fewruns.estimands import parse_estimand
    >>> parse_estimand("Contrasts(chart, against=bar, where='age > 60')")
    Contrasts('chart', against='bar', where='age > 60')
    """
    if isinstance(estimand, Estimand):
        return estimand
    if isinstance(estimand, str):
        try:
            if isinstance(call := ast.parse(estimand.strip(), mode="eval").body, ast.Call):
                return _evaluate_call(call)
        except InputError:
            raise
        except SyntaxError, ValueError, TypeError:
            raise InputError(f"estimand={estimand!r:.200} cannot be parsed.", _SYNTAX_HINT) from None
    raise InputError(f"estimand={estimand!r:.200} must be Means, Contrasts, Slopes or TopK.", _SYNTAX_HINT)


def _evaluate_call(call: ast.Call) -> Estimand:
    name = ast.unparse(call.func)
    if (match := find_closest_match(name, ESTIMAND_TYPES)) and match.casefold() == name.casefold():
        name = match
    kind = ESTIMAND_TYPES[validate_choice(name, "estimand", ESTIMAND_TYPES)]
    signature = inspect.signature(kind)
    arguments = [_evaluate_node(argument) for argument in call.args]
    keywords = {str(keyword.arg): _evaluate_node(keyword.value) for keyword in call.keywords}
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        hints = [
            suggest_closest_match(key, signature.parameters) for key in keywords.keys() - signature.parameters
        ]
        raise InputError(
            f"{name}: {error}.", f"{''.join(hints)} Its parameters are {', '.join(signature.parameters)}."
        ) from None
    return kind(*arguments, **keywords)


def _evaluate_node(node: ast.expr) -> object:
    match node:
        case ast.Call():
            return _evaluate_call(node)
        case ast.Name(name):
            return {"true": True, "false": False}.get(name, name)
        case ast.List(elements):
            return [_evaluate_node(element) for element in elements]
        case ast.Tuple(elements):
            return tuple(_evaluate_node(element) for element in elements)
        case ast.Dict(keys, values):
            return {_evaluate_node(k): _evaluate_node(v) for k, v in zip(keys, values, strict=True) if k}
        case ast.Compare() | ast.BoolOp():
            return ast.unparse(node)
    return ast.literal_eval(node)
