"""Average a smooth's posterior over its strength, which REML only estimates."""

import numpy as np
from scipy.special import softmax

from pplglm.core.types import Array
from pplglm.selection.smoothness_marginal import SmoothnessMarginal

_VARIANCES = np.expm1(np.linspace(0, 20, 161))[:, None]
"""Of the prior, in units of the data's. They are evenly spaced in REML's coordinates."""

_MAX_RANK = 8


def compute_lam_factor(
    marginal: SmoothnessMarginal, penalised_indices: Array, smooth_indices: Array
) -> Array:
    """Return ``FittedSmooth.lam_factor``. Only the penalised coefficients' rows are nonzero."""
    is_penalised = np.isin(smooth_indices, penalised_indices)
    model = marginal.create_submodel(np.flatnonzero(np.isin(penalised_indices, smooth_indices)))
    # In these coordinates the prior is standard normal, and the data's Hessian is diagonal.
    sds, sigma = model.precision**-0.5, marginal.dispersion**0.5
    information, basis = np.linalg.eigh(sds[:, None] * model.data_hessian * sds)
    information, mode = information.clip(0), (model.coef / sds / sigma) @ basis
    scores, prior_variances = mode * (1 + information), _VARIANCES / (information.max() or np.inf)
    variances = prior_variances / (1 + prior_variances * information)
    weights = softmax((scores**2 * variances - np.log1p(prior_variances * information)).sum(1) / 2)
    shifts = scores * variances - mode
    excess = shifts.T * weights @ shifts + np.diag(weights @ variances - 1 / (1 + information))
    # Keep the directions that gain the most, relative to their variance at a known strength.
    scales = np.sqrt(1 + information)
    gains, directions = np.linalg.eigh(scales[:, None] * excess * scales)
    directions = (directions * np.sqrt(gains.clip(0)))[:, -_MAX_RANK:]
    factor = np.zeros((len(smooth_indices), directions.shape[1]))
    factor[is_penalised] = sigma * sds[:, None] * basis / scales @ directions
    return factor
