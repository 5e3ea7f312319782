"""The Poisson family: counts, with a log link."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from pplglm.families.family import Family
from pplglm.families.links import POSITIVE_LINKS


class LogPoisson(dist.Poisson):
    """Parameterized by the log rate, so that second derivatives are accurate at small rates."""

    pytree_data_fields = ("log_rate",)
    likelihood_support = constraints.nonnegative
    """``log_prob`` also accepts non-integers, such as rates, as a pseudo-likelihood."""

    def __init__(self, log_rate: jax.Array) -> None:
        self.log_rate = log_rate
        super().__init__(jnp.exp(log_rate))

    def log_prob(self, value: jax.Array) -> jax.Array:
        return value * self.log_rate - self.rate - gammaln(value + 1)


class ExposureRates(dist.Distribution):
    """Counts divided by their exposures."""

    support = constraints.nonnegative
    pytree_data_fields = ("counts", "exposures")

    def __init__(self, counts: dist.Distribution, exposures: ArrayLike) -> None:
        self.counts, self.exposures = counts, exposures
        super().__init__(counts.batch_shape, validate_args=False)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return self.counts.sample(key, sample_shape) / self.exposures

    def log_prob(self, value: ArrayLike) -> ArrayLike:
        return self.counts.log_prob(value * self.exposures)


def poisson(eta: jax.Array) -> dist.Distribution:
    return LogPoisson(eta)


FAMILY = Family("poisson", poisson, link_function=np.log, links=POSITIVE_LINKS, has_exposures=True)
