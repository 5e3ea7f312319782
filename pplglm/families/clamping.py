"""Find the observations whose probability NumPyro clamps.

A clamped observation has a constant density and no gradient, so a solver would ignore it and
converge to a spurious mode. A density of zero makes the line search reject such points instead.
"""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions.discrete import HurdleProbs, ZeroInflatedProbs
from numpyro.primitives import Message

_MIN_COMPLEMENT = 1e-13
"""Below this, ``1 - p`` has fewer than three significant digits. NumPyro clamps it at 2e-16."""

_MIN_PROBABILITY = 1e-300

CLAMPING_REMEDY = (
    "NumPyro clamps probabilities near 0 and 1, so no observation may be less likely than "
    f"{_MIN_COMPLEMENT:g} under probs= or censoring. If one is, remove that outlier, or compute "
    "on the log scale, as in dist.Bernoulli(logits=log_p - log_not_p)."
)

_BINOMIAL = dist.BernoulliProbs, dist.BinomialProbs
_CENSORED = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)
_ZERO_MODIFIED = ZeroInflatedProbs, HurdleProbs
_WRAPPERS = dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution, *_ZERO_MODIFIED


def has_clamp(distribution: dist.Distribution) -> bool:
    while isinstance(distribution, _WRAPPERS):
        distribution = distribution.base_dist
    return isinstance(distribution, (*_BINOMIAL, *_CENSORED))


def compute_unclamped_log_prob(distribution: dist.Distribution, value: jax.Array) -> jax.Array:
    """Return ``log_prob(value)``, with ``-inf`` for each clamped observation."""
    log_density = distribution.log_prob(value)
    if not has_clamp(distribution):
        return log_density
    # A masked observation has a log density of zero, and stays masked.
    return jnp.where(_is_clamped(distribution, value) & (log_density != 0), -jnp.inf, log_density)


def _is_clamped(distribution: dist.Distribution, value: jax.Array) -> jax.Array:
    if isinstance(distribution, _BINOMIAL):
        probs, trials = distribution.probs, getattr(distribution, "total_count", 1)
        is_invalid = (probs < 0) | (probs > 1)
        is_certain = (value < trials) & (probs > 1 - _MIN_COMPLEMENT)
        return is_invalid | is_certain | (value > 0) & (probs < _MIN_PROBABILITY)
    base = distribution.base_dist
    if isinstance(distribution, dist.LeftCensoredDistribution):
        return distribution.censored & (base.cdf(value) < _MIN_PROBABILITY)
    if isinstance(distribution, dist.RightCensoredDistribution):
        return distribution.censored & (base.cdf(value) > 1 - _MIN_COMPLEMENT)
    if isinstance(distribution, dist.IntervalCensoredDistribution):
        is_left, is_right = distribution.left_censored, distribution.right_censored
        low, high = value[..., 0], value[..., 1]
        is_above = ~is_left & (base.cdf(low) > 1 - _MIN_COMPLEMENT)
        is_below = ~is_right & (base.cdf(high) < _MIN_PROBABILITY)
        return (is_above | is_below) & (is_left | is_right | (low != high))
    is_clamped = _is_clamped(base, value)
    if isinstance(distribution, dist.Independent):
        return is_clamped.any(axis=tuple(range(-distribution.reinterpreted_batch_ndims, 0)))
    return is_clamped & (value != 0) if isinstance(distribution, _ZERO_MODIFIED) else is_clamped


class Unclamp(handlers.Messenger):
    """A handler that applies ``compute_unclamped_log_prob`` to the observed sites of a model."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["is_observed"] and has_clamp(msg["fn"]):
            msg["fn"] = _Unclamped(msg["fn"])


class _Unclamped(dist.Distribution):
    pytree_data_fields = ("base_dist",)

    def __init__(self, base_dist: dist.Distribution) -> None:
        self.base_dist = base_dist
        super().__init__(base_dist.batch_shape, base_dist.event_shape, validate_args=False)

    def log_prob(self, value: jax.Array) -> jax.Array:
        return compute_unclamped_log_prob(self.base_dist, value)
