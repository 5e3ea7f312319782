"""The input and output of samplers: a target density with its whitening transform, and draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import numpy as np

from pplglm.core.runtime import isolate_trace
from pplglm.core.types import Array

type LossFunction = Callable[..., jax.Array]
"""A JAX function whose arguments are any data, and then one point."""

type LossData = tuple[object, ...]
"""The pytrees that a ``LossFunction`` takes before the point."""

type TracedLoss = partial[jax.Array]
"""``args`` holds the data and ``func`` does not, so other data reuses compiled code."""


class NUTSSettings(NamedTuple):
    warmup: int = 500
    target_accept: float = 0.9
    """Above NumPyro's 0.8: targets that need NUTS are far from normal, and need shorter steps."""
    max_tree_depth: int = 10


DEFAULT_NUTS = NUTSSettings()


class SamplingOptions(NamedTuple):
    draws: int
    chains: int
    seed: int
    nuts: NUTSSettings = DEFAULT_NUTS

    @property
    def total_draw_count(self) -> int:
        return self.draws * self.chains

    def create_rng(self, stream: int = 0) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream])


@dataclass(frozen=True)
class Draws:
    values: Array
    """A row for each draw, ordered by chain."""
    attributes: dict[str, str | float]
    statistics: dict[str, Array] = field(default_factory=dict)
    """The sampler's statistics, each with shape (chain, draw)."""


class ParameterDraws(NamedTuple):
    """A regression's parameters. The first axis of each array indexes the draws."""

    coef: Array
    """In working coordinates."""
    auxiliary: Array
    covariance_factors: Sequence[Array] = ()
    effects: Sequence[Array] = ()
    """The random effects of each grouping, on its standardized columns."""


@dataclass(frozen=True)
class Target:
    """A posterior density, in whitened coordinates ``z`` where it is roughly standard normal.

    The unconstrained point is ``centre + covariance_factor @ z``.
    """

    centre: Array
    covariance_factor: Array
    """A vector represents a diagonal matrix."""
    cost: float
    """The approximate number of multiplications in one evaluation of the density."""
    compute_losses: Callable[[Array], Array]
    """Returns the negative log density at each row of an array of points."""
    create_traced_loss: Callable[[], TracedLoss]
    """Returns the negative log density as a JAX function of one point."""

    @property
    def size(self) -> int:
        return self.covariance_factor.shape[-1]

    def to_points(self, z: Array) -> Array:
        factor = self.covariance_factor
        return self.centre + (z @ factor.T if factor.ndim == 2 else z * factor)

    def compute_log_density(self, z: Array) -> Array:
        return np.nan_to_num(-self.compute_losses(self.to_points(z)), nan=-np.inf, neginf=-np.inf)

    def create_potential(self) -> TracedLoss:
        """Return the loss as a function of ``z``. Call it inside ``enable_double_precision``."""
        loss = self.create_traced_loss()
        arguments = jax.device_put((loss.args, self.centre, self.covariance_factor))
        return partial(_create_whitened_loss(loss.func), arguments)


@lru_cache(8)
def _create_whitened_loss(compute_loss: LossFunction) -> LossFunction:
    @isolate_trace()
    def compute_potential(
        arguments: tuple[LossData, jax.Array, jax.Array], z: jax.Array
    ) -> jax.Array:
        data, centre, factor = arguments
        return compute_loss(*data, centre + (factor @ z if factor.ndim == 2 else factor * z))

    return jax.jit(compute_potential)
