"""Plots. Each draws on the matplotlib axes ``ax``, or on new ones, and returns the axes."""

from collections.abc import Hashable
from itertools import compress
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

import numpy as np
import pandas as pd
from scipy.special import betaincinv, ndtri

from pplglm.core import checks
from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.data.columns import Column, Labels, convert_to_labels, is_missing, read_column
from pplglm.data.levels import Levels
from pplglm.data.table import create_unknown_name_error
from pplglm.results.averages import Averages, check_variable
from pplglm.results.count_frequencies import tabulate_counts
from pplglm.results.fit import Fit
from pplglm.results.intervals import compute_critical_value
from pplglm.results.mathtext import escape_mathtext
from pplglm.results.model_fit import ModelFit
from pplglm.results.new_rows import read_outcomes
from pplglm.results.report import describe_interval_kind
from pplglm.results.residuals import has_deviance
from pplglm.results.smooth_drawing import draw_curves, draw_surface
from pplglm.results.smooths import find_smooths

if TYPE_CHECKING:  # slow to import
    from matplotlib.axes import Axes

__all__ = [
    "calibration",
    "coefficients",
    "group_effects",
    "losses",
    "path",
    "predictions",
    "qq",
    "residuals",
    "rootogram",
    "smooth",
]


class _LineStyle(TypedDict):
    color: str
    linewidth: float
    zorder: int


_REFERENCE_LINE_STYLE: _LineStyle = {"color": "0.6", "linewidth": 0.8, "zorder": 0}
_MAX_LEGEND_TERMS = 10
_MAX_TICK_LABELS = 50
_MAX_LINES = 200
_MAX_MARKED_STEPS = 40
_MAX_SCATTER_POINTS = 20_000
_MAX_DISCRETE_VALUES = 10
"""A numeric variable with more distinct values is plotted as a curve."""
_CURVE_POINT_COUNT = 40


class RegularizationPath(Protocol):
    """The attributes of ``RidgePath`` and ``LassoPath`` that ``path`` plots, a row for each lam."""

    @property
    def coef(self) -> pd.DataFrame: ...

    @property
    def table(self) -> pd.DataFrame: ...


def path(fits: RegularizationPath, ax: "Axes | None" = None) -> "Axes":
    """Plot the slopes against lam, with the prior's sd on the top axis and the best lam marked."""
    _check_argument_type(fits, "table", "the result of pg.ridge_path or pg.lasso_path")
    ax = _resolve_axes(ax)
    table = fits.table.sort_values("lam")
    slopes = fits.coef.iloc[table.index, ~fits.coef.columns.str.fullmatch("(.*~)?Intercept")]
    terms = slopes.abs().max().nlargest(_MAX_LINES).index
    legend_terms, other_terms = terms[:_MAX_LEGEND_TERMS], terms[_MAX_LEGEND_TERMS:]
    lines = [ax.plot(table.lam, slopes[term])[0] for term in legend_terms]
    if len(other_terms):
        ax.plot(table.lam, slopes[other_terms], color="0.8", linewidth=0.6, zorder=1)
    labels = [*map(escape_mathtext, legend_terms)]
    for column, criterion in (("loo", "leave-one-out"), ("cv", "cross-validated")):
        if column in table:
            best_lam = table.lam[table[column].idxmin()]
            lines.append(ax.axvline(best_lam, color="black", linestyle=":"))
            labels.append(f"minimum {criterion} loss")
    ax.legend(
        lines, labels, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False
    )
    ax.axhline(0, **_REFERENCE_LINE_STYLE)
    ax.set(xscale="log", xlabel="lam", ylabel="coefficient")
    ax.margins(x=0.01)
    if len(rows := table[table.prior_sd > 0][::-1]) > 1:
        _add_prior_sd_axis(ax, np.log10(rows.lam), np.log10(rows.prior_sd).cummax())
    return ax


def _add_prior_sd_axis(ax: "Axes", log_lams: pd.Series, log_sds: pd.Series) -> None:
    """Add a top axis with ticks at powers of ten, and at 2 and 5 times them for a short range."""
    low, high = log_sds.iloc[[0, -1]]
    powers = 10.0 ** np.arange(np.floor(low), high, 1 + (high - low) // 8)
    sds = np.outer(powers, [1] if high - low > 2.5 else [1, 2, 5]).ravel()
    sds = sds[(10**low <= sds) & (sds <= 10**high)]
    tick_lams = 10 ** np.interp(np.log10(sds), log_sds, log_lams)
    top_axis = ax.secondary_xaxis("top", xlabel="prior sd")
    top_axis.set_xticks(tick_lams, [f"{sd:g}" for sd in sds])
    top_axis.minorticks_off()


def coefficients(
    fit: Fit, ax: "Axes | None" = None, level: float = 0.95, intercept: bool = False
) -> "Axes":
    """Plot each coefficient with its interval; of more than 50, those with the largest z-scores."""
    _check_argument_type(fit, "edf")
    table = fit.summary(level)
    has_intervals = "lower" in table
    if not has_intervals:  # a nonsmooth prior
        table = table.assign(stderr=1.0, lower=table.coef, upper=table.coef)
    if not checks.check_boolean("intercept", intercept) and len(table) > 1:
        design = fit._estimate.design
        table = table[table.index.isin([*compress(design.terms, design.slope_mask)])]
    if not (term_count := len(table)):
        raise DataError(
            "This fit has only smooths or fixed effects. Use pg.plots.smooth(fit), or "
            "fit.fixed_effects."
        )
    plotted_terms = (table.coef.abs() / table.stderr).fillna(0).nlargest(_MAX_TICK_LABELS).index
    table = table[table.index.isin(plotted_terms)]
    ax = _resolve_axes(ax, figure_size=(6.4, max(2.5, 0.8 + 0.25 * len(table))))
    positions = np.arange(len(table))
    margins = [table.coef - table.lower, table.upper - table.coef]
    ax.errorbar(table.coef, positions, xerr=margins, fmt="o", markersize=4)
    ax.axvline(0, **_REFERENCE_LINE_STYLE)
    ax.set_yticks(positions, map(escape_mathtext, table.index))
    suffix = (
        f", with {100 * level:g}% {describe_interval_kind(fit._inference)}" if has_intervals else ""
    )
    ax.set(xlabel=f"coefficients{suffix}", ylim=(len(table) - 0.5, -0.5))
    if term_count > _MAX_TICK_LABELS:
        ax.set_title(f"{_MAX_TICK_LABELS} of {term_count:,} terms")
    return ax


def group_effects(
    fit: Fit,
    group: str | None = None,
    term: str | None = None,
    ax: "Axes | None" = None,
    level: float = 0.95,
) -> "Axes":
    """Plot the sorted random effects of ``group`` on ``term``, with intervals.

    ``group`` and ``term`` each default to the first.
    """
    _check_argument_type(fit, "edf")
    if not (tables := fit.group_effects):
        raise DataError(
            "This fit has no random effects. Add a term such as (1 | g) to its formula."
        )
    group = next(iter(tables)) if group is None else group
    if group not in tables:
        raise create_unknown_name_error("group", str(group), tables)
    term = tables[group].columns[0] if term is None else term
    if term not in tables[group]:
        raise create_unknown_name_error("term", str(term), tables[group])
    effects, sds = tables[group][term], fit.group_effects_sd[group][term]
    ranks = np.unique(np.linspace(0, len(effects) - 1, _MAX_LINES).round().astype(int))
    indices = np.argsort(effects.to_numpy())[ranks]
    has_labels = len(effects) <= _MAX_TICK_LABELS
    height = max(2.5, 0.8 + 0.2 * len(indices)) if has_labels else 4.8
    ax = _resolve_axes(ax, figure_size=(6.4, height))
    margins = compute_critical_value(level, None) * sds.iloc[indices]
    ax.errorbar(
        effects.iloc[indices], ranks + 1, xerr=margins, fmt="o", markersize=3, elinewidth=0.7
    )
    ax.axvline(0, **_REFERENCE_LINE_STYLE)
    ax.locator_params("x", nbins=6)
    if has_labels:
        ax.set_yticks(ranks + 1, [escape_mathtext(str(name)) for name in effects.index[indices]])
    ax.set(
        xlabel=escape_mathtext(f"effect on {term}, with {100 * level:g}% intervals"),
        ylabel=escape_mathtext(group if has_labels else f"rank of {group}"),
    )
    return ax


def losses(fit: Fit | ModelFit, ax: "Axes | None" = None, label: str | None = None) -> "Axes":
    """Plot the loss at each step of the optimization."""
    _check_argument_type(fit, "convergence", "a fit")
    ax = _resolve_axes(ax)
    values = fit.convergence.losses
    marker = "o" if len(values) <= _MAX_MARKED_STEPS else None
    ax.plot(values, marker=marker, markersize=4, label=label)
    ax.locator_params("x", integer=True)
    ax.set(xlabel="step", ylabel="loss")
    return ax


def residuals(fit: Fit, ax: "Axes | None" = None) -> "Axes":
    """Plot a fit's Pearson residuals against its fitted values, with binned means.

    A censored or an ordinal fit has quantile residuals; an ordinal's are against eta.
    """
    _check_residuals_informative(fit)
    family = fit._estimate.family
    values = fit.residuals(
        "quantile" if family.class_type or family.signature.censored_sides else "pearson"
    ).to_numpy()
    fitted = np.asarray(fit.predict(scale="link" if family.class_type else "response"))
    ax = _resolve_axes(ax)
    indices = np.random.default_rng(0).permutation(len(fitted))[:_MAX_SCATTER_POINTS]
    opacity = float(np.clip(300 / len(indices), 0.08, 0.7))
    ax.scatter(fitted[indices], values[indices], s=12, alpha=opacity, linewidths=0)
    bin_count = min(10, len(fitted) // 8 + 1)
    mean_fitted, mean_residuals, _ = _compute_bin_means(
        fitted, values, np.ones(len(fitted)), bin_count
    )
    ax.plot(mean_fitted, mean_residuals, color="C1")
    ax.axhline(0, **_REFERENCE_LINE_STYLE)
    ax.set(xlabel="fitted value", ylabel="residual")
    return ax


def calibration(
    fit: Fit, ax: "Axes | None" = None, bins: int = 10, *, new: Any = None, y: Any = None
) -> "Axes":
    """Plot the proportion of events against the fitted probability, in bins, with 95% intervals.

    ``new`` and ``y`` give held-out rows, as for ``Fit.score``.
    """
    _check_argument_type(fit, "edf")
    estimate = fit._estimate
    if estimate.family.response_type == "number":
        raise DataError(
            "A calibration plot requires labels, classes or proportions; the family is "
            f"{estimate.family.name!r}. Use pg.plots.residuals(fit)."
        )
    evaluated, bin_count = read_outcomes(estimate, new, y), checks.check_integer("bins", bins)
    classes, ax = estimate.design.response.classes, _resolve_axes(ax)
    ax.axline((0, 0), slope=1, **_REFERENCE_LINE_STYLE)
    for code, label in enumerate(classes) if classes else [(None, "")]:
        likelihood, rows = estimate.likelihood._replace(class_code=code), evaluated.rows
        predicted, observed, trials = _compute_bin_means(
            likelihood.compute_mean(evaluated.eta, rows),
            rows.y if code is None else rows.y == code,
            evaluated.effective_weights,
            bin_count,
        )
        shapes = trials * observed + 0.5, trials * (1 - observed) + 0.5  # Jeffreys intervals
        (line,) = ax.plot(predicted, observed, "o", label=escape_mathtext(str(label)))
        bounds = betaincinv(*shapes, 0.025), betaincinv(*shapes, 0.975)
        ax.vlines(predicted, *bounds, color=line.get_color())
    if classes:
        ax.legend(frameon=False)
    ax.set(xlabel="fitted probability", ylabel="proportion of events")
    return ax


def qq(fit: Fit, ax: "Axes | None" = None) -> "Axes":
    """Plot residuals against normal quantiles: studentized for a linear fit, else deviance.

    A fit with no deviance residuals has quantile residuals.
    """
    _check_residuals_informative(fit)
    kind = "deviance" if has_deviance(fit._estimate.family) else "quantile"
    kind = kind if fit.r_squared is None or fit._estimate.fixed_effects else "studentized"
    series = fit.influence().studentized if kind == "studentized" else fit.residuals(kind)
    values = np.sort(series.dropna())
    normal_quantiles = ndtri((np.arange(len(values)) + 0.5) / len(values))
    grid = np.linspace(-6, 6, _MAX_SCATTER_POINTS)  # subsamples the centre, but not the tails
    indices = np.unique(np.searchsorted(normal_quantiles, grid).clip(max=len(values) - 1))
    ax = _resolve_axes(ax)
    ax.scatter(normal_quantiles[indices], values[indices], s=12, linewidths=0)
    lower_quartile, upper_quartile = zip(ndtri([0.25, 0.75]), np.quantile(values, [0.25, 0.75]))
    ax.axline(lower_quartile, upper_quartile, **_REFERENCE_LINE_STYLE)
    ax.set(xlabel="normal quantile", ylabel=f"{kind} residual")
    return ax


def rootogram(fit: Fit, ax: "Axes | None" = None) -> "Axes":
    """Hang each count's observed frequency from its expected one, on a square-root scale.

    A bar that ends below zero marks a count that the model gives too seldom.
    """
    _check_argument_type(fit, "edf")
    observed, expected = tabulate_counts(fit._estimate)
    counts, ax = np.arange(len(observed)), _resolve_axes(ax)
    ax.use_sticky_edges = False
    ax.bar(
        counts, observed**0.5, bottom=expected**0.5 - observed**0.5, color="0.8", label="observed"
    )
    ax.plot(counts, expected**0.5, "o-", markersize=3, label="expected")
    ax.axhline(0, color="black", linewidth=0.8)
    ax.locator_params("x", integer=True)
    ax.legend(frameon=False)
    ax.set(
        xlabel=escape_mathtext(fit._estimate.design.response.name),
        ylabel="square root of frequency",
    )
    return ax


def predictions(
    fit: Fit,
    variable: str,
    ax: "Axes | None" = None,
    *,
    by: Any = None,
    at: Any = None,
    level: float = 0.95,
) -> "Axes":
    """Plot the average prediction over the range of ``variable``, with intervals.

    There is a curve for each group of ``by``, and for each combination in ``at``.
    """
    _check_argument_type(fit, "edf")
    design, variable = fit._estimate.design, str(variable)
    check_variable(design, variable)
    averages = Averages(fit._estimate, None, "This plot", "average")
    averages.create_scenarios(at)  # validates ``at``
    grid, is_continuous = _create_grid(read_column(averages.data[variable], variable))
    table = fit.average_predictions({variable: grid} | dict(at or {}), by, level=level)
    ax = _resolve_axes(ax)
    _draw_predictions(ax, table, is_continuous)
    ax.set(
        xlabel=escape_mathtext(variable),
        ylabel=escape_mathtext(
            "average probability"
            if design.response.classes
            else f"average predicted {design.response.name}"
        ),
    )
    return ax


def smooth(
    fit: Fit, name: str | None = None, ax: "Axes | None" = None, level: float = 0.95
) -> "Axes":
    """Plot a smooth on the linear predictor's scale: a curve with its band, or a contour map.

    ``name`` is a term such as ``"s(x)"``, or a row of ``fit.smooths``; by default, the first term.
    """
    _check_argument_type(fit, "edf")
    smooths, level = find_smooths(fit._estimate.design, name), checks.check_level(level)
    first, edfs = smooths[0], fit.smooths.edf
    if len(first.margins) > 2 or (len(first.margins) == 2 and len(smooths) > 1):
        raise DataError(
            f"{first.term} is more than one surface. Use pg.plots.predictions with at="
            + (", or name one level's row of fit.smooths." if len(first.margins) == 2 else ".")
        )
    ax = _resolve_axes(ax)
    label = first.term if len(smooths) > 1 else f"{first.name}, edf {edfs[first.name]:.3g}"
    draw = draw_curves if len(first.margins) == 1 else draw_surface
    draw(ax, fit._inference, smooths, level, label)
    return ax


def _create_grid(column: Column) -> tuple[Array | tuple[Hashable, ...], bool]:
    """Return the values at which to predict, and whether they sample a continuous range."""
    column = column[~is_missing(column)]  # a term such as np.nan_to_num(x) keeps these rows
    levels = Levels.from_labels(convert_to_labels(column)).get_ordered_levels()
    if isinstance(column, Labels) or len(levels) <= _MAX_DISCRETE_VALUES:
        return levels, False
    return np.linspace(float(column.min()), float(column.max()), _CURVE_POINT_COUNT), True


def _draw_predictions(ax: "Axes", table: pd.DataFrame, is_continuous: bool) -> None:
    """Draw ``table`` against its first index level, with a curve for each value of the others."""
    key_levels = list(range(1, table.index.nlevels))
    curves = list(table.groupby(level=key_levels, sort=False)) if key_levels else [((), table)]
    for k, (key, curve) in enumerate(curves):
        x, means = curve.index.get_level_values(0), curve["mean"]
        pairs = zip(table.index.names[1:], key)
        label = escape_mathtext(", ".join(f"{name} = {value}" for name, value in pairs))
        if is_continuous:
            (line,) = ax.plot(x, means, label=label)
            ax.fill_between(
                x, curve.lower, curve.upper, color=line.get_color(), alpha=0.2, linewidth=0
            )
        else:
            positions = np.arange(len(x)) + 0.1 * (k - (len(curves) - 1) / 2)
            ax.errorbar(positions, means, curve.upper - means, fmt="o", label=label)
            tick_labels = [escape_mathtext(str(value)) for value in x]
            rotation = 90 if len("".join(tick_labels)) > 40 else 0
            ax.set_xticks(range(len(x)), tick_labels, rotation=rotation)
    if key_levels:
        ax.legend(frameon=False)


def _compute_bin_means(
    x: Array, y: Array, weights: Array, bin_count: int
) -> tuple[Array, Array, Array]:
    """Return the weighted means of ``x`` and ``y``, and the weight sums, in quantile bins of x."""
    edges = np.quantile(x, np.linspace(0, 1, bin_count + 1)[1:-1])
    bin_indices = np.unique(np.searchsorted(edges, x), return_inverse=True)[1]
    weight_sums = np.bincount(bin_indices, weights)
    x_means, y_means = (np.bincount(bin_indices, weights * v) / weight_sums for v in (x, y))
    return x_means, y_means, weight_sums


def _check_argument_type(
    argument: object, attribute: str, expected: str = "a fitted regression"
) -> None:
    """Check by duck typing. ``dir`` is used because ``hasattr`` would evaluate a lazy property."""
    if isinstance(argument, pd.DataFrame) or attribute not in dir(argument):
        raise DataError(f"This plot takes {expected}; got {type(argument).__name__}.")


def _check_residuals_informative(fit: Fit) -> None:
    _check_argument_type(fit, "edf")
    if fit.event is not None:
        raise DataError(
            f"The response {fit._estimate.design.response.name!r} is binary, so a residual plot "
            "is uninformative. Use pg.plots.calibration(fit)."
        )


def _resolve_axes(ax: "Axes | None", figure_size: tuple[float, float] | None = None) -> "Axes":
    if ax is not None:
        _check_argument_type(ax, "errorbar", "one matplotlib Axes as ax=")
        return ax
    import matplotlib.pyplot as plt  # slow to import

    return plt.subplots(layout="constrained", figsize=figure_size)[1]
