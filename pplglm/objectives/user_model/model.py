"""A user's model as a function of one vector, which holds its latent sites unconstrained."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions.transforms import Transform, biject_to
from numpyro.infer import init_to_median, init_to_uniform
from numpyro.infer.util import log_density

from pplglm.core.errors import DataError, Error
from pplglm.core.runtime import isolate_trace
from pplglm.core.types import Array
from pplglm.families.clamping import CLAMPING_REMEDY, Unclamp, has_clamp
from pplglm.objectives.user_model.binding import BoundModel, ModelCall, ModelFunction
from pplglm.objectives.user_model.programs import Program
from pplglm.priors.distributions import is_unbounded

type Site = dict[str, Any]
"""NumPyro's message, whose keys and value types depend on the primitive and the handlers."""

type SiteKind = Literal["latent", "observed", "deterministic"]

type NullaryModel = Callable[[], object]
"""A model whose arguments are bound."""

type _ValuesAndValidity = tuple[dict[str, Array], dict[str, Array]]
"""The values of the unobserved sites, and whether each observed site's data is in its support."""

_LIGHT_TAILED_TYPES = dist.Normal, dist.MultivariateNormal, dist.ImproperUniform

_HESSIAN_BATCH_SIZE = 128
"""Hessian-vector products per batch. Each holds all of the model's intermediate values."""


class SiteSpec(NamedTuple):
    """The properties of a site that do not depend on its value."""

    kind: SiteKind
    shape: tuple[int, ...]
    plates: dict[int, str]
    """The plate names, by axis."""
    unconstrained_shape: tuple[int, ...] = ()
    is_bounded: bool = False
    is_scanned: bool = False


class UserModel:
    """A model with its sites, and compiled functions of the unconstrained point."""

    def __init__(
        self, model: ModelFunction, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        if not callable(model):
            raise DataError(f"model must be a NumPyro model, which is a callable; got {model!r}.")
        self.bound_model = BoundModel(model, args, kwargs)
        self.sites: dict[str, SiteSpec] = {}
        self._has_traced_support = self.has_clamp = self.has_heavy_tails = False
        with _translate_model_errors(), isolate_trace():
            jax.eval_shape(self._inspect_sites)
        self.latent_sites = self._select_sites("latent")
        self.observed_sites = self._select_sites("observed")
        if not self.latent_sites:
            raise DataError("The model has no latent site. Add a numpyro.sample without obs=.")
        sizes = [math.prod(site.unconstrained_shape) for site in self.latent_sites.values()]
        self.site_end_indices = np.cumsum(sizes)
        """The end index of each latent site in a point."""
        self.size = int(self.site_end_indices[-1])

    def __reduce__(self) -> tuple[type["UserModel"], ModelCall]:
        return UserModel, self.bound_model.constructor_arguments

    @property
    def cost(self) -> int:
        """The approximate number of multiplications in one evaluation of the density."""
        observation_count = sum(math.prod(site.shape) for site in self.observed_sites.values())
        return observation_count * int(np.clip(self.size, 50, 200)) + self.size

    def split_point[Vector: (Array, jax.Array)](self, point: Vector) -> dict[str, Vector]:
        """Return each latent site's part of ``point``, in its unconstrained shape."""
        return {
            name: point[start:stop].reshape(site.unconstrained_shape)
            for (name, site), start, stop in zip(
                self.latent_sites.items(), [0, *self.site_end_indices], self.site_end_indices
            )
        }

    def substitute_point(self, point: Array) -> NullaryModel:
        """Return the model with its latent sites fixed at ``point``."""
        parts = self.split_point(jnp.asarray(point))

        def constrain_site(site: Site) -> jax.Array | None:
            is_latent = site["type"] == "sample" and site["name"] in parts
            return biject_to(site["fn"].support)(parts[site["name"]]) if is_latent else None

        return handlers.substitute(self.bound_model, substitute_fn=constrain_site)

    def trace_point(self, point: Array) -> dict[str, Site]:
        """Return the model's trace at ``point``. Call it inside ``isolate_trace``."""
        return handlers.trace(self.substitute_point(point)).get_trace()

    def trace_site_values(self, point: Array) -> dict[str, jax.Array]:
        """Return the latent and deterministic sites' values. Call it inside ``isolate_trace``."""
        trace = self.trace_point(point)
        return {
            name: trace[name]["value"] for name in self.sites if name not in self.observed_sites
        }

    def create_transforms(self, point: Array) -> dict[str, Transform]:
        """Return each latent site's bijection to its support, which may depend on ``point``."""
        with isolate_trace():
            trace = self.trace_point(point)
            return {name: biject_to(trace[name]["fn"].support) for name in self.latent_sites}

    def compute_loss(self, point: Array) -> jax.Array:
        """Return the negative log joint density, without the Jacobian term, as a mode requires."""
        return -log_density(Unclamp(self.substitute_point(point)), (), {}, {})[0]

    @cached_property
    def compute_loss_and_gradient(self) -> Program[tuple[Array, Array]]:
        """Compute the loss and its gradient at a point."""
        with _translate_model_errors():
            return Program(jax.value_and_grad(self.compute_loss), np.zeros(self.size))

    @cached_property
    def compute_likelihood_loss_and_gradient(self) -> Program[tuple[Array, Array]]:
        """Compute the loss without the priors, and its gradient, at a point."""

        def compute_loss(point: Array) -> jax.Array:
            model = handlers.block(
                Unclamp(self.substitute_point(point)), hide=list(self.latent_sites)
            )
            return -log_density(model, (), {}, {})[0]

        return Program(jax.value_and_grad(compute_loss), np.zeros(self.size))

    @cached_property
    def multiply_hessian(self) -> Program[Array]:
        """Multiply the Hessian at a point by each row of a square matrix."""

        def multiply_rows(point: Array, rows: Array) -> jax.Array:
            multiply_vector = jax.linearize(jax.grad(self.compute_loss), point)[1]
            if len(rows) <= _HESSIAN_BATCH_SIZE:
                return jax.vmap(multiply_vector)(rows)
            return jax.lax.map(multiply_vector, rows, batch_size=_HESSIAN_BATCH_SIZE)

        return Program(multiply_rows, np.zeros(self.size), np.empty((self.size, self.size)))

    @cached_property
    def _evaluate_sites(self) -> Program[_ValuesAndValidity]:
        def evaluate_sites(point: Array) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
            trace = self.trace_point(point)
            validity = {name: _is_in_support(trace[name]) for name in self.observed_sites}
            return self.trace_site_values(point), validity

        return Program(evaluate_sites, np.zeros(self.size))

    def compute_site_values(self, point: Array) -> dict[str, Array]:
        """Return the latent and deterministic sites' values, after checking the observed data."""
        values, validity = self._evaluate_sites(point)
        for name, is_valid in validity.items():
            if not is_valid:
                raise DataError(
                    f"The data of {name!r} has values that are missing or outside its "
                    "distribution's support. Correct or remove them."
                )
        return {name: np.asarray(values[name]) for name in self.sites if name in values}

    def create_start(self) -> Array:
        """Return zero, or the priors' medians if the loss is not finite at zero."""
        point = np.zeros(self.size)
        if not np.isfinite(self.compute_loss_and_gradient(point)[0]):
            self.compute_site_values(point)  # raises if the data is the cause
            with _translate_model_errors(), isolate_trace():
                point = np.asarray(self._sample_point(0, init_to_median))
        if not np.isfinite(self.compute_loss_and_gradient(point)[0]):
            raise DataError(
                "The model's log density is not finite at zero or at the priors' medians. "
                "Check its arguments for missing or infinite values. Give validate_args=False to a "
                "distribution whose log_prob is meant to take values outside its support."
                + (f" {CLAMPING_REMEDY}" if self.has_clamp else "")
            )
        return point

    def sample_prior_points(self, count: int) -> Array:
        """Draw points from the prior. A site with no sampler is drawn uniformly around zero."""

        def sample_site(site: Site) -> jax.Array | None:
            if site["type"] == "sample" and not site["is_observed"]:
                with suppress(NotImplementedError):
                    return site["fn"](**site["kwargs"])
                return init_to_uniform(site, radius=10)
            return None

        def sample_point(seed: Array) -> jax.Array:
            return self._sample_point(jax.random.key(seed), sample_site)

        seeds = np.arange(count)
        return Program[Array](jax.vmap(sample_point), seeds)(seeds)

    def _sample_point(
        self, seed: int | jax.Array, sample_site: Callable[[Site], jax.Array | None]
    ) -> jax.Array:
        """Run the model with values from ``sample_site``, and return their unconstrained point."""
        seeded_model = handlers.seed(self.bound_model, seed)
        model = handlers.substitute(seeded_model, substitute_fn=sample_site)
        trace = handlers.trace(model).get_trace()
        sites = (trace[name] for name in self.latent_sites)
        parts = (biject_to(site["fn"].support).inv(site["value"]) for site in sites)
        return jnp.hstack([*map(jnp.ravel, parts)])

    def check_fixed_supports(self) -> None:
        if not self._has_traced_support:
            return
        point = np.linspace(0.01, 0.02, self.size)
        at_zero, at_point = self.create_transforms(0 * point), self.create_transforms(point)
        for name, part in self.split_point(point).items():
            with isolate_trace():
                values = at_zero[name](part), at_point[name](part)
                is_fixed = np.allclose(*values, rtol=1e-12, atol=0)
            if not is_fixed:
                raise DataError(
                    f"The support of {name!r} depends on another site, but a Delta guide requires "
                    "fixed supports. Sample it on a fixed range, and rescale it in the model."
                )

    def _select_sites(self, kind: SiteKind) -> dict[str, SiteSpec]:
        return {name: site for name, site in self.sites.items() if site.kind == kind}

    def _inspect_sites(self) -> None:
        """Run the model at the zero point, validate each site, and record its properties."""
        unconstrained_shapes: dict[str, tuple[int, ...]] = {}

        def visit_site(site: Site) -> jax.Array | None:
            _check_site(site)
            self.has_clamp |= site["type"] == "sample" and has_clamp(site["fn"])
            if site["type"] != "sample" or site["is_observed"]:
                return None
            self.has_heavy_tails |= _is_heavy_tailed(site["fn"])
            transform = biject_to(site["fn"].support)
            leaves = jax.tree.leaves(transform)
            self._has_traced_support |= any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
            shape = transform.inverse_shape(site["fn"].shape(site["kwargs"]["sample_shape"]))
            unconstrained_shapes[site["name"]] = shape
            return transform(jnp.zeros(shape))

        model = _SiteVisitor(handlers.seed(self.bound_model, 0), visit_site)
        for name, site in handlers.trace(model).get_trace().items():
            is_factor = isinstance(site.get("fn"), dist.Unit)  # from numpyro.factor
            if site["type"] in ("sample", "deterministic") and not is_factor:
                self.sites[name] = _create_site_spec(site, unconstrained_shapes.get(name))


class _SiteVisitor(handlers.Messenger):
    """Calls ``visit_site`` on every message. A result other than None becomes the site's value."""

    def __init__(self, model: NullaryModel, visit_site: Callable[[Site], jax.Array | None]) -> None:
        super().__init__(model)
        self.visit_site = visit_site

    def process_message(self, msg: Site) -> None:
        if (value := self.visit_site(msg)) is not None:
            msg["value"] = value


@contextmanager
def _translate_model_errors() -> Iterator[None]:
    """Raise an error from the user's model as a ``DataError`` with a remedy."""
    try:
        yield
    except Error:
        raise
    except (TypeError, ValueError, jax.errors.JaxRuntimeError) as error:
        raise DataError(
            f"The model could not be evaluated: {str(error).splitlines()[0]} Give it NumPy "
            "arrays with no missing values as arguments, and use jax.numpy on its parameters. "
            "For scan, wrap the arrays in jnp.asarray inside the model."
        ) from error


def _create_site_spec(site: Site, unconstrained_shape: tuple[int, ...] | None) -> SiteSpec:
    """Describe ``site``. Only a latent site has an ``unconstrained_shape``."""
    shape, plates = jnp.shape(site["value"]), _find_plates(site)
    is_scanned = "_control_flow_done" in site
    if unconstrained_shape is not None:
        is_bounded = not is_unbounded(site["fn"])
        return SiteSpec("latent", shape, plates, unconstrained_shape, is_bounded, is_scanned)
    kind: SiteKind = "observed" if site["type"] == "sample" else "deterministic"
    return SiteSpec(kind, shape, plates, is_scanned=is_scanned)


def _find_plates(site: Site) -> dict[int, str]:
    shape = jnp.shape(site["value"])
    batch_ndim = len(shape) - (site["fn"].event_dim if "fn" in site else 0)
    return {
        axis: frame.name
        for frame in site.get("cond_indep_stack", ())
        if (axis := batch_ndim + frame.dim) >= 0 and shape[axis] == frame.size
    }


def _is_heavy_tailed(prior: dist.Distribution) -> bool:
    while isinstance(prior, dist.ExpandedDistribution | dist.Independent):
        prior = prior.base_dist
    return is_unbounded(prior) and not isinstance(prior, _LIGHT_TAILED_TYPES)


def _is_in_support(site: Site) -> jax.Array:
    value = jnp.asarray(site["value"])
    if isinstance(site["fn"], dist.MaskedDistribution):
        return jnp.array(True)
    return jnp.all(site["fn"].support(value)) & jnp.isfinite(value).all()


def _check_site(site: Site) -> None:
    name, site_type = site.get("name"), site["type"]
    if site_type in ("param", "mutable"):
        raise DataError(f"{name!r} is a {site_type} site. Make it a sample site, with a prior.")
    if site_type == "plate":
        size, subsample_size = site["args"]
        if subsample_size not in (None, size):
            raise DataError(
                f"The plate {name!r} has subsample_size={subsample_size}, but the fit requires all "
                f"{size} rows. Remove subsample_size=."
            )
    if site_type == "sample" and site["is_observed"]:
        shapes = np.shape(site["value"]), site["fn"].shape()
        if math.prod(np.broadcast_shapes(*shapes)) > max(map(math.prod, shapes)):
            raise DataError(
                f"The data of {name!r} has shape {shapes[0]} and its distribution {shapes[1]}, "
                f"which would broadcast to {np.broadcast_shapes(*shapes)}. Give them one shape."
            )
    elif str(name).endswith("_unobserved") and isinstance(site["fn"], dist.MaskedDistribution):
        raise DataError(
            f"obs_mask= creates the site {name!r}, whose observed entries have no density. Exclude "
            "the missing values with numpyro.handlers.mask instead."
        )
    elif site_type == "sample" and site["fn"].support.is_discrete:
        raise DataError(
            f"The latent site {name!r} is discrete, so it has no gradient. Pass its data "
            "as obs=, or marginalize it, as dist.MixtureSameFamily does."
        )
