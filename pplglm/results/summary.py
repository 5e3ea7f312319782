"""A regression's coefficient table, with the kind of interval that its prior supports."""

from itertools import compress

import pandas as pd

from pplglm.core import checks
from pplglm.core.errors import DataError
from pplglm.results.derived import DerivedValues
from pplglm.results.intervals import create_wald_table, exponentiate_table
from pplglm.results.parameters import create_coef_series
from pplglm.solvers.estimate import Estimate

DEFAULT_LEVEL = 0.95


def is_converged_firth(estimate: Estimate) -> bool:
    """Return whether this is a converged Firth fit, whose intervals default to ``"profile"``."""
    return estimate.prior.is_bias_reducing and estimate.convergence.converged


def create_summary(
    derived: DerivedValues,
    level: float = DEFAULT_LEVEL,
    intervals: str | None = None,
    exponentiate: bool = False,
) -> pd.DataFrame:
    if checks.check_boolean("exponentiate", exponentiate):
        return exponentiate_table(create_summary(derived, level, intervals), "ratio")
    checks.check_choice("intervals", intervals, (None, "wald", "profile"))
    inference, estimate = derived.inference, derived.estimate
    if intervals == "profile" and (estimate.groups or estimate.prior.smoothing):
        terms = "random effects" if estimate.groups else "smooths"
        raise DataError(f'intervals="profile" is not supported with {terms}. Use sample().')
    if intervals == "profile":
        estimate.check_not_absorbed('intervals="profile"')
    coef = create_coef_series(inference)
    if (nonsmooth := estimate.prior.nonsmooth) is not None:
        is_constrained = nonsmooth.is_at_constraint(inference.coef)
        column_name = "on_corner" if inference.coef[is_constrained].any() else "zero"
        return coef.to_frame().assign(**{column_name: is_constrained})
    if intervals == "profile" or (intervals is None and is_converged_firth(estimate)):
        _check_profile_support(derived)
        if not estimate.is_profiled:  # a linear model's profile intervals are its t intervals
            return derived.get_profile_table(checks.check_level(level))
    stderr, has_tests = derived.stderr.to_numpy(), estimate.prior.is_mle
    table = create_wald_table(
        coef.index.copy(), coef.to_numpy(), stderr, level, inference.coef_df, has_tests
    )
    return table.drop(estimate.design.basis_names) if estimate.prior.smoothing else table


def create_odds_ratio_table(
    derived: DerivedValues, level: float, intervals: str | None
) -> pd.DataFrame:
    if not derived.estimate.likelihood.has_logit_link():
        raise DataError(
            "odds_ratios() requires a logit link, so that the linear predictor is a log odds. Use "
            "summary() or predict()."
        )
    table, estimate = create_summary(derived, level, intervals), derived.estimate
    if predictors := estimate.design.centring.predictors:  # a parameter's terms are no log odds
        is_log_odds = predictors.coef_predictors < estimate.family.signature.eta_size
        table = table[table.index.isin([*compress(estimate.design.terms, is_log_odds)])]
    return exponentiate_table(table, "odds_ratio")


def _check_profile_support(derived: DerivedValues) -> None:
    prior, is_converged = derived.estimate.prior, derived.estimate.convergence.converged
    if derived.inference.robust_covariance or not (
        is_converged and (prior.is_mle or prior.is_bias_reducing)
    ):
        raise DataError(
            "Profile intervals require a converged MLE or Firth fit with model-based standard "
            'errors. Omit intervals=, or fit with no prior or survey, and cov="model".'
        )
