"""Newton's method on many small regressions at once.

Their losses add up to one with a block-diagonal Hessian, so one SVI step moves them all. Only
regular problems are solved here. Any other is marked, and a single fit then solves or diagnoses it.
"""

from typing import NamedTuple

import numpy as np

from pplglm.core.devices import Compilable
from pplglm.core.types import Array
from pplglm.design.batch import RowBatch, select_problems
from pplglm.families.family import Family
from pplglm.linalg.cholesky import EPS
from pplglm.objectives import batch_sums
from pplglm.solvers.svi import take_gradient_step

_MAX_STEPS = 25

_ETA_TOLERANCE = 1e-6
"""A step this short changes no working weight by more. Under separation, steps stay near 1."""

_DECREMENT_TOLERANCE = 1e-7
"""Of a quadratic loss, in standard errors."""

_MAX_VIF = 1e6
"""Up to this, double precision leaves the standard errors nine digits."""

_MAX_LOG_SQUARES = 150
"""A response of a more extreme scale is for a single fit to accept or refuse."""


class BatchEstimates(NamedTuple):
    """The first axis indexes the problems."""

    coef: Array
    """NaN for a column that is zero in all of a problem's rows, and has no prior."""
    stderr: Array
    df: Array
    """Of t quantiles; infinite for normal ones."""
    is_solved: Array


class BatchPrior(NamedTuple):
    """A normal prior that is flat in any intercept. A profiled sigma scales it."""

    precision: Array
    """With a row for each problem, or one for all."""
    loc: Array


def can_solve_batch(family: Family) -> bool:
    """Whether the loss is convex, and the errors need only its Hessian and any profiled sigma."""
    has_no_auxiliary = not family.traits.auxiliary_names and family.is_log_concave
    is_simple = family.is_builtin and family.is_regular and not family.class_type
    return is_simple and (has_no_auxiliary or family.dispersion_model == "profiled")


class CentredColumns(NamedTuple):
    """What the descent needs of the design matrices. Problems with one X share it."""

    columns: Array
    means: Array
    is_absent: Array
    is_constant: Array
    constant_hessians: tuple[Array, Array] | None
    """For a quadratic loss, the result of ``_factorize_hessians``."""


@np.errstate(all="ignore")
def centre_columns(
    family: Family, batch: RowBatch, prior: BatchPrior, has_intercept: bool
) -> CentredColumns:
    columns, summary = batch.evaluate_rows(
        Compilable(batch_sums.centre_rows, has_intercept=has_intercept)
    )
    means, is_zero, is_constant = map(np.asarray, summary)
    is_absent, hessians = is_zero & (prior.precision == 0), None
    if family.traits.is_quadratic:
        grams = batch._replace(columns=columns).summarize_rows(
            Compilable(batch_sums.compute_grams, None)
        )
        hessians = _factorize_hessians(grams, prior.precision + is_absent, columns.shape[2])
    return CentredColumns(columns, means, is_absent, is_constant, hessians)


@np.errstate(all="ignore")
def solve_batch(
    family: Family, batch: RowBatch, prior: BatchPrior, has_intercept: bool, centred: CentredColumns
) -> BatchEstimates:
    columns, means, is_absent, is_constant, hessians = centred
    batch, nobs = batch._replace(columns=columns), np.asarray(batch.nobs)
    mean_y, mean_offset, y_range = batch.summarize_rows(Compilable(batch_sums.summarize_response))
    start = np.zeros((len(batch.y), columns.shape[1]))
    if has_intercept:
        assert family.link_function is not None
        start[:, 0] = family.link_function(mean_y) - mean_offset
    pinned_prior = prior._replace(precision=prior.precision + is_absent)
    coef, factors, is_solved = _descend(family, batch, pinned_prior, start, hessians)
    is_solved &= y_range > 0  # padding repeats a row, so this finds one class

    # The user's intercept is at predictors of zero, and not at their means.
    variances = np.vecdot(factors, factors)
    edf = (~is_absent).sum(axis=1) - np.vecdot(prior.precision, variances)
    variances[:, 0] = np.square(factors[:, 0] - np.vecmat(means, factors)).sum(axis=1)
    df = np.full(len(coef), np.inf)
    if family.dispersion_model == "profiled":
        rss, y_squares = batch.summarize_rows(Compilable(batch_sums.sum_squares, coef))
        is_solved &= rss > batch_sums.MIN_RELATIVE_VARIANCE * y_squares
        is_solved &= abs(np.log10(rss)) < _MAX_LOG_SQUARES
        variances = variances * (rss / (nobs - edf))[:, None]
        df[:] = nobs - (pinned_prior.precision == 0).sum(axis=1)
    coef[:, 0] -= np.vecdot(coef, means)
    is_solved &= ~(is_constant & (prior.precision == 0)).any(axis=1) & (nobs - edf >= 1)
    absent_mask = np.where(is_absent, np.nan, 1)
    return BatchEstimates(coef * absent_mask, variances**0.5 * absent_mask, df, is_solved)


def _descend(
    family: Family,
    batch: RowBatch,
    prior: BatchPrior,
    coef: Array,
    hessians: tuple[Array, Array] | None,
) -> tuple[Array, Array, Array]:
    """Return the modes, a factor of each inverse Hessian, and which problems converged."""
    is_quadratic = family.traits.is_quadratic
    modes, is_solved = coef.copy(), np.zeros(len(coef), bool)
    indices, (precision, loc) = np.arange(len(coef)), prior
    if hessians:
        factors, is_regular = hessians
    final_factors = factors if is_quadratic else np.zeros((*coef.shape, coef.shape[1]))
    eta = batch.evaluate_rows(Compilable(batch_sums.compute_eta, coef))
    for _ in range(_MAX_STEPS):
        loss, gradient, curvature = batch.summarize_rows(
            Compilable(batch_sums.sum_derivatives, family, eta)
        )
        if not is_quadratic:
            factors, is_regular = _factorize_hessians(curvature, precision, eta.shape[1])
        z = batch_sums.multiply_rows(gradient + precision * (coef - loc), factors)
        is_valid = is_regular & np.isfinite(loss + z.sum(axis=1))
        z[~is_valid] = 0
        step = batch_sums.multiply_rows(
            take_gradient_step(0.0, z.ravel(), 1.0).reshape(z.shape), factors.mT
        )
        eta, change = batch.evaluate_rows(
            Compilable(batch_sums.move_eta, eta, step, is_limited=not is_quadratic)
        )
        is_converged: Array
        if is_quadratic:
            is_converged = np.vecdot(z, z) <= _DECREMENT_TOLERANCE**2 * curvature
        else:
            change = np.asarray(change)
            is_converged, step = change[:, 0] <= _ETA_TOLERANCE, batch_sums.limit_step(step, change)
            final_factors[indices] = factors
        coef = coef + step
        modes[indices], is_solved[indices] = coef, is_valid & is_converged
        if not (is_pending := is_valid & ~is_converged).any():
            break
        if not (is_pending.all() or batch.is_on_device):  # there, each shape would be compiled
            batch = batch.select_problems(is_pending)
            indices, coef, eta, precision, factors, is_regular = (
                select_problems(array, is_pending)
                for array in (indices, coef, eta, precision, factors, is_regular)
            )
    return modes, final_factors, is_solved


def _factorize_hessians(hessians: Array, precision: Array, row_count: int) -> tuple[Array, Array]:
    """Return a factor of each inverse Hessian, and which are accurate. Overwrite ``hessians``."""
    size, diagonals = hessians.shape[-1], hessians.diagonal(0, 1, 2) + precision
    is_finite = np.isfinite(diagonals).all(axis=1) & (diagonals > 1e-200).all(axis=1)
    hessians[~is_finite], diagonals[~is_finite] = 0, 1
    # The jitter keeps one singular matrix from failing the whole factorization.
    np.einsum("bii->bi", hessians)[:] = diagonals * (1 + 4 * (size + row_count) * EPS)
    factors = np.linalg.inv(np.linalg.cholesky(hessians)).mT
    max_vif = (np.vecdot(factors, factors) * diagonals).max(axis=1)
    return factors, is_finite & (max_vif < _MAX_VIF / max(row_count / 1000, 1))
