"""Priors given as NumPyro distributions: one for all slopes, or a dict by term."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.families.family import Family
from pplglm.priors.distributions import (
    check_coefficient_prior,
    describe_distribution,
    unwrap_distribution,
)
from pplglm.priors.gaussian import GaussianPrior
from pplglm.priors.nonsmooth import NonsmoothPrior
from pplglm.priors.prior import Prior, PriorSummary, create_prior
from pplglm.priors.term import SmoothPrior
from pplglm.priors.user_defined import add_fingerprint


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DistributionPrior(SmoothPrior):
    """A distribution that is neither normal nor Laplace. Its bounds are a separate term."""

    distribution: dist.Distribution

    def compute_loss(self, coef: Array, hyperparameters: Array) -> jax.Array:
        return -jnp.sum(self.distribution.log_prob(coef[self.indices]))

    def bind_design(self, design: Design, family: Family) -> Self:
        return replace(self, distribution=add_fingerprint(self.distribution, self.indices.shape))


def get_distribution_terms(terms: tuple[SmoothPrior, ...]) -> tuple[DistributionPrior, ...]:
    return tuple(term for term in terms if isinstance(term, DistributionPrior))


@create_prior.register
def create_slope_prior(spec: dist.Distribution, design: Design, family: Family) -> Prior:
    slope_indices = np.flatnonzero(design.slope_mask)
    return _split_into_terms({"slopes": (slope_indices, spec)}, design)


@create_prior.register(Mapping)
def create_prior_by_term(spec: Mapping[Any, Any], design: Design, family: Family) -> Prior:
    entries = {str(name): (design.get_term_indices(str(name)), spec[name]) for name in spec}
    indices = [index for term_indices, _ in entries.values() for index in term_indices]
    if len(set(indices)) < len(indices):
        raise DataError("A coefficient has two priors: its own and its term's. Remove one.")
    entries = {name: entry for name, entry in entries.items() if entry[1] is not None}
    return _split_into_terms(entries, design)


def _split_into_terms(entries: dict[str, tuple[Array, Any]], design: Design) -> Prior:
    """Route each distribution to the kind of term that solves it most cheaply."""
    gaussian = GaussianPrior.create_flat(design.coef_count)
    nonsmooth = NonsmoothPrior.create_flat(design.coef_count)
    terms, distributions, descriptions = [], [], []
    for name, (indices, spec) in entries.items():
        distribution, low, high = check_coefficient_prior(spec, name, len(indices))
        nonsmooth.low[indices], nonsmooth.high[indices] = low, high
        if isinstance(distribution, dist.Normal):
            gaussian.loc[indices] = distribution.loc
            gaussian.precision[indices] = np.asarray(distribution.scale) ** -2.0
        elif isinstance(distribution, dist.Laplace):
            nonsmooth.loc[indices] = distribution.loc
            nonsmooth.l1_weight[indices] = 1 / np.asarray(distribution.scale)
        elif distribution is not None and len(indices):
            terms.append(DistributionPrior(indices, distribution))
        descriptions.append(f"{name} ~ {describe_distribution(spec)}")
        unwrapped = unwrap_distribution(spec, name)
        if len(indices) and not isinstance(unwrapped, dist.ImproperUniform):
            distributions.append((indices, unwrapped))
    prior = Prior(
        gaussian, PriorSummary(), (*terms,), nonsmooth if len(nonsmooth.indices) else None
    )
    if prior.is_flat:
        return Prior.create_flat(design.coef_count)
    sd = None if terms else _find_common_sd(gaussian, nonsmooth, design.slopes)
    summary = PriorSummary(
        "; ".join(descriptions),
        sd=sd,
        l1_ratio=float(sd is not None and prior.nonsmooth is not None),
        distributions=(*distributions,),
    )
    return replace(prior, summary=summary)


def _find_common_sd(
    gaussian: GaussianPrior, nonsmooth: NonsmoothPrior, slopes: slice
) -> float | None:
    """Return the slopes' sd, if the prior is equivalent to ridge or to the lasso."""
    is_mixed = gaussian.precision.any() and nonsmooth.has_prior.any()
    if is_mixed or gaussian.loc.any() or nonsmooth.loc.any() or nonsmooth.is_bounded.any():
        return None
    inverse_sds = np.sqrt(gaussian.precision) + nonsmooth.l1_weight / math.sqrt(2)
    if inverse_sds[: slopes.start].any() or np.ptp(inverse_sds[slopes]):
        return None
    return float(1 / inverse_sds[-1])
