"""Response, Pearson and deviance residuals, as R defines them; and randomized quantile ones."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import ndtri

from pplglm.core import checks
from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.families.cdf import compute_response_cdf
from pplglm.families.family import Family
from pplglm.families.likelihood import Likelihood
from pplglm.families.weights import get_totals
from pplglm.linalg.cholesky import EPS
from pplglm.solvers.estimate import Estimate

_STREAM = 0x9E3779B9
"""So that the residuals are independent of data that users simulate with the same seed."""


def compute_residuals(estimate: Estimate, kind: str, seed: int) -> pd.Series:
    checks.check_choice("kind", kind, ("response", "pearson", "deviance", "quantile"))
    estimate.get_verified_rows("residuals()", "Subtract predict(data), which stays lazy, from y.")
    design, coef, family = estimate.design, estimate.coef, estimate.family
    if family.class_type == "nominal":
        raise DataError("Classes with no order have no residuals. Use pg.plots.calibration(fit).")
    if kind == "quantile":
        values = _compute_quantile_residuals(estimate, checks.check_integer("seed", seed, 0))
        return pd.Series(values, design.metadata.index, name="residual", copy=False)
    if family.class_type or (kind == "deviance" and not has_deviance(family)):
        raise DataError(
            f'This {family.name} fit has no {kind} residuals. Use residuals("quantile").'
        )
    likelihood = estimate.likelihood.remove_dispersion()
    compute_unit_deviances = create_unit_deviance_function(estimate)

    def compute_block_residuals(block: RowBlock) -> Array:
        if kind == "deviance" and not estimate.family.traits.is_quadratic:
            signed_deviances = compute_unit_deviances(block)
            return np.sign(signed_deviances) * np.sqrt(np.abs(signed_deviances))
        residuals = likelihood.compute_response_residuals(block, coef)
        if kind == "response":
            return residuals
        return residuals / likelihood.compute_row_sds(block.rows, block.compute_eta(coef))

    values = design.collect_rows(compute_block_residuals)
    return pd.Series(values, design.metadata.index, name="residual", copy=False)


def has_deviance(family: Family) -> bool:
    """Whether one predictor, at its best for each row, gives a saturated model."""
    return family.is_single_index and not (family.zero_site or family.signature.censored_sides)


def _compute_quantile_residuals(estimate: Estimate, seed: int) -> Array:
    """Dunn and Smyth's (1996): normal under the model, and random within a jump of the CDF."""
    family, coef, sigma = estimate.family, estimate.coef, estimate.residual_sd
    likelihood = Likelihood(family, estimate.auxiliary if sigma is None else np.log([sigma]))

    def compute_cdf_range(block: RowBlock) -> Array:
        rows, etas = block.rows, block.compute_eta(coef)[:, None]
        y = rows.y * get_totals(family, rows)
        is_discrete = family.traits.discrete_bounds is not None
        if is_discrete and not np.allclose(y, y.round()):
            raise DataError('Quantile residuals need whole counts. Use residuals("pearson").')
        y = y.round() if is_discrete else y
        lower = upper = compute_response_cdf(likelihood, rows, etas, y)[:, 0]
        if is_discrete:
            lower = compute_response_cdf(likelihood, rows, etas, y - 1)[:, 0]
        elif family.traits.is_nonnegative:  # zero may have a probability of its own
            lower = lower * (y > 0)
        codes = np.asarray(rows.columns)[:, 0] if family.signature.censored_sides else 0
        return np.column_stack([np.where(codes < 0, 0, lower), np.where(codes > 0, 1, upper)])

    lower, upper = estimate.design.collect_rows(compute_cdf_range).T
    probabilities = lower + (upper - lower) * np.random.default_rng([seed, _STREAM]).random(
        len(lower)
    )
    return ndtri(probabilities.clip(EPS, 1 - EPS))


def create_unit_deviance_function(estimate: Estimate) -> Callable[[RowBlock], Array]:
    """Return a function for twice each row's loss above its minimum, with its residual's sign."""
    likelihood = estimate.likelihood.remove_dispersion()
    family, coef = likelihood.family, estimate.coef
    typical_eta, mean = estimate.design.totals.typical_eta, estimate.design.response.mean
    # 1 if the mean increases with eta, and -1 if it decreases.
    link_sign = np.sign(typical_eta - family.find_link_value(mean - abs(mean) / 1000)) or 1.0

    def compute_unit_deviances(block: RowBlock) -> Array:
        eta = block.compute_eta(coef)
        saturated_eta = family.find_best_eta(
            likelihood.auxiliary, block.y, typical_eta, block.rows.columns
        )
        fitted = likelihood.compute_observation_derivatives(block.rows, eta)
        saturated = likelihood.compute_observation_derivatives(block.rows, saturated_eta)
        excess_loss = fitted.loss - saturated.loss
        return link_sign * np.sign(saturated_eta - eta) * 2 * excess_loss.clip(0)

    return compute_unit_deviances
