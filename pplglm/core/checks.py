"""Validate scalar arguments, with one error message for each kind of constraint."""

import math
from collections.abc import Collection
from numbers import Integral
from typing import Any

import numpy as np
from pandas.api.types import is_list_like

from pplglm.core.errors import DataError, format_values


def _is_finite_number(value: Any) -> bool:
    if is_list_like(value):
        return False
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in "fiu" and math.isfinite(value)


def check_boolean(name: str, value: Any) -> bool:
    if is_list_like(value) or value not in (True, False):
        raise DataError(f"{name}= must be True or False; got {value!r}.")
    return bool(value)


def check_magnitude(name: str, value: float, limit: float) -> float:
    """Check that a nonnegative ``value`` can be squared or inverted without overflow."""
    if value and not 1 / limit <= value <= limit:
        raise DataError(
            f"{name} is {value:g}; it must be between {1 / limit:g} and {limit:g}. "
            "Rescale the data."
        )
    return value


def check_positive(name: str, value: Any, *, allow_zero: bool = False) -> float:
    if not (_is_finite_number(value) and (value > 0 or (allow_zero and value == 0))):
        constraint = "nonnegative" if allow_zero else "positive"
        raise DataError(f"{name} must be a finite number, and {constraint}; got {value!r}.")
    return float(value)


def check_integer(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise DataError(f"{name} must be an integer >= {minimum}; got {value!r}.")
    return int(value)


def check_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise DataError(f"{name} must be one of {format_values(choices)}; got {value!r}.")


def check_level(value: Any) -> float:
    if check_positive("level", value) >= 1:
        raise DataError(f"level must be strictly between 0 and 1, such as 0.95; got {value!r}.")
    return float(value)


def check_fraction(name: str, value: Any) -> float:
    if check_positive(name, value, allow_zero=True) > 1:
        raise DataError(f"{name} must be between 0 and 1 inclusive; got {value!r}.")
    return float(value)


def check_finite_number(name: str, value: Any) -> float:
    if not _is_finite_number(value):
        raise DataError(f"{name} must be a finite number; got {value!r}.")
    return float(value)


def list_names(value: Any) -> list[str]:
    """Convert a name or a collection of names to a list of strings."""
    return [str(name) for name in (value if is_list_like(value) else [value])]
