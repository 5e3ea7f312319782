"""A definite substitute for the Hessian of several linear predictors."""

import numpy as np
from scipy.linalg import block_diag

from pplglm.core.types import Array
from pplglm.linalg.cholesky import compute_cholesky

_JITTER = 1e-9
"""Of the diagonal. A Hessian that needs no more to be definite is only singular."""


def split_indefinite_hessian(
    hessian: Array, coef_slices: list[slice]
) -> tuple[Array, Array | None]:
    """Return ``gram, concave_gram``, whose difference is ``hessian``, and whose sum is definite.

    That sum ignores how the predictors interact. For a mean and an sd, it gives the step of Fisher
    scoring, which fits each of them in turn.
    """
    if _is_semidefinite(hessian):
        return hessian, None
    blocks = (hessian[span, span] for span in coef_slices)
    convex = block_diag(*(b if _is_semidefinite(b) else _flip_eigenvalues(b) for b in blocks))
    return (convex + hessian) / 2, (convex - hessian) / 2


def _is_semidefinite(matrix: Array) -> bool:
    jitter = np.diag(_JITTER * abs(matrix.diagonal()) + 1e-290)
    return (
        not (matrix.size and np.isfinite(matrix.sum()))
        or compute_cholesky(matrix + jitter) is not None
    )


def _flip_eigenvalues(matrix: Array) -> Array:
    scales = np.sqrt(abs(matrix.diagonal())).clip(1e-150)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix / np.outer(scales, scales))
    factor = scales[:, None] * eigenvectors * np.sqrt(abs(eigenvalues))
    return factor @ factor.T
