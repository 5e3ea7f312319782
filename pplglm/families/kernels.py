"""Differentiate and compile a family's function, from which all its computations derive."""

from collections.abc import Callable
from functools import partial
from hashlib import sha256

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from pplglm.core.errors import DataError
from pplglm.core.fingerprint import depends_on_last_argument
from pplglm.core.runtime import compile_function, disable_validation, isolate_trace
from pplglm.core.snapshot import serialize_value
from pplglm.core.types import Array
from pplglm.families.chunks import MIN_CHUNK_SIZE, SMALL_CHUNK_SIZE, map_in_chunks
from pplglm.families.signature import FamilyFunction, Signature
from pplglm.families.sites import (
    MAX_AUXILIARY_COUNT,
    AuxiliarySite,
    FamilyTraits,
    compute_log_prob,
    compute_outputs,
    inspect_family,
    run_family,
)

type Vector = jax.Array
type Inputs = jax.Array | None
type SitePriors = dict[str, dist.Distribution]

_MAX_FORWARD_PREDICTORS = 3

_MAX_CACHE_SIZE = 32
_kernel_cache: dict[tuple[bytes, bytes, Signature], "Kernels"] = {}


def get_kernels(function: FamilyFunction, signature: Signature, is_builtin: bool) -> "Kernels":
    """Return the kernels, which are shared only between functions that are provably the same.

    That requires equal pickles, which cover derivative rules and samplers, and equal traces, which
    cover the state of libraries. A function that refers to mutable user state is compiled again.
    """
    traits, fingerprint = inspect_family(function, signature)

    def create_kernels() -> Kernels:
        if is_builtin:
            return Kernels(function, signature, traits, fingerprint)
        guarded = _guard_state(function, signature)
        return _check_row_independence(Kernels(guarded, signature, traits, fingerprint))

    serialized = serialize_value(function)
    if serialized is None or serialized.references:
        return create_kernels()
    key = sha256(serialized.payload).digest(), fingerprint, signature
    if (kernels := _kernel_cache.get(key)) is None:
        if len(_kernel_cache) >= _MAX_CACHE_SIZE:
            _kernel_cache.clear()
        kernels = _kernel_cache[key] = create_kernels()
    return kernels


def _guard_state(function: FamilyFunction, signature: Signature) -> FamilyFunction:
    """Wrap ``function`` to raise if its state has changed. Kernels are traced only on first use."""

    def evaluate_probe() -> Array:
        with jax.ensure_compile_time_eval(), isolate_trace():
            eta = jnp.asarray(signature.expand_eta(np.array([0.1, 0.4, 0.9])))
            y = jnp.array([0.5, 1.0, 2.0])
            auxiliary = jnp.full(MAX_AUXILIARY_COUNT, 0.3)
            try:
                outputs = compute_outputs(*run_family(function, eta, auxiliary, None, signature), y)
                return np.hstack([*map(np.ravel, outputs)])
            except ValueError:  # NumPyro's validation rejects this probe
                return np.full(1, np.nan)

    expected = evaluate_probe()

    def run_if_unchanged(eta: jax.Array, **columns: jax.Array) -> dist.Distribution:
        if not np.array_equal(evaluate_probe(), expected, equal_nan=True):
            raise DataError(
                "The family no longer gives the density that it gave in the fit: a class or "
                "module that it reads has changed. Restore that, or fit again."
            )
        return function(eta, **columns)

    return run_if_unchanged


def _check_row_independence(kernels: "Kernels") -> "Kernels":
    """Check that changing the last row's eta leaves the other rows' losses unchanged."""
    auxiliary, y = np.zeros(len(kernels.traits.auxiliary_names)), np.array([0.5, 1.0, 1.0])
    etas = (kernels.signature.expand_eta(np.array([1, 1.0, last])) for last in (0.5, 7))
    losses, perturbed_losses = (
        map_in_chunks(kernels.compute_derivatives, auxiliary, eta, y)[0] for eta in etas
    )
    if not np.allclose(losses[:2], perturbed_losses[:2], rtol=1e-9, atol=0, equal_nan=True):
        raise DataError("In a family, a row's distribution may not depend on other rows' eta.")
    return kernels


class Kernels:
    """Each kernel takes the auxiliary parameters first. ``eta`` and ``y`` have a value per row.

    The attributes are compiled. The public methods are for use inside other traced code.
    """

    def __init__(
        self,
        function: FamilyFunction,
        signature: Signature,
        traits: FamilyTraits,
        fingerprint: bytes,
    ) -> None:
        self.function = function
        self.signature = signature
        self.traits = traits
        self.fingerprint = fingerprint

        mean = partial(self._compute_moment, "mean")
        variance = partial(self._compute_moment, "variance")
        self.compute_derivatives = compile_function(self._differentiate_loss)
        self.compute_gradients = compile_function(self._differentiate_loss_once)
        self.compute_weight_derivatives = compile_function(self._differentiate_weights)
        self.compute_mean = compile_function(lambda *arguments: (mean(*arguments),))
        self.compute_variance = compile_function(lambda *arguments: (variance(*arguments),))
        self.compute_losses = compile_function(lambda *arguments: (self.compute_loss(*arguments),))
        self.compute_modelled_sites = compile_function(self._compute_modelled_sites)
        self.compute_mean_derivatives = compile_function(self._differentiate_mean)
        self.compute_cdf = compile_function(self._compute_cdf)
        self.compute_site_jacobian = compile_function(jax.jacfwd(self._constrain_sites))
        self.compute_prior_derivatives = compile_function(self._differentiate_prior_loss)

        # These take a batch of draws along the first axis.
        self.compute_batch_losses = _compile_batched(self.compute_loss, (0, 0, None, None))
        self.sum_batch_losses = _compile_batched(self._sum_losses, (0, 0, None, None, None, None))
        self.compute_batch_means = _compile_batched(
            lambda auxiliary, eta, _, inputs: mean(auxiliary, eta, inputs), (0, 0, 0, None)
        )
        self.sample_responses = _compile_batched(self._sample_response, (0, 0, 0, None))
        self.constrain_sites = _compile_batched(self._constrain_sites)
        self.compute_prior_losses = _compile_batched(self.compute_prior_loss, (0, None, None))

    def compute_loss(
        self, auxiliary: Vector, eta: Vector, y: Vector, inputs: Inputs = None
    ) -> Vector:
        """Return each row's negative log-likelihood."""
        return -compute_log_prob(self._create_distribution(auxiliary, eta, inputs), y)

    def compute_fisher_weights(self, auxiliary: Vector, eta: Vector) -> Vector:
        """Return the expected working weights of an exponential family, which are linear in y."""
        mean = self._compute_moment("mean", auxiliary, eta)
        return self._compute_working_weights(auxiliary, eta, mean)

    def compute_prior_loss(
        self, auxiliary: Vector, overrides: SitePriors, is_sampling: bool
    ) -> Vector:
        """Return the sites' negative log prior. ``overrides`` replaces the priors that it names.

        A mode has no Jacobian term. In sampling, a flat site is flat when unconstrained.
        """
        loss = jnp.zeros(())
        for name, site in self._collect_sites(auxiliary).items():
            if name in overrides or name in self.traits.prior_names:
                prior, value = overrides.get(name, site.prior), site.value
                log_density = jnp.where(prior.support(value), prior.log_prob(value), -jnp.inf)
                loss -= log_density.sum() + is_sampling * site.log_jacobian
        return loss

    def does_mean_read_columns(self) -> bool:
        eta, inputs = self.signature.expand_eta(np.zeros(1)), self.signature.default_columns[None]
        with isolate_trace():
            trace = jax.make_jaxpr(partial(self._compute_moment, "mean"))
            return depends_on_last_argument(trace(np.zeros(MAX_AUXILIARY_COUNT), eta, inputs))

    def _create_distribution(
        self, auxiliary: Vector, eta: Vector, inputs: Inputs = None
    ) -> dist.Distribution:
        return run_family(self.function, eta, auxiliary, inputs, self.signature)[0]

    def _collect_sites(self, auxiliary: Vector) -> dict[str, AuxiliarySite]:
        eta = jnp.zeros((1, *self.signature.eta_shape))
        return run_family(self.function, eta, auxiliary, None, self.signature)[1]

    def _compute_modelled_sites(self, auxiliary: Vector, eta: Vector) -> tuple[Vector, ...]:
        values: dict[str, Vector] = {}
        run_family(
            partial(self.signature.call_function, self.function, values=values), eta, auxiliary
        )
        return tuple(values[name] for name in self.signature.site_slices)

    def _sum_losses(
        self,
        auxiliary: Vector,
        eta: Vector,
        offset: Vector,
        y: Vector,
        multipliers: Vector,
        inputs: Inputs,
    ) -> Vector:
        losses = self.compute_loss(auxiliary, eta + offset, y, inputs)
        return jnp.where(multipliers > 0, multipliers * losses, 0).sum()

    def _differentiate_loss(
        self, auxiliary: Vector, eta: Vector, y: Vector, inputs: Inputs = None
    ) -> tuple[Vector, ...]:
        """Return the fields of ``RowDerivatives``; the first three if ``auxiliary`` is empty."""
        if eta.shape == (SMALL_CHUNK_SIZE,) and not auxiliary.size and inputs is None:
            # XLA runs a loop over such small chunks synchronously, without thread dispatch.
            chunks = eta.reshape(-1, MIN_CHUNK_SIZE // 2), y.reshape(-1, MIN_CHUNK_SIZE // 2)
            outputs = jax.lax.map(lambda chunk: self._differentiate_loss(auxiliary, *chunk), chunks)
            return tuple(output.ravel() for output in outputs)

        @jax.jit  # traced once for all its uses
        def compute_loss(auxiliary: Vector, eta: Vector) -> Vector:
            return self.compute_loss(auxiliary, eta, y, inputs)

        def compute_loss_and_gradient(auxiliary: Vector, eta: Vector) -> tuple[Vector, Vector]:
            return _compute_row_gradients(partial(compute_loss, auxiliary), eta)

        (loss, gradient), (_, working_weights) = _differentiate_rows(
            partial(compute_loss_and_gradient, auxiliary), eta
        )
        loss = self._mask_unsupported(loss, auxiliary, eta, y, inputs)
        if not auxiliary.size:
            return loss, gradient, working_weights
        auxiliary_gradient, cross_hessian = jax.jacfwd(compute_loss_and_gradient)(auxiliary, eta)
        auxiliary_hessian = jax.jacfwd(jax.jacfwd(compute_loss))(auxiliary, eta)
        return loss, gradient, working_weights, auxiliary_gradient, cross_hessian, auxiliary_hessian

    def _differentiate_loss_once(
        self, auxiliary: Vector, eta: Vector, y: Vector, inputs: Inputs = None
    ) -> tuple[Vector, Vector, Vector]:
        """For several predictors: the loss, the gradient, and the first one's working weight."""
        compute_loss = partial(self.compute_loss, auxiliary, y=y, inputs=inputs)
        direction = self.signature.expand_eta(np.ones(len(eta)))
        (loss, gradient), (_, weights) = jax.jvp(
            partial(_compute_row_gradients, compute_loss), (eta,), (direction,)
        )
        return self._mask_unsupported(loss, auxiliary, eta, y, inputs), gradient, weights[:, 0]

    def _mask_unsupported(
        self, loss: Vector, auxiliary: Vector, eta: Vector, y: Vector, inputs: Inputs
    ) -> Vector:
        if self.traits.is_binary:  # it also accepts proportions
            return loss
        distribution = self._create_distribution(auxiliary, eta, inputs)
        support = getattr(distribution, "likelihood_support", distribution.support)
        return jnp.where(support(y), loss, jnp.nan)

    def _compute_working_weights(
        self, auxiliary: Vector, eta: Vector, y: Vector, inputs: Inputs = None
    ) -> Vector:
        def compute_gradient(eta: Vector) -> Vector:
            compute_loss = partial(self.compute_loss, auxiliary, y=y, inputs=inputs)
            return _compute_row_gradients(compute_loss, eta)[1]

        return _differentiate_rows(compute_gradient, eta)[1]

    def _differentiate_weights(
        self, auxiliary: Vector, eta: Vector, y: Vector, inputs: Inputs = None
    ) -> tuple[Vector, Vector]:
        """Differentiate the working weights in eta, and in the auxiliary parameters."""

        @jax.jit
        def compute_weights(auxiliary: Vector, eta: Vector) -> Vector:
            return self._compute_working_weights(auxiliary, eta, y, inputs)

        if auxiliary.size:
            auxiliary_gradient = jax.jacfwd(compute_weights)(auxiliary, eta)
        else:
            auxiliary_gradient = jnp.zeros((*eta.shape, *eta.shape[1:], 0))
        return _differentiate_rows(partial(compute_weights, auxiliary), eta)[1], auxiliary_gradient

    def _compute_moment(
        self, name: str, auxiliary: Vector, eta: Vector, inputs: Inputs = None
    ) -> Vector:
        distribution = self._create_distribution(auxiliary, eta, inputs)
        try:
            return jnp.broadcast_to(getattr(distribution, name), len(eta))
        except NotImplementedError:
            raise DataError(
                f"This requires the {name} of the family's {type(distribution).__name__}, which "
                f"NumPyro does not implement. Subclass it, with a property named {name}."
            ) from None

    def _differentiate_mean(
        self, auxiliary: Vector, eta: Vector, inputs: Inputs = None
    ) -> tuple[Vector, ...]:
        compute_mean = partial(self._compute_moment, "mean", inputs=inputs)
        mean, eta_derivative = _differentiate_rows(partial(compute_mean, auxiliary), eta)
        return mean, eta_derivative, jax.jacfwd(compute_mean)(auxiliary, eta)

    def _sample_response(
        self, auxiliary: Vector, eta: Vector, seed: Vector, inputs: Inputs
    ) -> Vector:
        return self._create_distribution(auxiliary, eta, inputs).sample(jax.random.key(seed))

    def _compute_cdf(
        self, auxiliary: Vector, eta: Vector, y: Vector, inputs: Inputs = None
    ) -> tuple[Vector]:
        distribution = disable_validation(self._create_distribution(auxiliary, eta, inputs))
        y = jnp.floor(y) if self.traits.discrete_bounds else y
        try:
            cdf = distribution.cdf(y)
        except NotImplementedError:
            raise DataError(
                f"This requires the cdf of the family's {type(distribution).__name__}, which "
                "NumPyro does not implement. Use sample(predictive=new), or add a method named cdf."
            ) from None
        return (jnp.where(distribution.support(y), cdf, y > distribution.mean),)

    def _constrain_sites(self, auxiliary: Vector) -> dict[str, Vector]:
        return {name: site.value for name, site in self._collect_sites(auxiliary).items()}

    def _differentiate_prior_loss(
        self, auxiliary: Vector, overrides: SitePriors
    ) -> tuple[Vector, Vector, Vector]:
        compute_loss = jax.jit(
            partial(self.compute_prior_loss, overrides=overrides, is_sampling=False)
        )
        compute_gradient = jax.jacfwd(compute_loss)
        compute_hessian = jax.jacfwd(compute_gradient)
        return compute_loss(auxiliary), compute_gradient(auxiliary), compute_hessian(auxiliary)


def _compile_batched[Output](
    function: Callable[..., Output], in_axes: int | tuple[int | None, ...] = 0
) -> Callable[..., Output]:
    return compile_function(jax.vmap(function, in_axes))


def _differentiate_rows[Output](
    function: Callable[[Vector], Output], eta: Vector
) -> tuple[Output, Output]:
    """Return the values and derivatives of ``function``, whose row i depends on ``eta[i]`` only.

    The derivatives in several predictors are on a last axis.
    """

    def differentiate(direction: Vector) -> tuple[Output, Output]:
        return jax.jvp(function, (eta,), (jnp.broadcast_to(direction, eta.shape),))

    if eta.ndim == 1:
        return differentiate(jnp.ones((), eta.dtype))
    return jax.vmap(differentiate, out_axes=(None, -1))(jnp.eye(eta.shape[1]))


def _compute_row_gradients(
    function: Callable[[Vector], Vector], eta: Vector
) -> tuple[Vector, Vector]:
    """With many predictors, one reverse pass costs less than a forward one for each."""
    if eta.ndim == 1 or eta.shape[1] <= _MAX_FORWARD_PREDICTORS:
        return _differentiate_rows(function, eta)
    values, pull_back = jax.vjp(function, eta)
    return values, pull_back(jnp.ones_like(values))[0]
