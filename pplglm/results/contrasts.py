"""Linear combinations of the coefficients: their intervals, and joint tests of them."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.linalg
from scipy import special

from pplglm.core import checks
from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.data.table import create_unknown_name_error
from pplglm.design.design import Design
from pplglm.inference.inference import Inference
from pplglm.results.intervals import create_wald_table, exponentiate_table

_RANK_TOLERANCE = 1e-12


class NestedTest(NamedTuple):
    test: str
    """``"F"``, ``"likelihood ratio"`` or ``"Wald"``."""
    statistic: float
    df: float
    """A whole number, unless smooths are tested."""
    df_residual: float
    p: float

    def __repr__(self) -> str:
        df = f"{round(self.df, 2)}" + (f" and {self.df_residual:.6g}" if self.test == "F" else "")
        name = self.test[0].upper() + self.test[1:]
        symbol = "F" if self.test == "F" else "chi-squared"
        return f"{name} test: {symbol} = {self.statistic:.6g} on {df} df, p = {self.p:.4g}"


class _Constraint(NamedTuple):
    """A weighted sum of the named coefficients, and the value that it equals under the null."""

    label: str
    weights: dict[str, float]
    value: float


def create_wald_test(
    inference: Inference, chi_squared: float, df: float, denominator_df: float | None
) -> NestedTest:
    """Return an F test or, if ``denominator_df`` is ``None``, a chi-squared test."""
    if denominator_df is None:
        p = float(special.chdtrc(df, chi_squared))
        return NestedTest("Wald", chi_squared, df, inference.estimate.residual_df, p)
    return create_f_test(chi_squared, df, denominator_df)


def create_f_test(chi_squared: float, df: float, denominator_df: float) -> NestedTest:
    statistic = chi_squared / df
    p = float(special.fdtrc(df, denominator_df, statistic))
    return NestedTest("F", statistic, df, denominator_df, p)


def compute_contrasts(
    inference: Inference, combination: object, level: float, exponentiate: bool
) -> pd.DataFrame:
    labels, weights, values = _read_constraints(inference.estimate.design, combination)
    estimates = weights @ inference.coef - values
    estimates[_is_inestimable(inference, weights)] = np.nan
    gradients = _convert_to_working_coordinates(inference, weights)
    stderr = np.where(np.isnan(estimates), np.nan, inference.compute_delta_stderr(gradients))
    df, is_mle = inference.compute_delta_df(gradients), inference.estimate.prior.is_mle
    table = create_wald_table(labels, estimates, stderr, level, df, is_mle, "estimate")
    if checks.check_boolean("exponentiate", exponentiate):
        return exponentiate_table(table, "ratio")
    return table


def compute_joint_test(inference: Inference, hypothesis: object) -> NestedTest:
    inference.check_testable("test()")
    indices = _find_tested_indices(inference.estimate.design, hypothesis)
    if indices is None:
        return _test_constraints(inference, hypothesis)
    if not (test := compute_term_test(inference, indices)).df:
        raise DataError(f"{hypothesis!r} is collinear with the other terms. Test them together.")
    return test


def compute_term_test(inference: Inference, indices: Array) -> NestedTest:
    """Test that the slopes at ``indices`` are zero. If none is estimable, ``df`` is 0."""
    chi_squared, df = inference.compute_term_wald_statistic(indices)
    if not df:
        return NestedTest("Wald", np.nan, 0, np.nan, np.nan)
    denominator_df = inference.compute_denominator_df(
        lambda: inference.create_test_combinations(indices)
    )
    return create_wald_test(inference, chi_squared, df, denominator_df)


def _find_tested_indices(design: Design, hypothesis: object) -> Array | None:
    """Return the coefficient indices, if ``hypothesis`` consists of names of slope terms."""
    names = _list_items(hypothesis)
    if isinstance(hypothesis, str) and design.find_term_indices(hypothesis) is None:
        names = [name.strip() for name in hypothesis.split(",")]
    term_indices = []
    for name in names:
        indices = design.find_term_indices(name) if isinstance(name, str) else None
        if indices is None or indices.min() < design.slopes.start:
            return None
        term_indices.append(indices)
    return np.unique(np.concatenate(term_indices)) if term_indices else None


def _test_constraints(inference: Inference, hypothesis: object) -> NestedTest:
    """Test a maximal linearly independent subset of the constraints."""
    _, weights, values = _read_constraints(inference.estimate.design, hypothesis)
    if _is_inestimable(inference, weights).any():
        raise DataError(f"{hypothesis!r} is not estimable, because its columns are collinear.")
    r_factor, pivots = scipy.linalg.qr(weights.T, mode="r", pivoting=True)
    rank = int((np.abs(r_factor.diagonal()) > _RANK_TOLERANCE * abs(r_factor[0, 0])).sum())
    augmented_matrix = np.column_stack([weights, values / (abs(values).max() or 1)])
    if np.linalg.matrix_rank(augmented_matrix, rtol=_RANK_TOLERANCE) > rank:
        raise DataError(f"The constraints in {hypothesis!r} contradict each other. Remove one.")
    weights, values = weights[pivots[:rank]], values[pivots[:rank]]
    deviations = weights @ inference.coef - values
    combinations = _convert_to_working_coordinates(inference, weights)
    denominator_df = inference.compute_denominator_df(lambda: combinations)
    return create_wald_test(
        inference, inference.compute_wald_statistic(combinations, deviations), rank, denominator_df
    )


def _convert_to_working_coordinates(inference: Inference, weights: Array) -> Array:
    return inference.estimate.design.centring.to_working_gradient(weights)


def _is_inestimable(inference: Inference, weights: Array) -> Array:
    aliasing = inference.estimate.prior.aliasing
    if aliasing is None:
        return np.zeros(len(weights), bool)
    return aliasing.is_inestimable(_convert_to_working_coordinates(inference, weights))


def _list_items(argument: object) -> Sequence[object]:
    return argument if isinstance(argument, list | tuple) else [argument]


def _read_constraints(design: Design, argument: object) -> tuple[list[str], Array, Array]:
    """Return the labels, weights and values of the constraints ``weights @ coef = values``."""
    constraints: list[_Constraint] = []
    for item in _list_items(argument):
        if isinstance(item, str):
            constraints += _parse_constraints(design.terms, item)
        elif isinstance(item, Mapping | pd.Series) and len(item):
            weights = {
                str(name): checks.check_finite_number("A weight", weight)
                for name, weight in item.items()
            }
            constraints.append(_Constraint(_format_combination(weights), weights, 0.0))
        else:
            raise DataError(
                "Expected a string such as 'a - b', a dict from coefficient to weight, or a list "
                f"of either; got {item!r}."
            )
    matrix = np.zeros((len(constraints), design.coef_count))
    for row, constraint in zip(matrix, constraints):
        for name, weight in constraint.weights.items():
            if name not in design.terms:
                raise create_unknown_name_error("coefficient", name, design.terms)
            row[design.terms.index(name)] = weight
    if not constraints or not matrix.any(axis=1).all():
        raise DataError(
            f"{argument!r} has a combination that involves no coefficient. Name at least one."
        )
    labels = [constraint.label for constraint in constraints]
    return labels, matrix, np.array([constraint.value for constraint in constraints])


def _parse_constraints(terms: tuple[str, ...], text: str) -> list[_Constraint]:
    from formulaic.errors import FormulaicError
    from formulaic.utils.constraints import LinearConstraints

    masked_text, names = _mask_names(terms, text)
    placeholders = [f"_{k}" for k in range(len(names))]
    constraints = []
    for equation in _split_equations(masked_text):
        if unknown_name := re.search(r"(?<![\w.])[^\W\d_][^\s+\-*/=]*", equation):
            raise create_unknown_name_error("coefficient", unknown_name[0], terms)
        try:
            parsed = LinearConstraints.from_spec(_normalize_for_formulaic(equation), placeholders)
            (row,), (value,) = parsed.constraint_matrix, parsed.constraint_values
        except (FormulaicError, ValueError, RuntimeError, KeyError, ArithmeticError):
            raise DataError(
                f"{text!r} is not a linear combination of coefficients. Write it as 'a - 2*b = 0'."
            ) from None
        weights = dict.fromkeys(names, 0.0)
        for name, weight in zip(names, row):
            weights[name] += weight
        label = re.sub(r" _(\d+) ", lambda match: names[int(match[1])], equation).strip()
        constraints.append(_Constraint(label, weights, float(value)))
    return constraints


def _mask_names(terms: tuple[str, ...], text: str) -> tuple[str, list[str]]:
    """Replace the k-th coefficient name in ``text`` by ``_k``, and return the names too.

    A name may contain any symbol, which formulaic would parse as an operator.
    """
    candidates = sorted((term for term in terms if term in text), key=len, reverse=True)
    unquoted_patterns = [
        rf"(?<![\w.]){re.escape(term)}(?![\w.\[(:])" for term in candidates if not term.isdigit()
    ]
    names: list[str] = []

    def create_placeholder(match: re.Match[str]) -> str:
        names.append(match[0] if match[1] is None else match[1])
        return f" _{len(names) - 1} "

    return re.sub("|".join(["`([^`]*)`", *unquoted_patterns]), create_placeholder, text), names


def _split_equations(text: str) -> list[str]:
    """Split at commas, and split a chain such as ``a = b = 0`` into ``a = 0`` and ``b = 0``."""
    equations = []
    for chain in text.split(","):
        *left_sides, right_side = re.split("==?", chain)
        equations += [f"{left_side}={right_side}" for left_side in left_sides] or [right_side]
    return equations


def _normalize_for_formulaic(equation: str) -> str:
    """Rewrite exponent notation and unary minus signs, which formulaic does not parse."""
    text = re.sub(r"[\d.]+[eE][-+]?\d+", lambda match: format(Decimal(match[0]), "f"), equation)
    text = re.sub(r"([-+*/])\s*-\s*([\w.]+)", r"\1(0 - \2)", text)
    return re.sub(r"(^|[=(])\s*-", r"\g<1>0 -", text)


def _format_combination(weights: dict[str, float]) -> str:
    summands = []
    for name, weight in weights.items():
        sign = "-" if weight < 0 else "+"
        multiplier = "" if abs(weight) == 1 else f"{abs(weight):g}*"
        summands.append(f"{sign} {multiplier}{name}")
    return " ".join(summands).removeprefix("+ ")
