"""Conditions on covariates, such as ``age > 60 & chart in ['bar', 'pie']``, in the syntax of `pandas.query`.

The syntax tree is interpreted, so no code runs. Truth values are 1, 0, and NaN for a result that depends on a
missing value. They combine as in SQL: false and unknown is false, and true or unknown is true.
"""

import ast
import operator
import re
from collections.abc import Callable
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fewruns.data.columns import Column, get_column
from fewruns.data.study import Study
from fewruns.errors import InputError
from fewruns.numerics import Floats

_OPERATORS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_TOKEN_PATTERN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`[^`]*`|[&|]""")
_SYNTAX_HINT = (
    "Write comparisons such as \"age > 60 and chart in ['bar', 'pie']\", with text in quotes and a name "
    "that has spaces in backticks."
)


def evaluate_condition(study: Study, condition: str, argument_name: str) -> tuple[list[Floats], list[Column]]:
    """Return the truth values of the operands of the outermost `and`, and the columns that they use.

    The operands are not combined, since one on users and one on tasks would fill an array of all cells.
    """
    interpreter = _Interpreter(study, argument_name)
    try:
        tree = interpreter.parse_condition(condition)
        operands = tree.values if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And) else [tree]
        with np.errstate(all="ignore"):
            return [interpreter.evaluate_truth(operand) for operand in operands], interpreter.columns
    except InputError:
        raise
    except SyntaxError, TypeError, ValueError, OverflowError, RecursionError, MemoryError:
        raise InputError(f'{argument_name}: "{condition:.200}" is not a condition.', _SYNTAX_HINT) from None


def compute_conjunction(left: Floats, right: Floats) -> Floats:
    """Compute `left` and `right`, which is 0 if either is 0, even if the other is unknown."""
    return np.where((left == 0) | (right == 0), 0.0, left * right)


class _Interpreter:
    """Evaluates expressions to arrays that broadcast over the cells. Other syntax raises `ValueError`."""

    def __init__(self, study: Study, argument_name: str) -> None:
        self._study, self._argument_name = study, argument_name
        self._quoted_names: dict[str, str] = {}
        self.columns: list[Column] = []

    def parse_condition(self, condition: str) -> ast.expr:
        """Parse `condition`, in which & and | have the precedence of `and` and `or`."""

        def replace_token(match: re.Match[str]) -> str:
            token = match.group()
            if token.startswith("`"):
                self._quoted_names[identifier := f"__quoted_{match.start()}"] = token[1:-1]
                return f" {identifier} "
            return {"&": " and ", "|": " or "}.get(token, token)

        return ast.parse(f"({_TOKEN_PATTERN.sub(replace_token, condition)}\n)", mode="eval").body

    def evaluate_truth(self, node: ast.expr) -> Floats:
        """Evaluate an expression whose values must be Boolean."""
        truth = self._evaluate_number(node)
        if not ((truth == 0) | (truth == 1) | np.isnan(truth)).all():
            raise ValueError
        return truth

    def _evaluate_number(self, node: ast.expr) -> Floats:
        if isinstance(node, ast.Name) and (truth := self._get_column(node).truth_values) is not None:
            return truth
        values = self._evaluate_node(node)
        return np.asarray(
            np.where(pd.isna(values), np.nan, values) if values.dtype == object else values, float
        )

    def _evaluate_node(self, node: ast.expr) -> NDArray[Any]:
        result: Any
        match node:
            case ast.Name():
                result = self._get_column(node).values
            case ast.Constant(str() | int() | float() as result):
                pass
            case ast.BoolOp(ast.And(), operands):
                result = reduce(compute_conjunction, map(self.evaluate_truth, operands))
            case ast.BoolOp(ast.Or(), operands):
                result = 1 - reduce(compute_conjunction, (1 - self.evaluate_truth(part) for part in operands))
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                result = 1 - self.evaluate_truth(operand)
            case ast.UnaryOp(sign, operand):
                result = self._evaluate_number(operand) * (-1 if isinstance(sign, ast.USub) else 1)
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
                result = _OPERATORS[type(operation)](
                    self._evaluate_number(left), self._evaluate_number(right)
                )
            case ast.Compare(left, operations, others):
                comparisons = map(
                    self._evaluate_comparison, [left, *others[:-1]], operations, others, strict=True
                )
                result = reduce(compute_conjunction, comparisons)
            case ast.Call(ast.Name("abs"), [operand], []):
                result = np.abs(self._evaluate_number(operand))
            case ast.Call(ast.Attribute(operand, method), arguments, []):
                result = self._evaluate_method(operand, method, arguments)
            case _:
                raise ValueError
        return np.asarray(result)

    def _evaluate_method(self, operand: ast.expr, method: str, arguments: list[ast.expr]) -> Any:
        match method, arguments:
            case "isna" | "isnull", []:
                return pd.isna(self._evaluate_node(operand))
            case "notna" | "notnull", []:
                return pd.notna(self._evaluate_node(operand))
            case "fillna", [replacement]:
                default = self._evaluate_node(replacement)
                values = (
                    self._evaluate_number(operand) if default.dtype == bool else self._evaluate_node(operand)
                )
                return np.where(pd.isna(values), default, values)
            case "abs", []:
                return np.abs(self._evaluate_number(operand))
            case "isin", [members]:
                return self._evaluate_membership(operand, members)
            case "between", [lower, upper]:
                return self._evaluate_node(ast.Compare(lower, [ast.LtE(), ast.LtE()], [operand, upper]))
        raise ValueError

    def _evaluate_comparison(self, left: ast.expr, operation: ast.cmpop, right: ast.expr) -> Floats:
        match operation:
            case ast.NotEq() | ast.NotIn():
                positive = ast.Eq() if isinstance(operation, ast.NotEq) else ast.In()
                return 1 - self._evaluate_comparison(left, positive, right)
            case ast.Eq() | ast.In() if _is_literal(left) and not _is_literal(right):
                return self._evaluate_membership(right, left)
            case ast.Eq() | ast.In() if _is_literal(right) or isinstance(operation, ast.In):
                return self._evaluate_membership(left, right)
            case _ if type(operation) not in _OPERATORS:
                raise ValueError
        operands = self._evaluate_node(left), self._evaluate_node(right)
        if any(operand.dtype.kind == "M" for operand in operands):
            operands = operands[0].astype("datetime64[us]"), operands[1].astype("datetime64[us]")
        first, second = np.broadcast_arrays(*operands)
        is_known, truth = pd.notna(operands[0]) & pd.notna(operands[1]), np.full(first.shape, np.nan)
        truth[is_known] = _OPERATORS[type(operation)](first[is_known], second[is_known])
        return truth

    def _evaluate_membership(self, operand: ast.expr, members: ast.expr) -> Floats:
        literal = ast.literal_eval(members) if _is_literal(members) else None
        items = list(literal) if isinstance(literal, list | tuple | set) else [literal]
        if isinstance(operand, ast.Name) and literal is not None:
            column = self._get_column(operand)
            # An absent id or category is a typo, but an absent number is not.
            is_numeric = all(isinstance(item, Real) for item in items) and column.is_numeric
            if column.values.dtype.kind != "M" and (not is_numeric or column.name in ("user", "task")):
                return np.where(column.is_missing, np.nan, column.match_values(items))
        values = self._evaluate_node(operand)
        candidates = (
            self._evaluate_node(members).ravel() if literal is None else np.array(items, dtype=object)
        )
        if values.dtype.kind == "M":
            candidates = candidates.astype(values.dtype)
        is_member = pd.Index(values.ravel()).isin(candidates).reshape(values.shape)
        return np.where(pd.isna(values), np.nan, is_member)

    def _get_column(self, node: ast.Name) -> Column:
        self.columns.append(
            get_column(self._study, self._quoted_names.get(node.id, node.id), self._argument_name)
        )
        return self.columns[-1]


def _is_literal(node: ast.expr) -> bool:
    """Return whether `node` is a constant, a negated constant or a collection."""
    operand = node.operand if isinstance(node, ast.UnaryOp) else node
    return isinstance(operand, ast.Constant | ast.List | ast.Tuple | ast.Set)
