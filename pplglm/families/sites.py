"""Run a family's function at given auxiliary parameters, and derive its traits."""

import math
from contextlib import suppress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.primitives import Message

from pplglm.core.errors import DataError, Error
from pplglm.core.fingerprint import compute_fingerprint
from pplglm.core.runtime import disable_validation, isolate_trace
from pplglm.families.bernoulli import Bernoulli
from pplglm.families.clamping import compute_unclamped_log_prob, has_clamp
from pplglm.families.signature import FamilyFunction, Signature

_PLAIN = Signature()

MAX_AUXILIARY_COUNT = 30
_PROBE_ROW_COUNT = 37
"""Exceeds ``MAX_AUXILIARY_COUNT``, so that a site with a parameter per row is rejected."""


class AuxiliarySite(NamedTuple):
    """A ``numpyro.sample`` site in a family's function."""

    prior: dist.Distribution
    value: jax.Array
    log_jacobian: jax.Array
    indices: slice
    """Its range in ``auxiliary``, the vector of all unconstrained auxiliary parameters."""
    shape: tuple[int, ...]
    """Unconstrained."""


def run_family(
    function: FamilyFunction,
    eta: jax.Array,
    auxiliary: jax.Array,
    inputs: jax.Array | None = None,
    signature: Signature = _PLAIN,
    max_auxiliary_count: int = MAX_AUXILIARY_COUNT,
) -> tuple[dist.Distribution, dict[str, AuxiliarySite]]:
    """Return the response's distribution and the sites, whose values come from ``auxiliary``.

    Any shift in ``inputs`` is added to the unconstrained weighted site, row by row.
    """
    shift = None if inputs is None else signature.split_inputs(inputs, len(eta))[0]
    sites: dict[str, AuxiliarySite] = {}

    def substitute_site(message: Message) -> jax.Array | None:
        name, prior = message["name"], message["fn"]
        if message["type"] in ("plate", "deterministic"):
            return None
        if message["type"] != "sample" or message["is_observed"] or prior.support.is_discrete:
            raise DataError(
                f"A family's sites must be continuous parameters, and {name!r} is not. Declare "
                "each as numpyro.sample(name, prior), and return the response's distribution."
            )
        transform = biject_to(prior.support)
        shape = transform.inverse_shape(prior.shape(message["kwargs"]["sample_shape"]))
        start = max((site.indices.stop for site in sites.values()), default=0)
        indices = slice(start, start + math.prod(shape))
        if indices.stop > max_auxiliary_count or name in ("coef", "y"):
            raise DataError(
                f"A family may have at most {MAX_AUXILIARY_COUNT} parameters, none named 'coef' or "
                f"'y'; the site {name!r} violates that. Rename it, or use pg.fit_model."
            )
        unconstrained = auxiliary[indices].reshape(shape)
        if shift is not None and name == (signature.weighted_site or next(iter(sites), name)):
            unconstrained += shift
        value = transform(unconstrained)
        log_jacobian = jnp.sum(transform.log_abs_det_jacobian(unconstrained, value))
        sites[name] = AuxiliarySite(prior, value, log_jacobian, indices, shape)
        return value

    with handlers.block(), handlers.substitute(substitute_fn=substitute_site):
        return stabilize_distribution(signature.call_function(function, eta, inputs)), sites


def stabilize_distribution(distribution: dist.Distribution) -> dist.Distribution:
    """Replace NumPyro's ``BernoulliLogits`` by ``Bernoulli``, whose derivatives are accurate."""
    is_replaced = type(distribution) is dist.BernoulliLogits
    return Bernoulli(distribution.logits) if is_replaced else distribution


def compute_log_prob(distribution: dist.Distribution, y: jax.Array) -> jax.Array:
    is_index = isinstance(distribution, dist.CategoricalProbs | dist.CategoricalLogits)
    value = y.astype(int) if is_index else y
    return compute_unclamped_log_prob(disable_validation(distribution), value)


class FamilyTraits(NamedTuple):
    """The properties of a family that are derived by tracing its function."""

    auxiliary_names: tuple[str, ...]
    """The name of the site of each entry of ``auxiliary``."""
    is_constrained: tuple[bool, ...]
    """Whether each entry is on a log or a logit scale."""
    site_shapes: dict[str, tuple[int, ...]]
    """Unconstrained."""
    site_bounds: dict[str, tuple[float, float]]
    """The range of each site's entries."""
    prior_names: dict[str, str]
    """The class name of the prior of each site that is not flat."""
    sigma_index: int | None
    """The index in ``auxiliary`` of the log of a positive site named sigma."""
    support: str
    discrete_bounds: tuple[float, float] | None
    """The bounds of the support, if the response is discrete."""
    is_nonnegative: bool
    """Whether the support has a constant lower bound of at least zero."""
    is_quadratic: bool
    """Whether the loss is a multiple of ``(y - eta)**2``: normal around eta, with one sd."""
    is_exponential: bool
    """Whether it is known to be a one-parameter exponential family."""
    has_clamp: bool
    """Whether NumPyro clamps the probabilities of the response's distribution."""

    @property
    def is_binary(self) -> bool:
        return self.discrete_bounds == (0, 1)


def inspect_family(
    function: FamilyFunction, signature: Signature = _PLAIN
) -> tuple[FamilyTraits, bytes]:
    """Return the family's traits, and a fingerprint of its densities and moments."""
    traits: list[FamilyTraits] = []

    def evaluate_probe(
        eta: jax.Array, y: jax.Array, auxiliary: jax.Array, columns: jax.Array | None
    ) -> list[jax.Array]:
        distribution, sites = run_family(function, eta, auxiliary, columns, signature)
        if not isinstance(distribution, dist.Distribution) or distribution.shape() != y.shape:
            raise DataError(
                "A family must return a NumPyro distribution with the shape of eta, as in "
                "lambda eta: dist.Poisson(jnp.exp(eta))."
            )
        traits.append(_derive_traits(distribution, sites, eta))
        return compute_outputs(distribution, sites, y)

    try:
        with isolate_trace():
            zeros = np.zeros(_PROBE_ROW_COUNT)
            columns = np.outer(zeros, signature.default_columns)
            arguments = signature.expand_eta(zeros), zeros, np.zeros(MAX_AUXILIARY_COUNT)
            trace = jax.make_jaxpr(evaluate_probe)(*arguments, columns if columns.size else None)
    except Error:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
        raise DataError(
            f"The family could not be evaluated ({reason}). It takes eta, for any number of rows, "
            "and a keyword for each name in columns=. It must use jax.numpy."
        ) from error
    return traits[0], compute_fingerprint(trace)


def compute_outputs(
    distribution: dist.Distribution, sites: dict[str, AuxiliarySite], y: jax.Array
) -> list[jax.Array]:
    """Return the log densities of the response and of the sites, and the moments that exist."""
    outputs = [compute_log_prob(distribution, y)]
    outputs += [site.prior.log_prob(site.value) for site in sites.values()]
    for moment in ("mean", "variance"):
        with suppress(NotImplementedError):
            outputs.append(getattr(distribution, moment))
    return outputs


def _derive_traits(
    distribution: dist.Distribution, sites: dict[str, AuxiliarySite], eta: jax.Array
) -> FamilyTraits:
    names: list[str] = []
    site_supports: dict[str, constraints.Constraint] = {}
    prior_names: dict[str, str] = {}
    is_constrained: list[bool] = []
    for name, site in sites.items():
        names += [name] * (site.indices.stop - site.indices.start)
        site_supports[name] = getattr(site.prior.support, "base_constraint", site.prior.support)
        mask = [site_supports[name] is not constraints.real] * math.prod(site.shape)
        # The first entry of an ordered vector is a location, and the others are logs of gaps.
        is_ordered = site_supports[name] is constraints.ordered_vector
        is_constrained += [False, *mask[1:]] if is_ordered else mask
        if not isinstance(prior := _unwrap_prior(site.prior), dist.ImproperUniform):
            prior_names[name] = type(prior).__name__
    has_sigma = names.count("sigma") == 1 and site_supports["sigma"] is constraints.positive
    bounds = _get_discrete_bounds(distribution.support)
    return FamilyTraits(
        auxiliary_names=tuple(names),
        is_constrained=tuple(is_constrained),
        site_shapes={name: site.shape for name, site in sites.items()},
        site_bounds={name: _get_site_bounds(support) for name, support in site_supports.items()},
        prior_names=prior_names,
        sigma_index=names.index("sigma") if has_sigma else None,
        support=str(distribution.support),
        discrete_bounds=bounds,
        is_nonnegative=_is_nonnegative(distribution.support),
        is_quadratic=_is_quadratic(distribution, eta),
        is_exponential=not sites
        and eta.ndim == 1
        and (bounds == (0, 1) or isinstance(distribution, dist.Poisson)),
        has_clamp=has_clamp(distribution),
    )


def _unwrap_prior(prior: dist.Distribution) -> dist.Distribution:
    while isinstance(prior, dist.Independent | dist.ExpandedDistribution):
        prior = prior.base_dist
    return prior


def _is_quadratic(distribution: dist.Distribution, eta: jax.Array) -> bool:
    if type(distribution) is not dist.Normal:
        return False
    return distribution.loc is eta and jnp.size(distribution.scale) == 1


def _is_nonnegative(support: constraints.Constraint) -> bool:
    low = 0 if support is constraints.boolean else getattr(support, "lower_bound", -math.inf)
    return not isinstance(low, jax.core.Tracer) and bool((np.asarray(low) >= 0).all())


def _get_discrete_bounds(support: constraints.Constraint) -> tuple[float, float] | None:
    if not support.is_discrete:
        return None
    if support is constraints.boolean:
        return 0, 1
    low, high = getattr(support, "lower_bound", 0), getattr(support, "upper_bound", math.inf)
    return _convert_bound(low), _convert_bound(high)


def _get_site_bounds(support: constraints.Constraint) -> tuple[float, float]:
    low, high = (
        getattr(support, "lower_bound", -math.inf),
        getattr(support, "upper_bound", math.inf),
    )
    return _convert_bound(low), _convert_bound(high)


def _convert_bound(bound: ArrayLike) -> float:
    """Convert ``bound`` to a float. A traced bound becomes infinity, which no response equals."""
    return math.inf if isinstance(bound, jax.core.Tracer) else float(np.max(np.asarray(bound)))
