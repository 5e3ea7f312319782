"""The values of a fit that may need its rows or its covariance, with a cache for the slow ones."""

import math
from functools import cached_property

import pandas as pd

from pplglm.inference.inference import Inference
from pplglm.results import parameters
from pplglm.results.dispersion import compute_pearson_dispersion, has_fixed_dispersion
from pplglm.results.intervals import create_profile_table
from pplglm.results.statistics import (
    compute_deviance_statistics,
    compute_least_squares_statistics,
    compute_log_likelihood,
    compute_r_squared,
    compute_variance_components,
)


class DerivedValues:
    """Values computed from an ``Inference``. A saved fit's subclass reads them from its file."""

    def __init__(self, inference: Inference) -> None:
        self.inference = inference
        self.estimate = inference.estimate
        self._profile_tables: dict[float, pd.DataFrame] = {}

    @property
    def stderr(self) -> pd.Series:
        return parameters.create_term_series(self.estimate, self.inference.stderr, "stderr")

    @property
    def lam(self) -> float | None:
        return parameters.compute_equivalent_lam(self.estimate)

    @property
    def prior_sd(self) -> float | None:
        return parameters.compute_equivalent_prior_sd(self.estimate)

    @cached_property
    def loglik(self) -> float:
        return compute_log_likelihood(self.estimate)

    @property
    def aic(self) -> float:
        return 2 * self.estimate.parameter_count - 2 * self.loglik

    @property
    def bic(self) -> float:
        return math.log(self.estimate.design.nobs) * self.estimate.parameter_count - 2 * self.loglik

    @cached_property
    def is_centred(self) -> bool:
        """Whether the columns span a constant, so that sums of squares are about the mean."""
        return (
            self.estimate.design.centring.has_intercept
            or self.estimate.fixed_effects is not None
            or self.estimate.get_verified_design().spans_constant()
        )

    @property
    def r_squared(self) -> float | None:
        if self.estimate.groups or not self.estimate.is_profiled:
            return None
        return compute_r_squared(self.estimate, self.is_centred)

    @cached_property
    def statistics(self) -> pd.Series:
        inference, estimate = self.inference, self.estimate
        values = {"nobs": estimate.design.nobs, "df_residual": estimate.residual_df}
        values |= {"loglik": self.loglik, "aic": self.aic, "bic": self.bic}
        if estimate.groups:
            values |= compute_variance_components(estimate)
        elif estimate.is_profiled:
            values |= compute_least_squares_statistics(inference, self.is_centred)
        else:
            values |= compute_deviance_statistics(estimate)
        if inference.dispersion is not None:
            values["dispersion"] = inference.dispersion
        elif has_fixed_dispersion(estimate):
            values["dispersion"] = compute_pearson_dispersion(estimate)[0]
        if smoothing := estimate.prior.smoothing:
            pairs = zip(estimate.design.smooths, smoothing.fits)
            values |= {f"edf({smooth.name})": fit.edf for smooth, fit in pairs}
        return pd.Series(values, dtype=float, name="statistics")

    def get_profile_table(self, level: float) -> pd.DataFrame:
        """Return a copy of the table at ``level``. It is cached: each bound takes several fits."""
        if level not in self._profile_tables:
            self._profile_tables[level] = create_profile_table(self.inference, level)
        return self._profile_tables[level].copy()
