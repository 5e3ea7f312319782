"""Satterthwaite's degrees of freedom for a fit whose random-effect variances are estimated."""

import numpy as np
from scipy import special

from pplglm.core.types import Array
from pplglm.inference.covariance import Covariance
from pplglm.solvers.group_effects import GroupEffects

_MAX_DF = 1e9
"""The finite degrees of freedom that represent a known variance."""

_CRITICAL_PROBABILITY = 0.975


@np.errstate(all="ignore")
def compute_satterthwaite_df(
    covariance: Covariance,
    groups: GroupEffects,
    combinations: Array,
    effect_variances: Array | float = 0.0,
    is_population_average: bool = False,
) -> Array:
    """Return the df of the scaled chi-squared that matches each combination's estimated variance.

    ``effect_variances`` are added to those variances. They are the fitted effects' variances,
    unless ``is_population_average``: then they are due to the estimated variance components, are
    quadratic in them, and have errors that are fully correlated with the other errors.
    """
    uncertainty = groups.uncertainty
    assert uncertainty.cov_derivatives is not None

    def compute_quadratic_forms(matrix: Array) -> Array:
        return ((combinations @ matrix) * combinations).sum(axis=1)

    level_count = min(len(grouping.levels) for grouping in groups.groupings)
    coef_variances = covariance.compute_combination_variances(combinations)
    # Half the sampling variance of each estimated variance.
    denominator = sum(compute_quadratic_forms(d) ** 2 for d in uncertainty.cov_derivatives) / 2
    if is_population_average:
        denominator = (np.sqrt(denominator) + 2 * effect_variances / np.sqrt(level_count - 1)) ** 2
    else:
        denominator = denominator + effect_variances**2 / (level_count - 1)
    df = np.fmin((coef_variances + effect_variances) ** 2 / denominator, _MAX_DF)
    if uncertainty.cov_bias is None:
        return df
    df = _adjust_df_for_bias(df, compute_quadratic_forms(uncertainty.cov_bias) / coef_variances)
    # An estimate on the link scale increases with the variances, which stabilizes its t statistic.
    min_df = (level_count - combinations.shape[1]) / (4 if is_population_average else 1)
    return df.clip(min_df, _MAX_DF)


def _adjust_df_for_bias(df: Array, bias_fractions: Array) -> Array:
    """Return the df that give REML's 95% interval from maximum likelihood's standard errors.

    Maximum likelihood underestimates each variance by its entry of ``bias_fractions``.
    """
    bias_fractions = np.nan_to_num(bias_fractions).clip(0, 0.75)
    reml_df = (df * (1 - bias_fractions)).clip(1)
    critical_values = special.stdtrit(reml_df, _CRITICAL_PROBABILITY) / np.sqrt(1 - bias_fractions)
    return np.where(
        bias_fractions > 1e-6, special.stdtridf(_CRITICAL_PROBABILITY, critical_values), df
    )


def compute_joint_df(covariance: Covariance, groups: GroupEffects, combinations: Array) -> float:
    """Return the denominator degrees of freedom of an F test, by Fai and Cornelius (1996)."""
    eigenvectors = np.linalg.eigh(covariance.compute_combination_covariance(combinations))[1]
    component_df = compute_satterthwaite_df(covariance, groups, eigenvectors.T @ combinations)
    if component_df.min() <= 2:
        return min(float(component_df.mean()), 2.0)
    return 2 + len(component_df) / float((1 / (component_df - 2)).sum())
