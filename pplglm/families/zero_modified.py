"""Counts whose zeros have a probability of their own: zero-inflated and hurdle distributions.

NumPyro's versions clamp that probability, so that a far row would stop counting.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from pplglm.families.censoring import compute_log_tail
from pplglm.families.links import compute_log_complement

ZERO_SITE = "zero_probability"

_FLAT_PROBABILITY = dist.ImproperUniform(constraints.unit_interval, (), ())

_MIN_PROBABILITY = 1e-150
"""Its square does not underflow in a second derivative."""


class ZeroModified(dist.Distribution):
    """Zero with ``zero_probability``. Otherwise it is a count: a positive one, in a hurdle."""

    support = constraints.nonnegative_integer
    pytree_data_fields = ("counts", "zero_probability")
    pytree_aux_fields = ("is_hurdle",)

    def __init__(
        self, counts: dist.Distribution, zero_probability: jax.Array, is_hurdle: bool
    ) -> None:
        self.counts, self.zero_probability, self.is_hurdle = counts, zero_probability, is_hurdle
        super().__init__(counts.batch_shape, validate_args=False)

    @property
    def mean(self) -> jax.Array:
        return self._count_weight * self.counts.mean

    @property
    def variance(self) -> jax.Array:
        return self._count_weight * (self.counts.variance + self.counts.mean**2) - self.mean**2

    def log_prob(self, value: jax.Array) -> jax.Array:
        is_zero, log_count = value == 0, self.counts.log_prob(1.0 * value)
        probability = self.zero_probability
        log_positive = jnp.log1p(-jnp.where(is_zero, 0, probability)) + log_count
        if not self.is_hurdle:
            probability += (1 - probability) * jnp.exp(jnp.where(is_zero, log_count, 0))
        is_accurate = probability > _MIN_PROBABILITY
        log_zero = jnp.where(is_accurate, jnp.log(jnp.where(is_accurate, probability, 1)), -jnp.inf)
        return jnp.where(is_zero, log_zero, log_positive - self._log_normalizer)

    def cdf(self, value: jax.Array) -> jax.Array:
        return -jnp.expm1(compute_log_tail(self, value + 1, True))

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        zero_key, count_key = jax.random.split(key)
        shape = sample_shape + self.batch_shape
        is_zero = jax.random.bernoulli(zero_key, self.zero_probability, shape)
        counts = self.counts.expand(shape)
        draws = (
            _sample_positive(self.counts, count_key, shape)
            if self.is_hurdle
            else counts.sample(count_key)
        )
        return jnp.where(is_zero, 0, draws)

    @property
    def _log_normalizer(self) -> jax.Array | float:
        return (
            compute_log_complement(self.counts.log_prob(jnp.zeros(()))) if self.is_hurdle else 0.0
        )

    @property
    def _count_weight(self) -> jax.Array:
        """The multiplier of a positive count's probability."""
        return (1 - self.zero_probability) * jnp.exp(-self._log_normalizer)


def _sample_positive(
    counts: dist.Distribution, key: jax.Array, shape: tuple[int, ...]
) -> jax.Array:
    """Draw when a Poisson process has its first event in a unit of time, and then count the rest.

    Rejecting zeros could take without limit. A negative binomial's rate is a gamma variable.
    """
    time_key, rate_key, count_key = jax.random.split(key, 3)
    event_probability = -jnp.expm1(counts.log_prob(jnp.zeros(())))
    hazard = -jnp.log1p(-event_probability * jax.random.uniform(time_key, shape))
    if isinstance(counts, dist.Poisson):
        remaining_rate = counts.rate - hazard
    else:
        scale = jnp.exp(counts.logits)
        time = jnp.expm1(hazard / counts.total_count) / scale
        gamma = jax.random.gamma(rate_key, counts.total_count + 1, shape)
        remaining_rate = gamma / (1 / scale + time) * (1 - time)
    return 1 + jax.random.poisson(count_key, jnp.maximum(remaining_rate, 0))


@compute_log_tail.register
def _compute_zero_modified_tail(
    distribution: ZeroModified, y: jax.Array, is_upper: bool
) -> jax.Array:
    threshold = y + (not is_upper)
    log_tail = compute_log_tail(distribution.counts, jnp.maximum(threshold, 1), True)
    log_tail += jnp.log(distribution._count_weight)
    return jnp.where(threshold > 0, log_tail, 0) if is_upper else compute_log_complement(log_tail)


def modify_zeros(
    function: Callable[[jax.Array], dist.Distribution], is_hurdle: bool, eta: jax.Array
) -> dist.Distribution:
    zero_probability = numpyro.sample(ZERO_SITE, _FLAT_PROBABILITY)
    return ZeroModified(function(eta), jnp.asarray(zero_probability), is_hurdle)
