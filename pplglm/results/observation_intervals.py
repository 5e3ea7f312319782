"""Quantiles of a new observation, whose linear predictor is uncertain."""

from collections.abc import Sequence

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy import special
from scipy.optimize import elementwise

from pplglm.core.types import Array
from pplglm.design.rows import Rows
from pplglm.families.cdf import compute_response_cdf
from pplglm.families.family import get_first_predictor
from pplglm.families.likelihood import Likelihood
from pplglm.families.weights import get_totals, scale_mean

_MIN_NODE_COUNT = 9
_MAX_NODE_COUNT = 81
"""Used if the standard error of a mean exceeds half the sd of its observation."""

_MAX_OTHER_NODE_COUNT = 32


def compute_observation_bounds(
    likelihood: Likelihood,
    rows: Rows,
    eta: Array,
    eta_sds: Sequence[Array],
    df: Array | float | None,
    level: float,
) -> Array:
    """Return the lower and upper quantile of each row, under a mixture over its predictors."""
    family, weights, (eta_sd, *other_sds) = likelihood.family, rows.weights_or_ones, eta_sds
    totals, rows = get_totals(family, rows), rows.drop_predictors()
    is_discrete = family.traits.discrete_bounds is not None
    scaled_eta = scale_mean(family, eta, totals) if family.weight_type == "exposure" else eta
    mean, slope, _ = likelihood.compute_mean_derivatives(scaled_eta, rows)
    slope = get_first_predictor(slope)
    precisions = weights if family.weight_type == "precision" else 1
    observation_sd = np.sqrt(likelihood.compute_variance(scaled_eta, rows) / precisions)
    if family.is_binary:  # the kernels are for one trial
        mean, slope = totals * mean, totals * slope
        observation_sd = np.sqrt(totals) * observation_sd
    mean_sd = abs(slope) * eta_sd
    node_count = _MAX_NODE_COUNT if (mean_sd > observation_sd / 2).any() else _MIN_NODE_COUNT
    nodes, node_weights = _create_quadrature_rule(node_count, df)
    node_etas = eta[:, None] + family.signature.expand_eta(eta_sd[:, None] * nodes)
    # The predictors' errors count as independent. Their grid has a bounded size.
    other_node_count = min(
        int(_MAX_OTHER_NODE_COUNT ** (1 / max(len(other_sds), 1))), _MIN_NODE_COUNT
    )
    for k, sd in enumerate(other_sds, 1):
        nodes, factors = _create_quadrature_rule(other_node_count, None)
        shifts = np.multiply.outer(np.outer(sd, nodes), np.eye(eta.shape[1])[k])
        node_etas = (node_etas[:, :, None] + shifts[:, None]).reshape(
            len(eta), len(node_weights) * len(nodes), eta.shape[1]
        )
        node_weights = np.outer(node_weights, factors).ravel()

    def compute_cdf_excess(y: Array, indices: Array, probability: Array) -> Array:
        """Return the mixture's CDF at ``y``, minus ``probability``, for the rows ``indices``."""
        return (
            compute_response_cdf(likelihood, rows[indices], node_etas[indices], y) @ node_weights
            - probability
        )

    bounds = np.full((len(eta), 2), np.nan)
    indices = np.flatnonzero(np.isfinite(mean + weights))
    if not len(indices):
        return bounds
    total_sd = np.nan_to_num(np.hypot(observation_sd, mean_sd), nan=1, posinf=1)
    half_width = total_sd[indices] + is_discrete
    initial_bracket = mean[indices] - half_width, mean[indices] + half_width
    tolerances = {"xatol": 0.25} if is_discrete else {"xatol": 1e-300, "xrtol": 1e-10}
    for side, probability in enumerate([(1 - level) / 2, (1 + level) / 2]):
        args = indices, probability
        bracket = elementwise.bracket_root(compute_cdf_excess, *initial_bracket, args=args).bracket
        roots = elementwise.find_root(compute_cdf_excess, bracket, args=args, tolerances=tolerances)
        bounds[indices, side] = roots.x.round() + 0.0 if is_discrete else roots.x  # never -0.0
    return (bounds.clip(0) if family.traits.is_nonnegative else bounds) / totals[:, None]


def _create_quadrature_rule(node_count: int, df: Array | float | None) -> tuple[Array, Array]:
    """Return Gauss-Hermite nodes, mapped to t quantiles if there is a ``df``, and their weights."""
    nodes, weights = hermegauss(node_count)
    is_central = abs(nodes) < 5
    nodes, weights = nodes[is_central], weights[is_central]
    if df is not None:
        nodes = special.stdtrit(np.reshape(df, (-1, 1)), special.ndtr(nodes))
    return nodes, weights / weights.sum()
