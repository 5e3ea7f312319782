"""Weak priors that take their scale from the data."""

import math
from dataclasses import dataclass

import numpy as np
import numpyro.distributions as dist

from pplglm.core.errors import DataError
from pplglm.design.design import Design
from pplglm.families.family import Family
from pplglm.families.weights import compute_mean_shift, count_observations
from pplglm.priors.gaussian import GaussianPrior
from pplglm.priors.prior import Prior, PriorSummary, create_prior

SD_MULTIPLIER = 2.5
"""The width of rstanarm's default priors, in sds."""


@dataclass(frozen=True)
class WeaklyInformative:
    """rstanarm's default priors, scaled to the data.

    Linear: slopes ``Normal(0, 2.5 sd(y)/sd(x))``, the intercept at centred predictors
    ``Normal(mean(y), 2.5 sd(y))``, sigma ``Exponential(1/sd(y))``. Logistic:
    ``Normal(0, 2.5/sd(x))`` and ``Normal(0, 2.5)``. Other families are scaled as linear if their
    link is the identity, else as logistic, with the intercept centred on the link of y's mean.
    """


def compute_weak_scale(design: Design, family: Family) -> float:
    """Return the size of a large change in eta."""
    count, has_units = count_observations(family, design), family.has_identity_link
    if count <= 1 or (has_units and not design.column_statistics.target_sd):
        raise DataError(
            "WeaklyInformative() takes its scales from the data, which does not vary. "
            "Give more rows, or state a prior such as dist.Normal(0, 1)."
        )
    if not has_units:
        return SD_MULTIPLIER
    return SD_MULTIPLIER * math.sqrt(count / (count - 1)) * design.column_statistics.target_sd


@create_prior.register
def create_weak_prior(spec: WeaklyInformative, design: Design, family: Family) -> Prior:
    scale, count = compute_weak_scale(design, family), count_observations(family, design)
    if design.centring.predictor_count > 1:
        return _create_predictors_prior(design, family, scale, count)
    sds, means = design.column_statistics.sd, design.column_statistics.mean
    precision, loc = np.full(design.coef_count, scale**-2), np.zeros(design.coef_count)
    precision[design.slopes] *= np.where(sds > 0, count / (count - 1) * sds**2, 1.0)
    description = f"weakly informative: slopes ~ Normal(0, {scale:.4g}/sd(x))"
    if design.centring.has_intercept:
        loc[0] = 0.0 if family.is_binary or family.class_type else design.centring.response_level
        description += f"; intercept at the means ~ Normal({loc[0]:.4g}, {scale:.4g})"
    gaussian, anchor = GaussianPrior(precision, loc), design.centring.centre + means
    sigma = _create_sigma_prior(design, family, scale)
    return Prior(gaussian, PriorSummary(description), sigma=sigma, anchor=anchor)


def _create_predictors_prior(design: Design, family: Family, scale: float, count: float) -> Prior:
    """Each intercept gets the marginal of the prior that it would have at the columns' means."""
    predictors, (means, sds, _, target_sd) = design.centring.predictors, design.column_statistics
    assert predictors
    means, sds = (np.append([0] * design.slopes.start, values) for values in (means, sds))
    scales = np.where(predictors.coef_predictors == 0, scale, SD_MULTIPLIER)
    variances = scales**2 / np.where(sds > 0, count / (count - 1) * sds**2, 1.0)
    loc, site_slices = np.zeros(design.coef_count), family.signature.site_slices
    for index in np.flatnonzero(~design.slope_mask):
        span = predictors.coef_slices[predictor := predictors.coef_predictors[index]]
        variances[index] += (variances * means**2)[span][1:].sum()
        if predictor == 0 and not family.is_binary:
            loc[index] = design.centring.response_level
        elif site_slices.get("sigma") == slice(predictor, predictor + 1) and _has_sigma_units(
            family
        ):
            loc[index] = math.log(target_sd) - compute_mean_shift(family, design)
    summary = PriorSummary("weakly informative, for each predictor")
    sigma = _create_sigma_prior(design, family, scale)
    return Prior(GaussianPrior(1 / variances, loc), summary, sigma=sigma)


def _has_sigma_units(family: Family) -> bool:
    """Whether sigma is in the response's units, as under every link of the linear family."""
    return family.has_identity_link or family.links[:1] == ("identity",)


def _create_sigma_prior(design: Design, family: Family, scale: float) -> dist.Distribution | None:
    if family.traits.sigma_index is None or "sigma" in family.traits.prior_names:
        return None
    sd = scale / SD_MULTIPLIER
    if _has_sigma_units(family) and not family.has_identity_link:
        sd = design.column_statistics.target_sd
    unit_weight_sd = sd * math.sqrt(design.weight_sum / count_observations(family, design))
    return dist.Exponential(np.float64(1 / unit_weight_sd), validate_args=False)
