"""Restriction of formulas to arithmetic on columns, so that they can neither run other code nor hang."""

import ast
import math

from formulaic.parser.types import ASTNode, Token

from fewruns.data.formula_names import FUNCTION_NAMES, UFUNC_NAMES, decode_names
from fewruns.errors import InputError

MAX_EXPANDED_TERMS = 2_500
_MAX_POWER_PRODUCTS = 50_000
_MAX_SIZE_ARGUMENT = 100
_CONTRAST_NAMES = tuple(f"contr.{name}" for name in ("treatment", "sum", "helmert", "diff", "poly"))
_ALLOWED_FUNCTIONS = {*FUNCTION_NAMES, *(f"np.{name}" for name in UFUNC_NAMES), *_CONTRAST_NAMES}
_EXPRESSION_NODES = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.List, ast.Tuple, ast.keyword, ast.Constant)
_OPERATOR_NODES = (ast.operator, ast.unaryop, ast.cmpop, ast.Load)


def validate_expansion(node: ASTNode | Token | None, formula: str, wildcard_count: int) -> int:
    """Return an upper bound on the number of terms in `node`, without expanding its products.

    Raise `InputError` if there are too many, or if a power has no effect.
    """
    if not isinstance(node, ASTNode):
        return 1
    counts = [validate_expansion(child, formula, wildcard_count) for child in node.args]
    product_count = 0
    match node.operator.symbol, node.args:
        case ".", _:
            return wildcard_count
        case "*", _:
            term_count = math.prod(count + 1 for count in counts) - 1
        case ":", _:
            term_count = math.prod(counts)
        case "**", [Token() as base, exponent]:
            power = decode_names(f"{base}**{exponent}", quote=True)
            raise InputError(
                f'formula="{formula}" has {power}, which is the interaction of a term with itself.',
                f"For an arithmetic power, write I({power}).",
            )
        case "**", [_, exponent]:
            if not (str(exponent).isdecimal() and 0 < int(str(exponent)) <= _MAX_SIZE_ARGUMENT):
                raise InputError(
                    f'formula="{formula}" has an interaction order that is not an integer from 1 to '
                    f"{_MAX_SIZE_ARGUMENT}.",
                    "Write (a + b + c)**2 for all pairwise interactions, or I(a**2) for an arithmetic power.",
                )
            order = int(str(exponent))
            term_count = sum(math.comb(counts[0], size) for size in range(1, order + 1))
            # formulaic enumerates the products with repetition.
            product_count = counts[0] ** order
        case _:
            return sum(counts)
    if term_count > MAX_EXPANDED_TERMS:
        size = f"terms, {term_count:,}; the limit is {MAX_EXPANDED_TERMS:,}"
    elif product_count > _MAX_POWER_PRODUCTS:
        size = f"products, {counts[0]:,}**{node.args[1]}; the limit is {_MAX_POWER_PRODUCTS:,}"
    else:
        return term_count
    raise InputError(
        f'formula="{formula}" expands to too many {size}.',
        "Reduce the order of the interactions, or list the terms that are needed.",
    )


def validate_expression(node: ast.AST, expression: str) -> set[str]:
    """Return the variable names in `node`, which may contain only arithmetic and allowed functions."""
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, ast.Attribute) and ast.unparse(node) in _ALLOWED_FUNCTIONS:
        return set()
    is_allowed_call = isinstance(node, ast.Call) and ast.unparse(node.func) in _ALLOWED_FUNCTIONS
    if not is_allowed_call and not isinstance(node, _EXPRESSION_NODES + _OPERATOR_NODES):
        raise InputError(
            f'The formula term "{expression}" is not allowed.',
            f"Use only columns, numbers, arithmetic and the functions {', '.join(sorted(FUNCTION_NAMES))}.",
        )
    children = [*node.args, *node.keywords] if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    names = {name for child in children for name in validate_expression(child, expression)}
    if _is_too_expensive(node, names):
        raise InputError(
            f'The formula term "{expression}" requires too large a computation.',
            f"Use literal exponents, degrees and df of at most {_MAX_SIZE_ARGUMENT}.",
        )
    return names


def list_size_arguments(call: ast.Call) -> list[ast.expr]:
    """Return the arguments of ``poly``, ``bs`` or ``cr`` that can set its number of columns."""
    return [*call.args[1:], *(keyword.value for keyword in call.keywords if keyword.arg in ("df", "degree"))]


def _is_too_expensive(node: ast.AST, variable_names: set[str]) -> bool:
    """Return whether `node` could exhaust memory, like ``9**9**9``, ``[0] * 10000`` or ``poly(x, 9999)``."""
    if isinstance(node, ast.BinOp) and not variable_names:
        left, right = _get_literal_magnitude(node.left), _get_literal_magnitude(node.right)
        if left is None or right is None:
            return True
        return isinstance(node.op, ast.Pow | ast.LShift) and right > _MAX_SIZE_ARGUMENT
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("poly", "bs", "cr"):
        return any(
            not isinstance(size, ast.Constant) or (_get_literal_magnitude(size) or 0) > _MAX_SIZE_ARGUMENT
            for size in list_size_arguments(node)
        )
    return False


def _get_literal_magnitude(node: ast.AST) -> float | None:
    """Return the value of a numeric literal without its unary operators, or None for any other node."""
    if isinstance(node, ast.UnaryOp):
        return _get_literal_magnitude(node.operand)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, int | float) else None
