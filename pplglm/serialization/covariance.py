"""Serialize covariances in forms that disclose no data row and are not quadratic in the levels."""

from dataclasses import replace

import numpy as np
import pandas as pd
import scipy.sparse

from pplglm.core.limits import check_array_size
from pplglm.core.types import Array, Operand
from pplglm.design.centring import Centring
from pplglm.inference.covariance import (
    Covariance,
    ExactFitCovariance,
    LevelCovariance,
    NullSpaceCovariance,
)
from pplglm.linalg.cholesky import compute_r_factor
from pplglm.serialization.values import Json, read_numbers, read_sparse, write_numbers, write_sparse
from pplglm.solvers.estimate import Estimate

_EIGENVALUE_TOLERANCE = 1e-10


def convert_for_storage(covariance: Covariance, estimate: Estimate) -> Covariance:
    """Return an equal model-based covariance whose factors are compact and disclose no row."""
    if covariance.null_space is not None:
        return _rotate_factors(covariance, covariance.null_space)
    level_indices = estimate.design.largest_factor_indices
    if level_indices is None or covariance.level_covariance or not estimate.loss:
        return covariance
    return _extract_level_covariance(covariance, estimate, level_indices)


def _stack_factors(covariance: Covariance) -> Array:
    return np.vstack([covariance.factor, covariance.auxiliary_factor])


def _rotate_factors(covariance: Covariance, null_space: NullSpaceCovariance) -> Covariance:
    """Rotate a wide ridge's factors to principal axes: their first columns disclose data rows."""
    joint_factor, basis = _stack_factors(covariance), null_space.basis
    joint_factor = joint_factor @ np.linalg.eigh(joint_factor.T @ joint_factor)[1]
    # The basis is orthonormal, so distinct weights are needed to define its axes.
    basis = basis @ np.linalg.eigh(basis.T * np.arange(len(null_space.sd)) @ basis)[1]
    factor, auxiliary_factor = np.vsplit(joint_factor, [len(covariance.factor)])
    return replace(
        covariance,
        factor=factor,
        auxiliary_factor=auxiliary_factor,
        null_space=NullSpaceCovariance(null_space.sd, basis),
    )


def _extract_level_covariance(
    covariance: Covariance, estimate: Estimate, level_indices: Array
) -> Covariance:
    """Split ``covariance`` into a diagonal for the levels and a low-rank remainder, if possible.

    The levels are conditionally independent given the other coefficients.
    """
    design, prior, layout = estimate.design, estimate.prior, estimate.layout
    joint_factor = _stack_factors(covariance)
    free_factor = joint_factor[joint_factor.any(axis=1)]
    if free_factor.shape[0] != free_factor.shape[1] or not covariance.factor.any(axis=1).all():
        return covariance
    row_norms = np.linalg.norm(free_factor, axis=1)
    whitened = (np.linalg.inv(free_factor / row_norms[:, None]) / row_norms)[:, level_indices]
    intercept_gradient = prior.compute_intercept_gradient(design.centring)[level_indices]
    intercept_precisions = prior.gaussian.precision[0] * intercept_gradient**2
    sds = np.zeros(design.coef_count)
    sds[level_indices] = ((whitened**2).sum(axis=0) - intercept_precisions) ** -0.5
    whitened *= sds[level_indices]
    eigenvalues, eigenvectors = np.linalg.eigh(np.eye(len(free_factor)) - whitened @ whitened.T)
    if (np.abs(eigenvalues) > _EIGENVALUE_TOLERANCE).sum() > len(eigenvalues) / 2:
        return covariance
    scaled_eigenvectors = eigenvectors * np.sqrt(abs(eigenvalues))
    added = joint_factor @ scaled_eigenvectors[:, eigenvalues > _EIGENVALUE_TOLERANCE]
    subtracted = joint_factor @ scaled_eigenvectors[:, eigenvalues < -_EIGENVALUE_TOLERANCE]
    level_covariance = LevelCovariance(
        scipy.sparse.diags_array(sds), subtracted[layout.all_coef] if subtracted.size else None
    )
    return replace(
        covariance,
        factor=added[layout.all_coef],
        auxiliary_factor=added[layout.auxiliary],
        level_covariance=level_covariance,
    )


def _triangularize_scores(scores: Operand) -> Operand:
    """Return stacked R factors with the Gram matrix of ``scores``, which may disclose residuals."""
    from scipy.sparse.csgraph import connected_components  # slow to import

    scores = scipy.sparse.csr_array(scores, copy=True)
    scores.eliminate_zeros()
    column_count = scores.shape[1]
    has_single_entry = np.diff(scores.indptr) <= 1
    blocks = [scipy.sparse.diags_array(np.sqrt((scores[has_single_entry] ** 2).sum(axis=0)))]
    scores = scores[~has_single_entry]
    graph = scipy.sparse.block_array([[None, scores.T], [scores, None]])
    components = connected_components(graph, directed=False)[1][column_count:]
    for row_indices in pd.Series(components).groupby(components).indices.values():
        component_scores = scores[row_indices]
        column_indices = np.unique(component_scores.indices)
        remedy = "Cluster by the large factor."
        check_array_size("The saved covariance", len(row_indices), len(column_indices), remedy)
        dense_scores = component_scores[:, column_indices].toarray()
        r_factor = scipy.sparse.coo_array(compute_r_factor(dense_scores))
        entries = r_factor.data, (r_factor.row, column_indices[r_factor.col])
        blocks.append(scipy.sparse.coo_array(entries, (r_factor.shape[0], column_count)))
    return scipy.sparse.vstack(blocks)


def write_covariance(covariance: Covariance) -> Json:
    serialized = {"root": write_numbers(_stack_factors(covariance))}
    if covariance.label:
        serialized |= {"label": covariance.label, "df": covariance.df}
    if covariance.adjusted_auxiliary is not None:
        serialized["adjusted_own"] = write_numbers(covariance.adjusted_auxiliary)
        serialized["dispersion"] = covariance.dispersion
    if covariance.level_covariance is not None:
        sparse_factor, subtracted = covariance.level_covariance
        serialized["plus"] = write_sparse(_triangularize_scores(sparse_factor))
        serialized["minus"] = None if subtracted is None else write_numbers(subtracted)
    if (null_space := covariance.null_space) is not None:
        serialized["beyond_rows"] = {
            "sd": write_numbers(null_space.sd),
            "basis": write_numbers(null_space.basis),
        }
    if covariance.exact_fit is not None:
        serialized["without_residuals"] = write_covariance(covariance.exact_fit.unestimated)
    if covariance.signed_terms:
        serialized["other_ways"] = [
            {"sign": sign, "of": write_covariance(term)} for sign, term in covariance.signed_terms
        ]
    return serialized


def read_covariance(
    serialized: Json, centring: Centring, model_covariance: Covariance | None = None
) -> Covariance:
    """Invert ``write_covariance``. A robust covariance also needs ``model_covariance``."""
    coef_count = len(centring.centre) + centring.has_intercept
    factor, auxiliary_factor = np.vsplit(read_numbers(serialized["root"]), [coef_count])
    level_covariance = null_space = exact_fit = adjusted_auxiliary = None
    if "plus" in serialized:
        subtracted = serialized["minus"] and read_numbers(serialized["minus"])
        level_covariance = LevelCovariance(read_sparse(serialized["plus"]), subtracted)
    if fields := serialized.get("beyond_rows"):
        null_space = NullSpaceCovariance(read_numbers(fields["sd"]), read_numbers(fields["basis"]))
    if model_covariance is not None and "without_residuals" in serialized:
        unestimated = read_covariance(serialized["without_residuals"], centring)
        exact_fit = ExactFitCovariance(model_covariance, unestimated)
    if "adjusted_own" in serialized:
        adjusted_auxiliary = read_numbers(serialized["adjusted_own"])
    signed_terms = tuple(
        (term["sign"], read_covariance(term["of"], centring, model_covariance))
        for term in serialized.get("other_ways", ())
    )
    return Covariance(
        factor,
        centring,
        auxiliary_factor,
        label=serialized.get("label", ""),
        df=serialized.get("df"),
        null_space=null_space,
        level_covariance=level_covariance,
        exact_fit=exact_fit,
        signed_terms=signed_terms,
        dispersion=serialized.get("dispersion"),
        adjusted_auxiliary=adjusted_auxiliary,
    )
