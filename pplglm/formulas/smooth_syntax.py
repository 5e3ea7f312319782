"""Parse the smooth terms ``s()`` and ``te()``, and validate their options."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from pplglm.core import checks
from pplglm.core.errors import DataError
from pplglm.formulas.syntax import (
    MarginOptions,
    ParsedFormula,
    SmoothTerm,
    mask_nested,
    parse_variable,
)

MIN_KNOT_COUNT = 3


def parse_smooths(syntax: ParsedFormula, namespace: Mapping[str, object]) -> ParsedFormula:
    """Return ``syntax`` with its smooths. A function of the caller's takes precedence."""
    is_code, smooths = dict(syntax.is_code), dict[str, SmoothTerm]()
    for name in syntax.factors:
        match = re.fullmatch(r"(s|te)_+", mask_nested(name, max_depth=0))
        if match and syntax.is_code[name] and not callable(namespace.get(match[1])):
            smooths[name], is_variable_code = _parse_call(name, namespace)
            del is_code[name]
            is_code |= is_variable_code
    if not smooths:
        return syntax
    syntax = syntax._replace(is_code=is_code, smooths=smooths)
    _check_placement(syntax)
    return syntax


def _parse_call(name: str, namespace: Mapping[str, object]) -> tuple[SmoothTerm, dict[str, bool]]:
    """Return the term, and whether each of its variables is code."""
    function, _, arguments = name[:-1].partition("(")
    commas = [match.start() for match in re.finditer(",", mask_nested(arguments, max_depth=0))]
    variables, options = [], {}
    for start, stop in zip([-1, *commas], [*commas, None]):
        text = arguments[start + 1 : stop].strip()
        if match := re.fullmatch(r"(\w+(?==[^=])|\*+)=?(.*)", text):
            unused = [key for key in ("k", "by", "bs", "knots") if key not in options]
            checks.check_choice(f"An option of {name}", match[1], unused)
            options[match[1]] = match[2]
        elif text:
            variables.append(parse_variable(text))
    factors = [*dict(variables)]
    if not factors or len(factors) < len(variables) or (function == "s" and len(factors) > 1):
        raise DataError(
            f"In {name}, s() takes one variable and te() different ones, as in s(x, k=20) or "
            "te(x, z). Options need their keywords."
        )
    by = None
    if (by_text := options.pop("by", "None")) != "None":
        variables.append(parse_variable(by_text))
        by = variables[-1][0]
    values = {key: _evaluate_option(name, code, namespace) for key, code in options.items()}
    if function == "s":  # its knots are one margin's
        values["knots"] = [values.get("knots")]
    by_margin = [
        _broadcast_option(name, key, values.get(key), len(factors)) for key in ("k", "bs", "knots")
    ]
    margins = (_check_margin(name, *margin) for margin in zip(factors, *by_margin))
    return SmoothTerm(tuple(margins), by), dict(variables)


def _evaluate_option(name: str, code: str, namespace: Mapping[str, object]) -> Any:
    try:
        return eval(code, {"np": np, "c": lambda *values: values}, namespace)
    except Exception as error:
        raise DataError(
            f"In {name}, {code} could not be evaluated ({type(error).__name__}: {error}). Write a "
            "constant, with any text in quotes."
        ) from None


def _broadcast_option(name: str, key: str, value: Any, margin_count: int) -> list[Any]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(value, list | tuple):
        return [value] * margin_count
    if len(value) != margin_count:
        raise DataError(
            f"In {name}, {key}= has {len(value)} values for {margin_count} variable(s). Give one "
            "for each."
        )
    return list(value)


def _check_margin(name: str, factor: str, k: Any, bs: Any, knots: Any) -> MarginOptions:
    if bs == "re":
        raise DataError(f"For {name}, write a random effect: (1 | {factor}).")
    checks.check_choice(f"In {name}, bs", "cr" if bs is None else bs, ("cr", "cc"))
    k = None if k is None else checks.check_integer(f"In {name}, k", k, MIN_KNOT_COUNT)
    if knots is not None:
        values = np.ravel(np.array(knots, object)).tolist()
        knots = tuple(checks.check_finite_number(f"In {name}, a knot", v) for v in values)
        is_counted = len(knots) == 2 or (len(knots) > 2 and k in (None, len(knots)))
        if not is_counted or (np.diff(knots) <= 0).any():
            raise DataError(
                f"In {name}, knots= must increase, and have the two ends or all k knots; got "
                f"{list(knots)}. In te(), give a list or None for each variable."
            )
    return MarginOptions(factor, k, bs == "cc", knots)


def _check_placement(syntax: ParsedFormula) -> None:
    nested_terms = [term for term in syntax.terms if len(term) > 1]
    nested_terms += [t for group in syntax.groups for t in (*group.terms, group.grouping_factors)]
    names_by_variables: dict[object, str] = {}
    for name, smooth in syntax.smooths.items():
        if any(name in term for term in nested_terms):
            raise DataError(
                f"{name} must be a term by itself. For a curve in each level of g, write "
                "g + s(x, by=g); for a surface, te(x, z)."
            )
        if syntax.response in smooth.factors:
            raise DataError(f"{syntax.response!r} is on both sides of the formula. Remove {name}.")
        variables = frozenset(margin.factor for margin in smooth.margins), smooth.by
        if (other := names_by_variables.setdefault(variables, name)) != name:
            raise DataError(
                f"{other} and {name} are smooths of the same variables, so the data cannot "
                "separate them. Remove one."
            )
