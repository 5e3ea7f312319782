"""The Tweedie family, with a log link: a Poisson number of gamma amounts, which may be zero."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import gammaln, logsumexp
from numpyro.distributions import constraints

from pplglm.families.censoring import compute_log_tail
from pplglm.families.family import FLAT_POSITIVE, Family
from pplglm.families.links import POSITIVE_LINKS

_FLAT_POWER = dist.ImproperUniform(constraints.interval(1.0, 2.0), (), ())

_TERM_OFFSETS = np.arange(-17.0, 23)
_MIN_TERMS_PER_SD = 1.5
"""A smooth bell sums as well from so few terms as from all of them, to about nine digits."""


class Tweedie(dist.Distribution):
    """Its variance is ``dispersion * mean**power``; its density, Dunn and Smyth's (2005) sum."""

    support = constraints.nonnegative
    pytree_data_fields = ("log_mean", "dispersion", "power")

    def __init__(self, log_mean: jax.Array, dispersion: jax.Array, power: jax.Array) -> None:
        self.log_mean, self.dispersion, self.power = log_mean, dispersion, power
        super().__init__(jnp.shape(log_mean), validate_args=False)

    @property
    def mean(self) -> jax.Array:
        return jnp.exp(self.log_mean)

    @property
    def variance(self) -> jax.Array:
        return self.dispersion * jnp.exp(self.power * self.log_mean)

    def log_prob(self, value: jax.Array) -> jax.Array:
        rate, shape, scale = self._convert_parameters(self.log_mean)
        log_value = jnp.log(jnp.where(value > 0, value, 1))
        # The terms do not depend on the mean, and peak at the rate of a mean equal to the value.
        peak_rate, _, peak_scale = self._convert_parameters(log_value)
        counts, stride = _choose_counts(peak_rate, peak_rate * (self.power - 1))
        slope = jnp.log(peak_rate) + shape * (log_value - jnp.log(peak_scale))
        log_terms = counts * slope - gammaln(counts + 1) - gammaln(counts * shape)
        log_series = logsumexp(log_terms, axis=0) + jnp.log(stride) - log_value
        return jnp.where(value > 0, log_series - value / scale, 0) - rate

    def cdf(self, value: jax.Array) -> jax.Array:
        return jnp.exp(compute_log_tail(self, value, False))

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        count_key, amount_key = jax.random.split(key)
        rate, shape, scale = self._convert_parameters(self.log_mean)
        counts = jax.random.poisson(count_key, rate, sample_shape + self.batch_shape)
        return (counts > 0) * scale * jax.random.gamma(amount_key, shape * jnp.maximum(counts, 1))

    def _convert_parameters(self, log_mean: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the Poisson's rate, and the gamma's shape and scale."""
        lower, upper = self.power - 1, 2 - self.power
        rate = jnp.exp(upper * log_mean) / (self.dispersion * upper)
        return rate, upper / lower, self.dispersion * lower * jnp.exp(lower * log_mean)


@compute_log_tail.register
def _compute_tweedie_tail(distribution: Tweedie, y: jax.Array, is_upper: bool) -> jax.Array:
    rate, shape, scale = distribution._convert_parameters(distribution.log_mean)
    counts, stride = _choose_counts(rate, rate)
    log_weights = jnp.log(stride) + counts * jnp.log(rate) - rate - gammaln(counts + 1)
    amounts = dist.Gamma(counts * shape, 1 / scale, validate_args=False)
    log_terms = log_weights + compute_log_tail(amounts, jnp.where(y > 0, y, 1), is_upper)
    log_tail = logsumexp(log_terms, axis=0)
    if is_upper:
        return jnp.where(y > 0, log_tail, 0)
    return jnp.where(y > 0, jnp.logaddexp(-rate, log_tail), -rate)


def _choose_counts(peak: jax.Array, variance: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return evenly spaced positive counts around ``peak``, on a first axis, and their spacing."""
    peak, sd = jax.lax.stop_gradient((peak, jnp.sqrt(variance)))
    stride = jnp.maximum(jnp.floor(sd / _MIN_TERMS_PER_SD), 1)
    centre = jnp.maximum(jnp.round(peak), 1 - stride * _TERM_OFFSETS[0])
    return centre + stride * _TERM_OFFSETS.reshape(-1, *[1] * centre.ndim), stride


def tweedie(eta: jax.Array) -> dist.Distribution:
    dispersion = numpyro.sample("dispersion", FLAT_POSITIVE)
    return Tweedie(eta, dispersion, numpyro.sample("power", _FLAT_POWER))


FAMILY = Family(
    "tweedie",
    tweedie,
    link_function=np.log,
    links=POSITIVE_LINKS,
    precision_power=-1.0,
    is_regular=False,
    boundary_remedy='With no zeros use family="gamma", and for counts family="poisson".',
    max_auxiliary={"power": 7.0},
    create_sampling_priors=lambda: {"power": dist.Uniform(1, 2)},
)
