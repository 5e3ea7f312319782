"""A prior's loss, its negative log density up to a constant, in a design's working coordinates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pplglm.core.runtime import compile_function, map_in_batches
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.families.family import Family
from pplglm.families.kernels import Kernels, SitePriors
from pplglm.priors.gaussian import GaussianPrior
from pplglm.priors.prior import Prior
from pplglm.priors.term import (
    NO_HYPERPARAMETERS,
    DifferentiableTerm,
    SmoothPrior,
    TermSum,
    sum_terms,
)
from pplglm.priors.user_defined import add_fingerprint

_BATCH_SIZE = 500


class PriorDensity(NamedTuple):
    """A ``Prior`` as an argument of compiled code."""

    gaussian: GaussianPrior
    other_terms: TermSum
    intercept_gradient: Array
    response_level: float
    sigma_power: float
    auxiliary_priors: SitePriors
    """They replace those in the family's function."""

    def transform_to_prior_coordinates(self, coef: Array) -> Array:
        shift = self.response_level + self.intercept_gradient @ coef
        return coef + (np.arange(len(coef)) == 0) * shift

    def compute_loss(
        self, kernels: Kernels, coef: Array, auxiliary: Array, is_sampling: bool
    ) -> jax.Array:
        """Trace the whole loss. ``is_sampling`` adds the auxiliary parameters' log Jacobians."""
        values, index = self.transform_to_prior_coordinates(coef), kernels.traits.sigma_index
        log_scale = 0.0 if index is None else jnp.where(self.sigma_power > 0, auxiliary[index], 0)
        return (
            self.gaussian.compute_loss(values, jnp.atleast_1d(log_scale))  # type: ignore[arg-type]
            + self.sigma_power * log_scale
            + self.other_terms.compute_loss(values, NO_HYPERPARAMETERS)
            + kernels.compute_prior_loss(jnp.asarray(auxiliary), self.auxiliary_priors, is_sampling)
        )


class PriorDerivatives(NamedTuple):
    loss: float
    gradient: Array
    auxiliary_hessian: Array
    coef_loss: float
    """The part of ``loss`` that depends on the coefficients."""
    hessian_scale: float
    """The multiplier of ``PriorLoss.compute_hessian`` at this point."""


@dataclass(frozen=True)
class PriorLoss:
    prior: Prior
    design: Design
    family: Family
    strength: float = 1.0
    """Multiplies the coefficients' loss. It is below 1 only in a search for a second mode."""

    @cached_property
    def bound_terms(self) -> tuple[SmoothPrior, ...]:
        terms = self.prior.non_gaussian_terms
        return tuple(term.bind_design(self.design, self.family) for term in terms)

    @cached_property
    def density(self) -> PriorDensity:
        prior, centring = self.prior, self.design.centring
        nonsmooth = () if prior.nonsmooth is None else (prior.nonsmooth,)
        return PriorDensity(
            prior.gaussian,
            sum_terms((*self.bound_terms, *nonsmooth)),
            prior.compute_intercept_gradient(centring),
            centring.response_level,
            float(prior.sigma_power),
            {name: add_fingerprint(site, ()) for name, site in prior.site_priors.items()},
        )

    @cached_property
    def sampling_density(self) -> PriorDensity:
        priors = self.family.create_sampling_priors() | self.density.auxiliary_priors
        return self.density._replace(auxiliary_priors=priors)

    def compute_derivatives(self, coef: Array, auxiliary: Array) -> PriorDerivatives:
        """The gradient covers ``coef`` and then ``auxiliary``."""
        prior, density, traits = self.prior, self.density, self.family.traits
        loss, coef_loss, scale = 0.0, 0.0, self.strength
        gradient, hessian = np.zeros(len(coef) + len(auxiliary)), np.zeros((len(auxiliary),) * 2)
        coef_gradient, auxiliary_gradient = gradient[: len(coef)], gradient[len(coef) :]
        if density.auxiliary_priors or traits.prior_names:
            parts = self.family.kernels.compute_prior_derivatives(
                auxiliary, density.auxiliary_priors
            )
            loss, auxiliary_gradient[:], hessian[:] = float(parts[0]), parts[1], parts[2]
        if not prior.is_flat:
            coef_loss, unscaled_gradient = self.compute_coef_loss_and_gradient(coef)
            if prior.is_sigma_scaled:
                index = traits.sigma_index
                assert index is not None
                scale *= np.exp(-2 * auxiliary[index])
                loss += density.sigma_power * auxiliary[index]
                auxiliary_gradient[index] += density.sigma_power - 2 * scale * coef_loss
                hessian[index, index] += 4 * scale * coef_loss
            coef_loss, coef_gradient[:] = scale * coef_loss, scale * unscaled_gradient
        return PriorDerivatives(float(loss + coef_loss), gradient, hessian, coef_loss, scale)

    def compute_coef_loss_and_gradient(self, coef: Array) -> tuple[float, Array]:
        """Sum the terms, at a sigma and a ``strength`` of 1."""
        density = self.density
        values = density.transform_to_prior_coordinates(coef)
        loss, gradient = density.gaussian.compute_loss_and_gradient(values, NO_HYPERPARAMETERS)
        if not self.prior.is_gaussian:
            others = density.other_terms.compute_loss_and_gradient(values, NO_HYPERPARAMETERS)
            loss, gradient = loss + others[0], gradient + others[1]
        return loss, gradient + gradient[0] * density.intercept_gradient

    def compute_hessian(self, coef: Array, is_convex: bool = False) -> Array:
        """``is_convex`` takes the absolute eigenvalues of the non-Gaussian terms' Hessian."""
        if not self.prior.may_be_nonconvex:
            return self.gaussian_hessian
        terms = sum_terms(tuple(term for term in self.bound_terms if not term.is_bias_reducing))
        hessian = self._compute_term_hessian(terms, coef)
        if is_convex:
            values, vectors = np.linalg.eigh(hessian)
            hessian = (vectors * np.abs(values)) @ vectors.T
        return self.gaussian_hessian + hessian

    @cached_property
    def gaussian_hessian(self) -> Array:
        return self._compute_term_hessian(self.prior.gaussian, self.prior.gaussian.loc)

    def compute_losses(self, points: Array) -> Array:
        """Return the loss that samplers use, at each of many points."""
        compute_batch = partial(_compile_batch_losses(self.family.kernels), self.sampling_density)
        return map_in_batches(compute_batch, _BATCH_SIZE, points)

    def _compute_term_hessian(self, term: DifferentiableTerm, coef: Array) -> Array:
        values = self.density.transform_to_prior_coordinates(coef)
        hessian = term.compute_hessian(values, NO_HYPERPARAMETERS)
        if not hessian[:1].any():
            return hessian
        # The prior's intercept is a linear function of all the working coefficients.
        gradient = self.density.intercept_gradient
        update = np.outer(gradient, hessian[0] + hessian[0, 0] * gradient / 2)
        return hessian + update + update.T


@lru_cache(16)
def _compile_batch_losses(kernels: Kernels) -> Callable[[PriorDensity, Array], Array]:
    def compute_losses(density: PriorDensity, points: Array) -> Array:
        coef_count = len(density.gaussian.loc)
        return jax.lax.map(
            lambda x: density.compute_loss(kernels, x[:coef_count], x[coef_count:], True), points
        )

    return compile_function(compute_losses)
