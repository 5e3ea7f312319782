"""Add the state of a user-defined distribution class to JAX's compilation cache key."""

import jax
import numpy as np
import numpyro.distributions as dist

from pplglm.core.fingerprint import compute_fingerprint
from pplglm.core.runtime import isolate_trace


def add_fingerprint(distribution: dist.Distribution, shape: tuple[int, ...]) -> dist.Distribution:
    """Wrap a user-defined distribution with a fingerprint of its traced density.

    JAX keys compiled code on a pytree's classes, whose methods may read mutable globals.
    """
    nodes = jax.tree.leaves(distribution, is_leaf=_is_user_defined)
    if not any(map(_is_user_defined, nodes)):
        return distribution
    with isolate_trace():
        compute_gradient = jax.value_and_grad(lambda value: distribution.log_prob(value).sum())
        fingerprint = compute_fingerprint(jax.make_jaxpr(compute_gradient)(np.zeros(shape)))
    return _Fingerprinted(distribution, fingerprint)


def _is_user_defined(node: object) -> bool:
    is_numpyro_type = isinstance(node, dist.Distribution | dist.transforms.Transform)
    return is_numpyro_type and not type(node).__module__.startswith("numpyro.")


class _Fingerprinted(dist.Distribution):
    pytree_data_fields = ("base_dist",)
    pytree_aux_fields = ("fingerprint",)

    def __init__(self, base_dist: dist.Distribution, fingerprint: bytes) -> None:
        self.base_dist, self.fingerprint = base_dist, fingerprint
        super().__init__(base_dist.batch_shape, base_dist.event_shape, validate_args=False)

    @property
    def support(self) -> dist.constraints.Constraint:
        return self.base_dist.support

    def log_prob(self, value: jax.Array) -> jax.Array:
        return self.base_dist.log_prob(value)
