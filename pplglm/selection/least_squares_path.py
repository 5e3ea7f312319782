"""The linear model's ridge path, in closed form from one singular value decomposition."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from pplglm.core.devices import Compilable
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.threads import map_reduce
from pplglm.linalg.factorization import DiagonalFactorization
from pplglm.objectives.block_sums import get_row_weights
from pplglm.objectives.laplace_marginal import LaplaceMarginal
from pplglm.priors.gaussian import GaussianPrior
from pplglm.priors.penalty import compute_normal_sd
from pplglm.selection.ridge_solver import RidgePathSolver, RidgePoints

_MIN_LEVERAGE_COMPLEMENT = 1e-13
"""If 1 - leverage is no larger than this, the unpenalised fit interpolates the row."""

_MAX_STORED_SIZE = 2**22


class _OLSRows(NamedTuple):
    """A block of rows under the unpenalised fit."""

    scores: Array
    """The rows in the whitening basis."""
    leverage_terms: Array
    leverage_complement: Array
    residuals: Array
    weights: Array


class _OLSFit(NamedTuple):
    basis: Array
    coef: Array
    """In ``basis``."""
    rss: float

    def project_rows(self, row_count: int, block: RowBlock) -> _OLSRows:
        scores = block.to_dense() @ self.basis
        leverage_terms = block.rows.weights_or_ones[:, None] * scores**2
        complement = 1 - leverage_terms.sum(axis=1)
        is_repeated = block.rows.counts is not None and block.rows.counts > 1
        has_residual = abs(complement) > _MIN_LEVERAGE_COMPLEMENT
        has_residual &= is_repeated | (len(self.coef) < row_count)
        residuals = (block.compute_target() - scores @ self.coef) * has_residual
        weights = get_row_weights(block)
        return _OLSRows(scores, leverage_terms, complement * has_residual, residuals, weights)


class LeastSquaresPathSolver(RidgePathSolver):
    """Every result is exact, including the leave-one-out loss and the evidence."""

    def solve_path(self, lams: Array) -> RidgePoints:
        design, spectrum = self.design, self.spectrum
        flat_count, rank = spectrum.unpenalised_count, len(spectrum.singular_values)
        eigenvalues = spectrum.singular_values[:, None] ** 2
        shrinkage = lams / (eigenvalues + lams)
        filter_factors = eigenvalues / (eigenvalues + lams)
        basis, ols_coef, ols_rss = self._ols_fit
        components = ols_coef[flat_count:]
        penalised_part = basis[:, flat_count:] @ (filter_factors * components[:, None])
        coef = penalised_part.T + basis[:, :flat_count] @ ols_coef[:flat_count]

        residual_df = design.nobs - flat_count - rank + shrinkage.sum(axis=0)
        rss = ols_rss + components**2 @ shrinkage**2
        sigma = self.sigma or np.sqrt(rss / residual_df)
        return RidgePoints(
            coef=coef,
            prior_sd=sigma * compute_normal_sd(lams, design.weight_sum, True),
            edf=flat_count + filter_factors.sum(axis=0),
            loo=self._compute_loo_losses(shrinkage),
            log_evidence=self._compute_log_evidence(lams, ols_rss + components**2 @ shrinkage),
        )

    @cached_property
    def _ols_fit(self) -> _OLSFit:
        spectrum, flat_count = self.spectrum, self.spectrum.unpenalised_count
        rotated_response = spectrum.left_vectors.T @ spectrum.r_factor[flat_count:, -1]
        components, residuals = np.split(rotated_response, [len(spectrum.singular_values)])
        coef = np.append(spectrum.r_factor[:flat_count, -1], components)
        return _OLSFit(spectrum.compute_whitening_basis(), coef, residuals @ residuals)

    @cached_property
    def _stored_rows(self) -> list[_OLSRows] | None:
        """A search for lam reads them about ten times, so they are stored unless large."""
        design = self.design
        is_large = design.row_count * design.coef_count > _MAX_STORED_SIZE
        if is_large or design.is_on_device or not design.is_in_memory:
            return None
        project_rows = partial(self._ols_fit.project_rows, design.row_count)
        return design.reduce(lambda block: [project_rows(block)], dense=True)

    def _compute_loo_losses(self, shrinkage: Array) -> Array:
        """Return the mean squared leave-one-out error for each column of ``shrinkage``.

        Residuals and leverages are computed as changes from the unpenalised fit's, which avoids
        cancellation where it interpolates a row.
        """
        design, flat_count = self.design, self.spectrum.unpenalised_count
        coef_changes = shrinkage * self._ols_fit.coef[flat_count:, None]
        sum_errors = Compilable(_sum_loo_errors, coef_changes, shrinkage)
        if self._stored_rows:
            total = map_reduce(sum_errors, self._stored_rows)
        else:
            summarize = Compilable(_project_and_sum, sum_errors, self._ols_fit, design.row_count)
            total = design.reduce(summarize, dense=True)
        return total / design.weight_sum

    def _compute_log_evidence(self, lams: Array, penalised_rss: Array) -> Array:
        """Evaluate all ``lams`` in one batch, since the Hessian is diagonal in the SVD's basis."""
        spectrum, nobs = self.spectrum, self.design.nobs
        flat_count, eigenvalues = spectrum.unpenalised_count, spectrum.singular_values**2
        flat_diagonal = np.tile(spectrum.r_factor.diagonal()[:flat_count] ** 2, (len(lams), 1))
        hessian = DiagonalFactorization(np.hstack([flat_diagonal, eigenvalues + lams[:, None]]))
        prior = GaussianPrior(np.outer(lams, np.ones_like(eigenvalues)), np.zeros_like(eigenvalues))
        normalizer = nobs * math.log(2 * math.pi) / 2 + prior.compute_normalizer()
        # This is the marginal loss at sigma=1, excluding the sum of squares.
        loss = LaplaceMarginal(np.asarray(normalizer), hessian).loss
        df = nobs - flat_count
        if self.sigma is not None:
            loss += df * math.log(self.sigma) + penalised_rss / (2 * self.sigma**2)
        else:  # sigma is integrated out under the prior 1 / sigma
            loss += math.log(2) - gammaln(df / 2) + df / 2 * np.log(penalised_rss.clip(1e-300) / 2)
        return self.log_constant - loss


def _sum_loo_errors(coef_changes: Array, shrinkage: Array, rows: _OLSRows) -> Array:
    """The arguments have a row for each penalised direction. Those come last."""
    penalised = np.s_[:, -len(shrinkage) :]
    errors = rows.scores[penalised] @ coef_changes
    errors += rows.residuals[:, None]
    errors /= rows.leverage_terms[penalised] @ shrinkage + rows.leverage_complement[:, None]
    errors *= errors
    return rows.weights @ errors


def _project_and_sum(
    sum_rows: Callable[[_OLSRows], Array], fit: _OLSFit, row_count: int, block: RowBlock
) -> Array:
    return sum_rows(fit.project_rows(row_count, block))
