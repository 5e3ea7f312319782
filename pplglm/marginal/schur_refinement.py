"""Refine the Schur complement's factor, which loses precision when several sds far exceed sigma.

With several grouping factors, Z has a null space. There the Schur complement is about 1, computed
as a difference of entries of size ``(sd / sigma)**2``. The product of Z and the unrefined inverse
factor has no such cancellation, so its Gram matrix corrects the factor, as in CholeskyQR2.
"""

import numpy as np

from pplglm.core.types import Array
from pplglm.design.groups import create_level_matrix
from pplglm.linalg.block_arrowhead import BlockArrowheadFactorization
from pplglm.linalg.cholesky import EPS, sum_row_squares
from pplglm.marginal.group_matrix import SphericalEffectsMatrix

_MAX_UNREFINED_ERROR = 1e-7
_MAX_PRODUCT_SIZE = 50_000_000
"""The maximum number of entries in the product of Z and the inverse factor's columns."""


def refine_factorization(
    factorization: BlockArrowheadFactorization, Z: SphericalEffectsMatrix, weights: Array
) -> None:
    """Refine ``factorization`` in place, if it is imprecise and the product fits in memory."""
    pattern = Z.pattern
    if not pattern.bin_count or EPS * factorization.entries.max() < _MAX_UNREFINED_ERROR:
        return
    if weights.ndim > 1 or len(weights) * pattern.bin_size > _MAX_PRODUCT_SIZE:
        return
    effects, row_effects = _compute_schur_columns(factorization, Z)
    effect_bins = pattern.first_factor_bins
    row_bins = effect_bins[Z.matrix.first_effect_indices]
    first_effects = effects[: pattern.first_factor_size]
    weighted = row_effects * weights[:, None]
    gram = create_level_matrix([(row_bins, weighted, pattern.bin_count)]).T @ row_effects
    gram += create_level_matrix([(effect_bins, first_effects, pattern.bin_count)]).T @ first_effects
    factorization.refine_schur_factor(
        gram.reshape(pattern.bin_count, pattern.bin_size, pattern.bin_size)
    )


def compute_row_variances(
    factorization: BlockArrowheadFactorization, Z: SphericalEffectsMatrix
) -> Array:
    """Return the variance of each row's effect, given the coefficients."""
    if not factorization.is_refined:
        return Z.compute_row_variances(factorization.inverse_entries)
    entries = np.zeros_like(factorization.entries)
    Z.pattern.split_blocks(entries)[0][...] = factorization.diagonal_inverse
    _, row_effects = _compute_schur_columns(factorization, Z)
    return Z.compute_row_variances(entries) + sum_row_squares(row_effects)


def _compute_schur_columns(
    factorization: BlockArrowheadFactorization, Z: SphericalEffectsMatrix
) -> tuple[Array, Array]:
    """Return the inverse factor's columns for the Schur complement, and ``Z`` times them.

    The bins have disjoint rows, so each column holds one column of every bin.
    """
    pattern = Z.pattern
    selector = np.tile(np.eye(pattern.bin_size), (pattern.bin_count, 1))
    effects = factorization.multiply_factor(
        np.pad(selector, ((pattern.first_factor_size, 0), (0, 0)))
    )
    return effects, np.column_stack([Z.multiply_vector(column) for column in effects.T])
