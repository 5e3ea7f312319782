"""The singular value decomposition of a design's penalised columns, which all lams share."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.families.family import Family
from pplglm.linalg.cholesky import compute_cholesky, compute_inverse_factor, compute_r_factor
from pplglm.priors.prior import Prior
from pplglm.solvers.plan import create_exact_objective

_MAX_CHOLESKY_VIF = 1e6
"""From this variance inflation factor, the R factor is computed from the rows by QR."""

_MAX_NORM_RATIO = 1e5
"""Above this ratio between column norms, the default SVD loses the small columns' precision."""


class RidgeSpectrum(NamedTuple):
    """The SVD of the penalised columns, after the unpenalised columns are projected out.

    The columns are scaled to a prior precision of 1, so squared singular values have lam's units.
    """

    unpenalised_count: int
    column_order: Array
    """The indices of the unpenalised columns, then those of the penalised."""
    r_factor: Array
    """Its columns are the design's in ``column_order``, then the response."""
    singular_values: Array
    """In descending order, excluding those that are rounding error."""
    left_vectors: Array
    """A complete orthonormal basis, starting with the vectors of ``singular_values``."""
    right_vectors: Array
    """In the units of the coefficients."""

    def compute_whitening_basis(self) -> Array:
        """Return a basis in which the Gram matrix is the identity, unpenalised vectors first."""
        count = self.unpenalised_count
        unpenalised = np.linalg.inv(self.r_factor[:count, :count])
        penalised = self.right_vectors / self.singular_values
        coupling = -unpenalised @ self.r_factor[:count, count:-1] @ penalised
        basis = np.block([[unpenalised, coupling], [np.zeros((len(penalised), count)), penalised]])
        return basis[np.argsort(self.column_order)]


def compute_spectrum(design: Design, family: Family, unit_prior: Prior) -> RidgeSpectrum:
    """Decompose ``design``. ``unit_prior`` is the ridge prior at lam=1."""
    precision = unit_prior.gaussian.precision
    is_penalised = precision != 0
    if not is_penalised.any():
        raise DataError("exclude= leaves no term to penalise. Exclude fewer terms.")
    column_order = np.argsort(is_penalised, kind="stable")
    unpenalised_count = int(np.count_nonzero(~is_penalised))
    r_factor = _factorize_design(design)
    if unpenalised_count > design.slopes.start:
        _check_unpenalised_independent(design, family, unit_prior)
        r_factor = compute_r_factor(r_factor[:, [*column_order, -1]])
    scale = precision[is_penalised] ** -0.5
    columns = r_factor[:, unpenalised_count:-1] * scale
    left, singular_values, right = _compute_svd(columns[unpenalised_count:])
    column_norms = np.linalg.norm(columns, axis=0)
    rounding_errors = 1e-13 * np.linalg.norm(column_norms[:, None] * right, axis=0)
    nonzero_indices = np.flatnonzero(singular_values > rounding_errors)
    if not len(nonzero_indices):
        raise DataError("No predictor varies, so lam has no effect. Add one that does.")
    return RidgeSpectrum(
        unpenalised_count,
        column_order,
        r_factor,
        singular_values[nonzero_indices],
        np.hstack([left[:, nonzero_indices], np.delete(left, nonzero_indices, axis=1)]),
        scale[:, None] * right[:, nonzero_indices],
    )


def _factorize_design(design: Design) -> Array:
    """Return the R factor of the columns and the response."""
    r_factor = None
    if compute_inverse_factor(design.augmented_gram).max_vif < _MAX_CHOLESKY_VIF:
        r_factor = compute_cholesky(design.augmented_gram)
    return design.compute_r_factor() if r_factor is None else r_factor


def _check_unpenalised_independent(design: Design, family: Family, prior: Prior) -> None:
    """Factorize the penalised Gram matrix, which raises if unpenalised columns are collinear."""
    objective = create_exact_objective(design, family, prior)
    objective.hessian.factorize_design(objective.density.prior_loss, np.zeros(design.coef_count))


def _compute_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """Return all the left singular vectors, the singular values and the right singular vectors."""
    column_norms = np.linalg.norm(matrix, axis=0)
    if column_norms.max() <= _MAX_NORM_RATIO * column_norms.min():
        left, singular_values, right = np.linalg.svd(matrix)
        return left, singular_values, right.T
    # Jacobi's method is slower, but its accuracy does not depend on the columns' scales.
    singular_values, left, right, scale = lapack.dgejsv(matrix, joba=0, jobu=1, jobv=0)[:4]
    return left, singular_values * scale[0] / scale[1], right
