"""The mean response over the distribution of the random effects."""

import math
from typing import NamedTuple

import numpy as np

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.design.rows import Rows
from pplglm.families.likelihood import Likelihood
from pplglm.solvers.group_effects import GroupEffects

GROUP_MODES = "average", "zero", "fitted"

_MIN_SD = 1e-5
"""A floor on the sd of a row's total effect, by which the variance derivative is divided."""

_MAX_SD = 200.0
"""The largest sd that the step size adapts to, which bounds the number of nodes."""

_MAX_PRODUCT_NODE_COUNT = 50_000

_MAX_BATCH_SIZE = 2**18
"""The number of rows times the number of nodes in one evaluation."""


class PopulationMeans(NamedTuple):
    """Each row's population mean, and its derivatives."""

    mean: Array
    eta_derivative: Array
    auxiliary_gradient: Array
    covariance_gradient: Array
    """With respect to the entries of each grouping's covariance matrix."""


def integrate_means(
    likelihood: Likelihood, groups: GroupEffects, rows: Rows, eta: Array
) -> PopulationMeans:
    """Integrate each row's mean over the sum of each predictor's effects: one normal variable."""
    assert rows.membership
    membership, indices = rows.membership, sorted({g.predictor for g in groups.groupings})
    parts = groups.split_by_predictor(membership)
    sds = np.sqrt([groups.compute_variances(parts[k]) for k in indices]).T.clip(_MIN_SD)
    nodes, weights = _create_product_rule(sds.max(axis=0, initial=0).clip(max=_MAX_SD))
    batch_count = len(eta) * len(nodes) // _MAX_BATCH_SIZE + 1
    batches, rows, selector = [], rows.drop_predictors(), np.eye(groups.predictor_count)[indices]
    for batch in np.array_split(np.arange(len(eta)), batch_count):
        changes = np.dot(sds[batch, None] * nodes, selector)
        node_etas = eta[batch, None] + changes.reshape(len(batch), len(nodes), *eta.shape[1:])
        mean, slope, auxiliary_gradient = likelihood.compute_mean_derivatives(
            node_etas, rows[batch]
        )
        moments = weights @ (slope.reshape(changes.shape)[..., indices] * nodes)
        slope = np.tensordot(weights, slope, (0, 1))
        batches.append(
            (mean @ weights, slope, weights @ auxiliary_gradient, moments / (2 * sds[batch]))
        )
    mean, slope, auxiliary_gradient, variance_derivatives = map(np.concatenate, zip(*batches))
    covariance_gradient = [
        variance_derivatives[:, indices.index(grouping.predictor), None]
        * (z[:, :, None] * z[:, None]).reshape(-1, z.shape[1] ** 2)
        for z, grouping in zip(membership.columns, groups.groupings)
    ]
    return PopulationMeans(mean, slope, auxiliary_gradient, np.hstack(covariance_gradient))


def _create_product_rule(max_sds: Array) -> tuple[Array, Array]:
    """Return a row of nodes for each weight, for independent standard normal variables."""
    nodes, weights = zip(*map(_create_trapezoid_rule, max_sds))
    if len(nodes) > 1 and (node_count := math.prod(map(len, nodes))) > _MAX_PRODUCT_NODE_COUNT:
        raise DataError(
            f'groups="average" over the random effects of {len(nodes)} predictors needs '
            f"{node_count:,} points a row; the limit is {_MAX_PRODUCT_NODE_COUNT:,}. "
            'Pass groups="zero" or "fitted".'
        )
    points, factors = (np.reshape(np.meshgrid(*x), (len(x), -1)) for x in (nodes, weights))
    return points.T, factors.prod(axis=0)


def _create_trapezoid_rule(max_sd: float) -> tuple[Array, Array]:
    """Return nodes and weights for a standard normal variable.

    The step resolves the inverse link, and the range covers the integrand of a lognormal mean.
    """
    step = 0.7 / math.hypot(1, max_sd)
    positive_node_count = math.ceil((7 + min(max_sd, 20)) / step)
    nodes = step * np.arange(-positive_node_count, positive_node_count + 1)
    return nodes, np.exp(-(nodes**2) / 2) * step / math.sqrt(2 * math.pi)


def get_variance_errors(groups: GroupEffects) -> Array:
    if groups.uncertainty.variance_errors is None:
        raise DataError(
            'Intervals with groups="average" require the standard errors of group_sd, which a '
            'file in format 1 does not store. Fit the model again, or pass groups="zero".'
        )
    return groups.uncertainty.variance_errors
