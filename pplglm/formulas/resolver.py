"""Resolve the names in a factor's Python code, and give its operators R's boolean semantics."""

import ast
import builtins
import re
from collections.abc import Collection, Mapping
from unicodedata import normalize

import numpy as np
import pandas as pd

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.data.table import create_unknown_name_error
from pplglm.formulas.transforms import TRANSFORMS

type _Operand = pd.Series | Array | float

_R_FUNCTION_REMEDIES = {
    "offset": "Add it as a term by itself, as in y ~ x + offset(log(t)), or pass offset=.",
    **dict.fromkeys(("s", "te"), "Add a smooth as a term by itself, as in y ~ s(log(x))."),
    **dict.fromkeys(("ti", "t2", "lo"), "For a smooth, write s(x) or te(x, z)."),
    "Surv": 'Make the time the response, and pass right_censored= with family="weibull".',
    "factor": "Write C(x).",
    "relevel": "Write C(x, contr.treatment('baseline')).",
    "cut": "Make a column with pd.cut.",
    "cbind": "Make the response a proportion, and pass weights=trials.",
}
_MISSING_VALUE_FUNCTIONS = re.compile(
    r"(is|not)(na|null)|isnan|isfinite|fillna|[bf]fill|interpolate|combine_first|nan_to_num"
    r"|fmax|fmin"
)
"""The names of the functions and methods that test for or impute missing values."""


class NameResolver(ast.NodeTransformer):
    """Resolves each name to a column, an object in the caller's namespace, or a transform."""

    def __init__(
        self, tree: ast.AST, columns: Collection[str], namespace: Mapping[str, object]
    ) -> None:
        self.columns = columns
        self.namespace = namespace
        # Python's parser normalises names: the micro sign becomes a Greek mu.
        self.original_names = {
            normalize("NFKC", name): name for name in columns if not name.isascii()
        }
        self.used_columns: list[str] = []
        self.imputed_columns: set[str] = set()
        """The columns whose missing values the code handles."""
        self.scope: dict[str, object] = {}
        nodes = list(ast.walk(tree))
        self.bound_names = {node.arg for node in nodes if isinstance(node, ast.arg)}
        self.bound_names |= {
            node.id
            for node in nodes
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }

    def visit_Call(self, node: ast.Call) -> ast.AST:
        call = self._resolve_call(node)
        if self._is_missing_value_handler(node):
            call_names = {child.id for child in ast.walk(call) if isinstance(child, ast.Name)}
            self.imputed_columns |= {
                name for k, name in enumerate(self.used_columns) if f"_{k}" in call_names
            }
        return call

    def _is_missing_value_handler(self, node: ast.Call) -> bool:
        name = ast.unparse(node.func)
        arguments = ", ".join(map(ast.unparse, node.args))
        base_name = name.rpartition(".")[2]
        referenced_names = getattr(getattr(self.scope.get(name), "__code__", None), "co_names", ())
        return (
            any(map(_MISSING_VALUE_FUNCTIONS.fullmatch, (base_name, *referenced_names)))
            or (base_name == "replace" and bool(re.match(r"[{\[]?(\w+\.nan|None)\b", arguments)))
            # A reduction across columns, such as np.nansum([a, b], 0).
            or (base_name.startswith("nan") and arguments.startswith(("[", "(")))
        )

    def _resolve_call(self, node: ast.Call) -> ast.AST:
        function = node.func
        if not isinstance(function, ast.Name) or function.id in self.bound_names:
            return self.generic_visit(node)
        name = function.id
        if name == "Q" and node.args and isinstance(node.args[0], ast.Constant):
            return self._register_column(str(node.args[0].value))
        if name not in ("C", "I") and callable(self.namespace.get(name)):
            self.scope[name] = self.namespace[name]
        elif name in _R_FUNCTION_REMEDIES:
            raise DataError(
                f"{name}() is not supported in this part of a formula. {_R_FUNCTION_REMEDIES[name]}"
            )
        elif name not in TRANSFORMS and not hasattr(builtins, name):
            raise create_unknown_name_error("function", name, TRANSFORMS, min_similarity=0.65)
        node.args = [self.visit(argument) for argument in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        dotted_name = ast.unparse(node)
        return (
            self._register_column(dotted_name)
            if dotted_name in self.columns
            else self.generic_visit(node)
        )

    def visit_Name(self, node: ast.Name) -> ast.AST:
        name = self.original_names.get(node.id, node.id)
        if name in self.bound_names:
            return node
        if name not in self.columns and name in self.namespace:
            self.scope[name] = self.namespace[name]
        elif name in self.columns or not (name in TRANSFORMS or hasattr(builtins, name)):
            return self._register_column(name)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Add | ast.Sub):
            node.left = _create_call("_promote_boolean", node.left)
            node.right = _create_call("_promote_boolean", node.right)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.USub):
            node.operand = _create_call("_promote_boolean", node.operand)
        return (
            _create_call("_negate_boolean", node.operand)
            if isinstance(node.op, ast.Invert)
            else node
        )

    def _register_column(self, name: str) -> ast.Name:
        """Record that column ``name`` is used, and return its placeholder."""
        if name not in self.used_columns:
            self.used_columns.append(name)
        return ast.Name(f"_{self.used_columns.index(name)}")


def guard_comparisons(tree: ast.AST) -> None:
    """Make each comparison raise on a missing operand, for which NumPy would return false."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            node.left = _create_call("_check_not_missing", node.left)
            node.comparators = [
                _create_call("_check_not_missing", operand) for operand in node.comparators
            ]


def _create_call(function: str, argument: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function), [argument], [])


def _promote_boolean(value: _Operand) -> _Operand:
    """Convert booleans to integers, because NumPy adds booleans as logical or."""
    return value * 1 if getattr(getattr(value, "dtype", None), "kind", "") == "b" else value


def _check_not_missing(value: _Operand) -> _Operand:
    if np.any(pd.isna(value)):
        raise ValueError("a missing value is compared; fill it in first, or make the term a column")
    return value


def _negate_boolean(value: _Operand) -> _Operand:
    """Implement ``~`` as logical not: on the integers 0 and 1, Python's gives -1 and -2."""
    if not np.isin(value, (0, 1)).all():
        raise ValueError("~ takes true and false, or 0 and 1")
    return value == 0


OPERATORS = {
    "_promote_boolean": _promote_boolean,
    "_negate_boolean": _negate_boolean,
    "_check_not_missing": _check_not_missing,
}
