"""Sample the posterior of a fit with random effects, by Metropolis if possible or else NUTS."""

from dataclasses import replace
from functools import partial

import numpy as np

from pplglm.core.errors import DataError
from pplglm.core.limits import check_array_size
from pplglm.core.runtime import map_in_batches
from pplglm.core.types import Array
from pplglm.marginal.mixed_model import MixedModel
from pplglm.sampling.joint import ROW_DENSITY_COST
from pplglm.sampling.laplace import choose_proposal_df, match_moments, sample_metropolis
from pplglm.sampling.mixed_approximation import approximate_posterior
from pplglm.sampling.nuts import sample_nuts
from pplglm.sampling.reparameterization import PointEvaluation, compile_density
from pplglm.sampling.target import Draws, ParameterDraws, SamplingOptions, Target
from pplglm.solvers.estimate import Estimate

_BATCH_SIZE = 100

_LOG_SD_SHIFTS = np.append(0, np.sinh(np.linspace(-3.5, 3.5, _BATCH_SIZE - 1)))
"""A grid that is finest near zero, and spans factors of over a million."""

_RESCALING_SWEEP_COUNT = 2

_DRAW_COPY_COUNT = 6
"""The number of copies of the draws that sampling and diagnostics hold in memory."""


def sample_mixed_model(
    estimate: Estimate, options: SamplingOptions, method: str
) -> tuple[Draws, ParameterDraws]:
    if method == "laplace":
        raise DataError(
            'method="laplace" is not supported with random effects, as the posterior of their sds '
            'is far from normal. Use method="auto" or "nuts".'
        )
    assert estimate.pooled and estimate.groups
    estimate.get_verified_design()
    model = MixedModel(estimate.pooled, False, estimate.groups.absorbs_sigma)
    check_array_size(
        "The chains",
        _DRAW_COPY_COUNT * options.total_draw_count,
        model.layout.auxiliary.start + model.Z.pattern.size,
        "Take fewer draws.",
    )
    data, centre, sds = approximate_posterior(model, estimate)
    block_sizes = tuple(grouping.block_sizes for grouping in model.groupings)
    compute_loss, evaluate_batch = compile_density(
        estimate.family.kernels, block_sizes, tuple(g.predictor for g in model.groupings)
    )

    def evaluate_points(points: Array) -> PointEvaluation:
        return map_in_batches(partial(evaluate_batch, data), _BATCH_SIZE, points)

    target = Target(
        centre,
        sds,
        cost=len(model.rows) * (len(model.X) + ROW_DENSITY_COST * len(model.groupings)),
        compute_losses=lambda points: evaluate_points(points).loss,
        create_traced_loss=lambda: partial(compute_loss, data),
    )
    if estimate.groups.prior.sd_priors:
        target = _move_centre_to_prior(target, model)
    draws = None
    if method == "auto" and model.is_profiled and len(model.groupings) == 1:
        draws = _sample_collapsed(target, model, options)
    draws = draws or sample_nuts(target, options)
    return draws, evaluate_points(draws.values).parameters


def _move_centre_to_prior(target: Target, model: MixedModel) -> Target:
    """Rescale the sds in the centre, which come from an estimate that ignores their prior."""
    start, sd_indices = model.layout.auxiliary_count, list[int]()
    for grouping in model.groupings:
        sd_indices += range(start, start + len(grouping.terms))
        start += sum(size * (size + 1) // 2 for size in grouping.block_sizes)
    for _ in range(_RESCALING_SWEEP_COUNT):
        for indices in (sd_indices, *([index] for index in sd_indices)):
            points = np.tile(target.centre, (_BATCH_SIZE, 1))
            points[:, indices] += _LOG_SD_SHIFTS[:, None]
            losses = np.nan_to_num(target.compute_losses(points), nan=np.inf, posinf=np.inf)
            target = replace(target, centre=points[losses.argmin()])
    if not np.isfinite(losses.min()):
        raise DataError(
            "group_prior= has no density near the estimates, fit.group_sd. Use a prior with no "
            "bounds, such as dist.HalfNormal or dist.LogNormal."
        )
    return target


def _sample_collapsed(target: Target, model: MixedModel, options: SamplingOptions) -> Draws | None:
    """Run Metropolis with the effects integrated out. Return ``None`` if that is unreliable.

    In a linear model with one grouping, the effects' deviates are independent and standard normal.
    The other parameters are few. They include the sds, whose posterior is closer to normal than
    that of their logs.
    """
    effect_count = model.Z.pattern.size
    free_indices = np.array(model.auxiliary.free_indices, int)
    other_indices = np.arange(model.layout.auxiliary_count, target.size - effect_count)
    retained_indices = np.append(free_indices, other_indices)
    sd_indices = len(free_indices) + np.arange(len(model.groupings[0].terms))
    log_sd_indices = retained_indices[sd_indices]

    def expand_points(points: Array) -> Array:
        expanded = np.tile(target.centre, (len(points), 1))
        expanded[:, retained_indices] = points
        expanded[:, log_sd_indices] = np.log(np.abs(points[:, sd_indices]))
        return expanded

    def compute_losses(points: Array) -> Array:
        expanded = expand_points(points)
        losses = target.compute_losses(expanded) + expanded[:, log_sd_indices].sum(axis=1)
        return np.where((points[:, sd_indices] > 0).all(axis=1), losses, np.inf)

    centre, scales = target.centre[retained_indices], target.covariance_factor[retained_indices]
    centre[sd_indices] = np.exp(centre[sd_indices])
    scales[sd_indices] *= 2 * centre[sd_indices]
    collapsed = replace(
        target, centre=centre, covariance_factor=np.diag(scales), compute_losses=compute_losses
    )
    collapsed = match_moments(match_moments(collapsed))
    if not (df := choose_proposal_df(collapsed)):
        return None
    draws = sample_metropolis(collapsed, options, df)
    values = expand_points(draws.values)
    values[:, -effect_count:] = options.create_rng(2).normal(size=(len(values), effect_count))
    return replace(draws, values=values)
