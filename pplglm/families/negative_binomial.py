"""The negative binomial family, with a log link: the variance is mean + mean^2 / concentration."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import gammaln

from pplglm.families.bernoulli import Bernoulli
from pplglm.families.family import FLAT_POSITIVE, Family
from pplglm.families.links import POSITIVE_LINKS


class NegativeBinomial(dist.NegativeBinomialLogits):
    """The number of events before ``total_count`` non-events, accurate in both tails."""

    def log_prob(self, value: jax.Array) -> jax.Array:
        trial, count = Bernoulli(self.logits), self.total_count
        log_binomial = _compute_log_rising_factorial(count, value) - gammaln(value + 1)
        log_event, log_non_event = trial.log_prob(jnp.ones(())), trial.log_prob(jnp.zeros(()))
        return log_binomial + value * log_event + count * log_non_event


def _compute_log_rising_factorial(x: jax.Array, n: jax.Array) -> jax.Array:
    """Return ``gammaln(x + n) - gammaln(x)``, by Stirling's series where that would cancel."""
    series = (x + n - 0.5) * jnp.log1p(n / x) + n * (jnp.log(x) - 1) - n / (12 * x * (x + n))
    return jnp.where(x > 1e3, series, gammaln(x + n) - gammaln(x))


def negative_binomial(eta: jax.Array) -> dist.Distribution:
    concentration = numpyro.sample("concentration", FLAT_POSITIVE)
    return NegativeBinomial(concentration, eta - jnp.log(concentration))


FAMILY = Family(
    "negative_binomial",
    negative_binomial,
    link_function=np.log,
    links=POSITIVE_LINKS,
    boundary_remedy='The counts are not overdispersed: use family="poisson". With many columns, a '
    "stronger prior on the slopes may also serve.",
    boundary_families=("poisson",),
    # The likelihood tends to the Poisson one, so a flat prior would give an improper posterior.
    create_sampling_priors=lambda: {"concentration": dist.InverseGamma(0.4, 0.3)},
)
