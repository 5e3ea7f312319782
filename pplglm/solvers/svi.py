"""Every solver takes its steps through ``SVI.update`` on an ``AutoDelta`` guide.

With a Delta guide the ELBO is the log joint density at the guide's location, so minimising its
negative finds the MAP, or the MLE under a flat prior.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO, init_to_value
from numpyro.infer.autoguide import AutoDelta
from numpyro.optim import SGD

from pplglm.core.runtime import compile_function
from pplglm.core.types import Array

GUIDE_LOCATION = "z_auto_loc"

_MIN_WIDTH = 256
"""Gradients are padded to this times a power of four, so that few widths are compiled."""


def create_delta_svi(
    compute_loss: Callable[[jax.Array], jax.Array], start: jax.Array, optimizer: object
) -> SVI:
    """Create SVI for a model with one site, ``z``, and the log density ``-compute_loss(z)``."""

    def model() -> None:
        z = numpyro.sample("z", dist.ImproperUniform(dist.constraints.real, (), start.shape))
        numpyro.factor("log_joint", -compute_loss(z))

    guide = AutoDelta(model, init_loc_fn=init_to_value(values={"z": start}))
    return SVI(model, guide, optimizer, Trace_ELBO())


def take_gradient_step(loss: float, gradient: Array, step_size: float) -> Array:
    """Return the guide's location after a step from zero, given the loss and its gradient there."""
    width = _MIN_WIDTH
    while width < len(gradient):
        width *= 4
    arguments = np.zeros(width + 2)
    arguments[0], arguments[1], arguments[2 : len(gradient) + 2] = loss, step_size, gradient
    return np.asarray(_compiled_step(arguments))[: len(gradient)]


def _update_guide(arguments: jax.Array) -> jax.Array:
    """Take one SVI step. ``arguments`` packs the loss, the step size and the gradient."""
    loss, step_size, gradient = arguments[0], arguments[1], arguments[2:]
    compute_loss = partial(_compute_linearized_loss, loss, gradient)
    svi = create_delta_svi(compute_loss, jnp.zeros_like(gradient), SGD(step_size))
    state, _ = svi.update(svi.init(jax.random.key(0)))
    return svi.get_params(state)[GUIDE_LOCATION]


_compiled_step = compile_function(_update_guide)


def _compute_linearized_loss(loss: jax.Array, gradient: jax.Array, z: jax.Array) -> jax.Array:
    return loss + gradient @ z
