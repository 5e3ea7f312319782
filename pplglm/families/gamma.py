"""The gamma family, with a log link: a positive response whose sd is proportional to its mean."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import gammaln

from pplglm.families.family import FLAT_POSITIVE, Family
from pplglm.families.links import POSITIVE_LINKS


class LogGamma(dist.Gamma):
    """Parameterized by the log rate, so that second derivatives are accurate at large means."""

    pytree_data_fields = ("log_rate",)

    def __init__(self, shape: jax.Array, log_rate: jax.Array) -> None:
        self.log_rate = log_rate
        super().__init__(shape, jnp.exp(log_rate))

    def log_prob(self, value: jax.Array) -> jax.Array:
        shape, log_value = self.concentration, jnp.log(value)
        return shape * (self.log_rate + log_value) - self.rate * value - log_value - gammaln(shape)


def gamma(eta: jax.Array) -> dist.Distribution:
    shape = numpyro.sample("shape", FLAT_POSITIVE)
    return LogGamma(shape, jnp.log(shape) - eta)


FAMILY = Family(
    "gamma",
    gamma,
    link_function=np.log,
    links=POSITIVE_LINKS,
    precision_power=1.0,
    has_dispersion=True,
)
