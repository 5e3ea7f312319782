"""What each ``weight_type`` implies: the number of observations, constants, and distributions."""

import math
from collections.abc import Callable

import jax
import numpy as np
import numpyro.distributions as dist
import scipy.special

from pplglm.core.devices import Compilable, get_namespace
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.design import Design
from pplglm.design.rows import Rows
from pplglm.families.bernoulli import TrialProportions
from pplglm.families.family import Family
from pplglm.families.poisson import ExposureRates


def count_observations(family: Family, design: Design) -> float:
    """Weights count as observations, unless they are precisions."""
    return design.nobs if family.weight_type == "precision" else design.weight_sum


def get_penalty_count(family: Family, design: Design) -> float:
    """Return the N of the mean loss that lam penalises."""
    is_profiled = family.dispersion_model == "profiled"
    return design.weight_sum if is_profiled else count_observations(family, design)


def compute_mean_shift(family: Family, design: Design) -> float:
    """Return the shift that a row of the mean weight adds to the log of the auxiliary parameter."""
    return family.precision_power * math.log(design.weight_sum / design.nobs)


def get_totals(family: Family, rows: Rows) -> Array:
    """Return each row's trials or exposure, by which y is multiplied to give a count; else 1."""
    has_totals = family.weight_type in ("trials", "exposure")
    return rows.weights_or_ones if has_totals else np.ones(len(rows))


def scale_mean[Eta: (Array, jax.Array)](family: Family, eta: Eta, factors: Array) -> Eta:
    """Return the eta at which a count's mean is multiplied by ``factors``, its exposures."""
    if family.link == "log":
        return eta + np.log(factors)
    return eta * factors if family.link == "identity" else eta / factors


def compute_log_constants(family: Family, rows: Rows) -> Array:
    """Return what turns each row's weighted log-likelihood into that of its count of events."""
    weights, xp = rows.weights, get_namespace(rows.y)
    if weights is None or family.weight_type not in ("trials", "exposure"):
        return xp.zeros(len(rows))
    events = weights * rows.y
    gammaln = (scipy if xp is np else jax.scipy).special.gammaln
    if family.weight_type == "exposure":
        return events * xp.log(weights) + weights * gammaln(rows.y + 1) - gammaln(events + 1)
    return gammaln(weights + 1) - gammaln(events + 1) - gammaln(weights - events + 1)


def sum_log_constants(family: Family, design: Design) -> float:
    """A profiled log-likelihood comes from sums of squares, so it omits the precisions' logs."""
    is_from_squares = family.dispersion_model == "profiled" and not design.encoder.groupings
    if "weights" not in design.metadata.keywords:
        return 0.0
    return float(design.reduce(Compilable(_sum_constants, family, is_from_squares=is_from_squares)))


def _sum_constants(family: Family, block: RowBlock, *, is_from_squares: bool) -> float:
    rows = block.rows
    if is_from_squares:
        constants = block.xp.log(rows.weights_or_ones) / 2
    else:
        constants = compute_log_constants(family, rows)
    return constants.sum() if rows.counts is None else rows.counts @ constants


def create_weighted_distribution(
    family: Family,
    rows: Rows,
    eta: jax.Array,
    create_distribution: Callable[[jax.Array], dist.Distribution],
) -> tuple[dist.Distribution, Array | None]:
    """Return the distribution of ``rows.y``, and each row's multiplier of its log density.

    ``create_distribution(eta)`` runs the family, with any precision weights.
    """
    if rows.weights is None or family.weight_type in ("likelihood", "precision"):
        return create_distribution(eta), family.split_weights(rows)[0]
    weights = rows.weights.copy()
    if family.weight_type == "exposure":
        counts = create_distribution(scale_mean(family, eta, weights))
        return ExposureRates(counts, weights), rows.counts
    return TrialProportions(create_distribution(eta), weights), rows.effective_weights
