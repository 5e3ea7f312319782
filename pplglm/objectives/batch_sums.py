"""What the solver of many regressions computes from their rows, on the host or on a device."""

import numpy as np

from pplglm.core.devices import get_namespace
from pplglm.core.types import Array
from pplglm.design.batch import RowBatch
from pplglm.families.family import Family

MIN_RELATIVE_VARIANCE = 1e-12
"""Of a mean square. A column or a residual with less may be only rounding error."""

_MAX_ETA_CHANGE = 3.0
"""Of one step. The quadratic model says little about points further away."""


def sum_weights(batch: RowBatch) -> Array:
    return batch.weights.sum(axis=1, keepdims=True)


def centre_rows(batch: RowBatch, *, has_intercept: bool) -> tuple[Array, tuple[Array, ...]]:
    """Return the centred columns; and their means, which are zero, and which are constant."""
    xp, weight_sums = get_namespace(batch.columns), sum_weights(batch)
    is_centred = has_intercept & (np.arange(batch.columns.shape[1]) > 0)
    means = is_centred * xp.matvec(batch.columns, batch.weights) / weight_sums
    columns = batch.columns - means[..., None]
    squares = xp.matvec(columns**2, batch.weights)
    is_constant = squares < MIN_RELATIVE_VARIANCE * weight_sums * means**2
    return columns, (means, ~batch.columns.any(axis=2), is_constant)


def summarize_response(batch: RowBatch) -> tuple[Array, Array, Array]:
    """Return the weighted means of y and of the offset, and the range of y."""
    mean_y, mean_offset = (
        (values * batch.weights).sum(axis=1) / batch.weights.sum(axis=1)
        for values in (batch.y, batch.offset)
    )
    return mean_y, mean_offset, batch.y.max(axis=1) - batch.y.min(axis=1)


def compute_grams(working_weights: Array | None, batch: RowBatch) -> Array:
    weights = batch.weights if working_weights is None else batch.weights * working_weights
    return (batch.columns * weights[:, None]) @ batch.columns.mT


def compute_eta(coef: Array, batch: RowBatch) -> Array:
    return multiply_rows(coef, batch.columns) + batch.offset


def sum_derivatives(family: Family, eta: Array, batch: RowBatch) -> tuple[Array, Array, Array]:
    """Return the losses, the gradients and the Hessians. A quadratic loss has constant Hessians,
    so the scores' variances replace them.
    """
    auxiliary, xp = np.zeros(len(family.traits.auxiliary_names)), get_namespace(eta)
    rows = family.compute_derivatives(eta.ravel(), auxiliary, batch.y.ravel())
    loss, scores, working_weights = (values.reshape(eta.shape) for values in rows[:3])
    sums = loss.sum(axis=1), multiply_rows(batch.weights * scores, batch.columns.mT)
    if family.traits.is_quadratic:
        return *sums, xp.vecdot(scores**2, batch.weights) / batch.nobs
    return *sums, compute_grams(working_weights, batch)


def move_eta(eta: Array, step: Array, batch: RowBatch, *, is_limited: bool) -> tuple[Array, Array]:
    """Return eta after ``step``, and if that is limited, its largest change before the limit."""
    eta_step = multiply_rows(step, batch.columns)
    if not is_limited:
        return eta + eta_step, np.zeros(())
    change = abs(eta_step).max(axis=1, keepdims=True)
    return eta + limit_step(eta_step, change), change


def limit_step(step: Array, eta_change: Array) -> Array:
    return get_namespace(step).fmin(_MAX_ETA_CHANGE / eta_change, 1) * step


def sum_squares(coef: Array, batch: RowBatch) -> tuple[Array, Array]:
    """Return the weighted sums of squares of the residuals and of y."""
    residuals, xp = batch.y - compute_eta(coef, batch), get_namespace(batch.columns)
    return xp.vecdot(residuals**2, batch.weights), xp.vecdot(batch.y**2, batch.weights)


def multiply_rows(vectors: Array, matrices: Array) -> Array:
    """Multiply each problem's row vector by its matrix. A shared matrix takes one product."""
    if len(matrices) == 1:
        return vectors @ matrices[0]
    return get_namespace(matrices).vecmat(vectors, matrices)
