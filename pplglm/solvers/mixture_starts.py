"""Starts for a zero-inflated family, where either component can explain the zeros of some rows."""

import numpy as np

from pplglm.core.types import Array
from pplglm.objectives.joint_density import JointDensity


def propose_mixture_starts(density: JointDensity, mode: Array) -> list[Array]:
    """Reverse the slopes of the zero probability about the columns' means, and steepen them."""
    design, family, predictors = density.design, density.family, density.design.centring.predictors
    site_span = family.signature.site_slices.get(str(family.zero_site))
    if not (family.is_mixture and predictors and site_span):
        return []
    span = predictors.coef_slices[site_span.start]
    is_slope = design.slope_mask[span]
    if is_slope.all() or not is_slope.any():
        return []
    statistics = design.column_statistics
    means, sds = (np.append([0] * design.slopes.start, v)[span][is_slope] for v in statistics[:2])
    slopes = mode[span][is_slope] / (np.linalg.norm(mode[span][is_slope] * sds) or 1)
    starts = []
    for logit, logit_sd in ((-2, -2), (-4, 4)):
        starts.append(start := mode.copy())
        start[span] = np.append(logit - logit_sd * slopes @ means, logit_sd * slopes)
    return starts
