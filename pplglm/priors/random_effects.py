"""Random effects as a Gaussian prior term, whose hyperparameters give their covariances."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from pplglm.core.types import Array
from pplglm.design.groups import Grouping, GroupMembership
from pplglm.priors.hyperprior import Hyperprior, SDPriors
from pplglm.priors.weakly_informative import SD_MULTIPLIER


class PrincipalAxes(NamedTuple):
    """The eigendecomposition of a covariance of effects, in which a tiny sd keeps its digits."""

    directions: Array
    sds: Array
    """With either sign."""

    @property
    def factor(self) -> Array:
        return self.directions * self.sds


@dataclass(frozen=True)
class RandomEffectsPrior:
    """Each level's effects are ``b = L @ u``, where L is a factor of its grouping's covariance.

    The term's coefficients are the spherical effects u. Their density is standard normal, and the
    hyperparameters scale their columns instead: see ``compute_axes``. The hyperparameters are the
    free entries of a symmetric L, whose eigenvalues may have either sign. So an sd of zero is an
    ordinary mode.
    """

    groupings: tuple[Grouping, ...]
    hyperprior_scale: float
    """Of the sds' default prior in the first predictor. Only sampling uses it; a mode has none."""
    sd_priors: SDPriors = field(default_factory=dict)

    @property
    def hyperpriors(self) -> list[Hyperprior]:
        return [
            Hyperprior(
                grouping.basis,
                SD_MULTIPLIER if grouping.predictor else self.hyperprior_scale,
                self.sd_priors.get(grouping.name),
            )
            for grouping in self.groupings
        ]

    @cached_property
    def indices(self) -> Array:
        return np.arange(sum(math.prod(grouping.shape) for grouping in self.groupings))

    @cached_property
    def hyperparameter_slices(self) -> list[slice]:
        """One for each grouping."""
        ends = np.cumsum([0, *(grouping.free_mask.sum() for grouping in self.groupings)]).tolist()
        return [*map(slice, ends[:-1], ends[1:])]

    @property
    def hyperparameter_count(self) -> int:
        return self.hyperparameter_slices[-1].stop

    def compute_normalizer(self) -> float:
        """Return the constant that ``compute_loss`` omits."""
        return len(self.indices) * math.log(2 * math.pi) / 2

    def compute_loss(self, coef: Array, hyperparameters: Array) -> float:
        return coef @ coef / 2

    def compute_loss_and_gradient(self, coef: Array, hyperparameters: Array) -> tuple[float, Array]:
        return self.compute_loss(coef, hyperparameters), coef

    def create_factors(self, hyperparameters: Array) -> list[Array]:
        """Return each grouping's symmetric L."""
        return [
            np.tensordot(hyperparameters[span], grouping.entry_basis, 1)
            for span, grouping in zip(self.hyperparameter_slices, self.groupings)
        ]

    def flatten_factors(self, factors: Sequence[Array]) -> Array:
        """Invert ``create_factors``."""
        entries = [factor[grouping.free_mask] for factor, grouping in zip(factors, self.groupings)]
        return np.concatenate(entries)

    def compute_axes(self, hyperparameters: Array, min_sd: float) -> list[PrincipalAxes]:
        """Diagonalize each L. ``min_sd`` replaces smaller sds, to keep it invertible."""
        axes = []
        for grouping, factor in zip(self.groupings, self.create_factors(hyperparameters)):
            sds, directions = np.empty(len(factor)), np.zeros_like(factor)
            for block in grouping.blocks:
                square = block[:, None], block
                sds[block], directions[square] = np.linalg.eigh(factor[square])
            axes.append(PrincipalAxes(directions, np.where(np.abs(sds) < min_sd, min_sd, sds)))
        return axes

    def sample_factors(self) -> list[jax.Array]:
        """Declare the hyperprior's NumPyro sites. Each factor is for the user's columns."""
        return [
            hyperprior.sample_factor(grouping.site_name, grouping.block_sizes)
            for hyperprior, grouping in zip(self.hyperpriors, self.groupings)
        ]

    def sample_row_effects(
        self, membership: GroupMembership, is_observed: bool, shape: tuple[int, ...]
    ) -> jax.Array:
        """Declare all the NumPyro sites, and return the effects' part of each row's eta."""
        eta = jnp.zeros(shape).reshape(shape[0], -1)
        parts = self.groupings, self.sample_factors(), membership.codes, membership.columns
        for grouping, factor, codes, columns in zip(*parts):
            effects = _sample_level_effects(grouping, codes, factor, is_observed)
            products = columns @ np.linalg.inv(grouping.basis) * effects[codes.copy()]
            eta = eta.at[:, grouping.predictor].add(products.sum(axis=1))
        return eta.reshape(shape)


def _sample_level_effects(
    grouping: Grouping, codes: Array, factor: jax.Array, is_observed: bool
) -> jax.Array:
    """Return the known levels' effects, then the new levels', which negative codes index.

    Given data, NUTS mixes best on spherical effects. For new rows the effects themselves are a
    site, so that posterior draws can be substituted.
    """
    name, standard = grouping.site_name, dist.Normal().expand([len(factor)]).to_event(1)
    with numpyro.plate(f"{name}_level", len(grouping.levels)):
        if is_observed:
            effects = numpyro.sample(f"{name}_standard", standard) @ factor.T
            return numpyro.deterministic(f"{name}_effect", effects)
        lower = jnp.linalg.cholesky(factor @ factor.T)
        effects = numpyro.sample(f"{name}_effect", dist.MultivariateNormal(scale_tril=lower))
    if codes.min() >= 0:
        return jnp.asarray(effects)
    with numpyro.plate(f"{name}_new_level", -int(codes.min())):
        return jnp.vstack([effects, numpyro.sample(f"{name}_new", standard) @ factor.T])
