"""A prior as NumPyro sites, on the user's coefficients.

JAX remembers the precision at which it first met an array, and the user's code may run in single
precision. So the sites receive copies.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers

from pplglm.core.snapshot import create_snapshot
from pplglm.families.kernels import SitePriors
from pplglm.priors.coefficients import CoefficientDistribution
from pplglm.priors.density import PriorLoss
from pplglm.priors.distribution_prior import DistributionPrior
from pplglm.priors.term import NO_HYPERPARAMETERS

type Message = dict[str, Any]
"""NumPyro's record of a site, which may hold anything."""


def sample_parameters(
    prior_loss: PriorLoss, default_priors: SitePriors
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Return ``coef`` and the auxiliary sites. Those come first: ridge's prior depends on sigma."""
    prior = prior_loss.prior
    sites = _AuxiliarySites(default_priors | prior.auxiliary_priors | {"sigma": prior.sigma})
    with handlers.block(hide_fn=sites.is_hidden), sites:
        signature = prior_loss.family.signature
        eta = jnp.zeros((1, *signature.eta_shape))
        signature.call_function(create_snapshot(prior_loss.family.function), eta)
    # NUTS adds a site for each Jacobian, so select the family's by name.
    auxiliary = {
        name: sites.messages[name]["value"] for name in prior_loss.family.traits.auxiliary_names
    }
    distribution = CoefficientDistribution(prior, auxiliary.get("sigma"))
    coef = jnp.asarray(numpyro.sample("coef", distribution))
    with jax.ensure_compile_time_eval():  # the caller may be tracing
        terms = jax.tree.map(np.array, prior_loss.bound_terms)
    for term in terms:
        if not isinstance(term, DistributionPrior):  # it has a loss, and no sampler
            values = distribution.transform_to_prior_coordinates(coef)
            name = type(term).__name__.removesuffix("Prior").lower()
            numpyro.factor(name, -term.compute_loss(values, NO_HYPERPARAMETERS))
    return coef, auxiliary


class _AuxiliarySites(handlers.Messenger):
    """Records the family's sites, and gives some another prior or a known value."""

    def __init__(self, overrides: dict[str, dist.Distribution | float | None]) -> None:
        super().__init__()
        self.overrides, self.messages = overrides, dict[str, Message]()

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample":
            self.messages[msg["name"]], override = msg, self.overrides.get(msg["name"])
            if override is not None:
                key = "value" if isinstance(override, float) else "fn"
                msg[key] = jax.tree.map(_copy_array, override)

    def is_hidden(self, msg: Message) -> bool:
        is_known = isinstance(self.overrides.get(msg.get("name", "")), float)
        return is_known or msg["type"] == "deterministic"


def _copy_array(value: object) -> object:
    return value.copy() if isinstance(value, np.ndarray) else value
