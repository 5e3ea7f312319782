"""High-breakdown starts, for a likelihood whose loss is not convex, such as Student's t.

Outliers in the predictors can make the default start converge to a mode that fits them and not the
other rows. Two kinds of start ignore them: a fit that downweights the rows of high leverage, and
least trimmed squares (Rousseeuw and Van Driessen, 2006) on a sample of the rows.
"""

import math
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from pplglm.core.devices import Compilable
from pplglm.core.errors import Error
from pplglm.core.limits import MAX_FACTORIZATION_SIZE
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.centring import Centring
from pplglm.design.design import Design
from pplglm.design.rows import Rows
from pplglm.design.sources import MemorySource, create_block
from pplglm.families.family import Family
from pplglm.families.weights import compute_mean_shift
from pplglm.linalg.factorization import Factorization
from pplglm.priors.prior import Prior
from pplglm.solvers.newton import NewtonSolver
from pplglm.solvers.plan import can_eliminate, create_exact_objective
from pplglm.solvers.solver import StoppingRule
from pplglm.solvers.start import create_default_start

_HIGH_LEVERAGE_RATIO = 4
"""A leverage is high if it exceeds this multiple of the mean leverage."""

_MIN_TOTAL_LEVERAGE = 0.3
"""If the high leverages sum to less, their rows dominate no direction of the coefficients."""

_MAX_TRIMMED_COLUMNS = 200
_MAX_ELEMENTAL_COLUMNS = 30
_MIN_SAMPLE_ROWS = 400
_SAMPLE_ROWS_PER_COLUMN = 8
_ELEMENTAL_COUNT = 200
_REFINED_COUNT = 6
_CONCENTRATION_STEPS = 4
_MAX_STARTS = 3
_SAMPLING_SEED = 0x5EED

_JITTER = 1e-9
"""Added to the diagonal of a Gram matrix, since a subset may lack a level of a factor."""


class _RowSample(NamedTuple):
    X: Array
    """The columns at ``indices``, divided by ``scales``."""
    y: Array
    offset: Array
    weights: Array
    indices: Array
    scales: Array


class _ResidualFit(NamedTuple):
    """A regression of a point's residuals on ``_RowSample.X``."""

    coef: Array
    scale: float
    """A robust estimate of the sd of the remaining residuals."""


class RobustStarts:
    """A generator of starts. Points are in the working coordinates of ``design``."""

    def __init__(self, design: Design, family: Family, prior: Prior) -> None:
        self.design, self.family, self.prior = design, family, prior
        self.layout = family.create_layout(design.coef_count)
        self.is_enabled = not family.is_log_concave and design.coef_count + 2 < design.row_count

    @np.errstate(all="ignore")
    def propose_starts(self, mode: Array) -> list[Array]:
        """Return starts that ignore the outliers."""
        starts: list[Array] = []
        if self.is_enabled:
            with suppress(Error):
                starts += _fit_downweighted_rows(self.design, self.family, self.prior)
        if (residuals := self._compute_residuals(mode)) is not None:
            fits = _search_trimmed_squares(self._sample.X, residuals, self._sample.weights)
            if trimmed_starts := self._create_starts(mode, fits):
                starts += trimmed_starts + self.propose_neighbours(trimmed_starts[0])
        return starts

    @np.errstate(all="ignore")
    def propose_neighbours(self, mode: Array) -> list[Array]:
        """Return starts that fit one more cluster of outliers, as the best mode may."""
        if (residuals := self._compute_residuals(mode)) is None:
            return []
        return self._create_starts(mode, _fit_outliers(self._sample.X, residuals))

    @cached_property
    def _sample(self) -> _RowSample:
        design = self.design
        indices = np.delete(np.arange(design.coef_count), self.prior.dropped_indices)
        sample_size = max(_MIN_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COLUMN * design.coef_count)
        if design.is_on_device:  # the host reads only the sample
            rng, size = np.random.default_rng(_SAMPLING_SEED), min(sample_size, design.row_count)
            row_indices = np.sort(rng.choice(design.row_count, size, replace=False))
            sample = design.get_resident_source().select_rows(row_indices).rows[:]
            design = design.replace_rows(MemorySource(sample), row_count=size)
        block_samples = design.reduce(partial(_sample_block, sample_size / design.row_count))
        X, y, offset, weights = map(np.concatenate, zip(*block_samples))
        scales = np.sqrt((X[:, indices] ** 2).mean(axis=0)).clip(1e-150)
        return _RowSample(X[:, indices] / scales, y, offset, weights, indices, scales)

    def _compute_residuals(self, point: Array) -> Array | None:
        """Return the eta at which each sampled response is likeliest, minus eta at ``point``."""
        if not self.is_enabled or self.design.coef_count > _MAX_TRIMMED_COLUMNS:
            return None
        coef, auxiliary = self.layout.split_point(point)
        sample = self._sample
        eta = sample.offset + sample.X @ (coef[sample.indices] * sample.scales)
        best_eta = self.family.find_best_eta(auxiliary, sample.y, self.design.totals.typical_eta)
        residuals = best_eta - eta
        is_usable = np.isfinite(residuals).all() and len(residuals) > len(sample.indices) + 2
        return residuals if is_usable else None

    def _create_starts(self, mode: Array, fits: list[_ResidualFit]) -> list[Array]:
        """Add each fit to ``mode``. Skip those whose eta is close to that of an earlier one."""
        sample, sigma_index = self._sample, self.family.traits.sigma_index
        starts, eta_changes = [], [np.zeros(len(sample.y))]
        for coef, scale in fits:
            change = sample.X @ coef
            if scale > 0 and all(abs(change - other).max() > 2 * scale for other in eta_changes):
                eta_changes.append(change)
                starts.append(start := mode.copy())
                start[sample.indices] += coef / sample.scales
                if sigma_index is not None and self.prior.sigma is None:
                    log_sigma = np.log(scale) - compute_mean_shift(self.family, self.design)
                    start[self.layout.auxiliary][sigma_index] = log_sigma
        return starts[:_MAX_STARTS]


def _sample_block(fraction: float, block: RowBlock) -> list[tuple[Array, ...]]:
    """Return ``X``, ``y``, the offset and the weights of a random ``fraction`` of the rows."""
    row_count = len(block.y)
    if not row_count:
        return []
    rng = np.random.default_rng([_SAMPLING_SEED, zlib.crc32(block.y[:64].tobytes())])
    sample_size = min(row_count, math.ceil(fraction * row_count))
    sample = block.select_rows(np.sort(rng.choice(row_count, sample_size, replace=False)))
    X = sample.to_dense()
    offset = sample.compute_eta(np.zeros(X.shape[1]))
    return [(X, sample.y, offset, sample.apply_weights(np.ones(len(X))))]


def _fit_downweighted_rows(design: Design, family: Family, prior: Prior) -> list[Array]:
    """Return the mode with high-leverage rows downweighted, or no point if there are too few."""
    if not prior.is_gaussian:
        prior = prior.remove_coef_priors()
    if design.coef_count > MAX_FACTORIZATION_SIZE and not can_eliminate(design, prior):
        return []
    objective = create_exact_objective(design, family, prior, allows_schur=True)
    prior_loss = objective.density.prior_loss
    factorization = objective.hessian.factorize_design(prior_loss, np.zeros(design.coef_count))
    threshold = _HIGH_LEVERAGE_RATIO * design.coef_count / design.row_count
    if (
        design.reduce(Compilable(_sum_high_leverages, factorization, threshold))
        < _MIN_TOTAL_LEVERAGE
    ):
        return []
    downweight = Compilable(_downweight_rows, factorization, threshold, design.centring)
    design = replace(design, source=design.source.map_blocks(downweight, design.centring))
    objective = create_exact_objective(design, family, prior, allows_schur=True)
    start = create_default_start(objective)
    result = NewtonSolver().find_mode(objective, start, StoppingRule(60, 0.3))
    return [result.check_status().point]


def _sum_high_leverages(factorization: Factorization, threshold: float, block: RowBlock) -> float:
    leverages = block.apply_weights(block.compute_row_variances(factorization))
    return leverages.sum(where=leverages > threshold)


def _downweight_rows(
    factorization: Factorization, threshold: float, centring: Centring, rows: Rows
) -> Rows:
    block = create_block(rows, centring)
    leverages = block.apply_weights(block.compute_row_variances(factorization))
    counts = (threshold / leverages.clip(threshold)) ** 4
    return replace(rows, counts=counts if rows.counts is None else counts * rows.counts)


def _fit_outliers(X: Array, y: Array) -> list[_ResidualFit]:
    """For each outlier of high leverage, return the inliers' fit that passes through it."""
    is_inlier = abs(y) <= 6 * np.median(abs(y))
    directions = np.linalg.solve(X[is_inlier].T @ X[is_inlier] + _JITTER * np.eye(len(X.T)), X.T).T
    leverages = (X * directions).sum(axis=1) * ~is_inlier
    outliers = np.flatnonzero(leverages > _HIGH_LEVERAGE_RATIO * X.shape[1] / len(X))
    if leverages[outliers].sum() < _MIN_TOTAL_LEVERAGE:
        return []
    fits: list[_ResidualFit] = []
    while len(outliers) and len(fits) < _MAX_STARTS:
        row = outliers[leverages[outliers].argmax()]
        coef = directions[row] * y[row] / leverages[row]
        residuals = abs(y - X @ coef)
        fits.append(_ResidualFit(coef, 1.5 * np.median(residuals)))
        # Outliers whose residual this fit halves belong to the same cluster.
        outliers = outliers[residuals[outliers] > abs(y[outliers]) / 2]
    return fits


def _search_trimmed_squares(X: Array, y: Array, weights: Array) -> list[_ResidualFit]:
    """Return least-trimmed-squares fits, the best first, each reweighted for efficiency."""
    row_count, column_count = X.shape
    subset_size = (row_count + column_count + 1) // 2
    rng = np.random.default_rng(_SAMPLING_SEED)

    def fit_subsets(X: Array, y: Array) -> Array:
        gram = X.mT @ X + _JITTER * np.eye(column_count)
        return np.linalg.solve(gram, X.mT @ y[..., None])[..., 0]

    def fit_nearest_rows(distances: Array) -> Array:
        subsets = np.argpartition(distances, subset_size - 1)[:, :subset_size]
        return fit_subsets(X[subsets], y[subsets])

    def sort_candidates(coefs: Array) -> Array:
        squares = np.partition((y - coefs @ X.T) ** 2, subset_size - 1)[:, :subset_size]
        return coefs[np.argsort(squares.sum(axis=1))]

    deviations = abs(X - np.median(X, axis=0))
    deviations /= deviations.mean(axis=0).clip(1e-150)
    distances = np.array([(deviations**2).sum(axis=1), deviations.max(axis=1), abs(y)])
    coefs = fit_nearest_rows(distances)
    if column_count <= _MAX_ELEMENTAL_COLUMNS:
        shape = _ELEMENTAL_COUNT, column_count + 1
        subsets = rng.choice(row_count, shape, p=weights / weights.sum())
        elemental = sort_candidates(fit_subsets(X[subsets], y[subsets]))
        coefs = np.vstack([coefs, elemental[:_REFINED_COUNT]])
    for _ in range(_CONCENTRATION_STEPS):
        coefs = fit_nearest_rows(abs(y - coefs @ X.T))
    coefs = sort_candidates(coefs)
    for _ in range(2):
        residuals = abs(y - coefs @ X.T)
        scales = 1.5 * np.partition(residuals, subset_size - 1)[:, subset_size - 1]
        is_inlier = residuals <= 3 * scales[:, None]
        coefs = fit_subsets(X * is_inlier[..., None], y * is_inlier)
    return list(map(_ResidualFit, coefs, scales))
