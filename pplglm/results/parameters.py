"""A regression's estimates and prior scale, in the form that ``Fit`` reports them."""

import math
from collections.abc import Hashable
from functools import lru_cache

import numpy as np
import pandas as pd

from pplglm.core.types import Array
from pplglm.inference.covariance import check_covariance_size
from pplglm.inference.inference import Inference
from pplglm.priors.penalty import compute_prior_sd
from pplglm.solvers.estimate import Estimate


@lru_cache(16)
def _get_term_index(terms: tuple[str, ...]) -> pd.Index:
    return pd.Index(terms)


def create_term_series(estimate: Estimate, values: Array, name: str) -> pd.Series:
    """Index ``values`` by term, without a copy. Dropped coefficients are set to NaN in place."""
    values[estimate.prior.dropped_indices] = np.nan
    return pd.Series(values, _get_term_index(estimate.design.terms).view(), name=name, copy=False)


def create_coef_series(inference: Inference) -> pd.Series:
    return create_term_series(inference.estimate, inference.coef, "coef")


def create_covariance_table(inference: Inference) -> pd.DataFrame:
    estimate = inference.estimate
    check_covariance_size(estimate)
    matrix = inference.covariance.to_dense()
    matrix[estimate.prior.dropped_indices] = np.nan
    matrix[:, estimate.prior.dropped_indices] = np.nan
    terms = _get_term_index(estimate.design.terms)
    return pd.DataFrame(matrix, terms.copy(), terms.copy(), copy=False)


def get_reported_sigma(estimate: Estimate) -> float | None:
    """Return sigma: on the residual degrees of freedom if profiled, and otherwise at the mode."""
    if estimate.groups and estimate.groups.absorbs_sigma:
        return 0.0
    return estimate.residual_sd if estimate.is_profiled else estimate.sigma


def get_event_label(estimate: Estimate) -> Hashable | None:
    labels = estimate.design.response.labels
    return labels[1] if labels else None


def compute_site_modes(inference: Inference) -> dict[str, Array | float]:
    """Return the constrained value of each latent site at the mode."""
    estimate = inference.estimate
    family, sigma = estimate.family, estimate.sigma
    modes: dict[str, Array | float] = {"coef": inference.coef}
    if set(family.traits.auxiliary_names) - {"sigma"} or sigma is None:
        sites = family.kernels.constrain_sites(estimate.auxiliary[None])
        modes |= {name: np.array(value)[0] for name, value in sites.items()}
    if family.zero_index is not None and estimate.is_zero_probability_on_boundary:
        modes[str(family.zero_site)] = 0.0
    if sigma is not None:
        modes["sigma"] = sigma
    return modes


def compute_equivalent_lam(estimate: Estimate) -> float | None:
    """Return the ridge or lasso penalty with the same mode as the prior, if there is one."""
    summary = estimate.prior.summary
    if summary.sd is None:
        return 0.0 if estimate.prior.is_mle else summary.lam
    sd_at_unit_lam = _convert_lam_to_sd(estimate, 1.0, estimate.sigma)
    return (sd_at_unit_lam / summary.sd) ** (2 - summary.l1_ratio)


def compute_equivalent_prior_sd(estimate: Estimate) -> float | None:
    """Return the sd of the prior with the same mode as the penalty. An elastic net has none."""
    summary = estimate.prior.summary
    if not summary.lam:
        return math.inf if estimate.prior.is_mle else summary.sd
    if 0 < summary.l1_ratio < 1:
        return None
    return _convert_lam_to_sd(estimate, summary.lam, get_reported_sigma(estimate))


def _convert_lam_to_sd(estimate: Estimate, lam: float, sigma: float | None) -> float:
    sigma = sigma if estimate.is_profiled else None
    return compute_prior_sd(lam, estimate.prior.summary.l1_ratio, estimate.penalty_count, sigma)
