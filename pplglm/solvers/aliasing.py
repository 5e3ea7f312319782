"""Find linearly dependent columns, whose coefficients ``collinear="drop"`` fixes at zero."""

from dataclasses import replace

import numpy as np
from scipy.linalg import qr

from pplglm.core.limits import check_factorization_size
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.families.family import Family
from pplglm.linalg.arrowhead import ArrowheadMatrix
from pplglm.linalg.cholesky import compute_r_factor
from pplglm.objectives.block_sums import Gram
from pplglm.priors.prior import Aliasing, Prior
from pplglm.solvers.hessians import compute_arrowhead_gram
from pplglm.solvers.plan import can_eliminate

_NULL_EIGENVALUE = 1e-12
"""A smaller eigenvalue of the columns' correlation matrix is zero, up to rounding error."""

_MIN_RELATIVE_VARIANCE = 1e-26
"""A column whose variance is a smaller fraction of its squared mean is constant."""

_MIN_LOADING = 1e-6
"""Smaller entries of a unit null vector are rounding errors."""

_PINNED_PRECISION_RATIO = 1e100
"""A prior precision this many times the data's fixes a coefficient at zero to machine precision."""


def pin_redundant_columns(design: Design, family: Family, prior: Prior) -> Prior:
    """Return ``prior`` with the coefficients of the redundant columns fixed at zero."""
    null_basis, column_norms, is_zero = _find_null_space(design, prior)
    zero_indices = np.flatnonzero(is_zero)
    orthonormal_basis = null_basis * column_norms[:, None]
    redundant_indices = _choose_redundant_columns(design, orthonormal_basis, is_zero)
    dropped_indices = np.union1d(zero_indices, redundant_indices).astype(int)
    precision = prior.gaussian.precision.copy()
    precision[dropped_indices] = _PINNED_PRECISION_RATIO * column_norms[dropped_indices] ** 2
    return replace(
        prior.replace_precision(precision),
        is_sigma_scaled=prior.is_sigma_scaled
        if prior.smoothing
        else family.dispersion_model == "profiled",
        aliasing=Aliasing(dropped_indices, zero_indices, null_basis, column_norms),
    )


def find_redundant_smooth_columns(design: Design, prior: Prior) -> Array:
    """Return the unpenalised columns of smooths that other columns span, as x does in s(x)."""
    null_basis, column_norms, is_zero = _find_null_space(design, prior)
    is_smooth = np.isin(np.arange(design.coef_count), np.r_[*(s.indices for s in design.smooths)])
    order = np.argsort(is_smooth, kind="stable")
    pivots = order[_find_last_pivots((null_basis * column_norms[:, None])[order])]
    indices = np.append(pivots, np.flatnonzero(is_zero))
    return indices[is_smooth[indices]]


def _find_null_space(design: Design, prior: Prior) -> tuple[Array, Array, Array]:
    """Return a null basis of the columns with no prior, all the norms, and which are zero."""
    gram = _compute_gram(design, prior)
    penalties = (prior.gaussian.precision > 0) * (gram.diagonal() + design.weight_sum)
    gram = gram + (penalties if isinstance(gram, ArrowheadMatrix) else np.diag(penalties))
    centre = np.append([0] * design.slopes.start, design.centring.centre)
    is_zero = gram.diagonal() <= _MIN_RELATIVE_VARIANCE * design.weight_sum * centre**2
    column_norms = np.sqrt(np.where(is_zero, design.weight_sum, gram.diagonal()))
    return _compute_null_basis(gram, column_norms, is_zero), column_norms, is_zero


def _compute_gram(design: Design, prior: Prior) -> Gram:
    if can_eliminate(design, prior):
        return design.reduce(lambda block: compute_arrowhead_gram(block, block.effective_weights))
    check_factorization_size(design.coef_count, "Use fewer columns.")
    return design.augmented_gram[:-1, :-1]


def _compute_null_basis(gram: Gram, column_norms: Array, is_zero: Array) -> Array:
    """Return a null basis of the nonzero columns, orthonormal when scaled by ``column_norms``."""
    if isinstance(gram, ArrowheadMatrix):
        indices, matrix = gram.dense_indices, gram.compute_schur_complement()
    else:
        indices, matrix = np.arange(len(gram)), gram
    scale = ~is_zero[indices] / column_norms[indices]
    correlations = matrix * np.outer(scale, scale) + np.diag(is_zero[indices])
    eigenvalues, eigenvectors = np.linalg.eigh(correlations)
    is_null = eigenvalues < _NULL_EIGENVALUE
    basis = np.zeros((len(column_norms), is_null.sum()))
    basis[indices] = scale[:, None] * eigenvectors[:, is_null]
    if isinstance(gram, ArrowheadMatrix):
        basis[gram.block_indices] = -gram.level_means @ basis[indices]
    return np.linalg.qr(basis * column_norms[:, None])[0] / column_norms[:, None]


def _choose_redundant_columns(design: Design, null_basis: Array, is_zero: Array) -> list[int]:
    """Return the index of one column for each null vector.

    A term that the others span is dropped entirely, numeric terms before factors. Dropping a
    level's dummy instead would give a spurious effect to a variable that the factor absorbs.
    """
    dropped_indices = list[int]()
    has_terms = design.centring.predictors or design.terms == design.encoder.terms
    terms = sorted(design.iterate_tested_terms() if has_terms else (), key=lambda t: t.is_numeric)
    for term in reversed(terms):
        indices = term.indices[~is_zero[term.indices]]
        # Without an intercept, the first factor has one more column, which replaces it.
        is_first_factor = term is terms[0] and not term.is_numeric
        rank = len(indices) - (is_first_factor and not design.encoder.intercept)
        if not 0 < rank <= null_basis.shape[1] or abs(null_basis[indices]).max() < _MIN_LOADING:
            continue
        # An interaction with an empty cell can span one of its main effects.
        loadings = _restrict_basis(null_basis, term.interaction_indices)[indices]
        if loadings.size and np.linalg.matrix_rank(loadings, _MIN_LOADING) == rank:
            indices = np.sort(indices[qr(loadings.T, mode="r", pivoting=True)[1][:rank]])
            null_basis = _restrict_basis(null_basis, indices)
            dropped_indices.extend(indices)
    leading_indices = np.flatnonzero(~design.slope_mask | (not terms))
    order = np.concatenate([leading_indices, *(term.indices for term in terms)])
    return [*dropped_indices, *order[_find_last_pivots(null_basis[order])]]


def _restrict_basis(null_basis: Array, indices: Array) -> Array:
    """Return an orthonormal basis of the null vectors that are zero at ``indices``."""
    if not len(indices):
        return null_basis
    _, singular_values, directions = np.linalg.svd(compute_r_factor(null_basis[indices]))
    return null_basis @ directions[(singular_values > _MIN_LOADING).sum() :].T


def _find_last_pivots(null_basis: Array) -> list[int]:
    """Return one row index for each null vector, by Gaussian elimination from the last row."""
    pivot_rows = []
    while null_basis.shape[1]:
        row = np.flatnonzero(np.abs(null_basis).max(axis=1) > _MIN_LOADING)[-1]
        column = np.abs(null_basis[row]).argmax()
        update = np.outer(null_basis[:, column], null_basis[row] / null_basis[row, column])
        null_basis = np.delete(null_basis - update, column, 1)
        pivot_rows.append(int(row))
    return pivot_rows
