"""Reduce a ridge fit with more columns than rows to the row space, in which its slopes lie."""

from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import scipy.linalg
import scipy.sparse

from pplglm.core.limits import check_array_size
from pplglm.core.types import Array, Operand
from pplglm.design.centring import Centring
from pplglm.design.design import Design
from pplglm.design.matrices import is_very_sparse
from pplglm.design.rows import Rows
from pplglm.design.sources import MemorySource, RowSource
from pplglm.design.threads import map_reduce
from pplglm.linalg.cholesky import compute_cholesky, sum_row_squares
from pplglm.priors.gaussian import GaussianPrior
from pplglm.priors.prior import Prior

_MAX_VIF = 1e6
"""Above this, the Cholesky factor of the kernel matrix is too inaccurate, and QR is used."""

_MAX_CHUNK_COLUMNS = 2000

_row_factor_cache = WeakKeyDictionary[RowSource, tuple[Array, Array, Array | None]]()
"""The last ``scale``, R and Q of each source. The search for lam and the fit at it share them."""


@dataclass(frozen=True)
class RowSpace:
    """``slopes = scale * (basis @ u)``, where ``u`` has an isotropic prior.

    ``basis`` is orthonormal and spans the rows of ``(X - centre) * scale``.
    """

    design: Design
    """The original design, centred at the columns' means."""
    scale: Array
    reduced_design: Design
    """The design whose slopes are ``u``."""
    r_factor: Array
    """Column i holds the coordinates of row i in ``basis``."""
    explicit_basis: Array | None
    """``basis``, if a QR factorization has computed it."""

    def reduce_prior(self, prior: Prior) -> Prior:
        slopes, reduced_count = self.design.slopes, self.reduced_design.coef_count
        precision = np.full(reduced_count, prior.gaussian.precision[slopes].min())
        precision[: slopes.start] = prior.gaussian.precision[: slopes.start]
        loc = np.append(prior.gaussian.loc[: slopes.start], np.zeros(len(self.r_factor)))
        anchor = None if prior.anchor is None else self.reduced_design.column_statistics.mean
        null_space_dimension = self.design.coef_count - reduced_count
        gaussian = GaussianPrior(precision, loc, null_space_dimension)
        return replace(prior, gaussian=gaussian, anchor=anchor)

    def reduce_coefficients(self, coef: Array) -> Array:
        """Project working coefficients on the row space."""
        first_slope, rank = self.design.slopes.start, len(self.r_factor)
        intercept, slopes = coef[:first_slope], coef[first_slope:]
        if self.explicit_basis is not None:
            return np.append(intercept, slopes / self.scale @ self.explicit_basis)
        block = self.design.create_block(_get_rows(self.design)[:])
        fitted = block.multiply_vector(np.append(0 * intercept, slopes))[:rank]
        return np.append(intercept, scipy.linalg.solve_triangular(self.r_factor, fitted, trans="T"))

    def expand_coefficients(self, reduced_coef: Array) -> Array:
        """Convert the reduced design's coefficients to working ones, along the first axis."""
        first_slope = self.design.slopes.start
        intercept, u = reduced_coef[:first_slope], reduced_coef[first_slope:]
        scale = self.scale.reshape(-1, *[1] * (u.ndim - 1))
        if u.ndim > 1 or self.explicit_basis is not None:
            return np.concatenate([intercept, scale * (self.basis @ u)])
        dual_coef = np.zeros(self.design.row_count)
        dual_coef[: len(u)] = scipy.linalg.solve_triangular(self.r_factor, u, check_finite=False)
        block = self.design.create_block(_get_rows(self.design)[:])
        return np.append(intercept, scale**2 * block.multiply_transpose(dual_coef)[first_slope:])

    @cached_property
    def basis(self) -> Array:
        if self.explicit_basis is not None:
            return self.explicit_basis
        rows = _compute_scaled_rows(self.design, self.scale)[: len(self.r_factor)]
        return scipy.linalg.solve_triangular(self.r_factor, rows, trans="T", overwrite_b=True).T


def reduce_to_row_space(design: Design, prior: Prior) -> RowSpace:
    design = centre_design(design)
    has_intercept = design.centring.has_intercept
    precision = prior.gaussian.precision[design.slopes]
    scale = np.sqrt(precision.min() / precision)
    rank = design.row_count - has_intercept  # centred rows sum to zero, so the last is redundant
    known = _row_factor_cache.get(design.source)
    if known is None or not np.allclose(known[0], scale, rtol=1e-14, atol=0):
        known = _row_factor_cache[design.source] = scale, *_factorize_rows(design, scale, rank)
    scale, r_factor, explicit_basis = known
    coordinates = np.vstack([r_factor.T, -r_factor.sum(axis=1)]) if has_intercept else r_factor.T
    reduced_design = replace(
        design,
        source=MemorySource(replace(_get_rows(design), X=coordinates)),
        terms=design.terms[: rank + has_intercept],
        centring=Centring(has_intercept, np.zeros(rank), design.centring.response_level),
    )
    return RowSpace(design, scale, reduced_design, r_factor, explicit_basis)


def _get_rows(design: Design) -> Rows:
    return design.get_rows_in_memory("Wide ridge")


def centre_design(design: Design) -> Design:
    """Centre the columns at their unweighted means, if there is an intercept."""
    rows = _get_rows(design)
    is_categorical = design.largest_factor_indices is not None
    if is_categorical or not (isinstance(rows.X, np.ndarray) or design.is_sparse):
        remedy = "Pass a SciPy sparse X."
        check_array_size("The design matrix", design.row_count, design.coef_count, remedy)
    if is_categorical:  # level codes cannot be centred
        source = MemorySource(replace(rows, X=_convert_to_dense(rows.X[:])))
        design = replace(design, source=source, largest_factor_indices=None)
    if not design.centring.has_intercept:
        return design
    sums = design.reduce(lambda block: block.multiply_transpose(np.ones(len(block.y))))
    centre = design.centring.centre + sums[1:] / design.row_count
    return design.recentre(centre, design.centring.response_level)


def _factorize_rows(design: Design, scale: Array, rank: int) -> tuple[Array, Array | None]:
    """Return R of the transposed first ``rank`` rows, and Q if they are ill-conditioned."""
    r_factor = compute_cholesky(_compute_kernel_matrix(design, scale)[:rank, :rank])
    if r_factor is None or _estimate_reciprocal_condition(r_factor) < _MAX_VIF**-0.5 / rank**0.5:
        remedy = "Rescale the columns to similar scales."
        check_array_size("A basis of the rows", design.coef_count, rank, remedy)
        rows = _compute_scaled_rows(design, scale)[:rank]
        basis, r_factor = scipy.linalg.qr(rows.T, mode="economic")
        return r_factor, basis
    return r_factor, None


def _compute_kernel_matrix(design: Design, scale: Array) -> Array:
    """Return the inner products of the centred and scaled rows."""
    X: Operand = _get_rows(design).X
    centre, is_scaled = design.centring.centre, bool((scale != 1).any())
    X = X.tocsc() if design.is_sparse else X[:]
    # Small means cause no cancellation, so the product is centred instead of a copy of the rows.
    with np.errstate(all="ignore"):
        min_squared_norm = sum_row_squares((_convert_to_dense(X[:8]) - centre) * scale).min()
        has_small_means = sum_row_squares(centre[None] * scale).item() < 3 * min_squared_norm

    def multiply_chunk(columns: slice) -> Array:
        if design.is_sparse and has_small_means and is_very_sparse(X):
            sparse_chunk = X[:, columns] @ scipy.sparse.diags_array(scale[columns])
            return (sparse_chunk @ sparse_chunk.T).toarray()
        chunk = _convert_to_dense(X[:, columns]).astype(float, copy=False)
        chunk = chunk if has_small_means else chunk - centre[columns]
        chunk = chunk * scale[columns] if is_scaled else chunk
        return chunk @ chunk.T

    chunk_count = 2 * (X.shape[1] // (2 * _MAX_CHUNK_COLUMNS) + 1)
    width = -(-X.shape[1] // chunk_count)
    kernel = map_reduce(multiply_chunk, [slice(j, j + width) for j in range(0, X.shape[1], width)])
    design.check_finite(kernel.diagonal())
    if design.centring.has_intercept:
        kernel -= kernel.mean(axis=0)
        kernel -= kernel.mean(axis=1, keepdims=True)
    return kernel


def _estimate_reciprocal_condition(r_factor: Array) -> float:
    return scipy.linalg.lapack.dtrcon(r_factor / np.sqrt(sum_row_squares(r_factor.T)))[0]


def _compute_scaled_rows(design: Design, scale: Array) -> Array:
    remedy = "Read only fit.coef."
    check_array_size("A basis of the rows", design.row_count, design.coef_count, remedy)
    rows = _convert_to_dense(_get_rows(design).X[:]) - design.centring.centre
    rows *= scale
    return rows


def _convert_to_dense(X: Operand) -> Array:
    return X if isinstance(X, np.ndarray) else X.toarray()
