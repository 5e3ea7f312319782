"""A regression's joint density: the data's loss plus the prior's, in each form that is needed.

Solvers take its derivatives from passes, samplers trace it, and ``fit.model`` runs it as a NumPyro
model. All three evaluate the same family function and the same prior terms.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import scipy.sparse
from numpyro import handlers

from pplglm.core.devices import Compilable
from pplglm.core.layout import ParameterLayout
from pplglm.core.snapshot import create_snapshot
from pplglm.core.types import Array
from pplglm.design.centring import Centring
from pplglm.design.design import Design
from pplglm.design.device_source import DeviceSource
from pplglm.design.padded_rows import PaddedRows
from pplglm.design.rows import Rows
from pplglm.design.sources import create_block
from pplglm.families.family import Family
from pplglm.families.kernels import Kernels
from pplglm.families.likelihood import Likelihood
from pplglm.families.sites import stabilize_distribution
from pplglm.families.weights import create_weighted_distribution
from pplglm.objectives.block_sums import (
    DataDerivatives,
    GramFunction,
    combine_derivatives,
    sum_derivatives,
)
from pplglm.objectives.data_loss import DataLoss
from pplglm.objectives.r_factor import RFactorLoss
from pplglm.priors.density import PriorDensity, PriorDerivatives, PriorLoss
from pplglm.priors.prior import Prior
from pplglm.priors.random_effects import RandomEffectsPrior
from pplglm.priors.sites import sample_parameters


class JointDerivatives(NamedTuple):
    data: DataDerivatives
    prior: PriorDerivatives

    @property
    def loss(self) -> float:
        return self.data.loss + self.prior.loss

    @property
    def gradient(self) -> Array:
        return self.data.gradient + self.prior.gradient

    @property
    def auxiliary_hessian(self) -> Array:
        return self.data.auxiliary_hessian + self.prior.auxiliary_hessian


@dataclass(frozen=True)
class JointDensity:
    data: DataLoss
    prior: Prior
    prior_strength: float = 1.0

    @property
    def design(self) -> Design:
        return self.data.design

    @property
    def family(self) -> Family:
        return self.data.family

    @property
    def layout(self) -> ParameterLayout:
        return self.data.layout

    @cached_property
    def prior_loss(self) -> PriorLoss:
        return PriorLoss(self.prior, self.design, self.family, self.prior_strength)

    def compute_derivatives(
        self, point: Array, compute_gram: GramFunction | None = None
    ) -> JointDerivatives:
        prior = self.prior_loss.compute_derivatives(*self.layout.split_point(point))
        return JointDerivatives(self.data.compute_derivatives(point, compute_gram), prior)

    def compute_losses(self, points: Array) -> Array:
        """Return the loss that samplers use, at each of many points."""
        return self.data.compute_losses(points) + self.prior_loss.compute_losses(points)

    def create_traced_loss(self, point: Array, purpose: str, is_sampling: bool) -> partial:
        """Return a JAX function of points near ``point``.

        Its ``args`` hold the data and its ``func`` does not, so other data reuses compiled code.
        """
        prior = self.prior_loss.sampling_density if is_sampling else self.prior_loss.density
        source = self.design.source
        if isinstance(source, DeviceSource) and not isinstance(self.data, RFactorLoss):
            run_pass = source.create_pass(self.design.centring, combine_derivatives)
            function = _create_device_loss(self.family.kernels, self.layout, is_sampling)
            return partial(function, run_pass, self.family, prior)
        function = _create_point_loss(self.family.kernels, self.layout, is_sampling)
        return partial(function, self.data.create_padded_rows(point, purpose), prior)

    def run_model(self, rows: Rows, is_observed: bool, effects: RandomEffectsPrior | None) -> None:
        """Run the NumPyro model on ``rows``, in the user's coefficients and on copies of arrays."""
        family, design = self.family, self.design
        coef, auxiliary = sample_parameters(self.prior_loss, {})
        coef = coef * ~np.isin(np.arange(design.coef_count), self.prior.dropped_indices)
        eta = _compute_eta(rows, design.centring, coef)
        if effects and rows.membership:
            eta += effects.sample_row_effects(rows.membership, is_observed, eta.shape)
        inputs, values = jax.tree.map(jnp.array, family.split_weights(rows)[1]), dict(auxiliary)
        if family.precision_power and rows.weights is not None:
            name = family.signature.weighted_site or family.traits.auxiliary_names[0]
            if name in values:
                values[name] = values[name] * rows.weights**family.precision_power

        def create_distribution(eta: jax.Array) -> dist.Distribution:
            function = create_snapshot(family.kernels.function)
            with (
                handlers.block(hide_fn=lambda site: site["type"] != "deterministic"),
                handlers.substitute(data=values),
            ):
                return stabilize_distribution(family.signature.call_function(function, eta, inputs))

        response, multipliers = create_weighted_distribution(family, rows, eta, create_distribution)
        is_count = response.support.is_discrete and not (rows.y % 1).any()
        scale = 1.0 if multipliers is None else multipliers.copy()
        with numpyro.plate("obs", len(rows)), handlers.scale(scale=scale):
            y = rows.y.astype(int if is_count else float)
            numpyro.sample("y", response, obs=y if is_observed else None)


def compute_traced_loss(
    kernels: Kernels,
    rows: PaddedRows,
    prior: PriorDensity,
    parameters: tuple[Array, Array],
    eta: Array,
    is_sampling: bool,
) -> jax.Array:
    """Trace the joint loss at ``parameters``, which are ``coef`` and ``auxiliary``, and ``eta``."""
    auxiliary, eta_values, y, inputs = jax.tree.map(
        jnp.asarray, (parameters[1], eta, rows.y, rows.inputs)
    )
    data_loss = kernels.compute_loss(auxiliary, eta_values, y, inputs) @ rows.multipliers
    return data_loss + prior.compute_loss(kernels, *parameters, is_sampling)


@lru_cache(16)
def _create_point_loss(
    kernels: Kernels, layout: ParameterLayout, is_sampling: bool
) -> Callable[[PaddedRows, PriorDensity, Array], jax.Array]:
    def compute_loss(rows: PaddedRows, prior: PriorDensity, point: Array) -> jax.Array:
        parameters = layout.split_point(point)
        eta = rows.X @ parameters[0] + rows.offset
        return compute_traced_loss(kernels, rows, prior, parameters, eta, is_sampling)

    return compute_loss


@lru_cache(16)
def _create_device_loss(
    kernels: Kernels, layout: ParameterLayout, is_sampling: bool
) -> Callable[..., jax.Array]:
    """The pass gives the gradient too, since differentiating its loop would store every chunk."""

    def compute_loss(
        run_pass: Callable[..., DataDerivatives], family: Family, prior: PriorDensity, point: Array
    ) -> jax.Array:
        coef, auxiliary = layout.split_point(fixed := jax.lax.stop_gradient(point))
        sums = run_pass(Compilable(sum_derivatives, Likelihood(family, auxiliary), coef))
        data_loss = sums.loss + sums.gradient @ (point - fixed)
        return data_loss + prior.compute_loss(kernels, *layout.split_point(point), is_sampling)

    return compute_loss


def _compute_eta(rows: Rows, centring: Centring, coef: jax.Array) -> jax.Array:
    """``coef`` is in the user's coordinates. An offset belongs to the first predictor."""
    offset = 0.0 if rows.offset is None else rows.offset.copy()
    if centring.predictor_count == 1:
        return _multiply_rows(rows, centring.has_intercept, coef) + offset
    assert centring.predictors
    zeros, predictors = jnp.zeros(1 + rows.X.shape[1]), centring.predictors
    etas = [
        _multiply_rows(rows, True, zeros.at[columns.copy()].set(coef[span]))
        for columns, span in zip(predictors.columns, predictors.coef_slices)
    ]
    return jnp.column_stack([etas[0] + offset, *etas[1:]])


def _multiply_rows(rows: Rows, has_intercept: bool, coef: jax.Array) -> jax.Array:
    if scipy.sparse.issparse(rows.X):
        A = scipy.sparse.hstack([np.ones((len(rows), int(has_intercept))), rows.X])
    else:
        with jax.ensure_compile_time_eval():
            uncentred = Centring(has_intercept, np.zeros(rows.X.shape[1]))
            A = create_block(rows[:], uncentred).to_operand()
    if not scipy.sparse.issparse(A):
        return jnp.asarray(A @ coef)
    entries = A.tocoo(copy=True)
    return jax.ops.segment_sum(entries.data * coef[entries.col], entries.row, len(rows))
