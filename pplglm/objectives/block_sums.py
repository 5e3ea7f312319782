"""What one block of rows adds to the loss and its derivatives, on the host or on a device."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from pplglm.core.devices import take_minimum
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.predictors import apply_row_matrices, make_diagonal_positive
from pplglm.design.threads import add_summaries
from pplglm.families.family import get_first_predictor
from pplglm.families.likelihood import Likelihood
from pplglm.linalg import compensated
from pplglm.linalg.arrowhead import ArrowheadMatrix
from pplglm.linalg.compensated import DoubleDouble

type Gram = Array | ArrowheadMatrix
type GramFunction = Callable[[RowBlock, Array], Gram]
"""Gives a block's part of the Hessian, from its rows' working weights."""
type WeightFunction = Callable[[RowBlock], Array]

ABSENT = np.zeros(())
"""A sum that was not requested, or that has no terms."""

_NEGATIVE_WEIGHT_TOLERANCE = 1e-12
"""A negative working weight below this fraction of the largest is rounding error."""

_DENSE_CHUNK_ROW_COUNT = 4096


class DataDerivatives(NamedTuple):
    loss: float
    gradient: Array
    auxiliary_hessian: Array
    working_weight_sum: float
    gram: Gram = ABSENT
    """The coefficients' Hessian over ``hessian_scale``, from rows of positive working weight."""
    concave_gram: Gram = ABSENT
    """Minus that of the other rows, if there are any."""
    cross_hessian: Array = ABSENT
    """Between the coefficients and the auxiliary parameters."""
    concave_row_count: int = 0
    min_weight: float | None = None
    """The smallest absolute working weight, if it was computed."""
    hessian_scale: float = 1.0
    """Of a quadratic loss: the working weight, which is the same in every row."""

    @property
    def dense_gram(self) -> Array:
        assert isinstance(self.gram, np.ndarray)
        return self.gram

    @property
    def dense_concave_gram(self) -> Array:
        assert not isinstance(self.concave_gram, ArrowheadMatrix)  # a sum of ABSENT is a scalar
        return self.concave_gram

    @property
    def coef_hessian(self) -> Array:
        return self.hessian_scale * (self.dense_gram - self.dense_concave_gram)


def compute_dense_gram(block: RowBlock, weights: Array) -> Array:
    return block.compute_gram(weights)


def get_row_weights(block: RowBlock) -> Array:
    return block.apply_weights(block.xp.ones(len(block.y)))


def sum_derivatives(
    likelihood: Likelihood,
    coef: Array,
    block: RowBlock,
    *,
    compute_gram: GramFunction | None = None,
    sums_concave_rows: bool = True,
) -> DataDerivatives:
    rows, xp = likelihood.compute_block_derivatives(block, coef), block.xp
    gradient, weights = block.multiply_transpose(rows.gradient), rows.working_weights
    auxiliary_hessian = cross_hessian = ABSENT
    if has_auxiliary := bool(len(likelihood.auxiliary)):
        ones = xp.ones(len(weights))  # NumPy's sum is slow along a first axis
        gradient = xp.append(gradient, ones @ rows.auxiliary_gradient)
        auxiliary_hessian = xp.tensordot(ones, rows.auxiliary_hessian, 1)
    sums = DataDerivatives(rows.loss.sum(), gradient, auxiliary_hessian, sum_first_weights(weights))
    if compute_gram is None:
        return sums
    if has_auxiliary:
        cross_hessian = block.multiply_transpose_batch(xp.moveaxis(rows.cross_hessian, -1, 0)).T
    if weights.ndim > 1:
        return sums._replace(gram=compute_gram(block, weights), cross_hessian=cross_hessian)
    if block.is_traced or (min_weight := weights.min()) <= 0:
        counts = block.rows.counts
        min_weight = abs(weights).min(where=counts is None or counts > 0, initial=np.inf)
        is_concave = weights < -_NEGATIVE_WEIGHT_TOLERANCE * weights.max()
        if sums_concave_rows and (block.is_traced or is_concave.any()):
            sums = sums._replace(
                concave_gram=compute_gram(*block.select_nonzero(-weights * is_concave))
            )
        weights = weights.clip(0)
        sums = sums._replace(working_weight_sum=weights.sum(), concave_row_count=is_concave.sum())
    gram = compute_gram(block, weights)
    return sums._replace(gram=gram, cross_hessian=cross_hessian, min_weight=min_weight)


def combine_derivatives(left: DataDerivatives, right: DataDerivatives) -> DataDerivatives:
    """Add the fields that are sums."""
    sums = add_summaries(left._replace(min_weight=0), right._replace(min_weight=0))
    total = DataDerivatives(*sums)._replace(min_weight=None, hessian_scale=left.hessian_scale)
    if left.min_weight is None:
        return total
    return total._replace(min_weight=take_minimum(left.min_weight, right.min_weight))


def sum_gradients(
    likelihood: Likelihood, coef: Array, block: RowBlock
) -> tuple[float, Array, float]:
    """For several predictors: the loss, the gradient, and the first one's working weights."""
    eta = block.compute_eta(coef)
    losses, gradients, weights = likelihood.compute_weighted_gradients(block.rows, eta)
    return losses.sum(), block.multiply_transpose(gradients), weights.sum()


def sum_squares(coef: Array | None, block: RowBlock) -> tuple[float, float]:
    """Return those of the residuals and of the fitted values. ``None`` stands for zeros."""
    fitted = block.xp.zeros(len(block.y)) if coef is None else block.multiply_vector(coef)
    fitted = get_first_predictor(fitted)
    residuals = block.compute_target() - fitted
    return block.apply_weights(residuals) @ residuals, block.apply_weights(fitted) @ fitted


def compute_working_weights(
    likelihood: Likelihood, coef: Array, block: RowBlock, *, is_convex: bool
) -> Array:
    weights = likelihood.compute_block_derivatives(block, coef).working_weights
    return make_diagonal_positive(weights) if is_convex else weights


def compute_weight_change(
    before: Likelihood, after: Likelihood, coef: Array, step: Array, block: RowBlock
) -> float:
    """Return the larger relative change of working weight, of the rows at the ends of ``step``."""
    shifts = block.multiply_vector(step)
    indices = block.xp.array([shifts.argmin(), shifts.argmax()])
    ends = block.select_rows(indices)
    eta = ends.compute_eta(coef)
    old = before.compute_observation_derivatives(ends.rows, eta).working_weights
    new = after.compute_observation_derivatives(ends.rows, eta + shifts[indices]).working_weights
    return abs(new / old - 1).max()


def compute_max_shift(step: Array, block: RowBlock) -> float:
    return abs(block.multiply_vector(step)).max()


def sum_precise_gram(
    compute_weights: WeightFunction, basis: Array | None, block: RowBlock
) -> DoubleDouble:
    weights, xp = compute_weights(block), block.xp

    def sum_rows(rows: Array, weights: Array) -> DoubleDouble:
        rows = rows * xp.sqrt(abs(weights))[:, None]
        if not block.is_traced and weights.min() >= 0:
            return compensated.compute_gram(rows)
        return compensated.compute_product(rows, rows * xp.sign(weights)[:, None])

    if basis is None:
        return sum_rows(block.to_dense(), weights)
    A, size = block.to_operand(), _DENSE_CHUNK_ROW_COUNT
    spans = (slice(start, start + size) for start in range(0, len(weights), size))
    return reduce(DoubleDouble.add, (sum_rows(A[s] @ basis, weights[s]) for s in spans))


def sum_precise_predictor_gram(compute_weights: WeightFunction, block: RowBlock) -> DoubleDouble:
    weights, xp = compute_weights(block), block.xp
    if weights.ndim == 1:
        return compensated.compute_gram(block.to_dense(weights))
    # Rounding a product with the weights would lose the digits that a factor keeps.
    scales = xp.sqrt(abs(weights.diagonal(0, 1, 2))).clip(1e-150)
    eigenvalues, eigenvectors = xp.linalg.eigh(weights / scales[:, None] / scales[..., None])
    factors = xp.sqrt(abs(eigenvalues))[..., None] * eigenvectors.mT * scales[:, None]
    rows = apply_row_matrices(factors, block.to_dense().T).T
    return compensated.compute_product(rows, rows * xp.sign(eigenvalues).reshape(-1, 1))


def sum_first_weights(weights: Array) -> float:
    """With several predictors, sum the working weights of the first."""
    return weights.reshape(len(weights), -1)[:, 0].sum()
