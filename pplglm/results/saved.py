"""A fit loaded from a file. Values that need the rows were computed before it was saved."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import pandas as pd

from pplglm.core.errors import DataError, Error
from pplglm.design.sources import create_no_rows_error
from pplglm.inference.inference import Inference
from pplglm.results.derived import DerivedValues
from pplglm.results.fit import Fit
from pplglm.results.report import Report, create_report_tables
from pplglm.results.save import serialize_fit
from pplglm.serialization import file
from pplglm.serialization.estimate import read_inference
from pplglm.serialization.values import Json, read_numbers, read_value


def load(path: str | os.PathLike[str], functions: Mapping[str, Any] | None = None) -> Fit:
    """Open a file that ``Fit.save`` wrote. No code in the file is run.

    ``functions`` maps names to the user-defined functions that the formula calls, and to a
    user-defined family.
    """
    if not isinstance(functions, Mapping | None):
        raise DataError(
            "functions= takes a dict from name to function, as in {'f': f}; got a "
            f"{type(functions).__name__}."
        )
    try:
        content = file.read_fit_file(path)
        fit = SavedFit(read_inference(content, functions or {}), _content=content)
        repr(fit)  # detects malformed content now, not at first use
    except Error:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, SyntaxError) as error:
        raise DataError(
            f"{os.fspath(path)!r} does not match the format of fit.save() ({error!r}). Save the "
            "fit again."
        ) from None
    return fit


def drop_rows(fit: Fit) -> Fit:
    """Return the fit as ``load`` would open it. A wide ridge loses its covariance."""
    if isinstance(fit, SavedFit):
        return fit
    family = fit._estimate.family
    content = serialize_fit(
        fit._derived, fit._note, has_covariance=not fit._estimate.is_in_row_space
    )
    return SavedFit(read_inference(content, {family.name: family.function}), _content=content)


class SavedValues(DerivedValues):
    """Derived values that are read from a file's ``content``, not computed."""

    def __init__(self, inference: Inference, content: Json) -> None:
        super().__init__(inference)
        self._content = content

    @property
    def stderr(self) -> pd.Series:
        if "stderr" not in self._content["figures"]:
            return super().stderr
        return pd.Series(self._read_value("stderr"), dtype=float, name="stderr")

    @property
    def lam(self) -> float | None:
        return self._read_value("lam")

    @property
    def prior_sd(self) -> float | None:
        return self._read_value("prior_sd")

    @cached_property
    def loglik(self) -> float:
        return self._read_value("loglik")

    @property
    def r_squared(self) -> float | None:
        return self._read_value("r_squared")

    @cached_property
    def statistics(self) -> pd.Series:
        return pd.Series(self._read_value("statistics"), dtype=float, name="statistics")

    def get_profile_table(self, level: float) -> pd.DataFrame:
        profile = self._content["profile"]
        if not profile or level != profile["level"]:
            raise create_no_rows_error("A profile interval")
        terms = pd.Index(self.estimate.design.terms)
        return pd.DataFrame(read_numbers(profile["table"]), terms, profile["columns"])

    def _read_value(self, name: str) -> Json:
        if name not in self._content["figures"]:
            raise create_no_rows_error(name)
        return read_value(self._content["figures"][name])


@dataclass(frozen=True, repr=False, eq=False)
class SavedFit(Fit):
    _content: Json = None

    def sample(self, *args: object, **kwargs: object) -> NoReturn:
        raise create_no_rows_error("sample()", accepts_rows=False)

    def model(self, *args: object, **kwargs: object) -> NoReturn:
        raise create_no_rows_error("model()", accepts_rows=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        file.write_fit_file(path, self._content)

    def _create_report(self) -> Report:
        lines = self._content["printout"]
        report = create_report_tables(self._derived)
        return report._replace(header_lines=lines["above"], footer_lines=lines["below"])

    @cached_property
    def _derived(self) -> DerivedValues:
        return SavedValues(self._inference, self._content)
