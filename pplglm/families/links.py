"""Link functions, with inverses on the log scale so that they are accurate in both tails."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr
from scipy.special import logit, ndtri

from pplglm.core.types import Array
from pplglm.families.bernoulli import Bernoulli

type _Transform = Callable[[jax.Array], jax.Array]

_MAX_EXPONENT = 200.0
"""Beyond this, the second derivatives of ``exp(-exp(eta))`` would overflow."""


class Link(NamedTuple):
    function: Callable[[Array], Array]
    """Maps a mean to eta."""
    compute_mean: _Transform
    compute_log_mean: _Transform
    compute_log_complement: _Transform
    """The log of 1 minus the mean."""


def compute_log_complement(log_probability: jax.Array) -> jax.Array:
    """Return ``log(1 - p)``, accurately for any p."""
    is_small = log_probability < -1
    small, large = jnp.minimum(log_probability, -0.5), jnp.where(is_small, -1, log_probability)
    return jnp.where(is_small, jnp.log1p(-jnp.exp(small)), jnp.log(-jnp.expm1(large)))


def _compute_log_sigmoid(eta: jax.Array) -> jax.Array:
    return Bernoulli(eta, validate_args=False).log_prob(jnp.ones(()))


def _compute_cloglog(mean: Array) -> Array:
    return np.log(-np.log1p(-mean))


def _compute_log_survival(eta: jax.Array) -> jax.Array:
    return -jnp.exp(jnp.minimum(eta, _MAX_EXPONENT))


def _compute_cloglog_log_mean(eta: jax.Array) -> jax.Array:
    floor = -40.0  # below it, the mean is exp(eta) to full precision
    log_mean = compute_log_complement(_compute_log_survival(jnp.maximum(eta, floor - 1)))
    return jnp.where(eta < floor, eta, log_mean)


LINKS = {
    "identity": Link(np.positive, jnp.positive, jnp.log, lambda eta: jnp.log1p(-eta)),
    "log": Link(np.log, jnp.exp, jnp.positive, compute_log_complement),
    "inverse": Link(
        np.reciprocal, jnp.reciprocal, lambda eta: -jnp.log(eta), lambda eta: jnp.log1p(-1 / eta)
    ),
    "logit": Link(
        logit, jax.nn.sigmoid, _compute_log_sigmoid, lambda eta: _compute_log_sigmoid(-eta)
    ),
    "probit": Link(ndtri, jax.scipy.special.ndtr, log_ndtr, lambda eta: log_ndtr(-eta)),
    "cloglog": Link(
        _compute_cloglog,
        lambda eta: -jnp.expm1(_compute_log_survival(eta)),
        _compute_cloglog_log_mean,
        _compute_log_survival,
    ),
}

CUMULATIVE_LINKS = "logit", "probit", "cloglog"
"""Their inverses are CDFs."""

PROBABILITY_LINKS = *CUMULATIVE_LINKS, "log", "identity"
POSITIVE_LINKS = "log", "identity", "inverse"
REAL_LINKS = "identity", "log", "inverse"
"""The links that suit a mean of each range, with the default first."""


def apply_link(
    function: Callable[[jax.Array], dist.Distribution], default: str, name: str, eta: jax.Array
) -> dist.Distribution:
    """Call ``function``, which is written for the link ``default``, under the link ``name``."""
    link = LINKS[name]
    if default == "identity":
        return function(link.compute_mean(eta))
    log_mean = link.compute_log_mean(eta)
    return function(log_mean if default == "log" else log_mean - link.compute_log_complement(eta))
