"""Intervals for a user's model from the normal approximation, and checks of that approximation."""

from typing import NamedTuple

import numpy as np
from numpyro.distributions.transforms import IndependentTransform

from pplglm.core.runtime import enable_double_precision
from pplglm.core.types import Array
from pplglm.results.intervals import compute_critical_value
from pplglm.sampling.diagnostics import PosteriorDiagnostics
from pplglm.sampling.tails import estimate_uncovered_mass, get_heavy_tail_df
from pplglm.solvers.model_modes import ModelEstimate
from pplglm.solvers.plan import MAX_DENSE_MODEL_SIZE

_MAX_SITE_SHIFT = 1.25
"""Standard errors from mode to mean at which a 95% interval's coverage falls to 75%."""
_MAX_MODEL_SHIFT = 2.0
"""From this shift the mean is outside the interval, and the Hessian is unreliable for all sites."""
_MAX_UNCOVERED_PROBABILITY = 0.05
"""The posterior probability that a 95% interval may exclude."""
_QUANTILE_DRAW_COUNT = 10_000
"""The Monte Carlo error of the 2.5% quantile is then 0.03 standard errors."""


class ApproximationDiagnosis(NamedTuple):
    failed_sites: list[str]
    """The latent sites for which the normal approximation fails."""
    reason: str
    """Applies only if ``failed_sites`` is not empty."""


def diagnose_approximation(
    estimate: ModelEstimate, diagnostics: PosteriorDiagnostics
) -> ApproximationDiagnosis:
    """Check the normal approximation for multimodality, a shifted mean and heavy tails."""
    names, factor = list(estimate.model.latent_sites), estimate.covariance_factor
    if diagnostics.modes is not None:
        reason = f"the posterior has at least {len(diagnostics.modes)} modes, and this is one"
        return ApproximationDiagnosis(names, reason)
    shifts = np.abs(factor @ diagnostics.mean_shift) / np.linalg.norm(factor, axis=1)
    if not shifts.max() < _MAX_MODEL_SHIFT:
        reason = "the mode is not typical of the posterior, whose mean is far from it"
        return ApproximationDiagnosis(names, reason)
    if estimate.model.size <= MAX_DENSE_MODEL_SIZE:
        target = diagnostics.target
        if estimate_uncovered_mass(target, get_heavy_tail_df(target)) > _MAX_UNCOVERED_PROBABILITY:
            reason = "the posterior's tails are far heavier than a normal's"
            return ApproximationDiagnosis(names, reason)
    site_shifts = estimate.model.split_point(shifts)
    shifted_sites = [name for name in names if (site_shifts[name] > _MAX_SITE_SHIFT).any()]
    return ApproximationDiagnosis(shifted_sites, "the mode is not typical")


def compute_site_intervals(estimate: ModelEstimate, level: float) -> dict[str, Array]:
    """Return each site's lower and upper bounds, stacked on the first axis.

    The intervals are normal on the unconstrained scale, so they lie within the site's support.
    """
    model, critical_value = estimate.model, compute_critical_value(level, None)
    site_points = model.split_point(estimate.point)
    site_indices = model.split_point(np.arange(model.size))
    intervals = {}
    for name, transform in model.create_transforms(estimate.point).items():
        factor = estimate.covariance_factor[site_indices[name]]
        while isinstance(transform, IndependentTransform):
            transform = transform.base_transform
        if transform.domain.event_dim:  # not elementwise, as for a simplex: use Monte Carlo
            z = np.random.default_rng(0).normal(size=(_QUANTILE_DRAW_COUNT, model.size))
            deviations = np.inner(z, factor)
            probabilities = [(1 - level) / 2, (1 + level) / 2]
        else:
            stderr = np.linalg.norm(factor, axis=-1)
            deviations = np.multiply.outer([-critical_value, critical_value], stderr)
            probabilities = [0, 1]  # the minimum and maximum, since a transform may be decreasing
        with enable_double_precision():
            values = np.asarray(transform(site_points[name] + deviations))
        intervals[name] = np.quantile(values, probabilities, axis=0)
    return intervals
