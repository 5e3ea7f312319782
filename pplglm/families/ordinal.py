"""The ordinal family: P(y <= k) = F(cutpoints[k] - eta), where F is the inverse link."""

from functools import partial

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from pplglm.families.elementwise import preaccumulate_derivatives
from pplglm.families.family import Family
from pplglm.families.links import CUMULATIVE_LINKS, LINKS, Link, compute_log_complement


class CumulativeClasses(dist.Distribution):
    """NumPyro's ``OrderedLogistic`` subtracts probabilities, which loses the far classes."""

    pytree_data_fields = ("eta", "cutpoints")
    pytree_aux_fields = ("link",)

    def __init__(self, eta: jax.Array, cutpoints: jax.Array, link: str) -> None:
        self.eta, self.cutpoints, self.link = eta, cutpoints, link
        super().__init__(jnp.shape(eta), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.cutpoints.shape[-1])

    def log_prob(self, value: jax.Array) -> jax.Array:
        is_first, is_last = value == 0, value == self.cutpoints.shape[-1]
        lower, upper = (self._select_cutpoint(index) - self.eta for index in (value - 1, value))
        return _LOG_MASSES[self.link](*jnp.broadcast_arrays(lower, upper, is_first, is_last))

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        cumulative = LINKS[self.link].compute_mean(self.cutpoints - self.eta[..., None])
        uniform = jax.random.uniform(key, sample_shape + self.batch_shape)
        return (uniform[..., None] > cumulative).sum(axis=-1)

    def _select_cutpoint(self, index: jax.Array) -> jax.Array:
        """Clip the index. A gather's derivatives would take three times as long."""
        cutpoint, *others = jnp.unstack(self.cutpoints, axis=-1)
        for k, other in enumerate(others, 1):
            cutpoint = jnp.where(index >= k, other, cutpoint)
        return cutpoint


def _compute_log_mass(
    link: Link, lower: jax.Array, upper: jax.Array, is_first: jax.Array, is_last: jax.Array
) -> jax.Array:
    """Subtract within the smaller tail, where no digits cancel. An end class has only one bound."""
    lower, upper = jnp.where(is_first, upper - 1, lower), jnp.where(is_last, lower + 1, upper)
    is_below, is_end = is_first | ~is_last & (lower + upper < 0), is_first | is_last
    outer = jnp.where(is_below, link.compute_log_mean(upper), link.compute_log_complement(lower))
    inner = jnp.where(is_below, link.compute_log_mean(lower), link.compute_log_complement(upper))
    return outer + ~is_end * compute_log_complement(jnp.where(is_end, -1, inner - outer))


_LOG_MASSES = {
    name: preaccumulate_derivatives(partial(_compute_log_mass, LINKS[name]))
    for name in CUMULATIVE_LINKS
}


def ordinal(eta: jax.Array, class_count: int = 3, link: str = "logit") -> dist.Distribution:
    prior = dist.ImproperUniform(constraints.ordered_vector, (), (class_count - 1,))
    return CumulativeClasses(eta, jnp.asarray(numpyro.sample("cutpoints", prior)), link)


FAMILY = Family(
    "ordinal", ordinal, links=CUMULATIVE_LINKS, class_type="ordinal", adjusts_auxiliary=False
)
