"""The Weibull family, with a log link for its scale: an accelerated failure time model."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from pplglm.families.family import FLAT_POSITIVE, Family


class LogWeibull(dist.Weibull):
    """Parameterized by the log scale, so that second derivatives are accurate far from y."""

    pytree_data_fields = ("log_scale",)

    def __init__(self, log_scale: jax.Array, shape: jax.Array) -> None:
        self.log_scale = log_scale
        super().__init__(jnp.exp(log_scale), shape)

    def log_prob(self, value: jax.Array) -> jax.Array:
        log_hazard = self.concentration * (jnp.log(value) - self.log_scale)
        return jnp.log(self.concentration / value) + log_hazard - jnp.exp(log_hazard)


def weibull(eta: jax.Array) -> dist.Distribution:
    return LogWeibull(eta, numpyro.sample("shape", FLAT_POSITIVE))


FAMILY = Family("weibull", weibull, link_function=np.log, links=("log",), adjusts_auxiliary=False)
