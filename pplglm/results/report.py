"""The report that ``print(fit)`` and a notebook display: its header, tables and footer."""

import math
import re
from contextlib import suppress
from html import escape
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpyro.distributions import ImproperUniform

from pplglm.core.errors import Error
from pplglm.core.types import Array
from pplglm.families import FAMILIES
from pplglm.inference.inference import Inference
from pplglm.priors.distributions import describe_distribution
from pplglm.priors.penalty import compute_prior_sd
from pplglm.results.basis_check import describe_small_bases
from pplglm.results.derived import DerivedValues
from pplglm.results.dispersion import compute_pearson_dispersion, has_fixed_dispersion
from pplglm.results.fixed_effects import create_fixed_effect_tables, describe_fixed_effects
from pplglm.results.groups import create_group_table, describe_group_covariances
from pplglm.results.parameters import compute_site_modes, create_coef_series, get_reported_sigma
from pplglm.results.smooths import create_smooth_table
from pplglm.results.statistics import (
    compute_log_loss,
    compute_within_r_squared,
    count_effective_coefficients,
    has_reml_likelihood,
)
from pplglm.results.summary import create_summary, is_converged_firth
from pplglm.solvers.estimate import Estimate
from pplglm.solvers.group_effects import Integration
from pplglm.solvers.solver import Convergence

_MIN_INCIDENTAL_PARAMETER_COUNT = 9
_MAX_INCIDENTAL_ROWS_PER_LEVEL = 15
"""With more rows per level, the incidental-parameter bias is under about 7%."""

_MAX_TABLE_ROWS = 60
_MAX_TERM_ROWS = 30
"""A term with more coefficients is collapsed to one line."""


class Report(NamedTuple):
    header_lines: list[str]
    table: pd.DataFrame
    footer_lines: list[str]
    group_table: pd.DataFrame | None = None
    smooth_table: pd.DataFrame | None = None

    def to_text(self) -> str:
        text = self.table.to_string(
            float_format=_format_number, max_rows=_MAX_TABLE_ROWS, min_rows=20
        )
        text = text if len(self.table) else "No coefficients."
        if self.smooth_table is not None:
            options = {"float_format": _format_number, "max_rows": _MAX_TABLE_ROWS}
            text += "\n\n" + self.smooth_table.to_string(**options)
        if self.group_table is not None:
            text += "\n\n" + self.group_table.to_string(float_format=_format_number, index=False)
        return "\n".join([*self.header_lines, "", text, "", *self.footer_lines])

    def to_html(self) -> str:
        options = {"float_format": _format_number, "escape": True, "border": 0}
        tables = self.table.to_html(max_rows=_MAX_TABLE_ROWS, **options)
        if self.smooth_table is not None:
            tables += self.smooth_table.to_html(max_rows=_MAX_TABLE_ROWS, **options)
        if self.group_table is not None:
            tables += self.group_table.to_html(index=False, **options)
        header = "<br>".join(map(escape, self.header_lines))
        footer = "<br>".join(map(escape, self.footer_lines))
        # The classes stop MathJax from parsing dollar signs in names as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p>{header}</p>{tables}<p>{footer}</p></div>"
        )


def create_report(derived: DerivedValues, lam_note: str) -> Report:
    """Create a regression's report. ``lam_note`` says how ``lam`` was selected."""
    estimate = derived.estimate
    report = create_report_tables(derived)
    footer_lines = [
        *describe_group_covariances(estimate),
        *report.footer_lines,
        *_describe_inference(derived, has_only_coef=report.table.shape[1] == 1),
        describe_convergence(estimate.convergence),
    ]
    header_lines = [
        _describe_model(estimate),
        _describe_data(estimate),
        _describe_prior(derived, lam_note),
        *_describe_sigma_prior(estimate),
        *describe_fixed_effects(estimate),
        *_describe_smooths(estimate),
        *_describe_random_effects(estimate),
    ]
    return report._replace(header_lines=header_lines, footer_lines=footer_lines)


def create_report_tables(derived: DerivedValues) -> Report:
    """Create a report with no header, whose footer lists the rows omitted from the table."""
    estimate, design = derived.estimate, derived.estimate.design
    table = create_coef_series(derived.inference).to_frame()
    with suppress(Error):  # the coefficients do not need a covariance
        table = create_summary(derived)
    notes: list[str] = []
    if len(table) > _MAX_TERM_ROWS:
        is_shown = np.ones(design.coef_count, bool)
        for smooth in design.smooths:
            is_shown[smooth.indices] = False
        is_in_table = is_shown.copy() if len(table) < design.coef_count else slice(None)
        for term, term_slice in design.term_slices.items():
            if (coef_count := is_shown[term_slice].sum()) > _MAX_TERM_ROWS:
                is_shown[term_slice] = False
                notes.append(f"{term}: {coef_count:,} coefficients, which summary() lists")
        table = table[is_shown[is_in_table]]
    if "zero" in table and len(table) > _MAX_TABLE_ROWS:
        table = table[~table.zero]
        notes.insert(0, "The zeros are omitted; summary() lists them.")
    group_table = create_group_table(estimate) if estimate.groups else None
    smooth_table = None
    if estimate.prior.smoothing:
        smooth_table = create_smooth_table(derived.inference)
        smooth_table = smooth_table if estimate.prior.is_mle else smooth_table.drop(columns="p")
    return Report([], table, notes, group_table, smooth_table)


def describe_convergence(convergence: Convergence) -> str:
    status = "Converged in" if convergence.converged else "NOT CONVERGED after"
    # A smaller norm is rounding error, which differs between machines.
    norm = "under 1e-6" if convergence.gradient_norm < 1e-6 else f"{convergence.gradient_norm:.2g}"
    return f"{status} {convergence.steps:,} SVI steps; gradient {norm} standard errors"


def describe_interval_kind(inference: Inference) -> str:
    """Name the intervals that ``summary()`` gives by default."""
    if is_converged_firth(inference.estimate):
        return "profile penalised-likelihood intervals"
    if inference.estimate.prior.is_mle:
        return "confidence intervals"
    if inference.is_sigma_estimated:  # with few rows, its posterior can be far from its estimate
        return "intervals given the estimated sigma"
    return "approximate posterior intervals"


def _describe_model(estimate: Estimate) -> str:
    name = estimate.family.name
    if name in FAMILIES and not estimate.family.is_builtin:
        name = f"user-defined {name!r}"
    link = f", with the {link} link" if (link := estimate.family.chosen_link) else ""
    return (
        f"{name.replace('_', ' ').capitalize()} regression{link}: {estimate.design.metadata.title}"
    )


def _describe_data(estimate: Estimate) -> str:
    metadata, response = estimate.design.metadata, estimate.design.response
    parts = [f"{estimate.design.nobs:,.10g} observations"]
    if metadata.dropped_row_count:
        parts.append(f"{metadata.dropped_row_count:,} dropped for missing values")
    if dropped_column_count := len(estimate.prior.dropped_indices):
        parts.append(f"{dropped_column_count:,} redundant column(s) dropped, shown as NaN")
    if response.labels:
        parts.append(f"event: {response.name} = {response.labels[1]!r}")
    if response.classes:
        separator = " < " if estimate.family.class_type == "ordinal" else ", "
        parts.append(f"classes: {separator.join(map(repr, response.classes))}")
    for key, name in metadata.keywords.items():
        parts.append(key if name is None else f"{key.removesuffix(f' {name}')}: {name}")
    return "Data: " + "; ".join(parts)


def _describe_prior(derived: DerivedValues, lam_note: str) -> str:
    estimate, prior = derived.estimate, derived.estimate.prior
    summary, has_auxiliary_prior = prior.summary, _has_auxiliary_prior(estimate)
    is_only_coef_flat = prior.is_mle and (estimate.groups or prior.smoothing or has_auxiliary_prior)
    text = "flat" if is_only_coef_flat else summary.description
    if summary.lam:
        text += f", lam = {summary.lam:.4g}" + (f" ({lam_note})" if lam_note else "")
        slopes = "standardized slopes" if summary.is_standardized else "slopes"
        with suppress(Error):  # sigma may need a covariance that is too large
            text += f", that is {slopes} ~ {_describe_equivalent_prior(estimate, summary.lam)}"
    elif summary.sd is not None:
        penalty_name = "lasso" if summary.l1_ratio else "ridge"
        text += f", that is {penalty_name} with lam = {derived.lam:.4g}"
    for name, description in estimate.family.traits.prior_names.items():
        if name != "sigma" or prior.sigma is None:
            text += f"; {name} ~ {description}"
    for name, distribution in prior.auxiliary_priors.items():
        text += f"; {name} ~ {describe_distribution(distribution)}"
    if has_auxiliary_prior and prior.is_mle:
        text += " (MAP)"
    return f"Prior: {text}"


def _has_auxiliary_prior(estimate: Estimate) -> bool:
    prior = estimate.prior
    names = {*estimate.family.traits.prior_names, *prior.auxiliary_priors}
    if prior.sigma is not None:
        names.discard("sigma")
    return bool(names) or not isinstance(prior.sigma, float | ImproperUniform | None)


def _describe_equivalent_prior(estimate: Estimate, lam: float) -> str:
    l1_ratio, sigma = estimate.prior.summary.l1_ratio, estimate.residual_sd
    factors = []
    if l1_ratio:
        sd = compute_prior_sd(lam * l1_ratio, 1, estimate.penalty_count, sigma)
        factors.append(f"Laplace(0, {sd / np.sqrt(2):.4g})")
    if l1_ratio < 1:
        sd = compute_prior_sd(lam * (1 - l1_ratio), 0, estimate.penalty_count, sigma)
        factors.append(f"Normal(0, {sd:.4g})")
    return " x ".join(factors)


def _describe_sigma_prior(estimate: Estimate) -> list[str]:
    prior = estimate.prior
    if prior.sigma is None or (estimate.groups and estimate.groups.absorbs_sigma):
        return []
    text = f"known, {prior.sigma:.4g}" if prior.known_sigma else describe_distribution(prior.sigma)
    return [f"Sigma: {text}"]


def _describe_smooths(estimate: Estimate) -> list[str]:
    if estimate.prior.smoothing is None:
        return []
    return ["Smooths: ridge on a spline basis; lam by REML, and then taken as known"]


def _describe_random_effects(estimate: Estimate) -> list[str]:
    if (groups := estimate.groups) is None:
        return []
    is_map = _has_auxiliary_prior(estimate) or not estimate.prior.is_mle
    method = "MAP" if is_map else "maximum likelihood"
    if groups.marginal.is_reml:
        method = "REML"
    elif not estimate.family.traits.is_quadratic:
        method += f", with {_describe_integration(groups.marginal.integration)}"
    hyperpriors = (
        hyperprior.describe_prior(grouping)
        for hyperprior, grouping in zip(groups.prior.hyperpriors, groups.groupings)
    )
    return [
        f"Random effects: integrated out; sds by {method}",
        f"Prior for sample(): {'; '.join(hyperpriors)}",
    ]


def _describe_integration(integration: Integration) -> str:
    method = "Laplace's method"
    if integration.point_count > 1:
        method = f"adaptive quadrature on {integration.point_count} points"
    if integration.error is None:
        return method
    if np.isnan(integration.error):
        return f"{method} (its error is unknown: more points are past the limit)"
    error_bound = math.ceil(100 * integration.error + 1e-9) / 100
    return f"{method} (error under {error_bound:g} standard errors)"


def _describe_inference(derived: DerivedValues, has_only_coef: bool) -> list[str]:
    """Describe the intervals and goodness of fit, or the reason that they are unavailable."""
    try:
        if has_only_coef:
            create_summary(derived)  # raises the error that create_report_tables suppressed
        lines = [*_describe_intervals(derived), _describe_goodness_of_fit(derived)]
        with suppress(Error):  # the rows may no longer be available
            lines += _describe_dispersion(derived.inference)
            lines += describe_small_bases(derived.estimate)
        return (
            lines
            + _describe_zero_boundary(derived.estimate)
            + _describe_class_penalty(derived.estimate)
            + _describe_incidental_parameters(derived.estimate)
        )
    except Error as error:
        return [f"No standard errors. {error}"]


def _describe_intervals(derived: DerivedValues) -> list[str]:
    inference, prior = derived.inference, derived.estimate.prior
    if prior.nonsmooth is not None:
        is_constrained = create_summary(derived).iloc[:, 1]
        return [
            f"{is_constrained.sum():,} of {len(is_constrained):,} coefficients are "
            f"{is_constrained.name.replace('_', ' a ')}. "
            "Such a mode has no standard errors; sample() gives posterior intervals."
        ]
    line = f"95% {describe_interval_kind(inference)}"
    if not prior.is_bias_reducing:
        line += f" ({_describe_reference_distribution(inference)})"
    if label := inference.covariance.label:
        line += f"; standard errors: {label}"
    return [line, *_describe_missing_stderr(derived)]


def _describe_reference_distribution(inference: Inference) -> str:
    if inference.cov_derivatives is not None:
        return "t, on Satterthwaite's df"
    if inference.estimate.groups:
        return "normal, as for many groups"
    return "normal" if inference.df is None else f"t, {round(inference.df, 1):,.10g} df"


def _describe_missing_stderr(derived: DerivedValues) -> list[str]:
    """Explain robust standard errors that are NaN although their coefficients are not."""
    if not derived.inference.robust_covariance:
        return []
    if derived.stderr.isna().sum() <= create_coef_series(derived.inference).isna().sum():
        return []
    if "second cluster" in derived.estimate.design.metadata.keywords:
        return [
            "NaN: the two-way variance is negative, as with few clusters, or depends on clusters "
            "that are fitted exactly. Cluster one way."
        ]
    return [
        "NaN: that estimate depends on rows or clusters that are fitted exactly, which leave no "
        "residuals for robust errors. Use finer clusters or merge rare levels, or omit cov= "
        "and cluster=."
    ]


def _describe_goodness_of_fit(derived: DerivedValues) -> str:
    estimate = derived.estimate
    sigma = get_reported_sigma(estimate)
    if estimate.groups and estimate.is_profiled:
        parts = [f"sigma {sigma:.4g}"] if sigma else []
    elif (r_squared := derived.r_squared) is None:
        log_loss = compute_log_loss(estimate)
        parts = [] if log_loss is None else [f"Log loss {log_loss:.4g}"]
        parts += _describe_auxiliary_parameters(derived.inference)
    else:
        centring_note = "" if derived.is_centred else " (uncentred)"
        if estimate.fixed_effects:
            centring_note = f" (within {compute_within_r_squared(estimate):.4g})"
        exact_fit_note = "" if sigma else " (an exact fit, so the tests mean nothing)"
        parts = [f"R-squared {r_squared:.4g}{centring_note}", f"sigma {sigma:.4g}{exact_fit_note}"]
    if not estimate.prior.is_unpenalised:
        parts.append(f"edf {count_effective_coefficients(estimate):.4g}")
    prefix = "REML " if has_reml_likelihood(estimate) else ""
    parts += [f"{prefix}log-likelihood {derived.loglik:.6g}", f"AIC {derived.aic:.6g}"]
    return "; ".join(parts)


def _describe_auxiliary_parameters(inference: Inference) -> list[str]:
    estimate = inference.estimate
    if not len(estimate.auxiliary):
        return []
    modes, parts = compute_site_modes(inference), []
    for name, jacobian in estimate.family.kernels.compute_site_jacobian(estimate.auxiliary).items():
        text = f"{name} {_format_numbers(modes[name])}"
        is_zero = name == estimate.family.zero_site and estimate.is_zero_probability_on_boundary
        if estimate.prior.nonsmooth is None and not is_zero:
            gradients = np.reshape(jacobian, (-1, len(estimate.auxiliary)))
            gradients = np.pad(gradients, ((0, 0), (estimate.design.coef_count, 0)))
            text += f" (stderr {_format_numbers(inference.compute_delta_stderr(gradients))})"
        parts.append(text)
    return parts


def _describe_dispersion(inference: Inference) -> list[str]:
    estimate = inference.estimate
    if not has_fixed_dispersion(estimate) or inference.dispersion:
        return []
    dispersion, is_rejected = compute_pearson_dispersion(estimate)
    line = f"Pearson dispersion {dispersion:.4g}"
    if not is_rejected or inference.robust_covariance:
        return [line]
    remedy = 'cov="quasi" or cov="HC1"' + ("" if estimate.prior.is_mle else " and no prior")
    if estimate.groups:
        remedy = "an effect for each row, as in (1 | row_id)"
    if dispersion > 1 and not estimate.family.is_binary:
        remedy += ', or family="negative_binomial"'
    direction = "small" if dispersion > 1 else "large"
    return [f"{line}: the data rejects 1, so these errors are too {direction}. Fit with {remedy}."]


def _describe_class_penalty(estimate: Estimate) -> list[str]:
    if not estimate.family.has_first_class:
        return []
    return ["Only differences between classes are identified by the data: read contrast()."]


def _describe_zero_boundary(estimate: Estimate) -> list[str]:
    if not estimate.is_zero_probability_on_boundary:
        return []
    if estimate.family.zero_index is not None:
        reason = "need no extra zeros" if estimate.family.is_mixture else "have no zeros"
        return [f"zero_probability is 0, on the boundary: the counts {reason}."]
    return [
        "zero_probability is 0, on the boundary, in some rows: its coefficients with enormous "
        "standard errors have no finite estimate."
    ]


def _describe_incidental_parameters(estimate: Estimate) -> list[str]:
    design, lines = estimate.design, []
    if not (estimate.family.is_binary and estimate.prior.is_mle):
        return []
    min_coef_count = max(
        _MIN_INCIDENTAL_PARAMETER_COUNT, design.weight_sum / _MAX_INCIDENTAL_ROWS_PER_LEVEL
    )
    counts = {
        term: span.stop - span.start
        for term, span in design.term_slices.items()
        if not design.encoder.is_numeric_term(term)
    }
    counts |= {name: len(table) - 1 for name, table in create_fixed_effect_tables(estimate).items()}
    for term, coef_count in counts.items():
        if coef_count >= min_coef_count:
            variable = re.sub(r"^C[(]([^,()]+).*", r"\1", term)
            lines.append(
                f"{term} has {design.weight_sum / (coef_count + 1):.3g} observations a level, so "
                "the other coefficients have incidental-parameter bias: with two they double. "
                f"Make it a random effect, as in (1 | {variable})."
            )
    return lines


def _format_number(value: float) -> str:
    return f"{value:.4g}"


def _format_numbers(values: Array | float) -> str:
    return ", ".join(map(_format_number, np.ravel(values)))
