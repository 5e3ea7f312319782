"""A mixed model's joint density, in variables that are nearly independent in the posterior.

Effects that the data determines precisely mix best when centred, and others when non-centred. So
each effect is replaced by its deviate: its difference from its conditional mean, in conditional
sds, under a normal approximation to the likelihood. The density includes the Jacobian of that
change of variables, and stays exact.

A point holds the auxiliary parameters, the unconstrained hyperparameters, the coefficients'
deviates, the first grouping's deviates and the other groupings' deviates, in that order.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pplglm.core.runtime import compile_function
from pplglm.core.types import Array
from pplglm.families.kernels import Kernels
from pplglm.families.sites import run_family
from pplglm.objectives.joint_density import compute_traced_loss
from pplglm.priors.hyperprior import Hyperprior
from pplglm.priors.random_effects import RandomEffectsPrior
from pplglm.sampling.mixed_approximation import MixedDensityData
from pplglm.sampling.target import LossFunction, ParameterDraws

type BlockSizes = tuple[tuple[int, ...], ...]
"""For each grouping, the sizes of its blocks of correlated terms."""


class PointEvaluation(NamedTuple):
    loss: Array
    parameters: ParameterDraws


class _RelativeScales(NamedTuple):
    """The scale parameters of a point, relative to the reference point's."""

    factors: list[jax.Array]
    """Each grouping's covariance factor."""
    noise_variance: jax.Array
    """The square of sigma; 1 if the family has no sigma."""


@lru_cache(8)
def compile_density(
    kernels: Kernels, block_sizes: BlockSizes, predictors: tuple[int, ...]
) -> tuple[LossFunction, Callable[[MixedDensityData, Array], PointEvaluation]]:
    """Return a traceable loss of one point, and a compiled evaluation of a batch of points."""
    evaluate_point = partial(_evaluate_point, kernels, block_sizes, predictors)

    def compute_loss(data: MixedDensityData, point: jax.Array) -> jax.Array:
        return jnp.asarray(evaluate_point(data, point).loss)

    return compute_loss, compile_function(jax.vmap(evaluate_point, (None, 0)))


def _evaluate_point(
    kernels: Kernels,
    block_sizes: BlockSizes,
    predictors: tuple[int, ...],
    data: MixedDensityData,
    point: jax.Array,
) -> PointEvaluation:
    hyperparameter_count = sum(size * (size + 1) // 2 for sizes in block_sizes for size in sizes)
    counts = len(data.auxiliary), hyperparameter_count, len(data.rows.X)
    auxiliary, hyperparameters, coef_deviates, deviates = jnp.split(point, np.cumsum(counts))
    # The entry of a known sigma is unused, but needs a proper density.
    loss = (data.is_auxiliary_fixed * (auxiliary - data.auxiliary) ** 2).sum()
    auxiliary = jnp.where(data.is_auxiliary_fixed, data.auxiliary, auxiliary)
    factors, log_hyperprior = _constrain_factors(block_sizes, data, hyperparameters)
    loss -= log_hyperprior

    scales = _compute_relative_scales(data, factors, auxiliary, kernels.traits.sigma_index)
    coef_variances = _compute_coef_variances(data, scales)
    whitened_coef = coef_deviates * jnp.sqrt(coef_variances)
    loss -= jnp.log(coef_variances).sum() / 2
    spherical_effects, log_jacobian = _transform_deviates(data, scales, whitened_coef, deviates)

    # The spherical effects' loss needs no groupings, which would make this code depend on the data.
    effects_prior = RandomEffectsPrior((), data.hyperpriors[0].default_scale)
    effects = [u @ factor.T for u, factor in zip(spherical_effects, factors)]
    flat_eta = data.rows.offset + whitened_coef @ data.rows.X
    eta = jnp.reshape(flat_eta, (-1, *kernels.signature.eta_shape))
    for grouping, k, level_effects, u in zip(
        data.groupings, predictors, effects, spherical_effects
    ):
        row_effects = (grouping.columns * level_effects[grouping.codes]).sum(axis=1)
        eta = eta + row_effects if eta.ndim == 1 else eta.at[:, k].add(row_effects)
        loss += effects_prior.compute_loss(u.ravel(), hyperparameters)  # type: ignore[arg-type]
    coef = data.coef + data.coef_factor @ whitened_coef
    joint_loss = compute_traced_loss(kernels, data.rows, data.prior, (coef, auxiliary), eta, True)  # type: ignore[arg-type]
    loss += joint_loss - log_jacobian
    return PointEvaluation(loss, ParameterDraws(coef, auxiliary, factors, effects))  # type: ignore[arg-type]


def _constrain_factors(
    block_sizes: BlockSizes, data: MixedDensityData, hyperparameters: jax.Array
) -> tuple[list[jax.Array], jax.Array]:
    """Return the covariance factors, and the log hyperprior density with its log Jacobian."""

    def sample_factors(_: None) -> list[jax.Array]:
        return [
            hyperprior.sample_standardized_factor(str(k), sizes)
            for k, (hyperprior, sizes) in enumerate(zip(data.hyperpriors, block_sizes))
        ]

    # Like a family, the hyperprior is a NumPyro function whose sites read an unconstrained vector.
    count = len(hyperparameters)
    factors, sites = run_family(sample_factors, None, hyperparameters, max_auxiliary_count=count)  # type: ignore[arg-type]
    log_densities = (site.prior.log_prob(site.value) + site.log_jacobian for site in sites.values())
    log_ratios = map(Hyperprior.compute_log_ratio, data.hyperpriors, factors, block_sizes)
    return factors, jnp.asarray(sum(log_densities) + sum(log_ratios))  # type: ignore[return-value]


def _compute_relative_scales(
    data: MixedDensityData, factors: list[jax.Array], auxiliary: jax.Array, sigma_index: int | None
) -> _RelativeScales:
    noise_variance = jnp.ones(())
    if sigma_index is not None:
        noise_variance = jnp.exp(2 * (auxiliary - data.auxiliary)[sigma_index])
    relative_factors = [
        jnp.matmul(grouping.inverse_factor, factor)
        for grouping, factor in zip(data.groupings, factors)
    ]
    return _RelativeScales(relative_factors, noise_variance)


def _compute_coef_variances(data: MixedDensityData, scales: _RelativeScales) -> jax.Array:
    """Approximate the variance of each whitened coefficient, which is 1 at the reference point."""
    excess_covariances = (
        factor @ factor.T - scales.noise_variance * np.eye(len(factor)) for factor in scales.factors
    )
    return scales.noise_variance + sum(
        (grouping.coef_variance_terms * excess).sum(axis=(1, 2))
        for grouping, excess in zip(data.groupings, excess_covariances)
    )


def _transform_deviates(
    data: MixedDensityData, scales: _RelativeScales, whitened_coef: jax.Array, deviates: jax.Array
) -> tuple[list[jax.Array], jax.Array]:
    """Return each grouping's spherical effects, and the log Jacobian.

    The first grouping is transformed last, conditional on all the others.
    """
    means = [
        grouping.mode - jnp.tensordot(whitened_coef, grouping.coef_sensitivities, 1)
        for grouping in data.groupings
    ]
    first_deviates, other_deviates = jnp.split(deviates, [means[0].size])

    def transform_grouping(
        k: int, deviates: jax.Array, coupling_gradient: jax.Array | float
    ) -> tuple[jax.Array, jax.Array]:
        information, factor = data.groupings[k].information, scales.factors[k]
        score = means[k] + (information * means[k][:, None]).sum(axis=2) - coupling_gradient
        precision = jnp.eye(len(factor)) + factor.T @ information @ factor / scales.noise_variance
        return _transform_normal(precision, score @ factor / scales.noise_variance, deviates)

    other_results = []
    coupling_gradient, padding = jnp.zeros(len(first_deviates)), jnp.zeros(0)
    if (coupling := data.coupling) is not None:
        binned = other_deviates.reshape(len(coupling.schur_factor), -1, 1)
        correlated = jnp.matmul(coupling.schur_factor, binned).ravel()
        # The bins' padding entries are unused, but need a proper density.
        padding = jnp.ones(len(correlated)).at[coupling.bin_indices].set(0) * correlated
        split_indices = np.cumsum([mean.size for mean in means[1:-1]], dtype=int)
        for k, values in enumerate(jnp.split(correlated[coupling.bin_indices], split_indices), 1):
            r_factor = data.groupings[k].r_factor
            level_deviates = (values.reshape(len(r_factor), 1, -1) * r_factor).sum(axis=2)
            other_results.append(transform_grouping(k, level_deviates, 0.0))
        differences = [
            (u @ factor.T - mean).ravel()
            for (u, _), factor, mean in zip(other_results, scales.factors[1:], means[1:])
        ]
        products = coupling.values * jnp.concatenate(differences)[coupling.column_indices]
        coupling_gradient = coupling_gradient.at[coupling.row_indices].add(products)
    shape = means[0].shape
    first_result = transform_grouping(
        0, first_deviates.reshape(shape), coupling_gradient.reshape(shape)
    )
    spherical_effects, log_jacobians = zip(first_result, *other_results)
    return list(spherical_effects), jnp.array(log_jacobians).sum() - padding @ padding / 2


def _transform_normal(
    precision: jax.Array, score: jax.Array, deviates: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Map each level's deviates to a normal with mean ``solve(precision, score)``.

    Also return the log Jacobian. Eliminating one term at a time is far faster than LAPACK for many
    small matrices.
    """
    if not score.shape[1]:
        return score, jnp.zeros(())
    pivot = precision[:, :1, 0]
    multipliers = precision[:, 1:, 0] / pivot
    schur_complement = precision[:, 1:, 1:] - multipliers[:, :, None] * precision[:, :1, 1:]
    remaining, log_jacobian = _transform_normal(
        schur_complement, score[:, 1:] - multipliers * score[:, :1], deviates[:, 1:]
    )
    first = score[:, :1] / pivot + deviates[:, :1] / jnp.sqrt(pivot)
    first -= (multipliers * remaining).sum(axis=1, keepdims=True)
    return jnp.hstack([first, remaining]), log_jacobian - jnp.log(pivot).sum() / 2
