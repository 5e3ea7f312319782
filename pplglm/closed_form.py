"""Exact solutions of the linear model, by QR. No fit uses them, so they are an independent check.

Each takes its data as ``pg.linear`` does, as ``(X, y)`` or ``(formula, data)`` by position, with
its keywords ``intercept``, ``weights``, ``freq_weights``, ``offset`` and ``missing``.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import scipy.linalg

from pplglm.core.errors import CollinearityError, DataError
from pplglm.core.limits import check_array_size
from pplglm.core.runtime import enable_double_precision
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.design import Design
from pplglm.families import FAMILIES
from pplglm.inputs.build import build_design, get_caller_variables
from pplglm.linalg.cholesky import compute_r_factor
from pplglm.priors.distribution_prior import get_distribution_terms
from pplglm.priors.penalised import Lasso, Ridge
from pplglm.priors.prior import Prior
from pplglm.priors.resolve import resolve_prior

__all__ = ["Posterior", "ols", "posterior", "ridge"]

_MULTIVARIATE_NORMALS = dist.MultivariateNormal, dist.LowRankMultivariateNormal
_DATA_KEYWORDS = {"intercept", "weights", "freq_weights", "offset", "missing"}


class Posterior(NamedTuple):
    """The exact posterior mean and covariance of the coefficients."""

    mean: pd.Series
    cov: pd.DataFrame


def ols(X: Any, y: Any, **keywords: Any) -> pd.Series:
    """Return the least-squares coefficients, indexed by term."""
    design, prior = _create_design_and_prior(X, y, None, None, keywords)
    return pd.Series(solve_mode(design, prior, 1.0), design.terms, name="closed_form")


def ridge(X: Any, y: Any, lam: float, *, standardize: bool = False, **keywords: Any) -> pd.Series:
    """Minimise the mean squared error plus ``lam * ||w||^2``, for any shape of ``X``."""
    design, prior = _create_design_and_prior(X, y, Ridge(lam, standardize), None, keywords)
    return pd.Series(solve_mode(design, prior, 1.0), design.terms, name="closed_form")


def posterior(
    X: Any, y: Any, prior: Any = None, sigma: float | None = None, **keywords: Any
) -> Posterior:
    """Return the conjugate posterior's ``mean`` and ``cov``.

    With ``sigma`` known, ``prior`` may be flat, ``Ridge`` or normal. With ``sigma=None``, which
    means p(sigma) proportional to 1/sigma, it may be flat or ``Ridge``.
    """
    design, resolved_prior = _create_design_and_prior(X, y, prior, sigma, keywords)
    known_sigma = resolved_prior.known_sigma
    is_scale_free = resolved_prior.is_mode_independent_of_sigma and resolved_prior.sigma is None
    if not (is_normal_prior(resolved_prior) and (known_sigma or is_scale_free)):
        raise _create_conjugacy_error()
    r_factor = _compute_penalised_r_factor(design, resolved_prior, known_sigma or 1.0)
    residual_df = design.nobs - resolved_prior.flat_mask.sum()
    if known_sigma is None and residual_df <= 2:
        raise DataError(
            f"There are {residual_df:g} residual degrees of freedom; a finite posterior variance "
            "requires more than 2. Give sigma= a number."
        )
    sd = known_sigma or abs(r_factor[-1, -1]) / np.sqrt(residual_df - 2)
    factor = scipy.linalg.solve_triangular(r_factor[:-1, :-1], sd * np.eye(design.coef_count))
    factor = design.centring.to_user_direction(factor.T)
    mean = pd.Series(_solve_coefficients(design, r_factor), design.terms, name="mean")
    return Posterior(mean, pd.DataFrame(factor.T @ factor, design.terms, design.terms))


def is_normal_prior(prior: Prior) -> bool:
    """Return whether each term of the prior is flat, normal or multivariate normal."""
    terms = get_distribution_terms(prior.non_gaussian_terms)
    normal_count = sum(isinstance(term.distribution, _MULTIVARIATE_NORMALS) for term in terms)
    return normal_count == len(prior.non_gaussian_terms) and prior.nonsmooth is None


def _create_conjugacy_error() -> DataError:
    return DataError(
        "This prior is not conjugate. Use a flat or Ridge prior, or a normal one with sigma= "
        "a number; or draw from the posterior with fit.sample()."
    )


def solve_mode(design: Design, prior: Prior, sigma: float) -> Array:
    """Return the mode in the user's coordinates, for a Gaussian ``prior`` and a fixed ``sigma``."""
    slopes, precision = design.slopes, prior.gaussian.precision
    penalises_only_slopes = precision[slopes].all() and not precision[: slopes.start].any()
    is_wide = design.coef_count > design.row_count
    if is_wide and penalises_only_slopes and not prior.gaussian.loc.any():
        return _solve_wide_ridge(design, _compute_penalty_scales(prior, sigma)[slopes])
    return _solve_coefficients(design, _compute_penalised_r_factor(design, prior, sigma))


def _create_design_and_prior(
    X: object, y: object, prior: object, sigma: float | None, keywords: Mapping[str, Any]
) -> tuple[Design, Prior]:
    """Validate the arguments of a public function, which must be the direct caller."""
    if unknown_keywords := keywords.keys() - _DATA_KEYWORDS:
        raise TypeError(f"got an unexpected keyword argument {unknown_keywords.pop()!r}")
    if isinstance(prior, Lasso) and prior.l1_ratio:
        raise _create_conjugacy_error()
    if isinstance(prior, Ridge | Lasso) and isinstance(prior.lam, str):
        raise DataError(
            f"A closed form requires a number for lam; got {prior.lam!r}. "
            "Take it from a fit: fit.lam."
        )
    design = build_design(X, y, get_caller_variables(2), family=FAMILIES["linear"], **keywords)
    return design, resolve_prior(prior, sigma, design, FAMILIES["linear"])


def _compute_penalty_scales(prior: Prior, sigma: float) -> Array:
    """Return sigma divided by each coefficient's prior sd."""
    return np.sqrt(prior.gaussian.precision) * (1.0 if prior.is_sigma_scaled else sigma)


def _create_pseudo_observations(design: Design, prior: Prior, sigma: float) -> Array:
    """Express a Gaussian prior as one row of ``[X, y]`` for each coefficient."""
    X = np.eye(design.coef_count)
    X[0] += prior.compute_intercept_gradient(design.centring)
    y = prior.gaussian.loc - design.centring.response_level * np.eye(design.coef_count)[0]
    rows = _compute_penalty_scales(prior, sigma)[:, None] * np.column_stack([X, y])
    for term in get_distribution_terms(prior.non_gaussian_terms):
        with enable_double_precision():
            loc = np.asarray(term.distribution.mean)
            factor = np.asarray(term.distribution.scale_tril)
        term_rows = np.column_stack([X[term.indices], y[term.indices] + loc])
        rows[term.indices] = sigma * scipy.linalg.solve_triangular(factor, term_rows, lower=True)
    return rows


def _compute_penalised_r_factor(design: Design, prior: Prior, sigma: float) -> Array:
    """Return R of ``[X, y]`` with the prior's pseudo-observations appended."""
    data_factor = design.compute_r_factor()
    prior_rows = _create_pseudo_observations(design, prior, sigma)
    r_factor = compute_r_factor(np.vstack([data_factor, prior_rows]))
    # Rounding errors are proportional to the norms of the uncentred columns.
    means = np.concatenate([[0.0] * design.slopes.start, design.centring.centre, [0.0]])
    tolerance = 1e-13 * np.linalg.norm(r_factor, axis=0) + 1e-15 * np.abs(means * data_factor[0, 0])
    is_dependent = np.abs(r_factor.diagonal()) <= tolerance
    if is_dependent[:-1].any():
        raise CollinearityError(
            f"The column {design.terms[is_dependent.argmax()]!r} depends linearly on the preceding "
            "columns. Remove it, or add a prior: closed_form.ridge(X, y, lam)."
        )
    return r_factor


def _solve_coefficients(design: Design, r_factor: Array) -> Array:
    coef = scipy.linalg.solve_triangular(r_factor[:-1, :-1], r_factor[:-1, -1])
    return design.centring.to_user_coefficients(coef)


def _solve_wide_ridge(design: Design, penalty_scales: Array) -> Array:
    """Solve by the SVD of the centred data, without forming a d x d matrix."""
    remedy = "Use fewer columns."
    check_array_size("The closed form's copy of X", design.row_count, design.coef_count, remedy)

    def collect_rows(block: RowBlock) -> list[Array]:
        return [np.asarray(block.to_dense(block.effective_weights, block.compute_target()))]

    rows = np.vstack(design.reduce(collect_rows, dense=True))
    design.check_finite(rows)
    has_intercept = design.centring.has_intercept
    if has_intercept:  # rotate the intercept's column onto the first row, and solve on the others
        rows = scipy.linalg.qr(rows[:, :1])[0].T @ rows
    X, y = rows[has_intercept:, has_intercept:-1], rows[has_intercept:, -1]
    V, singular_values, Ut = np.linalg.svd((X / penalty_scales).T, full_matrices=False)
    singular_values[singular_values < 1e-15 * singular_values.max(initial=0)] = 0
    coef = V @ (singular_values / (singular_values**2 + 1) * (Ut @ y)) / penalty_scales
    if has_intercept:
        coef = np.append((rows[0, -1] - rows[0, 1:-1] @ coef) / rows[0, 0], coef)
    return design.centring.to_user_coefficients(coef)
