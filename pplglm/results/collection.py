"""The result of ``pg.fit_many``."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from pplglm.core import checks
from pplglm.core.errors import Error
from pplglm.core.types import Array
from pplglm.results.fit import Fit
from pplglm.results.intervals import create_wald_table, exponentiate_table
from pplglm.results.report import Report
from pplglm.solvers.estimate import create_modified_data_error

_MAX_PRINTED_ERRORS = 3


class CollectionTables(NamedTuple):
    keys: pd.Index
    terms: tuple[str, ...]
    coef: Array
    stderr: Array
    df: Array
    """Of each fit's t quantiles; infinite for normal ones."""
    has_tests: bool
    basis_names: list[str]


@dataclass(frozen=True, repr=False, eq=False)
class FitCollection:
    """Many fits of one model. ``collection[key]`` is one as a ``Fit``; iteration gives the keys."""

    _tables: CollectionTables
    _errors: dict[Hashable, Error]
    _fit_problem: Callable[[int], Fit]

    @property
    def coef(self) -> pd.DataFrame:
        """The estimates: keys by terms. NaN for a fit that failed, or for a level that it lacks."""
        return self._create_frame(self._tables.coef)

    @property
    def stderr(self) -> pd.DataFrame:
        """The standard errors, as ``Fit.stderr`` gives them: keys by terms."""
        return self._create_frame(self._tables.stderr)

    @property
    def errors(self) -> dict[Hashable, Error]:
        """By key, the exception of each fit that failed, or that has no standard errors."""
        return dict(self._errors)

    def summary(self, level: float = 0.95, exponentiate: bool = False) -> pd.DataFrame:
        """Return a row for each key and term, with Wald intervals; with no prior, tests too."""
        keys, terms, coef, stderr, df, has_tests, basis_names = self._tables
        levels = [keys.get_level_values(k).repeat(len(terms)) for k in range(keys.nlevels)]
        index = pd.MultiIndex.from_arrays([*levels, pd.Index(terms * len(keys), name="term")])
        row_df = None if np.isinf(df).all() else df.repeat(len(terms))
        table = create_wald_table(index, coef.ravel(), stderr.ravel(), level, row_df, has_tests)
        table = table.drop(basis_names, level="term") if basis_names else table
        is_ratio = checks.check_boolean("exponentiate", exponentiate)
        return exponentiate_table(table, "ratio") if is_ratio else table

    def __getitem__(self, key: Hashable) -> Fit:
        """Fit that problem again, since only the tables are kept. A failed one raises its error."""
        tables = self._tables
        if not isinstance(index := tables.keys.get_loc(key), int | np.integer):
            raise KeyError(key)
        fit = self._fit_problem(int(index))
        tolerance = 1e-4 * np.nan_to_num(tables.stderr[index])
        if not np.allclose(fit.coef, tables.coef[index], 1e-9, tolerance, equal_nan=True):
            raise create_modified_data_error()
        return fit

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._tables.keys)

    def __len__(self) -> int:
        return len(self._tables.keys)

    def _create_frame(self, values: Array) -> pd.DataFrame:
        return pd.DataFrame(values, self._tables.keys, list(self._tables.terms))

    def _create_report(self) -> Report:
        errors = list(self._errors.items())
        notes = [f"{key}: {error}" for key, error in errors[:_MAX_PRINTED_ERRORS]]
        failures = f"; {len(errors):,} failed, as errors lists" if errors else ""
        coef = self.coef.drop(columns=self._tables.basis_names)
        return Report([f"Coefficients of {len(self):,} fits{failures}"], coef, notes)

    def __repr__(self) -> str:
        return self._create_report().to_text().rstrip()

    def _repr_html_(self) -> str:
        return self._create_report().to_html()
