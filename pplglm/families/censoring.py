"""A censored response, and the log tail probabilities that its likelihood needs."""

from functools import singledispatch

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import betainc, gammainc, gammaincc, log_ndtr
from numpyro.distributions import constraints

from pplglm.families.elementwise import Elementwise, preaccumulate_derivatives

SIDE_CODES = {"left": -1, "right": 1}

_MIN_PROBABILITY, _MIN_COMPLEMENT = 1e-300, 1e-13

_DIFFERENCE_STEP = 0.02
_DIFFERENCE_NODES, _DIFFERENCE_WEIGHTS = np.array([-2, -1, 1, 2]), np.array([1, -8, 8, -1]) / 12


class Censored(dist.Distribution):
    """A left-censored value is at most y, and a right-censored one at least y.

    The moments and draws are of the uncensored response. NumPyro's own censored distributions take
    ``1 - cdf``, which loses the far tail.
    """

    pytree_data_fields = ("base_dist", "codes")
    pytree_aux_fields = ("sides",)

    def __init__(
        self, base_dist: dist.Distribution, codes: jax.Array, sides: tuple[str, ...]
    ) -> None:
        self.base_dist, self.codes, self.sides = base_dist, codes, sides
        super().__init__(base_dist.batch_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return self.base_dist.support

    @property
    def mean(self) -> jax.Array:
        return self.base_dist.mean

    @property
    def variance(self) -> jax.Array:
        return self.base_dist.variance

    def cdf(self, value: jax.Array) -> jax.Array:
        return self.base_dist.cdf(value)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return self.base_dist.sample(key, sample_shape)

    def log_prob(self, value: jax.Array) -> jax.Array:
        log_density = self.base_dist.log_prob(value)
        for side in self.sides:
            log_tail = compute_log_tail(self.base_dist, 1.0 * value, side == "right")
            log_density = jnp.where(self.codes == SIDE_CODES[side], log_tail, log_density)
        return log_density


@singledispatch
def compute_log_tail(distribution: dist.Distribution, y: jax.Array, is_upper: bool) -> jax.Array:
    """Return the log of P(Y >= y) if ``is_upper``, and otherwise of P(Y <= y)."""
    if not is_upper:
        return _compute_log(distribution.cdf(y))
    below = distribution.cdf(y - distribution.support.is_discrete)
    return _compute_log(1 - below, _MIN_COMPLEMENT)


@compute_log_tail.register
def _compute_normal_tail(distribution: dist.Normal, y: jax.Array, is_upper: bool) -> jax.Array:
    z = (y - distribution.loc) / distribution.scale
    return log_ndtr(-z if is_upper else z)


@compute_log_tail.register
def _compute_lognormal_tail(
    distribution: dist.LogNormal, y: jax.Array, is_upper: bool
) -> jax.Array:
    return compute_log_tail(distribution.base_dist, jnp.log(y), is_upper)


@compute_log_tail.register
def _compute_weibull_tail(distribution: dist.Weibull, y: jax.Array, is_upper: bool) -> jax.Array:
    hazard = jnp.exp(distribution.concentration * jnp.log(y / distribution.scale))
    return -hazard if is_upper else _compute_log(-jnp.expm1(-hazard))


@compute_log_tail.register
def _compute_poisson_tail(distribution: dist.Poisson, y: jax.Array, is_upper: bool) -> jax.Array:
    if not is_upper:
        return _compute_log(gammaincc(y + 1, distribution.rate))
    return jnp.where(y > 0, _compute_log(gammainc(jnp.maximum(y, 1), distribution.rate)), 0)


@compute_log_tail.register
def _compute_gamma_tail(distribution: dist.Gamma, y: jax.Array, is_upper: bool) -> jax.Array:
    def compute_tail(log_shape: jax.Array, log_x: jax.Array) -> jax.Array:
        function = gammaincc if is_upper else gammainc
        return _compute_log(function(jnp.exp(log_shape), jnp.exp(log_x)))

    shape = distribution.concentration
    return _evaluate_differentiably(
        compute_tail, shape, jnp.log(shape), jnp.log(distribution.rate * y)
    )


@compute_log_tail.register
def _compute_beta_tail(distribution: dist.Beta, y: jax.Array, is_upper: bool) -> jax.Array:
    a, b = distribution.concentration1, distribution.concentration0
    return _compute_log_beta_tail(a, b, jnp.log(y) - jnp.log1p(-y), is_upper, a + b)


@compute_log_tail.register
def _compute_negative_binomial_tail(
    distribution: dist.NegativeBinomialLogits, y: jax.Array, is_upper: bool
) -> jax.Array:
    count = jnp.maximum(y + (not is_upper), 1)
    shapes = count, distribution.total_count
    log_tail = _compute_log_beta_tail(*shapes, distribution.logits, not is_upper, count)
    return jnp.where(is_upper & (y == 0), 0, log_tail)


@compute_log_tail.register
def _compute_student_tail(distribution: dist.StudentT, y: jax.Array, is_upper: bool) -> jax.Array:
    half_df, z = distribution.df / 2, (y - distribution.loc) / distribution.scale
    log_odds = 2 * jnp.arcsinh(z / jnp.sqrt(distribution.df))  # of a symmetric beta variable
    return _compute_log_beta_tail(half_df, half_df, log_odds, is_upper, half_df)


def _compute_log_beta_tail(
    a: jax.Array, b: jax.Array, log_odds: jax.Array, is_upper: bool, precision: jax.Array
) -> jax.Array:
    def compute_lower_tail(log_a: jax.Array, log_b: jax.Array, log_odds: jax.Array) -> jax.Array:
        return _compute_log(betainc(jnp.exp(log_a), jnp.exp(log_b), jax.nn.sigmoid(log_odds)))

    a, b, log_odds = (b, a, -log_odds) if is_upper else (a, b, log_odds)
    return _evaluate_differentiably(compute_lower_tail, precision, jnp.log(a), jnp.log(b), log_odds)


def _evaluate_differentiably(
    function: Elementwise, precision: jax.Array, *arguments: jax.Array
) -> jax.Array:
    """Differentiate by central differences: JAX cannot do so in a gamma's or a beta's shapes.

    ``function`` must vary on a scale of at least ``(1 + precision) ** -0.5`` in each argument.
    """
    evaluate = preaccumulate_derivatives(lambda _, *values: function(*values), _estimate_derivative)
    step = jax.lax.stop_gradient(_DIFFERENCE_STEP / jnp.sqrt(1.0 + precision))
    shape = jnp.broadcast_shapes(*map(jnp.shape, (step, *arguments)))
    return evaluate(*(jnp.broadcast_to(value, shape) for value in (step, *arguments)))


def _estimate_derivative(function: Elementwise, index: int, *arguments: jax.Array) -> jax.Array:
    """The first argument is the step, which is a constant."""
    step = arguments[0]
    nodes, shifted = _DIFFERENCE_NODES.reshape(-1, *[1] * step.ndim), list(arguments)
    shifted[index] += step * nodes
    slope = jnp.tensordot(_DIFFERENCE_WEIGHTS, function(*jnp.broadcast_arrays(*shifted)), 1) / step
    return jnp.where(jnp.isfinite(slope) & (index > 0), slope, 0)


def _compute_log(probability: jax.Array, min_probability: float = _MIN_PROBABILITY) -> jax.Array:
    """An inaccurate probability counts as zero, so that the line search rejects the point."""
    is_accurate = probability > min_probability
    return jnp.where(is_accurate, jnp.log(jnp.where(is_accurate, probability, 1)), -jnp.inf)
