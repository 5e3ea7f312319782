"""The ArviZ groups of a user's model."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer.util import potential_energy

from pplglm.core.errors import DataError, format_values
from pplglm.core.limits import check_array_size
from pplglm.core.runtime import isolate_trace, map_in_batches
from pplglm.core.types import Array
from pplglm.families.clamping import Unclamp
from pplglm.objectives.user_model.model import NullaryModel, Site, UserModel
from pplglm.objectives.user_model.programs import Program
from pplglm.results.arviz import Variables, create_arviz_names, create_data_tree
from pplglm.results.constant_data import create_model_constants
from pplglm.results.posterior import OutputGroups, create_unsampleable_prior_error
from pplglm.sampling.target import Draws, SamplingOptions, Target, TracedLoss

if TYPE_CHECKING:  # slow to import
    from xarray import DataTree

_BATCH_SIZE = 50
"""Points per call. It limits memory, since each holds all of the model's intermediate values."""


def create_model_target(model: UserModel, centre: Array, covariance_factor: Array) -> Target:
    """Return the posterior on the unconstrained scale, including the transforms' Jacobians."""

    def compute_loss(point: Array) -> jax.Array:
        return potential_energy(Unclamp(model.bound_model), (), {}, model.split_point(point))

    program = Program[Array](jax.vmap(compute_loss), np.zeros((_BATCH_SIZE, model.size)))
    compute_losses = partial(map_in_batches, program, _BATCH_SIZE)

    def create_traced_loss() -> TracedLoss:
        # An argument that is committed to the data's device makes the sampler run there.
        return partial(lambda _, point: compute_loss(point), jax.device_put(0, program.device))

    return Target(centre, covariance_factor, model.cost, compute_losses, create_traced_loss)


def sample_model_posterior(
    model: UserModel,
    options: SamplingOptions,
    outputs: OutputGroups,
    run_sampler: Callable[[], Draws],
) -> "DataTree":
    """Sample with ``run_sampler``, and evaluate the groups in ``outputs`` at each draw."""
    _check_outputs(model, options, outputs)
    # Compile before sampling, so that an unsupported prior raises before the expensive step.
    program = Program[dict[str, dict[str, Array]]](
        jax.vmap(partial(_evaluate_groups, model, outputs)), np.zeros((_BATCH_SIZE, model.size + 1))
    )
    draws = run_sampler()
    seeds = options.create_rng(3).integers(2**62, size=(options.total_draw_count, 1))
    group_values = map_in_batches(program, _BATCH_SIZE, np.hstack([draws.values, seeds]))
    with isolate_trace():
        trace = model.trace_point(draws.values[0])
    observed_values = {name: trace[name]["value"] for name in model.observed_sites}
    plate_sizes = {
        plate: site.shape[axis]
        for site in model.sites.values()
        for axis, plate in site.plates.items()
    }
    arviz_names = create_arviz_names([*model.sites, *plate_sizes])
    create_variables = partial(_create_variables, model, arviz_names)
    groups = {name: create_variables(values, 1) for name, values in group_values.items()}
    dimension_sizes = {arviz_names[plate]: size for plate, size in plate_sizes.items()}
    data_groups = {
        "observed_data": create_variables(observed_values, 0),
        "constant_data": create_model_constants(
            model, [*observed_values.values()], dimension_sizes
        ),
    }
    return create_data_tree(draws, options, groups, data_groups, {})


def _check_outputs(model: UserModel, options: SamplingOptions, outputs: OutputGroups) -> None:
    value_count = sum(
        math.prod(site.shape) * (sum(outputs) if site.kind == "observed" else 1 + outputs.prior)
        for site in model.sites.values()
    )
    check_array_size("The draws", options.total_draw_count, value_count, "Take fewer draws.")
    scanned_names = [name for name, site in model.observed_sites.items() if site.is_scanned]
    if scanned_names and (outputs.predictive or outputs.prior):
        raise DataError(
            f"Inside scan, {format_values(scanned_names)} cannot be simulated independently of the "
            "observed data. Omit predictive= and prior=, and call numpyro.infer.Predictive on "
            "the model with no data."
        )


def _create_variables(
    model: UserModel, arviz_names: dict[str, str], site_values: dict[str, Array], draw_ndim: int
) -> Variables:
    """Name each site's axes after its plates. The first ``draw_ndim`` axes index the draws."""
    variables: Variables = {}
    for site_name, site in model.sites.items():
        if site_name not in site_values:
            continue
        name, values = arviz_names[site_name], np.array(site_values[site_name])
        shape = values.shape[draw_ndim:]
        plates = site.plates if shape == site.shape[: len(shape)] else {}
        dimensions = tuple(
            arviz_names[plates[axis]] if axis in plates else f"{name}_dim_{axis}"
            for axis in range(len(shape))
        )
        variables[name] = dimensions, values
    return variables


def _evaluate_groups(
    model: UserModel, outputs: OutputGroups, point_and_seed: Array
) -> dict[str, dict[str, jax.Array]]:
    """Return the site values of each ArviZ group at one unconstrained draw, followed by a seed."""
    substituted_model = model.substitute_point(point_and_seed[:-1])
    key = jax.random.key(point_and_seed[-1].astype(int))
    trace, observed = handlers.trace(substituted_model).get_trace(), model.observed_sites
    posterior = {name: trace[name]["value"] for name in model.sites if name not in observed}
    groups = {"posterior": posterior}

    def simulate_sites(function: NullaryModel, stream: int) -> dict[str, jax.Array]:
        seeded_model = handlers.seed(_Uncondition(function), jax.random.fold_in(key, stream))
        sites = handlers.trace(seeded_model).get_trace()
        return {name: sites[name]["value"] for name in model.sites}

    if outputs.log_likelihood:
        groups["log_likelihood"] = {name: _compute_log_density(trace[name]) for name in observed}
    if outputs.predictive:
        values = simulate_sites(substituted_model, 0)
        groups["posterior_predictive"] = {name: values[name] for name in observed}
    if outputs.prior:
        try:
            groups["prior"] = simulate_sites(model.bound_model, 1)
        except NotImplementedError:
            names = [name for name in model.latent_sites if _is_improper(trace[name])]
            raise create_unsampleable_prior_error(
                names or list(model.latent_sites), "Give each site a proper prior."
            ) from None
        groups["prior_predictive"] = {name: groups["prior"].pop(name) for name in observed}
        groups["log_prior"] = {
            name: _compute_log_density(trace[name]) for name in model.latent_sites
        }
    return groups


def _is_improper(site: Site) -> bool:
    """Search the pytree structure, since a wrapper distribution may hold the improper one."""
    return "Improper" in repr(jax.tree.structure(site["fn"]))


def _compute_log_density(site: Site) -> jax.Array:
    return site["fn"].log_prob(site["value"]) * (1 if site["scale"] is None else site["scale"])


class _Uncondition(handlers.Messenger):
    """Makes each observed site sample values in the shape of its data, with or without a plate."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "sample" and msg["is_observed"]:
            distribution, shape = msg["fn"], np.shape(msg["value"])
            data_batch_shape = shape[: len(shape) - distribution.event_dim]
            batch_shape = np.broadcast_shapes(distribution.batch_shape, data_batch_shape)
            msg |= {"fn": distribution.expand(batch_shape), "value": None, "is_observed": False}
