"""Test the terms of a fit, or compare nested fits."""

import math
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import scipy.linalg
from scipy import special

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.nesting import are_absorbed_designs_nested, are_predictors_nested
from pplglm.design.sources import MemorySource
from pplglm.families.variants import create_constant_family, get_variant
from pplglm.inference.inference import Inference, UntestableError
from pplglm.inputs.arrays import ArrayReader
from pplglm.marginal.fitting import MarginalOptions, add_random_effects
from pplglm.marginal.nested_models import count_boundary_variances
from pplglm.results.contrasts import NestedTest, compute_term_test, create_f_test, create_wald_test
from pplglm.results.fit import Fit
from pplglm.results.smooth_nesting import (
    count_test_parameters,
    find_added_coefficients,
)
from pplglm.results.statistics import (
    compute_deviance,
    compute_log_likelihood,
    count_effective_coefficients,
)
from pplglm.solvers.estimate import Estimate
from pplglm.solvers.solver import StoppingRule

_NOT_NESTED_MESSAGE = "Neither model is strictly nested in the other. Compare their aic instead."

_CLUSTERING_KEYWORDS = frozenset({"cluster", "second cluster", "strata"})

_ROUNDING_TOLERANCE = 1e-6
"""A smaller relative residual, or a smaller test statistic, is treated as zero."""

_MAX_REFINEMENT_STEPS = 4


def anova(first: Fit, second: Fit | None = None, *more: Fit) -> NestedTest | pd.DataFrame:
    """Test the terms of one maximum-likelihood fit, or compare nested fits.

    One fit gives a row for each term: its type II Wald test, with ``statistic``, ``df`` and ``p``.
    Two give ``test``, ``statistic``, ``df``, ``df_residual`` and ``p``. More give a row of those
    for each fit against the next smaller one, indexed by position.

    Linear, Gamma and quasi-likelihood fits use the F test, with the largest fit's dispersion. Other
    fits, and linear fits with a known sigma, use the likelihood-ratio test. Fits with robust
    standard errors use the Wald test. Fits with random effects use the likelihood-ratio test, for
    which a REML fit is refitted. So does a Poisson fit against a negative binomial fit. If the
    smaller fit sets a variance to zero, ``p`` is from a mixture of chi-squared distributions.
    """
    fits = [first, *([] if second is None else [second]), *more]
    for fit in fits:
        if not isinstance(fit, Fit):
            raise DataError(f"anova() takes fits, as in pg.anova(a, b); got {type(fit).__name__}.")
        fit._inference.check_testable("anova()")
    if len(fits) == 1:
        return _test_terms(first._inference)
    order = sorted(range(len(fits)), key=lambda k: _count_unshrunk_parameters(fits[k]._estimate))
    inferences = [fits[k]._inference for k in order]
    tests = [_compare_fits(*pair, inferences[-1]) for pair in pairwise(inferences)]
    return tests[0] if len(tests) == 1 else pd.DataFrame(tests, pd.Index(order[1:], name="fit"))


def _count_unshrunk_parameters(estimate: Estimate) -> float:
    """Count a smooth in full, since a further term can lower its edf."""
    shrinkage = estimate.design.coef_count - count_effective_coefficients(estimate)
    return estimate.parameter_count + (shrinkage if estimate.prior.smoothing else 0)


def _test_terms(inference: Inference) -> pd.DataFrame:
    """Test each term, adjusted for all others except the interactions that contain it."""
    rows = {}
    design = inference.estimate.design
    for term, term_indices, interaction_indices, _ in design.iterate_tested_terms():
        try:
            joint_statistic, joint_df = inference.compute_term_wald_statistic(
                np.r_[term_indices, interaction_indices]
            )
            interaction_statistic, interaction_df = inference.compute_term_wald_statistic(
                interaction_indices
            )
            chi_squared = max(joint_statistic - interaction_statistic, 0)
            df = joint_df - interaction_df
        except UntestableError:
            chi_squared, df = np.nan, len(term_indices)
        get_combinations = partial(
            inference.create_test_combinations, term_indices, interaction_indices
        )
        denominator_df = inference.compute_denominator_df(get_combinations) if df else np.nan
        test = create_wald_test(inference, chi_squared if df else np.nan, df or 1, denominator_df)
        rows[term] = test.statistic, df, denominator_df, test.p
    table = pd.DataFrame(rows.values(), list(rows), ["statistic", "df", "df_residual", "p"])
    return table.drop(columns="df_residual") if inference.cov_derivatives is None else table


def _compare_fits(smaller: Inference, larger: Inference, largest: Inference) -> NestedTest:
    """Test ``smaller`` against ``larger``, with the dispersion of ``largest``."""
    reduced, full = smaller.estimate, larger.estimate
    _check_comparable(smaller, larger)
    if reduced.fixed_effects or full.fixed_effects:
        return _compare_fixed_effects(reduced, larger, largest)
    if reduced.prior.smoothing or full.prior.smoothing:
        return _compare_smooths(reduced, larger)
    if reduced.groups or full.groups or _is_boundary_family(reduced, full):
        return _compare_on_boundary(reduced, full)
    if full.design.centring.predictors:
        return _compare_predictors(reduced, larger)
    df = round(reduced.residual_df - full.residual_df)
    if not df or not _is_nested(reduced, full):
        raise DataError(_NOT_NESTED_MESSAGE)
    if larger.robust_covariance:
        return create_wald_test(larger, _compute_wald_statistic(reduced, larger, df), df, larger.df)
    return _compare_losses(reduced, larger, largest, df)


def _compare_losses(
    reduced: Estimate, larger: Inference, largest: Inference, df: int
) -> NestedTest:
    full, residual_df = larger.estimate, largest.estimate.residual_df
    if largest.dispersion is not None:
        deviance_change = max(compute_deviance(reduced) - compute_deviance(full), 0.0)
        return create_f_test(deviance_change / largest.dispersion, df, residual_df)
    sigma = largest.estimate.residual_sd
    if sigma == 0:
        raise DataError("The largest model fits exactly (sigma is 0), so the test is undefined.")
    loss_change = max(_compute_penalised_loss(reduced) - _compute_penalised_loss(full), 0.0)
    chi_squared = 2 * loss_change / (sigma or 1.0) ** 2
    if larger.is_sigma_estimated:
        return create_f_test(chi_squared, df, residual_df)
    p = float(special.chdtrc(df, chi_squared))
    return NestedTest("likelihood ratio", chi_squared, df, residual_df, p)


def _compare_fixed_effects(reduced: Estimate, larger: Inference, largest: Inference) -> NestedTest:
    full = larger.estimate
    df = round(full.parameter_count - reduced.parameter_count)
    if reduced.groups or not are_absorbed_designs_nested(reduced.input_design, full.input_design):
        raise DataError(_NOT_NESTED_MESSAGE)
    has_same_effects = reduced.design.totals.absorbed_count == full.design.totals.absorbed_count
    if larger.robust_covariance or full.prior.smoothing:
        added_indices = find_added_coefficients(reduced, full)
        if not has_same_effects or added_indices is None or not len(added_indices):
            raise DataError(
                "With robust errors or smooths, the fits must have the same fixed effects, and "
                "the larger must add terms. Use fit.test(), or compare their aic."
            )
        return compute_term_test(larger, added_indices)
    if df <= 0:
        raise DataError(_NOT_NESTED_MESSAGE)
    if _is_boundary_family(reduced, full):
        return _compute_likelihood_ratio_test(reduced, full, df)
    return _compare_losses(reduced, larger, largest, df)


def _compare_smooths(reduced: Estimate, larger: Inference) -> NestedTest:
    """Test added terms by Wald; otherwise compare the fits, each at its own lams."""
    full = larger.estimate
    designs = ((estimate.pooled or estimate).get_verified_design() for estimate in (reduced, full))
    has_formulas = (
        reduced.family.signature.site_slices.keys() <= full.family.signature.site_slices.keys()
    )
    has_effects = count_boundary_variances(full, reduced) is not None
    if not (has_formulas and has_effects and are_predictors_nested(*designs)):
        raise DataError(_NOT_NESTED_MESSAGE)
    added_indices = find_added_coefficients(reduced, full)
    other_counts = [e.parameter_count - count_effective_coefficients(e) for e in (reduced, full)]
    has_same_others = math.isclose(*other_counts, abs_tol=_ROUNDING_TOLERANCE)
    if added_indices is not None and has_same_others:
        if not (test := compute_term_test(larger, added_indices)).df:
            raise DataError(_NOT_NESTED_MESSAGE)
        return test
    if larger.robust_covariance:
        raise DataError(
            "With robust errors, the larger fit must have the smaller's terms. To test that a "
            "smooth is a straight line, compare y ~ x with y ~ x + s(x)."
        )
    if added_indices is not None and not len(added_indices):  # only variances are added
        return _compute_likelihood_ratio_test(
            reduced, full, round(other_counts[1] - other_counts[0])
        )
    df = max(count_test_parameters(full) - count_test_parameters(reduced), 1.0)
    if full.groups or not (has_same_others and (larger.is_sigma_estimated or larger.dispersion)):
        return _compute_likelihood_ratio_test(reduced, full, df)
    dispersion = larger.dispersion or (full.residual_sd or math.nan) ** 2
    deviance_change = max(compute_deviance(reduced) - compute_deviance(full), 0.0)
    return create_f_test(deviance_change / dispersion, df, full.residual_df)


def _compare_predictors(reduced: Estimate, larger: Inference) -> NestedTest:
    """``reduced`` may have a constant where ``larger`` has a formula."""
    full = larger.estimate
    df = round(full.parameter_count - reduced.parameter_count)
    if df <= 0 or not _is_nested(reduced, full):
        raise DataError(_NOT_NESTED_MESSAGE)
    if not larger.robust_covariance:
        return _compare_on_boundary(reduced, full)
    added_indices = np.flatnonzero(
        ~np.isin(full.design.terms, reduced.design.terms) & full.design.slope_mask
    )
    if len(added_indices) != df:
        raise DataError(
            "With robust errors, the larger fit must have the smaller's terms. Use fit.test()."
        )
    return create_wald_test(
        larger, larger.compute_slope_wald_statistic(added_indices), df, larger.df
    )


def _check_comparable(smaller: Inference, larger: Inference) -> None:
    reduced, full = smaller.estimate, larger.estimate
    for estimate in (reduced, full):
        estimate.design.check_has_rows("To verify that the fits are nested, anova()")
    if full.prior.sigma_prior is not None:
        raise DataError("anova() requires fits with no prior. Omit sigma=, or pass a number.")
    if reduced.prior.auxiliary_priors or full.prior.auxiliary_priors:
        raise DataError("anova() requires fits with no prior. Omit prior=.")
    is_family_nested = _has_same_family(reduced, full) or (
        _is_boundary_family(reduced, full) and not larger.robust_covariance
    )
    if not (
        is_family_nested
        and _has_same_data(reduced, full)
        and _is_at_least_as_robust(larger, smaller)
    ):
        raise DataError(
            "The fits differ in their likelihood, rows, response, event, weights or covariance "
            "estimator. Fit both with the same arguments, to the same rows: first drop the rows "
            "with a missing value in either model."
        )


def _compare_on_boundary(reduced: Estimate, full: Estimate) -> NestedTest:
    """Check the nesting, where ``reduced`` may set some variances to zero, and test it."""
    df = round(full.parameter_count - reduced.parameter_count)
    if (
        df <= 0
        or count_boundary_variances(full, reduced) is None
        or not _is_nested(reduced.pooled or reduced, full.pooled or full)
    ):
        raise DataError(_NOT_NESTED_MESSAGE)
    return _compute_likelihood_ratio_test(reduced, full, df)


def _compute_likelihood_ratio_test(reduced: Estimate, full: Estimate, df: float) -> NestedTest:
    variance_count = count_boundary_variances(full, reduced) or 0
    boundary_count = min(variance_count + _is_boundary_family(reduced, full), int(df))
    point_count = _get_fixed_point_count(full)
    reduced = _refit_by_maximum_likelihood(reduced, point_count)
    full = _refit_by_maximum_likelihood(full, point_count)
    reduced_loss, full_loss = (
        _compute_family_prior_loss(estimate) - compute_log_likelihood(estimate)
        for estimate in (reduced, full)
    )
    statistic = 2 * max(reduced_loss - full_loss, 0.0)
    p = _compute_mixture_p(statistic, df, boundary_count)
    return NestedTest("likelihood ratio", statistic, df, full.residual_df, p)


def _refit_by_maximum_likelihood(estimate: Estimate, point_count: int | None) -> Estimate:
    """Refit a mixed model, unless it already used maximum likelihood and ``point_count``.

    The REML criterion is not comparable across fixed effects. With different quadrature rules,
    the difference in their errors would enter the statistic.
    """
    if estimate.pooled is None or estimate.groups is None:
        return estimate
    if not estimate.groups.marginal.is_reml and _get_fixed_point_count(estimate) == point_count:
        return estimate
    return add_random_effects(estimate.pooled, StoppingRule(), MarginalOptions(False, point_count))


def _get_fixed_point_count(estimate: Estimate) -> int | None:
    """Return the number of quadrature points, unless it was chosen adaptively."""
    if estimate.groups is None:
        return None
    integration = estimate.groups.marginal.integration
    return integration.point_count if integration.is_fixed else None


def _compute_mixture_p(statistic: float, df: float, boundary_count: int) -> float:
    """Return Self and Liang's p: each estimate is on its boundary with probability 1/2."""
    if statistic < _ROUNDING_TOLERANCE:
        return 1.0
    weighted_tails = (
        math.comb(boundary_count, k) * float(special.chdtrc(df - k, statistic))
        for k in range(min(boundary_count + 1, math.ceil(df)))
    )
    return sum(weighted_tails) / 2**boundary_count


def _compute_penalised_loss(estimate: Estimate) -> float:
    return estimate.loss + _compute_family_prior_loss(estimate)


def _compute_family_prior_loss(estimate: Estimate) -> float:
    """Return the loss of the priors in a user's family, which count as part of its likelihood."""
    if not estimate.family.traits.prior_names:
        return 0.0
    return float(estimate.family.kernels.compute_prior_derivatives(estimate.auxiliary, {})[0])


def _is_at_least_as_robust(larger: Inference, smaller: Inference) -> bool:
    """Return whether the covariance of ``larger``, which the test uses, is at least as general."""
    if not smaller.robust_covariance:
        return not smaller.dispersion or bool(larger.dispersion or larger.robust_covariance)
    clustering_keywords = smaller.estimate.design.metadata.keywords.keys() & _CLUSTERING_KEYWORDS
    larger_keywords = larger.estimate.design.metadata.keywords.keys()
    return bool(larger.robust_covariance) and clustering_keywords <= larger_keywords


def _is_boundary_family(reduced: Estimate, full: Estimate) -> bool:
    """Return whether the family of ``reduced`` is a limiting case of that of ``full``."""
    is_limit = reduced.family.is_builtin and reduced.family.name in full.family.boundary_families
    # Towards the limit, a formula's slopes would lose their meaning.
    first, second = (get_variant(e.family)._replace(link=e.family.link) for e in (reduced, full))
    return is_limit and first == second


def _has_same_family(first: Estimate, second: Estimate) -> bool:
    """Compare the families by what their functions compute, not by name."""
    return (
        create_constant_family(first.family).kernels.fingerprint
        == create_constant_family(second.family).kernels.fingerprint
        and first.design.response.classes == second.design.response.classes
        and first.family.weight_type == second.family.weight_type
        and (first.pooled or first).prior.sigma == (second.pooled or second).prior.sigma
    )


def _has_same_data(first: Estimate, second: Estimate) -> bool:
    designs = first.design, second.design
    if first.design.row_count != second.design.row_count:
        return False
    if first.design.rows is None or second.design.rows is None:
        totals = [(design.nobs, design.weight_sum, design.response.mean) for design in designs]
        return np.allclose(totals[0], totals[1], rtol=1e-12, atol=0)
    return all(
        np.array_equal(getattr(first.design.rows, name), getattr(second.design.rows, name))
        for name in ("y", "weights", "counts", "columns")
    )


def _is_nested(reduced: Estimate, full: Estimate) -> bool:
    """Return whether ``full`` can reproduce a random linear predictor of ``reduced``.

    For rows that are not in memory, compare the names of the terms instead.
    """
    design = full.design
    if not reduced.family.signature.site_slices.keys() <= full.family.signature.site_slices.keys():
        return False
    if design.rows is None or reduced.design.rows is None:
        if isinstance(design.encoder, ArrayReader) and not design.encoder.has_column_names:
            raise DataError(
                "Dask arrays have no names by which to verify that fits are nested. Use formulas."
            )
        has_lower_loss = (
            full.loss <= reduced.loss + 1e-9 * abs(reduced.loss)
            or reduced.is_profiled != full.is_profiled
        )
        has_same_offset = reduced.design.totals.mean_offset == design.totals.mean_offset
        return has_lower_loss and has_same_offset and set(reduced.design.terms) <= set(design.terms)
    for estimate in (reduced, full):
        estimate.get_verified_design()
    if design.centring.predictors:
        return are_predictors_nested(reduced.design, design)
    eta = _sample_eta(reduced, 0)
    target = eta / np.abs(eta).max() + _subtract_offsets(reduced, full)
    return _solve_coefficients(full, target) is not None


def _compute_wald_statistic(reduced: Estimate, larger: Inference, df: int) -> float:
    """Return the chi-squared for the ``df`` constraints that reduce ``larger`` to ``reduced``."""
    full, design = larger.estimate, larger.estimate.design
    is_added = ~np.isin(design.terms, reduced.design.terms)
    added_indices = np.setdiff1d(np.flatnonzero(is_added), full.prior.dropped_indices)
    if design.rows is None or reduced.design.rows is None:
        return larger.compute_slope_wald_statistic(added_indices)
    offset_difference = _subtract_offsets(reduced, full)
    offset_coef = _solve_coefficients(full, offset_difference)
    sampled_coef = _solve_coefficients(full, _sample_eta(reduced, 0))
    if offset_coef is None or sampled_coef is None:
        raise DataError(_NOT_NESTED_MESSAGE)
    stderr = np.sqrt(larger.model_covariance.compute_variances())[added_indices] / (
        full.residual_sd or 1
    )
    is_nested_by_name = (
        len(added_indices) == df
        and added_indices.min() >= design.slopes.start
        and not offset_difference.any()
        and (np.abs(sampled_coef[added_indices]) < _ROUNDING_TOLERANCE * stderr).all()
    )
    if is_nested_by_name:
        return larger.compute_slope_wald_statistic(added_indices)
    constraints = _find_constraints(reduced, larger, df)
    coef = full.coef + np.eye(1, design.coef_count)[0] * design.centring.response_level
    return larger.compute_wald_statistic(constraints, constraints @ (coef - offset_coef))


def _find_constraints(reduced: Estimate, larger: Inference, df: int) -> Array:
    """Return the orthogonal complement of random vectors that span the ``reduced`` model.

    This handles nesting that the names of the terms do not show, as of x in poly(x, 2).
    """
    full, design = larger.estimate, larger.estimate.design
    indices = np.delete(np.arange(design.coef_count), full.prior.dropped_indices)
    rank = round(design.nobs - full.residual_df) - df
    basis = np.array(
        [_solve_coefficients(full, _sample_eta(reduced, seed)) for seed in range(rank)]
    )
    scale = np.sqrt(
        larger.model_covariance.compute_combination_variances(np.eye(design.coef_count)[indices])
    )
    constraints = np.zeros((df, design.coef_count))
    constraints[:, indices] = scipy.linalg.svd(basis[:, indices] / scale)[2][rank:] / scale
    return constraints


def _sample_eta(estimate: Estimate, seed: int) -> Array:
    """Return a random vector in the column space of the design matrix."""
    normal_draws = np.random.default_rng(seed).normal(size=estimate.design.coef_count)
    direction = estimate.coef_factorization.multiply_factor(normal_draws)
    return estimate.design.collect_rows(lambda block: block.multiply_vector(direction))


def _subtract_offsets(reduced: Estimate, full: Estimate) -> Array:
    difference = np.zeros(reduced.design.row_count)
    for sign, estimate in ((1, reduced), (-1, full)):
        if (offset := estimate.design.get_rows_in_memory("anova()").offset) is not None:
            difference += sign * offset
    return difference


def _solve_coefficients(estimate: Estimate, target: Array) -> Array | None:
    """Return working coefficients with ``X @ coef == target``, or ``None`` if there are none."""
    design, factorization = estimate.design, estimate.coef_factorization
    coef = np.zeros(design.coef_count)
    if not target.any():
        return coef
    rows = design.get_rows_in_memory("anova()")
    source = MemorySource(replace(rows, y=target, weights=estimate.working_weights, counts=None))

    def summarize_residuals(block: RowBlock) -> tuple[Array, list[float]]:
        residuals = block.y - block.multiply_vector(coef)
        return block.multiply_transpose(block.apply_weights(residuals)), [np.abs(residuals).max()]

    for _ in range(_MAX_REFINEMENT_STEPS):  # weighted least squares, with iterative refinement
        right_hand_side, max_residuals = source.reduce(summarize_residuals, design.centring)
        coef += factorization.solve_system(right_hand_side)
        if max(max_residuals) < _ROUNDING_TOLERANCE * np.abs(target).max():
            return coef
    return None
