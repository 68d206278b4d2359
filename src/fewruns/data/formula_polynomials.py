"""Detection of the covariates whose origin does not affect the column space of a formula."""

import ast
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product

type Monomial = tuple[str, ...]
"""The sorted factors of a product, with repetition. A factor is a variable or a non-polynomial expression."""

_MAX_DEGREE = 20


def find_shiftable_variables(terms: Iterable[Sequence[str]]) -> set[str]:
    """Return the variables in products or powers that can be shifted without changing the column space.

    Each of `terms` is a list of Python expressions, which is empty for the intercept. Shifting x adds
    multiples of m / x to each monomial m that contains x, so every such quotient must be a term too.
    """
    monomials = {
        tuple(sorted(factor for part in parts for factor in part))
        for term in terms
        for parts in product(*(_list_monomials(ast.parse(factor, mode="eval").body) for factor in term))
    }
    candidates, fixed_variables = set(), set()
    for monomial in monomials:
        for factor in set(monomial):
            if not factor.isidentifier():
                nodes = ast.walk(ast.parse(factor))
                fixed_variables |= {node.id for node in nodes if isinstance(node, ast.Name)}
            elif tuple((Counter(monomial) - Counter([factor])).elements()) not in monomials:
                fixed_variables.add(factor)
            elif len(monomial) > 1:
                candidates.add(factor)
    return candidates - fixed_variables


def _list_monomials(node: ast.expr) -> list[Monomial]:
    """Return the monomial of each column of `node`. Any other expression is a single opaque factor."""
    match node:
        case ast.Call(ast.Name("I"), [argument], []):
            return [_parse_monomial(argument)]
        case ast.Call(ast.Name("poly"), [ast.Name(name), *_]):
            arguments = dict(zip(("x", "degree", "raw"), node.args, strict=False))
            match arguments | {str(keyword.arg): keyword.value for keyword in node.keywords}:
                case {"degree": ast.Constant(int(degree)), "raw": ast.Constant(True)} if (
                    degree <= _MAX_DEGREE
                ):
                    return [(name,) * power for power in range(1, degree + 1)]
    return [_parse_monomial(node)]


def _parse_monomial(node: ast.expr) -> Monomial:
    match node:
        case ast.BinOp(left, ast.Mult(), right):
            return _parse_monomial(left) + _parse_monomial(right)
        case ast.BinOp(ast.Name(name), ast.Pow(), ast.Constant(int(power))) if 0 < power <= _MAX_DEGREE:
            return (name,) * power
    return (ast.unparse(node),)
