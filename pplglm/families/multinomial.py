"""The multinomial family: each class's log odds against the first class is a linear predictor."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import logsumexp

from pplglm.families.family import Family


class Classes(dist.CategoricalLogits):
    def log_prob(self, value: jax.Array) -> jax.Array:
        """Select by a mask, whose gradient is much faster than that of an index."""
        is_observed = value[..., None] == jnp.arange(self.logits.shape[-1])
        return jnp.where(is_observed, self.logits, 0).sum(axis=-1) - logsumexp(self.logits, axis=-1)


def multinomial(eta: jax.Array, class_count: int = 2) -> dist.Distribution:
    """Under a penalty, ``eta`` has a column for the first class too."""
    logits = eta.reshape(len(eta), -1)
    return Classes(jnp.pad(logits, ((0, 0), (class_count - logits.shape[1], 0))))


FAMILY = Family("multinomial", multinomial, links=("logit",), class_type="nominal")
