"""Check and describe the NumPyro distributions that users pass as priors."""

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform

from pplglm.core.errors import DataError
from pplglm.core.runtime import disable_validation, isolate_trace
from pplglm.core.types import Array

_NONSMOOTH = (dist.Laplace, dist.AsymmetricLaplace, dist.AsymmetricLaplaceQuantile)
_TRUNCATED = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
)
_INTERVALS = (
    type(constraints.real),
    constraints.greater_than,
    constraints.less_than,
    constraints.interval,
)
_MIN_SCALE = 1e-150


def check_coefficient_prior(
    spec: object, name: str, coef_count: int
) -> tuple[dist.Distribution | None, Array, Array]:
    """Return the unwrapped distribution in double precision (``None`` if flat), and its bounds."""
    if not isinstance(spec, dist.Distribution):
        raise DataError(f"The prior of {name!r} must be a NumPyro distribution; got {spec!r}.")
    if spec.shape() not in ((), (1,), (coef_count,)) or spec.event_shape not in ((), (coef_count,)):
        raise DataError(
            f"The prior of {name!r} has shape {spec.shape()}, for {coef_count} term(s). Pass one "
            "distribution for all or one for each. A dict gives the intercept a prior."
        )
    base = unwrap_distribution(spec, name)
    support = _get_support(base)
    if support.is_discrete or isinstance(base, dist.Delta) or not isinstance(support, _INTERVALS):
        raise DataError(
            f"The prior of {name!r}, {describe_distribution(spec)}, must be a density over a range "
            "of real numbers. Use one such as dist.Normal, dist.Laplace or dist.HalfNormal."
        )
    if _is_nonsmooth(base) and not isinstance(base, dist.Laplace):
        raise DataError(
            f"The prior of {name!r}, {describe_distribution(spec)}, is not smooth, and has no "
            "proximal step. Use dist.Laplace, dist.Exponential for its positive half, or a smooth "
            "one."
        )
    low, high = _get_bounds(base)
    if not (low < high).all():
        raise DataError(
            f"The prior of {name!r} has the bounds low={low} and high={high}; low must be less "
            "than high. Widen them."
        )
    if isinstance(base, dist.ImproperUniform | dist.Uniform):
        return None, low, high
    # Within its bounds, a truncated density is proportional to the untruncated one.
    if isinstance(base, dist.HalfNormal):
        return dist.Normal(0.0, base.scale), low, high
    return base.base_dist if isinstance(base, _TRUNCATED) else base, low, high


def check_sigma_prior(spec: dist.Distribution) -> dist.Distribution:
    """Return the prior of sigma in double precision."""
    low, high = get_positive_bounds(spec)
    if spec.shape() or spec.support.is_discrete or isinstance(spec, dist.Delta) or high <= low:
        raise DataError(
            "The prior of sigma must be one continuous distribution over positive numbers, such "
            f"as dist.HalfNormal(10); got {describe_distribution(spec)}. For a known sigma, pass "
            "a number."
        )
    return _check_parameters(spec, "sigma")


def check_positive_prior(spec: object, name: str, size: int = 1) -> dist.Distribution:
    """Return the proper prior of ``size`` positive parameters, unwrapped, in double precision."""
    shape_remedy = "Pass one scalar distribution"
    shape_remedy += f", or a batch such as dist.HalfNormal(np.ones({size}))." if size > 1 else "."
    if not isinstance(spec, dist.Distribution):
        raise DataError(
            f"The prior of {name!r} must be a NumPyro distribution; got a {type(spec).__name__}. "
            f"{shape_remedy}"
        )
    base = unwrap_distribution(spec, name)
    if base.event_shape or base.batch_shape not in ((), (1,), (size,)):
        raise DataError(
            f"The prior of {name!r} has shape {spec.shape()}, for {size} parameter(s). "
            f"{shape_remedy}"
        )
    low, high = _get_bounds(base)
    is_density = not (
        base.support.is_discrete or isinstance(base, dist.Delta | dist.ImproperUniform)
    )
    if not (is_density and (low >= 0).all() and (low < high).all()):
        raise DataError(
            f"The prior of {name!r}, {describe_distribution(spec)}, must be a proper density over "
            "positive numbers. Use one such as dist.HalfNormal(10), dist.Gamma(2, 0.1) or "
            "dist.TruncatedNormal(5, 2, low=0)."
        )
    return base


def unwrap_distribution(spec: dist.Distribution, name: str) -> dist.Distribution:
    """Remove the wrappers that only change the shape, and check the parameters."""
    while isinstance(spec, dist.Independent | dist.ExpandedDistribution):
        spec = spec.base_dist
    return spec if isinstance(spec, dist.ImproperUniform) else _check_parameters(spec, name)


def has_zero_density(distribution: dist.Distribution, bounds: Array, name: str) -> Array:
    """Return whether the density is zero at each bound. If it is infinite, no mode exists."""
    with isolate_trace():
        log_density = distribution.log_prob(np.where(np.isfinite(bounds), bounds, 1))
        log_density = np.where(np.isfinite(bounds), log_density, 0)
    if (log_density == np.inf).any():
        raise DataError(
            f"The prior of {name!r}, {describe_distribution(distribution)}, is infinite at its "
            "bound, so there is no mode. Use one that is finite there, such as dist.Exponential or "
            "dist.Uniform."
        )
    return ~np.isfinite(log_density)


def is_unbounded(distribution: dist.Distribution) -> bool:
    return _get_support(distribution) == constraints.real


def get_positive_bounds(prior: dist.Distribution) -> tuple[float, float]:
    """Return the range that ``prior`` allows a positive parameter."""
    low, high = _get_bounds(prior)
    return max(float(np.min(low)), 0.0), float(np.max(high))


def describe_distribution(distribution: dist.Distribution) -> str:
    if isinstance(distribution, dist.ImproperUniform):
        low, high = (float(bound.flat[0]) for bound in _get_bounds(distribution))
        return "flat" + f" above {low:g}" * (low > -np.inf) + f" below {high:g}" * (high < np.inf)
    if isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        return describe_distribution(distribution.base_dist)
    arguments = []
    is_named_transform = isinstance(distribution, dist.TransformedDistribution) and bool(
        distribution.arg_constraints
    )
    if hasattr(distribution, "base_dist") and not is_named_transform:  # LogNormal is one
        arguments.append(describe_distribution(distribution.base_dist))
    for value in _get_parameters(distribution).values():
        arguments.append(f"{value.item():.4g}" if value.size == 1 else f"[{value.size} values]")
    return f"{type(distribution).__name__}({', '.join(arguments)})"


def _get_support(distribution: dist.Distribution) -> constraints.Constraint:
    support = distribution.support
    return getattr(support, "base_constraint", support)


def _get_bounds(distribution: dist.Distribution) -> tuple[Array, Array]:
    transforms = getattr(distribution, "transforms", ())
    if transforms and all(isinstance(transform, AffineTransform) for transform in transforms):
        # NumPyro's ``support`` omits the bounds of the base distribution.
        low, high = _get_bounds(distribution.base_dist)
        for transform in transforms:
            loc, scale = np.asarray(transform.loc), np.asarray(transform.scale)
            bounds = loc + scale * low, loc + scale * high
            low, high = np.minimum(*bounds), np.maximum(*bounds)
        return low, high
    support = _get_support(distribution)
    low = np.asarray(getattr(support, "lower_bound", -np.inf), float)
    high = np.asarray(getattr(support, "upper_bound", np.inf), float)
    return low, high


def _get_parameters(distribution: dist.Distribution) -> dict[str, Array]:
    attributes = vars(distribution)
    names = [name for name in distribution.arg_constraints if attributes.get(name) is not None]
    return {name: np.asarray(attributes[name], float) for name in names}


def _is_nonsmooth(distribution: dist.Distribution) -> bool:
    """Return whether the distribution, or one that it transforms or mixes, is nonsmooth."""
    attributes = vars(distribution)
    children = [
        getattr(distribution, "base_dist", None),
        attributes.get("_component_distribution"),
        *attributes.get("_component_distributions", []),
    ]
    return isinstance(distribution, _NONSMOOTH) or any(
        _is_nonsmooth(child) for child in children if child is not None
    )


def _check_parameters(distribution: dist.Distribution, name: str) -> dist.Distribution:
    """Check the parameters, and return the distribution in double precision."""
    for parameter, value in _get_parameters(distribution).items():
        is_scale = distribution.arg_constraints[parameter] == constraints.positive
        if np.isnan(value).any() or (is_scale and (value < _MIN_SCALE).any()):
            constraint = f"must be at least {_MIN_SCALE:g}" if is_scale else "must not be NaN"
            raise DataError(
                f"The prior of {name!r} has an invalid {parameter}: {value}; it {constraint}. "
                "Correct it."
            )
    return disable_validation(jax.tree.map(lambda leaf: np.array(leaf, float), distribution))
