"""Linear and logistic regression, as plain NumPyro models.

They are built on the same family functions as the fits, and work with NumPyro's ``SVI``, ``NUTS``
and ``Predictive``.
``X`` is the complete design matrix: include a column of ones for an intercept.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import constraints

from pplglm.core.errors import DataError, format_values
from pplglm.core.types import Operand
from pplglm.data.columns import convert_to_numbers, read_column
from pplglm.families import FAMILIES
from pplglm.families.bernoulli import TrialProportions
from pplglm.families.family import FLAT_POSITIVE

__all__ = ["linear", "logistic"]


def linear(
    X: Operand,
    y: ArrayLike | None = None,
    prior: dist.Distribution | Callable[[ArrayLike], dist.Distribution] | None = None,
    sigma: ArrayLike | dist.Distribution | None = None,
    counts: ArrayLike = 1.0,
    offset: ArrayLike = 0.0,
) -> None:
    """Declare ``y ~ Normal(X @ coef + offset, sigma)``, with sites ``coef``, ``sigma`` and ``y``.

    ``prior`` is a distribution for the coefficients, a function from sigma to one (as ridge
    needs), or ``None`` for flat. ``sigma`` is a known number, a prior, or ``None`` for flat.
    ``counts`` is the frequency weight of each row.
    """
    sigma = FLAT_POSITIVE if sigma is None else sigma
    if isinstance(sigma, dist.Distribution):
        sigma = numpyro.sample("sigma", sigma)
    if prior is not None and not isinstance(prior, dist.Distribution):
        prior = prior(sigma)
    eta = X @ _sample_coef(prior, X.shape[1]) + offset
    with handlers.block(hide=["sigma"]), handlers.substitute(data={"sigma": sigma}):
        response = FAMILIES["linear"].function(eta)
    with handlers.scale(scale=counts):
        numpyro.sample("y", response, obs=_read_response(y, eta))


def logistic(
    X: Operand,
    y: ArrayLike | None = None,
    prior: dist.Distribution | None = None,
    counts: ArrayLike = 1.0,
    offset: ArrayLike = 0.0,
) -> None:
    """Declare ``y ~ Bernoulli(sigmoid(X @ coef + offset))``, with sites ``coef`` and ``y``.

    ``y`` is 0 or 1, -1 or +1, or the proportion of events among a row's ``counts`` trials.
    """
    eta = X @ _sample_coef(prior, X.shape[1]) + offset
    y = _encode_labels(_read_response(y, eta))
    with handlers.scale(scale=counts):
        numpyro.sample("y", TrialProportions(FAMILIES["logistic"].function(eta), counts), obs=y)


def _read_response(y: ArrayLike | None, eta: jax.Array) -> ArrayLike | None:
    """Flatten ``y``, since the shape (n, 1) would broadcast against ``eta`` to (n, n)."""
    if y is None:
        return None
    y = y if isinstance(y, jax.Array) else convert_to_numbers(read_column(y, "y"), "y")
    if eta.shape != (len(eta),) or y.shape not in (eta.shape, (len(eta), 1)):
        raise DataError(
            f"y has shape {y.shape}, and X @ coef + offset has shape {eta.shape}. Give y and "
            "offset one value for each row of X."
        )
    return y.ravel()


def _encode_labels(y: ArrayLike | None) -> ArrayLike | None:
    """Recode -1 as 0. A traced ``y`` cannot raise, so invalid labels make it NaN."""
    if y is None:
        return None
    xp = jnp if isinstance(y, jax.core.Tracer) else np
    y = xp.asarray(y) * 1
    is_valid = xp.all(abs(y) == 1) | xp.all((y >= 0) & (y <= 1))
    if xp is np and not is_valid:
        raise DataError(
            f"y must be 0 or 1, -1 or +1, or proportions; it has {format_values(np.unique(y), 6)}. "
            "Recode it, as with y == event."
        )
    return np.maximum(y, 0) if xp is np else jnp.where(is_valid, jnp.maximum(y, 0), jnp.nan)


def _sample_coef(prior: dist.Distribution | None, coef_count: int) -> jax.Array:
    if prior is None:
        prior = dist.ImproperUniform(constraints.real, (), (coef_count,))
    if not prior.event_shape:
        prior = prior.expand([coef_count]).to_event(1)
    return numpyro.sample("coef", prior)
