"""The prior of all the coefficients, as one NumPyro distribution."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform

from pplglm.core.types import Array
from pplglm.priors.prior import IndexedDistributions, Prior


class CoefficientDistribution(dist.Distribution):
    """Each component is a pair of indices and their distribution. Other coefficients are flat."""

    pytree_data_fields = ("components", "intercept_shift")
    pytree_aux_fields = ("box",)

    def __init__(self, prior: Prior, sigma: ArrayLike | None) -> None:
        """Create the distribution. ``sigma`` is used only if the prior scales with it."""
        coef_count, nonsmooth = len(prior.gaussian.loc), prior.nonsmooth
        # Copy the arrays, because the user's code may run at another precision.
        components = jax.tree.map(np.array, prior.summary.distributions)
        self.components = components or _create_components(prior, 1.0 if sigma is None else sigma)
        # The intercept's prior applies to the linear predictor at ``prior.anchor``.
        self.intercept_shift = np.zeros(coef_count)
        if prior.anchor is not None and len(prior.anchor) < coef_count:
            self.intercept_shift[1:] = prior.anchor
        self.box = None
        if nonsmooth is not None and nonsmooth.is_bounded.any():
            self.box = _BoxConstraint(nonsmooth.low, nonsmooth.high)
        super().__init__((), (coef_count,), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return self.box or constraints.real_vector

    def transform_to_prior_coordinates(self, coef: jax.Array) -> jax.Array:
        return coef.at[..., 0].add(coef @ self.intercept_shift)

    def log_prob(self, value: jax.Array) -> jax.Array:
        coef = self.transform_to_prior_coordinates(jnp.asarray(value))
        log_density = jnp.zeros(coef.shape[:-1])
        for indices, component in self.components:
            log_density += _expand_to_vector(component, len(indices)).log_prob(coef[..., indices])
        return log_density

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        if sum(len(indices) for indices, _ in self.components) != len(self.intercept_shift):
            raise NotImplementedError("A flat prior cannot be sampled. Use pg.WeaklyInformative().")
        coef = jnp.zeros(self.shape(sample_shape))
        subkeys = jax.random.split(key, len(self.components))
        for (indices, component), subkey in zip(self.components, subkeys):
            draws = _expand_to_vector(component, len(indices)).sample(subkey, sample_shape)
            coef = coef.at[..., indices].set(draws)
        return coef.at[..., 0].add(-coef @ self.intercept_shift)


def _create_components(prior: Prior, sigma: ArrayLike) -> IndexedDistributions:
    """Express the Gaussian and L1 terms of ``prior`` as normal and Laplace distributions."""
    components: list[tuple[Array, dist.Distribution]] = []
    if prior.aliasing is not None:  # dropped columns affect no row: any prior with mode 0 works
        components.append((prior.dropped_indices.copy(), dist.Normal()))
        prior = prior.remove_aliasing()
    gaussian, nonsmooth = prior.gaussian, prior.nonsmooth
    scale = jnp.asarray(sigma if prior.is_sigma_scaled else 1.0)
    if len(indices := np.flatnonzero(gaussian.precision)):
        sd = scale * gaussian.precision[indices] ** -0.5
        components.append((indices, dist.Normal(gaussian.loc[indices], sd)))
    if nonsmooth and len(indices := np.flatnonzero(nonsmooth.l1_weight)):
        components.append((indices, dist.Laplace(0.0, scale**2 / nonsmooth.l1_weight[indices])))
    return tuple(components)


def _expand_to_vector(distribution: dist.Distribution, size: int) -> dist.Distribution:
    return distribution if distribution.event_shape else distribution.expand([size]).to_event(1)


class _BoxConstraint(constraints.Constraint):
    """Bounds for each coefficient, of which any may be infinite."""

    event_dim = 1

    def __init__(self, low: Sequence[float] | Array, high: Sequence[float] | Array) -> None:
        self.low, self.high = np.asarray(low), np.asarray(high)

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.all((x >= self.low) & (x <= self.high), axis=-1)

    def feasible_like(self, prototype: jax.Array) -> jax.Array:
        return _BoxTransform(self)(jnp.zeros_like(prototype))

    def tree_flatten(self) -> tuple[tuple[()], tuple[tuple[()], dict[str, Array]]]:
        return (), ((), {"low": self.low, "high": self.high})


@biject_to.register(_BoxConstraint)
class _BoxTransform(Transform):
    """A bijection onto a box, made of NumPyro's transform for each kind of interval."""

    domain = constraints.real_vector

    def __init__(self, box: _BoxConstraint) -> None:
        self.box = box

    @property
    def codomain(self) -> constraints.Constraint:
        return self.box

    def __call__(self, x: jax.Array) -> jax.Array:
        for indices, transform in self._create_transforms():
            x = jnp.asarray(x).at[..., indices].set(transform(x[..., indices]))
        return x

    def _inverse(self, y: jax.Array) -> jax.Array:
        for indices, transform in self._create_transforms():
            y = jnp.asarray(y).at[..., indices].set(transform.inv(y[..., indices]))
        return y

    def log_abs_det_jacobian(
        self, x: jax.Array, y: jax.Array, intermediates: None = None
    ) -> jax.Array:
        log_jacobians = [
            transform.log_abs_det_jacobian(x[..., indices], y[..., indices])
            for indices, transform in self._create_transforms()
        ]
        return jnp.concatenate(log_jacobians, axis=-1).sum(axis=-1)

    def tree_flatten(self) -> tuple[tuple[()], tuple[tuple[()], dict[str, _BoxConstraint]]]:
        return (), ((), {"box": self.box})

    def _create_transforms(self) -> list[tuple[Array, Transform]]:
        low, high = self.box.low, self.box.high
        has_low, has_high = low > -math.inf, high < math.inf
        only_low = np.flatnonzero(has_low & ~has_high)
        only_high = np.flatnonzero(has_high & ~has_low)
        two_sided = np.flatnonzero(has_low & has_high)
        transforms = [
            (only_low, biject_to(constraints.greater_than(low[only_low]))),
            (only_high, biject_to(constraints.less_than(high[only_high]))),
            (two_sided, biject_to(constraints.interval(low[two_sided], high[two_sided]))),
        ]
        return [(indices, transform) for indices, transform in transforms if len(indices)]
