"""An estimate with its covariance, from which intervals and Wald tests are computed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.linalg
import scipy.sparse

from pplglm.core.errors import DataError
from pplglm.core.limits import check_factorization_size
from pplglm.core.types import Array, Operand
from pplglm.design.smooths import Smooth
from pplglm.inference.covariance import Covariance, compute_model_covariance
from pplglm.inference.satterthwaite import compute_joint_df, compute_satterthwaite_df
from pplglm.linalg.cholesky import compute_inverse_factor, compute_r_factor, sum_row_squares
from pplglm.priors.smoothing import FittedSmooth
from pplglm.solvers.estimate import Estimate

_MIN_VARIANCE_RATIO = 1e-9
"""A robust variance below this fraction of the model-based variance is rounding error."""


class UntestableError(DataError):
    """The covariance of the tested combinations is singular or undefined."""


@dataclass(frozen=True)
class Inference:
    estimate: Estimate
    robust_covariance: Covariance | None = None
    known_model_covariance: Covariance | None = None
    """The model-based covariance, if it was loaded from a file or adjusted for dispersion."""
    posterior_error_message: str = ""
    """The message to raise if the likelihood defines no posterior; otherwise empty."""

    @cached_property
    def model_covariance(self) -> Covariance:
        if self.posterior_error_message and not self.robust_covariance:
            raise DataError(self.posterior_error_message)
        return self.known_model_covariance or compute_model_covariance(self.estimate)

    @property
    def covariance(self) -> Covariance:
        return self.robust_covariance or self.model_covariance

    def add_lam_uncertainty(self) -> "Inference":
        """Return the inference for a smooth's values, whose errors depend on those of its lams."""
        if not (smoothing := self.estimate.prior.smoothing):
            return self
        model, covariance = self.model_covariance, self.covariance
        shifts = []  # whitened, so that the other parameters follow by their regressions on these
        for smooth, fit in zip(self.estimate.design.smooths, smoothing.fits):
            is_penalised = fit.lam_factor.any(axis=1)
            rows = model.factor[smooth.indices[is_penalised]]
            norms = np.sqrt(sum_row_squares(rows))[:, None]
            shifts.append(np.linalg.lstsq(rows / norms, fit.lam_factor[is_penalised] / norms)[0])
        covariance = covariance.add_factors(
            model.factor @ np.hstack(shifts), model.auxiliary_factor @ np.hstack(shifts)
        )
        if self.robust_covariance:
            return replace(self, robust_covariance=covariance)
        return replace(self, known_model_covariance=covariance)

    @property
    def coef(self) -> Array:
        """The coefficients in the user's coordinates. Dropped coefficients are zero."""
        return self.estimate.design.centring.to_user_coefficients(self.estimate.coef)

    @property
    def dispersion(self) -> float | None:
        return self.known_model_covariance.dispersion if self.known_model_covariance else None

    @property
    def is_sigma_estimated(self) -> bool:
        return self.estimate.is_profiled and not self.estimate.prior.known_sigma

    @property
    def df(self) -> float | None:
        """The degrees of freedom of t quantiles, or ``None`` for normal quantiles."""
        estimate, prior = self.estimate, self.estimate.prior
        if not self.is_sigma_estimated:
            covariance = self.robust_covariance or self.known_model_covariance
            return covariance.df if covariance else None
        prior_df = estimate.sigma_posterior.prior_df if estimate.sigma_posterior else 0
        if prior.is_sigma_scaled and not prior.is_mle:  # ridge's exact posterior is a t
            return estimate.design.free_nobs - prior.flat_mask.sum() + prior_df
        robust_df = self.robust_covariance and self.robust_covariance.df
        return robust_df or estimate.residual_df + prior_df

    @property
    def cov_derivatives(self) -> Array | None:
        """Satterthwaite's derivatives. With them, degrees of freedom differ between estimates."""
        return self.estimate.groups.uncertainty.cov_derivatives if self.estimate.groups else None

    def compute_delta_df(
        self, gradients: Array, is_population_average: bool = False
    ) -> Array | float | None:
        """Return the degrees of freedom of the delta-method standard errors for ``gradients``."""
        if self.cov_derivatives is None:
            return self.df
        assert self.estimate.groups
        coef_gradients, _, effect_variances = self._split_gradients(gradients)
        return compute_satterthwaite_df(
            self.covariance,
            self.estimate.groups,
            coef_gradients,
            effect_variances,
            is_population_average,
        )

    @property
    def coef_df(self) -> Array | float | None:
        if self.cov_derivatives is None:
            return self.df
        design = self.estimate.design
        return self.compute_delta_df(design.centring.to_working_gradient(np.eye(design.coef_count)))

    def compute_denominator_df(self, create_combinations: Callable[[], Array]) -> float | None:
        """Return the denominator df of an F test of combinations of the working coefficients.

        The combinations can be large, so they are created only if the result depends on them.
        """
        if self.cov_derivatives is None:
            return self.df
        assert self.estimate.groups
        return compute_joint_df(self.covariance, self.estimate.groups, create_combinations())

    def create_test_combinations(self, indices: Array, zero_indices: Array | None = None) -> Array:
        """Return the combinations that test the slopes at ``indices``.

        The test is conditional on the slopes at ``zero_indices`` being zero.
        """
        identity = np.eye(self.estimate.design.coef_count)
        dropped_indices = self.estimate.prior.dropped_indices
        tested = identity[np.setdiff1d(indices, dropped_indices)]
        if zero_indices is None:
            return tested
        constraints = identity[np.setdiff1d(zero_indices, dropped_indices)]
        if not len(constraints):
            return tested
        factor = self.model_covariance.factor
        projection = np.linalg.lstsq((constraints @ factor).T, (tested @ factor).T)[0]
        return tested - projection.T @ constraints

    @property
    def stderr(self) -> Array:
        if self.estimate.prior.nonsmooth is not None:
            return np.full(self.estimate.design.coef_count, np.nan)
        return np.sqrt(self.covariance.compute_variances())

    def compute_delta_stderr(self, gradients: Array) -> Array:
        """Return the delta-method standard error for each row of ``gradients``.

        A row has an entry for each parameter of ``estimate.point``. Any further entries are
        independent standard errors that are due to random effects, or the gradient in fixed ones.
        """
        if self.estimate.prior.nonsmooth is not None:
            return np.full(len(gradients), np.nan)
        coef_gradients, auxiliary_gradients, effect_variances = self._split_gradients(gradients)
        variances = self.covariance.compute_combination_variances(
            coef_gradients, auxiliary_gradients if auxiliary_gradients.size else None
        )
        return np.sqrt(variances + effect_variances)

    def _split_gradients(self, gradients: Array) -> tuple[Array, Array, Array]:
        """Return the coefficient and auxiliary columns, and the variances from the remainder."""
        layout = self.estimate.layout
        (coef, auxiliary), effects = layout.split_point(gradients), gradients[:, layout.size :]
        if not (self.estimate.absorption and effects.size):
            return coef, auxiliary, sum_row_squares(effects)
        absorption = self.covariance.absorption or self.estimate.absorption
        effects = np.nan_to_num(effects)
        if absorption.auxiliary_information.size:
            auxiliary = auxiliary - effects @ absorption.auxiliary_sensitivities.T
        coef = coef - effects @ absorption.coef_sensitivities.T
        if self.robust_covariance:  # no sandwich has their variance: a level's scores sum to zero
            return coef, auxiliary, np.where(effects.any(axis=1), np.nan, 0)
        return coef, auxiliary, np.array([row @ absorption.solve_system(row) for row in effects])

    def check_testable(self, caller_name: str) -> None:
        if not self.estimate.convergence.converged:
            raise DataError(f"{caller_name} requires a converged fit. Fit again without steps=.")
        if not self.estimate.prior.is_mle:
            alternative = "contrast()" if self.estimate.prior.nonsmooth is None else "sample()"
            raise DataError(
                f"{caller_name} requires a fit with no prior. Under a prior, read the intervals of "
                f"{alternative}; or, for data in memory, use az.compare on "
                "fit.sample(log_likelihood=True)."
            )

    def compute_wald_statistic(self, combinations: Operand, deviations: Array) -> float:
        """Return the chi-squared for linearly independent combinations of working coefficients.

        ``deviations`` are their estimates less their values under the null hypothesis.
        """
        check_factorization_size(len(deviations), "Test fewer coefficients.")
        whitener = self._compute_whitener(combinations)
        if self.robust_covariance is None:
            return float(((deviations @ whitener) ** 2).sum())
        eigenvalues, eigenvectors = np.linalg.eigh(
            self.robust_covariance.compute_combination_covariance(whitener.T @ combinations)
        )
        if (
            eigenvalues[0] < _MIN_VARIANCE_RATIO
            or np.isnan(self.robust_covariance.compute_combination_variances(combinations)).any()
        ):
            raise UntestableError(
                f"The robust covariance of the {len(deviations):,} tested combination(s) of "
                "coefficients is singular: there are too few clusters, or some are fitted exactly. "
                "Test fewer, or use finer clusters."
            )
        return float(((deviations @ whitener @ eigenvectors) ** 2 / eigenvalues).sum())

    def _compute_whitener(self, combinations: Operand) -> Array:
        """Return a factor of the inverse of the combinations' model-based covariance."""
        if self.model_covariance.level_covariance is not None:
            covariance = self.model_covariance.compute_combination_covariance(combinations)
            return compute_inverse_factor(covariance).factor
        r_factor = compute_r_factor(np.asarray(combinations @ self.model_covariance.factor).T)
        if not r_factor.diagonal().all():
            raise UntestableError(
                "The fit is exact: the residual variance is 0, so a Wald test is undefined."
            )
        return scipy.linalg.lapack.dtrtri(r_factor)[0]

    def compute_term_wald_statistic(self, indices: Array) -> tuple[float, float]:
        """Return the chi-squared and df for removing the columns at ``indices``, aliased or not."""
        aliasing = self.estimate.prior.aliasing
        if smooths := self._find_tested_smooths(indices):
            return self._compute_smooth_wald_statistic(indices, smooths)
        kept_indices = np.setdiff1d(indices, self.estimate.prior.dropped_indices)
        if aliasing is None or not len(kept_indices):
            return self.compute_slope_wald_statistic(kept_indices), len(kept_indices)
        indices = np.setdiff1d(indices, aliasing.zero_indices)
        column_norms = aliasing.column_norms[indices]
        null_basis = aliasing.null_basis[indices] * column_norms[:, None]
        null_rank = int(np.linalg.matrix_rank(null_basis, 1e-6)) if null_basis.size else 0
        df = len(indices) - null_rank
        if df in (0, len(kept_indices)):
            return self.compute_slope_wald_statistic(kept_indices[:df]), df
        # Some of these columns are aliased with other terms. Test the estimable combinations.
        coef_count = len(aliasing.null_basis)
        check_factorization_size(coef_count, "Remove the terms that are collinear with this one.")
        combinations = np.zeros((df, coef_count))
        combinations[:, indices] = scipy.linalg.svd(null_basis)[0][:, -df:].T * column_norms
        return self.compute_wald_statistic(combinations, combinations @ self.coef), df

    def _find_tested_smooths(self, indices: Array) -> list[tuple[Smooth, FittedSmooth]]:
        if (smoothing := self.estimate.prior.smoothing) is None:
            return []
        pairs, tested = zip(self.estimate.design.smooths, smoothing.fits), {*indices.tolist()}
        return [(smooth, fit) for smooth, fit in pairs if tested >= {*smooth.indices.tolist()}]

    def _compute_smooth_wald_statistic(
        self, indices: Array, smooths: list[tuple[Smooth, FittedSmooth]]
    ) -> tuple[float, float]:
        """Test only the combinations that a smooth's penalty leaves free; the last, in part."""
        untested = [self.estimate.prior.dropped_indices, *(smooth.indices for smooth, _ in smooths)]
        others = np.setdiff1d(indices, np.concatenate(untested))
        check_factorization_size(len(others), "Test fewer coefficients.")
        blocks = scipy.linalg.block_diag(
            np.eye(len(others)), *(fit.test_combinations for _, fit in smooths)
        )
        combinations = np.zeros((len(blocks), self.estimate.design.coef_count))
        combinations[:, np.concatenate([others, *untested[1:]])] = blocks
        dfs = len(others), *(fit.test_df for _, fit in smooths)
        fractions = np.concatenate([np.minimum(df - np.arange(df), 1) for df in dfs])
        deviations = np.sqrt(fractions) * (combinations @ self.coef)
        return self.compute_wald_statistic(combinations, deviations), sum(dfs)

    def compute_slope_wald_statistic(self, indices: Array) -> float:
        """Return the chi-squared for the hypothesis that the slopes at ``indices`` are zero."""
        coef, level_covariance = self.coef[indices], self.model_covariance.level_covariance
        if not (count := len(indices)):
            return 0.0
        if level_covariance is None or self.robust_covariance:
            entries = np.ones(count), (np.arange(count), indices)
            shape = count, self.estimate.design.coef_count
            return self.compute_wald_statistic(scipy.sparse.csr_array(entries, shape), coef)
        level_sds = level_covariance.sparse_factor.diagonal()[indices]
        return _compute_squared_mahalanobis(coef, self.model_covariance.factor[indices], level_sds)


def _compute_squared_mahalanobis(coef: Array, factor: Array, sds: Array) -> float:
    """Return ``coef @ inv(factor @ factor.T + diag(sds**2)) @ coef``, without that large matrix.

    It is the minimum of ``z @ z + e @ e`` subject to ``factor @ z + sds * e == coef``.
    """
    is_level, is_constraint, rank = sds > 0, sds == 0, factor.shape[1]
    level_factor = factor[is_level] / sds[is_level, None]
    target = coef[is_level] / sds[is_level]
    constraints = factor[is_constraint]
    kkt_matrix = np.block(
        [
            [np.eye(rank) + level_factor.T @ level_factor, constraints.T],
            [constraints, np.zeros((len(constraints),) * 2)],
        ]
    )
    z = np.linalg.solve(kkt_matrix, np.append(target @ level_factor, coef[is_constraint]))[:rank]
    return float(z @ z + ((target - level_factor @ z) ** 2).sum())
