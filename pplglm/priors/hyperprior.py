"""The prior on the covariance of a grouping factor's random effects. A mode does not use it."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.linalg import block_diag

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.data.table import create_unknown_name_error
from pplglm.design.groups import Grouping
from pplglm.priors.distributions import check_positive_prior, describe_distribution

type SDPriors = dict[str, dist.Distribution]
"""By grouping factor, the user's prior on the sds of its effects, in the units of the data."""

_LKJ_CONCENTRATION = 2.0
"""Above 1, it keeps correlations away from plus or minus 1."""


class Hyperprior(NamedTuple):
    """Independent sds, and LKJ correlations within each block of terms.

    By default the sds are half-normal, and both are on the standardized columns. With
    ``sd_prior``, both are on the user's columns.
    """

    basis: Array
    """Standardizes the columns: see ``Grouping.basis``."""
    default_scale: float
    sd_prior: dist.Distribution | None = None

    def sample_factor(self, name: str, block_sizes: tuple[int, ...]) -> jax.Array:
        """Declare the NumPyro sites, and return a covariance factor for the user's columns."""
        units, is_centred = self.basis.diagonal().copy(), np.triu(self.basis, 1).any()
        if self.sd_prior is not None:
            sd_prior = jax.tree.map(np.array, self.sd_prior).expand([len(units)])
            return _sample_sds_and_correlations(name, "_sd", sd_prior, block_sizes)
        sd_prior = dist.HalfNormal(self.default_scale * units)
        suffix = "_sd_at_means" if is_centred else "_sd"
        factor = (self.basis / units) @ _sample_sds_and_correlations(
            name, suffix, sd_prior, block_sizes
        )
        if is_centred:
            numpyro.deterministic(f"{name}_sd", jnp.linalg.norm(factor, axis=1))
        return factor

    def sample_standardized_factor(self, name: str, block_sizes: tuple[int, ...]) -> jax.Array:
        """Declare the default prior's sites. ``compute_log_ratio`` corrects their density."""
        sd_prior = dist.HalfNormal(self.default_scale * np.ones(len(self.basis)))
        return _sample_sds_and_correlations(name, "_sd", sd_prior, block_sizes)

    def compute_log_ratio(self, factor: jax.Array, block_sizes: tuple[int, ...]) -> jax.Array:
        """Return the log of this density over the default's, at a standardized ``factor``."""
        if self.sd_prior is None:
            return jnp.zeros(())
        sds, user_sds = (jnp.linalg.norm(f, axis=1) for f in (factor, self.basis @ factor))
        is_supported = self.sd_prior.support(user_sds)
        log_density = jnp.where(is_supported, self.sd_prior.log_prob(user_sds), -jnp.inf)
        # As a density of a block's covariance, which changes basis linearly, each sd has a power
        # of -size from the Jacobian, and one of -2 (concentration - 1) from LKJ's determinant.
        powers = np.repeat(block_sizes, block_sizes)
        powers = powers + 2 * (_LKJ_CONCENTRATION - 1) * (powers > 1)
        log_ratio = log_density - dist.HalfNormal(self.default_scale).log_prob(sds)
        return (log_ratio - powers * jnp.log(user_sds / sds)).sum()

    def compute_site_values(self, grouping: Grouping, factors: Array) -> dict[str, Array]:
        """Return the sites' values, for a stack of factors on the standardized columns."""
        name, units = grouping.site_name, self.basis.diagonal()
        if self.sd_prior is not None:
            r_factors = np.linalg.qr((self.basis @ factors).mT, "r")
            factors = r_factors.mT * np.sign(r_factors.diagonal(0, 1, 2))[:, None]
            units = np.ones(len(units))
        sds = np.linalg.norm(factors, axis=2)
        sites = {f"{name}_sd{suffix}": sds * units for suffix in ("", "_at_means")}
        for k, span in enumerate(grouping.block_slices):
            sites[f"{name}_corr_root_{k}"] = (factors / sds[..., None])[:, span, span]
        return sites

    def describe_prior(self, grouping: Grouping) -> str:
        if self.sd_prior is None:
            centred_mask, scales = np.triu(self.basis, 1).any(axis=1), self.basis.diagonal()
            parts = [
                f"{term}{' at the means' * bool(is_centred)} ~ HalfNormal({scale:.4g})"
                for term, is_centred, scale in zip(
                    grouping.terms, centred_mask, self.default_scale * scales
                )
            ]
        else:
            parts = [
                f"{term} ~ {describe_distribution(self._get_term_prior(index))}"
                for index, term in enumerate(grouping.terms)
            ]
        has_correlations = max(grouping.block_sizes) > 1
        correlations = f"; correlations ~ LKJ({_LKJ_CONCENTRATION:g})" * has_correlations
        return f"sd by {grouping.name} of {', of '.join(parts)}{correlations}"

    def _get_term_prior(self, index: int) -> dist.Distribution:
        size = len(self.basis)
        return jax.tree.map(lambda v: v[index] if np.shape(v) == (size,) else v, self.sd_prior)


def resolve_sd_priors(spec: object, groupings: tuple[Grouping, ...]) -> SDPriors:
    """Validate ``group_prior=``: one distribution, or a dict from grouping factor to one."""
    if spec is None:
        return {}
    if not groupings:
        raise DataError("group_prior= requires random effects such as (1 | g). Omit it.")
    term_counts = {grouping.name: len(grouping.terms) for grouping in groupings}
    specs = spec if isinstance(spec, Mapping) else dict.fromkeys(term_counts, spec)
    for name in specs:
        if name not in term_counts:
            raise create_unknown_name_error("grouping factor", str(name), term_counts)
    return {
        name: check_positive_prior(value, f"{name}_sd", term_counts[name])
        for name, value in specs.items()
        if value is not None
    }


def _sample_sds_and_correlations(
    name: str, sd_suffix: str, sd_prior: dist.Distribution, block_sizes: tuple[int, ...]
) -> jax.Array:
    """Return the lower Cholesky factor of the covariance."""
    sds = jnp.asarray(numpyro.sample(name + sd_suffix, sd_prior.to_event()))
    correlations = [
        numpyro.sample(f"{name}_corr_root_{k}", dist.LKJCholesky(size, _LKJ_CONCENTRATION))
        if size > 1
        else jnp.ones((1, 1))
        for k, size in enumerate(block_sizes)
    ]
    return sds[:, None] * block_diag(*correlations)
