"""The means of a user's model's observed sites, with its latent sites at their mode."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.experimental import checkify
from numpyro import handlers

from pplglm.core.errors import DataError, Error, format_values
from pplglm.core.types import Array
from pplglm.objectives.user_model.binding import BoundModel
from pplglm.objectives.user_model.model import Site, UserModel
from pplglm.objectives.user_model.programs import Program

_LEVEL_REMEDY = "The mode covers only the fitted levels: keep their codes, and omit new levels."
_SIMULATION_REMEDY = "To simulate it, use numpyro.infer.Predictive with draws from sample()."


def predict_site_means(
    model: UserModel, mode: Mapping[str, Array], new: BoundModel
) -> dict[str, Array]:
    """Run ``new``, which is ``model`` bound to other arguments."""
    _check_no_missing_codes(model.bound_model, new)
    index_error, means = _compute_checked_means(model, mode, new)
    # A model that indexes out of bounds on its own data does so on purpose.
    if index_error and not _compute_checked_means(model, mode, model.bound_model)[0]:
        raise DataError(
            f"The model could not be evaluated: {index_error.strip().rstrip('.')}. {_LEVEL_REMEDY}"
        )
    for name, mean in means.items():
        if mean.size and np.isnan(mean).all():
            raise DataError(
                f"The mean of {name!r} is NaN throughout: its inputs are missing, or its "
                f"distribution has none, as a Cauchy does not. {_SIMULATION_REMEDY}"
            )
    return {name: np.array(means[name])[()] for name in model.observed_sites if name in means}


def _check_no_missing_codes(fitted: BoundModel, new: BoundModel) -> None:
    """pandas codes an unseen level as -1, which as an index would select the last level."""
    fitted_arguments = dict(fitted.iterate_data_arguments())
    for name, values in new.iterate_data_arguments():
        known = fitted_arguments.get(name, np.empty(0))
        is_code = values.dtype.kind == "i" and known.dtype.kind in "iu"
        if is_code and np.any(values == -1) and not np.any(np.less(known, 0)):
            raise DataError(
                f"{name!r} has the value -1, which is pandas' code for an unseen level. "
                f"{_LEVEL_REMEDY} If it is a number and not a code, pass it as a float."
            )


def _compute_checked_means(
    model: UserModel, mode: Mapping[str, Array], new: BoundModel
) -> tuple[str | None, dict[str, Array]]:
    """Also describe any index that is out of bounds, which JAX would clamp."""

    def compute_means() -> dict[str, jax.Array]:
        # With out_axes=None, vmap raises for a mean that depends on the placeholder.
        trace_means = jax.vmap(lambda value: _trace_means(model, mode, new, value), out_axes=None)
        try:
            return trace_means(jnp.zeros(1))
        except Error:
            raise
        except ValueError:
            raise DataError(
                "An observed site depends on one whose data is None, so its mean is not that of "
                f"its distribution. Pass that data. {_SIMULATION_REMEDY}"
            ) from None

    checked = checkify.checkify(compute_means, checkify.index_checks)
    error, means = Program[tuple[checkify.Error, dict[str, Array]]](checked)()
    return error.get(), means


def _trace_means(
    model: UserModel, mode: Mapping[str, Array], new: BoundModel, placeholder: jax.Array
) -> dict[str, jax.Array]:
    """``placeholder`` fills each observed site that has no data."""

    def substitute_site(site: Site) -> jax.Array | None:
        if site["type"] != "sample" or site["is_observed"]:
            return None
        name, distribution = site["name"], site["fn"]
        shape = distribution.shape(site["kwargs"]["sample_shape"])
        if name in model.observed_sites:
            return jnp.full(shape, placeholder, int if distribution.support.is_discrete else float)
        _check_latent_shape(model, name, shape)
        return jnp.asarray(mode[name])

    try:
        trace = handlers.trace(handlers.substitute(new, substitute_fn=substitute_site)).get_trace()
        means = {name: _get_mean(trace[name]) for name in model.observed_sites if name in trace}
    except Error:
        raise
    except (TypeError, ValueError, IndexError, RuntimeError, AssertionError) as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".: ")
        raise DataError(
            f"The model could not be evaluated ({reason}). Pass its arguments as in the fit, with "
            "None for any observed data that has no default. Each latent site must keep its shape."
        ) from error
    if not means:
        raise DataError(
            "With these arguments the model has no observed site. Declare each with "
            "numpyro.sample(name, distribution, obs=y), even if y is None."
        )
    return means


def _check_latent_shape(model: UserModel, name: str, shape: tuple[int, ...]) -> None:
    if name not in model.latent_sites:
        raise DataError(
            f"With these arguments the model has a latent site {name!r}, which the fit did not. "
            f"It has {format_values(model.latent_sites)}. {_SIMULATION_REMEDY}"
        )
    site = model.latent_sites[name]
    if shape != site.shape[site.is_scanned :]:
        raise DataError(
            f"The site {name!r} has shape {shape} with these arguments, and {site.shape} in the "
            "fit. Keep its plate's size, and the codes of its levels, as in the fit."
        )


def _get_mean(site: Site) -> jax.Array:
    """Give a categorical site's class probabilities, along a last axis."""
    distribution = base = site["fn"]
    # The data adds only those axes that the distribution lacks.
    extra_ndim = max(jnp.ndim(site["value"]) - len(distribution.shape()), 0)
    shape = jnp.shape(site["value"])[:extra_ndim] + distribution.shape()
    while isinstance(base, dist.ExpandedDistribution | dist.MaskedDistribution | dist.Independent):
        base = base.base_dist
    if isinstance(base, dist.CategoricalProbs | dist.CategoricalLogits):
        return jnp.broadcast_to(base.probs, shape + jnp.shape(base.probs)[-1:])
    try:
        return jnp.broadcast_to(distribution.mean, shape)
    except NotImplementedError:
        raise DataError(
            f"NumPyro has no mean for the {type(distribution).__name__} of {site['name']!r}. "
            f"{_SIMULATION_REMEDY}"
        ) from None
