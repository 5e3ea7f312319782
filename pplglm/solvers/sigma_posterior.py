"""A linear fit's sigma under a prior, with the coefficients integrated out."""

import math
from typing import NamedTuple

import numpy as np

from pplglm.priors.density import PriorLoss
from pplglm.priors.distributions import get_positive_bounds

_MAX_STEPS, _TOLERANCE = 50, 1e-10
_BOUND_MARGIN = 1e-9


class SigmaPosterior(NamedTuple):
    """The scaled inverse chi-squared that has the posterior's mode and curvature in log sigma."""

    scale: float
    prior_df: float
    """What the prior adds to the residual degrees of freedom."""


def approximate_sigma_posterior(
    prior_loss: PriorLoss, squares: float, residual_df: float, start: float
) -> SigmaPosterior | None:
    """With no prior, the scale would be ``sqrt(squares / residual_df)``.

    Return ``None`` if sigma tends to zero, as it may for an exact fit.
    """
    priors, kernels = prior_loss.density.auxiliary_priors, prior_loss.family.kernels
    low, high = get_positive_bounds(prior_loss.prior.site_priors["sigma"])
    sigma = start
    for _ in range(_MAX_STEPS):
        _, gradient, hessian = kernels.compute_prior_derivatives(np.log([sigma]), priors)
        slope = residual_df - squares / sigma**2 + gradient.item() - 1  # 1 is the Jacobian's
        curvature = max(2 * squares / sigma**2 + hessian.item(), _TOLERANCE)
        trial = sigma * math.exp(-slope / max(curvature, abs(slope)))
        trial = min(max(trial, low * (1 + _BOUND_MARGIN)), high * (1 - _BOUND_MARGIN))
        sigma, change = trial, abs(trial / sigma - 1)
        if change < _TOLERANCE:
            return SigmaPosterior(sigma, curvature / 2 - residual_df)
    return None
