"""The allowlist for a saved term's code. It gives no access to files, modules or processes."""

import ast
from collections.abc import Collection

import numpy as np

from pplglm.formulas.transforms import TRANSFORMS

_ALLOWED_NODE_TYPES = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.Subscript, ast.Slice),
    *(ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict),
    *(ast.operator, ast.unaryop, ast.cmpop, ast.Load),
)

_ALLOWED_FUNCTIONS = frozenset(
    "I C hashed center scale standardize poly bs ns cr cs cc Treatment Sum Helmert Diff Poly "
    "log log2 log10 log1p exp exp2 exp10 expm1 sqrt sin cos tan asin acos atan sinh cosh tanh "
    "floor ceil ceiling trunc sign ifelse pmin pmax plogis qlogis pnorm qnorm "
    "abs round pow float int bool str".split()
)

_ALLOWED_NUMPY_NAMES = frozenset(
    "abs absolute fabs sign sqrt cbrt square power float_power reciprocal exp exp2 expm1 "
    "log log2 log10 log1p logaddexp sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh "
    "arcsinh arccosh arctanh hypot sinc deg2rad rad2deg radians degrees floor ceil trunc rint "
    "round around add subtract multiply divide floor_divide mod remainder fmod negative heaviside "
    "maximum minimum fmax fmin clip where select isin digitize interp equal not_equal "
    "less less_equal greater greater_equal logical_and logical_or logical_xor logical_not "
    "isnan isfinite isinf nan_to_num nanmean nansum nanmin nanmax column_stack array asarray "
    "float32 float64 int32 int64 pi e nan inf".split()
)

_ALLOWED_CONTRASTS = frozenset("treatment SAS sum helmert diff poly custom".split())

_ALLOWED_ATTRIBUTES = frozenset(
    "fillna isna notna isnull notnull isin between clip abs round astype where mask map replace "
    "combine_first eq ne lt le gt ge pow values to_numpy cat codes "
    "dt year quarter month day hour minute dayofweek weekday dayofyear days "
    "total_seconds day_name month_name "
    "str lower upper strip len startswith endswith contains".split()
)


def find_forbidden_code(tree: ast.AST, local_names: Collection[str]) -> str | None:
    """Return the source of the first node in ``tree`` that is outside the allowlist, if any.

    ``local_names`` are the term's constants and user-defined functions, which are also allowed.
    """
    children: list[ast.AST] = []
    match tree:
        case ast.Attribute(ast.Name("np" | "contr" as module), name):
            is_allowed = name in (_ALLOWED_NUMPY_NAMES if module == "np" else _ALLOWED_CONTRASTS)
        case ast.Attribute(value, name):
            is_allowed = name in _ALLOWED_ATTRIBUTES
            children = [value]
        case ast.Call(ast.Name("Q"), [ast.Constant(str())], []):
            is_allowed = True
        case ast.Name(name):
            is_allowed = name in _ALLOWED_FUNCTIONS or name in local_names
        case ast.keyword(name, value):
            is_allowed = name not in (None, "out", "inplace") and not str(name).startswith("_")
            children = [value]
        case _:
            is_allowed = isinstance(tree, _ALLOWED_NODE_TYPES)
            children = list(ast.iter_child_nodes(tree))
    if not is_allowed:
        return ast.unparse(tree)
    return next(filter(None, (find_forbidden_code(child, local_names) for child in children)), None)


def find_builtin_name(function: object) -> str | None:
    """Return the name by which saved code may call ``function``, if it is in the allowlist."""
    if (name := getattr(function, "__name__", "")) in _ALLOWED_NUMPY_NAMES and function is getattr(
        np, name
    ):
        return f"np.{name}"
    return next(
        (name for name in sorted(_ALLOWED_FUNCTIONS) if TRANSFORMS.get(name) is function), None
    )
