"""Write a fit to a file, including the values that cannot be recomputed without its rows."""

import os
import warnings
from contextlib import suppress

import pandas as pd

from pplglm.core.errors import Error, format_values
from pplglm.results.derived import DerivedValues
from pplglm.results.report import create_report
from pplglm.results.summary import DEFAULT_LEVEL, create_summary, is_converged_firth
from pplglm.serialization import file
from pplglm.serialization.estimate import list_required_functions, write_inference
from pplglm.serialization.values import Json, write_numbers, write_value

_SAVED_VALUE_NAMES = "lam", "prior_sd", "loglik", "r_squared", "statistics"
"""Attributes of ``DerivedValues``, and keys of the file's ``"figures"``."""


def save_fit(derived: DerivedValues, lam_note: str, path: str | os.PathLike[str]) -> None:
    content = serialize_fit(derived, lam_note)
    file.write_fit_file(path, content)
    if function_names := list_required_functions(content):
        warnings.warn(_describe_required_functions(content, function_names), stacklevel=3)


def serialize_fit(derived: DerivedValues, lam_note: str, has_covariance: bool = True) -> Json:
    """Return the file's content. Unless ``has_covariance``, store the standard errors instead."""
    serialized_inference = write_inference(derived.inference, has_covariance)
    report = create_report(derived, lam_note)
    value_names = _SAVED_VALUE_NAMES if has_covariance else (*_SAVED_VALUE_NAMES, "stderr")
    return {
        "printout": {"above": report.header_lines, "below": report.footer_lines},
        "figures": _serialize_values(derived, value_names),
        "profile": _serialize_profile_table(derived),
    } | serialized_inference


def _serialize_values(derived: DerivedValues, names: tuple[str, ...]) -> Json:
    serialized = {}
    for name in names:
        with suppress(Error):  # a fit may have only coefficients
            value = getattr(derived, name)
            serialized[name] = write_value(
                value.to_dict() if isinstance(value, pd.Series) else value
            )
    return serialized


def _serialize_profile_table(derived: DerivedValues) -> Json:
    if not is_converged_firth(derived.estimate):
        return None
    table = create_summary(derived, DEFAULT_LEVEL)
    return {"level": DEFAULT_LEVEL, "columns": list(table), "table": write_numbers(table)}


def _describe_required_functions(content: Json, function_names: list[str]) -> str:
    message = (
        "The file contains no code. To open it, pass pg.load the user-defined "
        f"{format_values(function_names)}: functions={{{function_names[0]!r}: ...}}."
    )
    unverifiable_names = [
        factor["name"]
        for factor in content["columns"].get("factors", ())
        if factor.get("functions") and not factor["trial"]
    ]
    if unverifiable_names:
        message += (
            f" It cannot check that the functions in {format_values(unverifiable_names)} are "
            "unchanged."
        )
    return message
