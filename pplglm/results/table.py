"""A regression table: formatted coefficients and statistics, with a column for each fit."""

import re
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import pandas as pd

from pplglm.core import checks
from pplglm.core.errors import DataError
from pplglm.data.table import create_unknown_name_error
from pplglm.results.fit import Fit
from pplglm.results.statistics import has_reml_likelihood

_DEFAULT_STATISTICS = (
    "nobs",
    "r_squared",
    "adjusted_r_squared",
    "within_r_squared",
    "pseudo_r_squared",
    "aic",
)

_LATEX_ESCAPES = {c: f"\\{c}" for c in "&%$#_{}"} | {c: f"{{{c}}}" for c in "[]*"}
_LATEX_ESCAPES |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


class TextTable(pd.DataFrame):
    """A DataFrame that escapes markup characters in its labels when it is exported."""

    @property
    def _constructor(self) -> type["TextTable"]:
        return TextTable

    def to_latex(self, *args: object, **kwargs: object) -> str | None:
        if kwargs.get("escape") is not None:
            return pd.DataFrame(self).to_latex(*args, **kwargs)
        escaped = self._escape_labels(lambda text: "".join(_LATEX_ESCAPES.get(c, c) for c in text))
        return escaped.to_latex(*args, **kwargs | {"escape": False})

    def to_markdown(self, *args: object, **kwargs: object) -> str | None:
        escaped = self._escape_labels(lambda text: re.sub(r"([\\`*_\[\]<>|$~&])", r"\\\1", text))
        return escaped.to_markdown(*args, **{"disable_numparse": True} | kwargs)

    def _repr_html_(self) -> str:
        return f'<div class="tex2jax_ignore mathjax_ignore">{self.to_html(border=0)}</div>'

    def _escape_labels(self, escape_text: Callable[[str], str]) -> pd.DataFrame:
        def escape_label(label: object) -> str:
            return escape_text(" ".join(str(label).splitlines()))

        return pd.DataFrame(self).rename(index=escape_label, columns=escape_label)


def table(
    fits: Any,
    terms: Any = None,
    show: str = "stderr",
    statistics: Any = None,
    level: float = 0.95,
    digits: int = 3,
    exponentiate: bool = False,
) -> pd.DataFrame:
    """Return a DataFrame of strings with a column for each fit.

    ``fits`` is a list, or a dict from title to fit. ``terms`` lists the coefficients or terms to
    show. ``show`` is ``"stderr"`` or ``"interval"``. ``statistics`` lists names from
    ``Fit.statistics``. Export the result with ``to_latex()``, ``to_html()`` or ``to_markdown()``.
    ``exponentiate`` shows odds or rate ratios; their standard errors are by the delta method.
    """
    checks.check_choice("show", show, ("stderr", "interval"))
    digits = checks.check_integer("digits", digits)
    fits_by_title = _check_fits(fits)
    coef_names = _select_coefficients(list(fits_by_title.values()), terms)
    statistic_names = _select_statistics(list(fits_by_title.values()), statistics)
    encoders = (fit._estimate.design.encoder for fit in fits_by_title.values())
    factor_names = dict.fromkeys(f.name for encoder in encoders for f in encoder.fixed_factors)
    columns = {}
    for title, fit in fits_by_title.items():
        summary = fit.summary(level, "wald" if show == "stderr" else None)
        if checks.check_boolean("exponentiate", exponentiate):
            summary = _exponentiate_summary(summary)
        coef_cells = _format_coefficients(summary[summary.index.isin(coef_names)], show, digits)
        statistic_cells = _format_statistics(fit, digits)
        columns[title] = [coef_cells.get(name, "") for name in coef_names]
        absorbed = [factor.name for factor in fit._estimate.design.encoder.fixed_factors]
        columns[title] += ["yes" * (name in absorbed) for name in factor_names]
        columns[title] += [statistic_cells.get(name, "") for name in statistic_names]
    factor_labels = (f"{name} fixed effects" for name in factor_names)
    return TextTable(columns, [*coef_names, *factor_labels, *statistic_names])


def _check_fits(fits: object) -> Mapping[object, Fit]:
    """Return ``fits`` as a mapping from title to fit. The default titles are (1), (2) and so on."""
    if not isinstance(fits, Mapping):
        sequence = fits if isinstance(fits, list | tuple) else [fits]
        fits = {f"({k})": fit for k, fit in enumerate(sequence, 1)}
    invalid_types = [type(fit).__name__ for fit in fits.values() if not isinstance(fit, Fit)]
    if invalid_types or not fits:
        actual = f"a {invalid_types[0]}" if invalid_types else "no fits"
        raise DataError(f"table() takes a list of fits, or a dict from title to fit; got {actual}.")
    return cast("Mapping[object, Fit]", fits)


def _select_coefficients(fits: list[Fit], terms: object) -> list[str]:
    designs = [fit._estimate.design for fit in fits]
    available_names = dict.fromkeys(name for design in designs for name in design.terms)
    basis_names = {name for design in designs for name in design.basis_names}
    if terms is None:
        return [name for name in available_names if name not in basis_names]
    selected_names: dict[str, None] = {}
    for term in checks.list_names(terms):
        matching_names = [
            design.terms[j]
            for design in designs
            if (indices := design.find_term_indices(term)) is not None
            for j in indices
        ]
        if not matching_names:
            raise create_unknown_name_error("term", term, available_names)
        selected_names |= dict.fromkeys(matching_names)
    return [name for name in selected_names if name not in basis_names]


def _select_statistics(fits: list[Fit], statistics: object) -> list[str]:
    available_names = dict.fromkeys(name for fit in fits for name in fit.statistics.index)
    if statistics is None:
        term_names = [name for name in available_names if name.startswith(("edf(", "sd("))]
        return term_names + [name for name in _DEFAULT_STATISTICS if name in available_names]
    selected_names = checks.list_names(statistics)
    for name in selected_names:
        if name not in available_names:
            raise create_unknown_name_error("statistic", name, available_names)
    return selected_names


@np.errstate(over="ignore")
def _exponentiate_summary(summary: pd.DataFrame) -> pd.DataFrame:
    ratios = np.exp(summary.filter(["coef", "lower", "upper"]))
    return ratios.assign(stderr=ratios.coef * summary.stderr) if "stderr" in summary else ratios


def _format_coefficients(summary: pd.DataFrame, show: str, digits: int) -> dict[str, str]:
    cells = {}
    for row in summary.itertuples():
        coef = _format_number(row.coef, digits)
        if "stderr" not in summary:
            cells[row.Index] = coef if row.coef else "0"
        elif show == "interval":
            lower, upper = _format_number(row.lower, digits), _format_number(row.upper, digits)
            cells[row.Index] = f"{coef} [{lower}, {upper}]"
        else:
            cells[row.Index] = f"{coef} ({_format_number(row.stderr, digits)})"
    return cells


def _format_statistics(fit: Fit, digits: int) -> dict[str, str]:
    cells = {
        name: f"{value:,.0f}" if value % 1 == 0 else _format_number(value, digits)
        for name, value in fit.statistics.items()
    }
    if has_reml_likelihood(fit._estimate):
        cells |= {name: f"{cells[name]} (REML)" for name in ("loglik", "aic", "bic")}
    return cells


def _format_number(value: float, digits: int) -> str:
    """Format ``value`` to ``digits`` significant digits, but keep a large number's integer part."""
    if not np.isfinite(value):
        return "NaN" if np.isnan(value) else str(value)
    if 10**digits <= round(abs(value)) < 1e15:
        return f"{value:,.0f}"
    return f"{value:#.{digits}g}".rstrip(".")
