"""Test whether a smooth's basis is too small, by the pattern that it leaves in the residuals."""

import numpy as np
from scipy import special

from pplglm.core.types import Array
from pplglm.design.smooths import Smooth
from pplglm.results.smooths import read_smooth_rows
from pplglm.solvers.estimate import Estimate

_MAX_P = 0.001
_BINS_PER_FUNCTION = 4
_MIN_BIN_SIZE = 3


def describe_small_bases(estimate: Estimate) -> list[str]:
    if estimate.prior.smoothing is None:
        return []
    design, likelihood, coef = estimate.get_verified_design(), estimate.likelihood, estimate.coef
    scores = design.collect_rows(lambda b: likelihood.compute_block_derivatives(b, coef).gradient)
    scores, counts = scores.reshape(len(scores), -1), design.get_rows_in_memory().counts
    counts = np.ones(len(scores)) if counts is None or design.is_survey else counts
    predictors, lines = design.centring.predictors, []
    inputs = read_smooth_rows(design, design.smooths)
    for smooth, fit, (indices, points, by) in zip(
        design.smooths, estimate.prior.smoothing.fits, inputs
    ):
        predictor = predictors.coef_predictors[smooth.indices[0]] if predictors else 0
        bins = _assign_bins(smooth, points)
        if (
            p := _compute_p(bins, scores[indices, predictor] * by, counts[indices], fit.edf)
        ) < _MAX_P:
            lines.append(
                f"{smooth.name} leaves a pattern in the residuals (p = {p:.1g}), so k may be too "
                "small. Double it; if edf hardly grows, a term is missing or rows are correlated."
            )
    return lines


def _assign_bins(smooth: Smooth, points: Array) -> Array:
    """Cut each margin at quantiles, more finely than its knots do; if none can be, give none."""
    codes, is_finer = np.zeros(len(points), int), False
    max_count = (len(points) / _MIN_BIN_SIZE) ** (1 / points.shape[1])
    for margin, x in zip(smooth.basis.margins, points.T):
        distinct, knot_count = np.unique(x), len(margin.knots)
        count = round(min(knot_count * _BINS_PER_FUNCTION ** (1 / points.shape[1]), max_count)) or 1
        edges = distinct[np.arange(1, count) * len(distinct) // count]
        codes = codes * count + edges.searchsorted(x, "right")
        is_finer |= len(distinct) > knot_count
    return codes if is_finer else codes[:0]


def _compute_p(bins: Array, scores: Array, counts: Array, edf: float) -> float:
    """Under the model each bin's scores sum to about zero, whatever their variances are."""
    if not len(bins):
        return 1.0
    sums, squares = np.bincount(bins, scores), np.bincount(bins, scores**2 / counts)
    df = np.count_nonzero(squares) - 1
    variance = squares.sum() / counts.sum()
    # A bin's own squares understate a skewed score's variance, as where no event is seen.
    variances = np.maximum(squares, variance * np.bincount(bins, counts))[squares > 0]
    statistic = (sums[squares > 0] ** 2 / variances).sum()
    return float(special.chdtrc(max(df - edf, df / 2), statistic)) if df > 0 else 1.0
