"""Cholesky and QR factors, and factors of the inverse of a positive definite matrix."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from pplglm.core.devices import get_namespace
from pplglm.core.types import Array
from pplglm.linalg.compensated import DoubleDouble

EPS = float(np.finfo(float).eps)

MAX_PLAIN_VIF = 1e8
"""Above this VIF, a float64 Gram matrix gives standard errors with under eight correct digits."""

SINGULAR_VIF = 1e24
"""The VIF at which a column is within a relative distance of 1e-12 of the others' span."""


class InverseFactor(NamedTuple):
    """``factor.T @ matrix @ factor`` is the identity, so ``factor @ factor.T`` is the inverse."""

    factor: Array
    max_vif: float
    """The largest variance inflation factor, which is the amplification of rounding errors."""


def compute_cholesky(matrix: Array) -> Array | None:
    """Return the upper triangular factor, or ``None`` if ``matrix`` is not positive definite."""
    r_factor, info = lapack.dpotrf(matrix)
    return None if info else r_factor


def compute_inverse_factor(matrix: Array) -> InverseFactor:
    """Factorize the inverse in float64. If ``matrix`` is singular, ``max_vif`` is infinite."""
    r_factor = compute_cholesky(matrix)
    if r_factor is None:
        return InverseFactor(matrix, np.inf)
    factor = lapack.dtrtri(r_factor, overwrite_c=True)[0] if matrix.size else matrix
    return InverseFactor(factor, _compute_max_vif(factor, matrix.diagonal()))


def compute_precise_inverse_factor(matrix: DoubleDouble) -> InverseFactor:
    """Factorize the inverse of an ill-conditioned matrix by repeated shifted Cholesky.

    Each iteration divides the condition number by about 1e12. If ``matrix`` is singular, the
    factor's columns with large norms span its null space.
    """
    scale, scaled = matrix.equilibrate()
    factor, preconditioned = np.eye(len(scale)), scaled.high
    for _ in range(4):
        unshifted = compute_inverse_factor(preconditioned)
        if unshifted.max_vif < 1e3:
            factor = factor @ unshifted.factor / scale[:, None]
            return InverseFactor(factor, _compute_max_vif(factor, matrix.high.diagonal()))
        shifted = compute_inverse_factor(preconditioned + 1e-12 * np.eye(len(scale)))
        if shifted.max_vif == np.inf or np.abs(factor).max() ** 2 > SINGULAR_VIF:
            break
        factor = factor @ shifted.factor
        preconditioned = scaled.change_basis(factor)
    return InverseFactor(factor / scale[:, None], np.inf)


def sum_row_squares(matrix: Array) -> Array:
    return get_namespace(matrix).einsum("ij,ij->i", matrix, matrix)


def _compute_max_vif(inverse_factor: Array, diagonal: Array) -> float:
    return float((sum_row_squares(inverse_factor) * diagonal).max(initial=1))


def triangularize_factor(factor: Array) -> Array:
    """Return an upper triangular U with ``U @ U.T == factor @ factor.T``."""
    return compute_r_factor(factor[::-1].T).T[::-1, ::-1]


def compute_r_factor(matrix: Array) -> Array:
    """Return the R of the QR factorization of ``matrix``."""
    return get_namespace(matrix).linalg.qr(matrix, mode="r")
