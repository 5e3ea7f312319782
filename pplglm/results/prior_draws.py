"""Draws from a regression's prior, and the prior's log density at posterior draws."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import biject_to

from pplglm.core.runtime import compile_function
from pplglm.core.types import Array
from pplglm.priors.distribution_prior import DistributionPrior
from pplglm.priors.sites import sample_parameters
from pplglm.sampling.target import ParameterDraws, SamplingOptions
from pplglm.solvers.estimate import Estimate


def find_unsampleable_parameters(estimate: Estimate) -> list[str]:
    """Return the terms and auxiliary parameters whose prior is improper or has no sampler."""
    prior, family = estimate.prior, estimate.family
    mask = prior.improper_mask
    for prior_term in prior.non_gaussian_terms:  # only a distribution has a sampler
        mask[prior_term.indices] |= not isinstance(prior_term, DistributionPrior)
    if prior.nonsmooth is not None:
        mask &= np.isinf(prior.nonsmooth.high - prior.nonsmooth.low)
        mask |= (prior.nonsmooth.l1_weight > 0) & (prior.gaussian.precision > 0)
    proper_names = {
        *family.traits.prior_names,
        *family.create_sampling_priors(),
        *prior.auxiliary_priors,
    }
    if prior.sigma is not None and not isinstance(prior.sigma, dist.ImproperUniform):
        proper_names.add("sigma")
    terms = [term for term, is_unsampleable in zip(estimate.design.terms, mask) if is_unsampleable]
    auxiliary_names = dict.fromkeys(family.traits.auxiliary_names)
    return terms + [name for name in auxiliary_names if name not in proper_names]


def sample_prior(estimate: Estimate, options: SamplingOptions) -> ParameterDraws:
    """Draw from the prior, and convert the draws to working coordinates."""
    design, rng = estimate.design, options.create_rng(4)
    auxiliary_names = dict.fromkeys(estimate.family.traits.auxiliary_names)

    def sample_sites(seed: jax.Array) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
        with handlers.trace() as trace, handlers.seed(rng_seed=jax.random.key(seed)):
            coef, values, factors = _run_prior_model(estimate)
        auxiliary = [jnp.zeros(0)]
        for name in auxiliary_names:
            is_positive = name == "sigma" or name in estimate.prior.auxiliary_priors
            is_positive &= estimate.family.traits.site_bounds[name] == (0, np.inf)
            support = dist.constraints.positive if is_positive else trace[name]["fn"].support
            auxiliary.append(jnp.ravel(biject_to(support).inv(values[name])))
        return coef, jnp.hstack(auxiliary), factors

    seeds = rng.integers(2**62, size=options.total_draw_count)
    coef, auxiliary, factors = jax.device_get(compile_function(jax.vmap(sample_sites))(seeds))
    coef = design.centring.to_working_direction(coef)
    coef[:, 0] -= design.centring.response_level
    groupings = design.encoder.groupings
    factors = [
        np.linalg.inv(grouping.basis) @ factor for grouping, factor in zip(groupings, factors)
    ]
    effects = [
        rng.normal(size=(options.total_draw_count, *grouping.shape)) @ factor.mT
        for grouping, factor in zip(groupings, factors)
    ]
    return ParameterDraws(coef, auxiliary, factors, effects)


def compute_log_prior(estimate: Estimate, parameters: ParameterDraws) -> dict[str, Array]:
    """Return each site's log density. Power scaling requires omitting the random effects."""
    design = estimate.design
    values = {"coef": design.centring.to_user_coefficients(parameters.coef)}
    if parameters.auxiliary.size:
        values |= jax.device_get(estimate.family.kernels.constrain_sites(parameters.auxiliary))
    if groups := estimate.groups:
        parts = groups.prior.hyperpriors, groups.groupings, parameters.covariance_factors
        for hyperprior, grouping, factors in zip(*parts):
            values |= hyperprior.compute_site_values(grouping, factors)

    def compute_log_densities(draw: dict[str, jax.Array]) -> dict[str, jax.Array]:
        model = handlers.substitute(partial(_run_prior_model, estimate), draw)
        return {
            name: site["fn"].log_prob(site["value"]).sum()
            for name, site in handlers.trace(model).get_trace().items()
            if site["type"] == "sample"
        }

    return jax.device_get(compile_function(jax.vmap(compute_log_densities))(values))


def _run_prior_model(estimate: Estimate) -> tuple[jax.Array, dict[str, jax.Array], list[jax.Array]]:
    """Sample the coefficients, the auxiliary parameters and the covariance factors."""
    factors = estimate.groups.prior.sample_factors() if estimate.groups else []
    prior_loss = estimate.create_density().prior_loss
    return *sample_parameters(prior_loss, estimate.family.create_sampling_priors()), factors
