"""Sample from the normal approximation at the mode, uncorrected or with a Metropolis step."""

import math
from dataclasses import replace

import numpy as np

from pplglm.core.types import Array
from pplglm.linalg.cholesky import sum_row_squares
from pplglm.sampling.mixing import warn_caller
from pplglm.sampling.tails import estimate_uncovered_mass, get_heavy_tail_df
from pplglm.sampling.target import Draws, SamplingOptions, Target

_PILOT_SIZE = 1000
"""Enough proposals to estimate their efficiency, at a quarter of a default run's cost."""

_NORMALITY_CHECK_SIZE = 150
_MAX_NEAR_NORMAL_SD = 0.35
"""A posterior is near normal if the sd of the check's log weights is below this."""

_NEAR_NORMAL_DF_FACTOR = 10
"""Multiplies the proposal's degrees of freedom for a near-normal posterior."""

_BURN_IN = 25
"""Chains that pass the checks are independent of their start within a few steps."""

_MAX_PARETO_K = 0.7
"""The conventional limit on the Pareto shape of importance weights."""

_MIN_EFFICIENCY = 0.3
"""Below this, rejections leave too few distinct draws."""

_MAX_UNCOVERED_MASS = 1e-3
"""The probability that proposals may cover poorly: four draws of a default run."""

_MAX_THINNED_COST = 1e4
"""Chains are thinned only if ``Target.cost`` is below this."""


def sample_laplace(target: Target, options: SamplingOptions) -> Draws:
    """Return uncorrected draws. The attribute ``pareto_k`` measures their reliability."""
    draw_count = options.total_draw_count
    z = options.create_rng().normal(size=(max(draw_count, _PILOT_SIZE), target.size))
    pilot = z[:_PILOT_SIZE]
    pareto_k = estimate_pareto_k(target.compute_log_density(pilot) + sum_row_squares(pilot) / 2)
    return Draws(
        target.to_points(z[:draw_count]),
        {"method": "laplace", "approximate": 1, "pareto_k": pareto_k},
    )


def choose_proposal_df(target: Target) -> int | None:
    """Return degrees of freedom at which ``sample_metropolis`` is reliable, or else ``None``.

    The choice does not depend on the user's seed.
    """
    heavy_df = get_heavy_tail_df(target)
    light_df = _NEAR_NORMAL_DF_FACTOR * heavy_df
    with np.errstate(invalid="ignore"):
        rng = np.random.default_rng(1)
        log_weights = _sample_proposals(target, light_df, _NORMALITY_CHECK_SIZE, rng)[1]
        is_near_normal = log_weights.std() < _MAX_NEAR_NORMAL_SD
    if is_near_normal and estimate_uncovered_mass(target, light_df) <= _MAX_UNCOVERED_MASS:
        return light_df
    log_weights = _sample_proposals(target, heavy_df, _PILOT_SIZE, np.random.default_rng(0))[1]
    is_reliable = (
        _compute_efficiency(log_weights) >= _MIN_EFFICIENCY
        and estimate_pareto_k(log_weights) < _MAX_PARETO_K
        and estimate_uncovered_mass(target, heavy_df) <= _MAX_UNCOVERED_MASS
    )
    return heavy_df if is_reliable else None


def match_moments(target: Target) -> Target:
    """Whiten ``target`` by its mean and covariance, as estimated by importance sampling."""
    z, log_weights = _sample_proposals(target, 4, _PILOT_SIZE, np.random.default_rng(0))
    weights = np.exp(log_weights - log_weights.max())
    if _compute_efficiency(log_weights) * _PILOT_SIZE < 3 * target.size:
        return target
    factor = np.linalg.cholesky(np.atleast_2d(np.cov(z.T, aweights=weights)))
    centre = target.to_points(np.average(z, 0, weights))
    return replace(target, centre=centre, covariance_factor=target.covariance_factor @ factor)


def sample_metropolis(target: Target, options: SamplingOptions, df: int) -> Draws:
    """Run independence Metropolis chains, whose effective sample size reflects the rejections."""
    rng = options.create_rng()
    thinning = 3 if target.cost < _MAX_THINNED_COST else 1
    chain_length = max(_BURN_IN + thinning * options.draws, _PILOT_SIZE // options.chains + 1)
    z, log_weights = _sample_proposals(target, df, options.chains * chain_length, rng)
    state_indices = np.arange(len(z)).reshape(options.chains, chain_length)
    thresholds = log_weights[state_indices] + rng.exponential(size=state_indices.shape)
    for step in range(1, chain_length):
        is_rejected = thresholds[:, step] <= log_weights[state_indices[:, step - 1]]
        state_indices[is_rejected, step] = state_indices[is_rejected, step - 1]
    draw_indices = state_indices[:, ::-thinning][:, : options.draws][:, ::-1]
    attributes: dict[str, str | float] = {
        "method": "metropolis",
        "pareto_k": estimate_pareto_k(log_weights),
        "acceptance_rate": float((np.diff(state_indices) != 0).mean()),
    }
    efficiency = _compute_efficiency(log_weights)
    if efficiency < _MIN_EFFICIENCY / 3:  # a margin far above the pilot's sampling error
        attributes["approximate"] = 1
        warn_caller(
            f"The Metropolis proposals have an efficiency of {efficiency:.2g}, below the minimum "
            f"of {_MIN_EFFICIENCY / 3:.2g}: the draws may not represent the posterior. "
            'Use method="nuts".'
        )
    return Draws(target.to_points(z[draw_indices.ravel()]), attributes)


def estimate_pareto_k(log_weights: Array) -> float:
    """Estimate the Pareto shape of the weights' tail, by the method of Zhang and Stephens."""
    if not np.isfinite(log_weights.max()):
        return math.inf
    tail_size = int(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    cutoff, *tail = np.exp(np.sort(log_weights)[-tail_size - 1 :] - log_weights.max())
    exceedances = np.array(tail) - cutoff
    if exceedances[-1] < 1e-6:  # equal weights: the approximation is exact
        return 0.0
    if not (first_quartile := exceedances[tail_size // 4]):
        return math.inf
    grid_size = 30 + int(math.sqrt(tail_size))
    grid = 1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))
    rates = 1 / exceedances[-1] + grid / (3 * first_quartile)
    shapes = np.log1p(-rates[:, None] * exceedances).mean(axis=1)
    log_likelihoods = tail_size * (np.log(-rates / shapes) - shapes - 1)
    rate = np.average(rates, weights=np.exp(log_likelihoods - log_likelihoods.max()))
    return float(np.log1p(-rate * exceedances).mean())


def _sample_proposals(
    target: Target, df: int, count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return Student t proposals, for tails heavier than the posterior's, and their log weights."""
    z = rng.normal(size=(count, target.size)) * np.sqrt(df / rng.chisquare(df, (count, 1)))
    proposal_losses = (df + target.size) / 2 * np.log1p(sum_row_squares(z) / df)
    return z, target.compute_log_density(z) + proposal_losses


def _compute_efficiency(log_weights: Array) -> float:
    """Return the effective sample size of importance weights, as a fraction of their count."""
    if not np.isfinite(log_weights.max()):
        return 0.0
    weights = np.exp(log_weights - log_weights.max())
    return weights.mean() ** 2 / (weights**2).mean()
