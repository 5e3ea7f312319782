"""Serialize one factor of a formula, as code with quoted columns and named constants."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count

import numpy as np
import pandas as pd

from pplglm.core.errors import DataError
from pplglm.data.columns import Labels, read_column
from pplglm.formulas.expressions import Expression, Numeric, parse_columns
from pplglm.serialization.language import find_builtin_name, find_forbidden_code
from pplglm.serialization.values import (
    Json,
    SerializationError,
    read_numbers,
    read_value,
    write_numbers,
    write_value,
)

_RESERVED_NAMES = "np", "contr", "Q"
_MAX_TEST_VECTOR_LEVELS = 30
"""A column with more levels may hold personal names, which a test vector must not disclose."""


def write_expression(
    expression: Expression, series: dict[str, pd.Series] | None, row_count: int
) -> Json:
    """Serialize ``expression``, which was fitted on ``row_count`` rows.

    ``series`` holds values of its columns, from which a test vector is generated.
    """
    serialized: Json = {"name": expression.name, "columns": list(expression.columns)}
    if expression.code is None:
        return serialized
    writer = _CodeWriter(expression, row_count)
    tree = writer.visit(ast.parse(expression.code, mode="eval"))
    if forbidden_code := find_forbidden_code(tree, {*writer.constants, *writer.functions}):
        raise SerializationError(
            f"The term {expression.name!r} cannot be saved, since loading it would run "
            f"{forbidden_code!r}. Move that into a user-defined function, or make it a column, "
            "and fit again."
        )
    states = [write_value(expression.state[call_index]) for call_index in sorted(expression.state)]
    test_vector = None
    if series and (writer.functions or expression.state):
        test_vector = _create_test_vector(expression, series)
    return serialized | {
        "code": ast.unparse(tree),
        "constants": writer.constants,
        "functions": sorted(writer.functions),
        "learnt": states,
        "fills": sorted(expression.imputed_columns),
        "keeps_integers": expression.keeps_dtypes,
        "trial": test_vector,
    }


def read_expression(serialized: Json, functions: Mapping[str, object]) -> Expression:
    """Deserialize an expression, checking its code against the allowlist and its test vector."""
    name = serialized["name"]
    columns = tuple(serialized["columns"])
    if "code" not in serialized:
        return Expression(name, columns)
    namespace = {key: read_value(value) for key, value in serialized["constants"].items()}
    namespace |= {key: functions[key] for key in serialized["functions"]}
    tree = ast.parse(serialized["code"], mode="eval")
    forbidden_code = find_forbidden_code(tree, namespace)
    reserved_names = (key for key in namespace if key.startswith("_") or key in _RESERVED_NAMES)
    if forbidden_code := forbidden_code or next(reserved_names, None):
        raise DataError(
            f"The file's term {name!r} contains code that is not allowed in a saved fit: "
            f"{forbidden_code!r}. Do not trust it."
        )
    expression = replace(
        Expression.from_tree(name, tree, (), namespace),
        keeps_dtypes=serialized["keeps_integers"],
        imputed_columns=frozenset(serialized["fills"]),
        state=dict(enumerate(map(read_value, serialized["learnt"]), 1)),
    )
    if test_vector := serialized["trial"]:
        actual = _evaluate_test_inputs(expression, test_vector["given"])
        if not _is_matching_output(actual, test_vector["gave"]):
            raise DataError(
                f"The term {name!r} does not give the values that it gave when it was saved. Pass "
                "the functions that the fit used."
            )
    return expression


def _create_test_vector(expression: Expression, series: dict[str, pd.Series]) -> Json:
    """Evaluate ``expression`` on synthetic rows, so that loading can verify its behaviour."""
    inputs = {}
    fractions = np.linspace(0.04, 0.96, 12)
    for k, name in enumerate(series):
        column = read_column(series[name], name)
        if isinstance(column, Labels):
            used_codes = np.unique(column.codes[column.codes >= 0])
            if len(used_codes) > min(_MAX_TEST_VECTOR_LEVELS, len(column) / 2):
                return None
            values = np.resize(np.fromiter(column.levels, object)[used_codes], len(fractions))
        else:
            low, high = float(np.nanmin(column)), float(np.nanmax(column))
            decimals = 2 - int(np.log10(high - low or 1) // 1)
            values = np.round(low + (high - low) * fractions, decimals)
            is_integer = not np.nan_to_num(column % 1.0).any()
            values = values.round().astype(column.dtype) if is_integer else values
        inputs[name] = write_value(np.roll(values, 5 * k).tolist())
    output = _evaluate_test_inputs(expression, inputs)
    return output and {"given": inputs, "gave": output}


def _evaluate_test_inputs(expression: Expression, inputs: Json) -> Json:
    """Return the serialized value of ``expression`` at ``inputs``, or ``None`` if it raises."""
    series = {name: pd.Series(read_value(values), name=name) for name, values in inputs.items()}
    parsed = parse_columns(series)
    index = next(iter(series.values())).index
    with suppress(DataError):  # synthetic inputs may be outside a function's domain
        value = expression.evaluate_rows(series, parsed, index)
        if isinstance(value, Numeric):
            return {"numbers": write_numbers(value.values)}
        return {"labels": write_value(value.labels.to_array().tolist())}
    return None


def _is_matching_output(actual: Json, expected: Json) -> bool:
    if not (actual and "numbers" in actual and "numbers" in expected):
        return actual == expected
    actual_values = read_numbers(actual["numbers"])
    expected_values = read_numbers(expected["numbers"])
    tolerance = 1e-6 * np.abs(expected_values[np.isfinite(expected_values)]).max(initial=0)
    return actual_values.shape == expected_values.shape and np.allclose(
        actual_values, expected_values, rtol=0, atol=tolerance, equal_nan=True
    )


class _CodeWriter(ast.NodeTransformer):
    """Reverts the parser's rewrites. Classifies captured objects as constants or functions."""

    def __init__(self, expression: Expression, row_count: int) -> None:
        self.columns = expression.columns
        self.scope = expression.scope
        self.row_count = row_count
        self.constants: dict[str, Json] = {}
        self.functions: set[str] = set()

    def visit_Call(self, node: ast.Call) -> ast.AST:
        node.keywords = [
            keyword for keyword in node.keywords if keyword.arg not in ("_state", "_freq_weights")
        ]
        match node.func:
            case ast.Name("_promote_boolean" | "_check_not_missing"):
                return self.visit(node.args[0])
            case ast.Name("_negate_boolean"):
                return ast.UnaryOp(ast.Invert(), self.visit(node.args[0]))
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if re.fullmatch(r"_\d+", node.id):
            return ast.Call(ast.Name("Q"), [ast.Constant(self.columns[int(node.id[1:])])], [])
        if node.id not in self.scope:
            return node
        value = self.scope[node.id]
        if value is np or (callable(value) and (name := find_builtin_name(value))):
            return ast.parse("np" if value is np else str(name), mode="eval").body
        is_column = isinstance(value, np.ndarray | pd.Series) and value.size >= self.row_count
        if not is_column:
            used_names = {*self.constants, *self.scope}
            name = next(f"constant{k}" for k in count() if f"constant{k}" not in used_names)
            with suppress(SerializationError):
                self.constants[name] = write_value(value)
                return ast.Name(name)
        name = re.sub(r"\W+", "_", self.scope.sources.get(node.id, node.id)).strip("_")
        self.functions.add(name)
        return ast.Name(name)
