"""Adaptive Gauss-Hermite quadrature over a chain of nested factors, with its exact gradient.

The levels form a tree, whose leaves are the levels of the finest factor. A leaf's path holds its
spherical effects and then those of its ancestors. The nodes along a path are ``mode + U @ t``,
where ``U`` is upper triangular and ``U @ U.T`` is the inverse Hessian. A level's effects thus
depend only on its ``t`` and its ancestors', and the sums over nodes nest as the factors do.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import scipy.sparse
from numpy.polynomial.hermite_e import hermegauss

from pplglm.core.types import Array, Operand
from pplglm.design.groups import GroupMembership
from pplglm.design.rows import Rows
from pplglm.design.threads import map_reduce
from pplglm.families.likelihood import Likelihood

_CHUNK_ROWS, _CHUNK_NODES = 16_384, 2**18
"""Approximate limits on a chunk's rows, and on its rows times nodes."""


class Integral(NamedTuple):
    """The negative log marginal likelihood, and its derivatives."""

    loss: float
    eta_gradient: Array
    column_gradient: Array
    """The gradient with respect to each row of the spherical effects' design matrix."""
    auxiliary_gradient: Array


class Chain:
    """A sequence of grouping factors, each nested in the next."""

    def __init__(self, membership: GroupMembership, factors: Sequence[int]) -> None:
        self.factors, self.codes = factors, [membership.codes[k] for k in factors]
        self.term_counts = [membership.columns[k].shape[1] for k in factors]
        self.dimension = sum(self.term_counts)
        self.row_order = np.lexsort(self.codes)
        self.group_starts = _find_run_starts(self.codes[-1][self.row_order])
        self.max_group_size = int(np.diff(self.group_starts, append=len(self.row_order)).max())

    def integrate_effects(
        self,
        likelihood: Likelihood,
        rows: Rows,
        eta: Array,
        columns: Array,
        modes: Array,
        predictors: Array,
        point_count: int,
    ) -> Integral:
        """Integrate around ``modes``, at which the linear predictor is ``eta``.

        ``columns`` and ``modes`` have a row for each data row, and a column for each path entry.
        ``predictors`` has the index of each entry's linear predictor. ``eta`` is flat.
        """
        chunk_size = min(max(_CHUNK_NODES // point_count**self.dimension, 1), _CHUNK_ROWS)
        first_groups = np.unique(self.group_starts // chunk_size, return_index=True)[1]
        chunk_indices = np.split(self.row_order, self.group_starts[first_groups[1:]])
        eta, rows = eta.reshape(len(rows), -1), rows.drop_predictors()
        eta_gradient, column_gradient = np.empty(eta.shape), np.empty(columns.shape)

        def integrate_chunk(indices: Array) -> tuple[float, Array]:
            tree = _LevelTree([codes[indices] for codes in self.codes], self.term_counts)
            leaf_modes = modes[indices[tree.leaf_starts]]
            integral = _integrate_tree(
                likelihood,
                rows[indices],
                eta[indices],
                columns[indices],
                leaf_modes,
                predictors,
                tree,
                point_count,
            )
            eta_gradient[indices] = integral.eta_gradient
            column_gradient[indices] = integral.column_gradient
            return integral.loss, integral.auxiliary_gradient

        loss, auxiliary_gradient = map_reduce(integrate_chunk, chunk_indices)
        return Integral(loss, eta_gradient.ravel(), column_gradient, auxiliary_gradient)


def find_chains(membership: GroupMembership) -> list[Chain]:
    """Partition the factors into chains. There are several only if factors are crossed."""
    level_counts = [int(codes.max()) + 1 for codes in membership.codes]

    def is_nested(fine: int, coarse: int) -> bool:
        parents = np.empty(level_counts[fine], np.intp)
        parents[membership.codes[fine]] = membership.codes[coarse]
        return np.array_equal(parents[membership.codes[fine]], membership.codes[coarse])

    chains: list[list[int]] = []
    for factor in sorted(range(len(level_counts)), key=lambda k: -level_counts[k]):
        if chain := next((chain for chain in chains if is_nested(chain[-1], factor)), None):
            chain.append(factor)
        else:
            chains.append([factor])
    return [Chain(membership, chain) for chain in chains]


class _LevelTree:
    """The mapping from sorted rows to leaves, and from leaves to the levels of each factor."""

    def __init__(self, codes: list[Array], term_counts: list[int]) -> None:
        self.term_counts, self.row_leaves = term_counts, _label_runs(codes[0])
        self.leaf_starts = _find_run_starts(self.row_leaves)
        factor_levels = [_label_runs(factor_codes[self.leaf_starts]) for factor_codes in codes]
        self.parents = [coarse[_find_run_starts(fine)] for fine, coarse in pairwise(factor_levels)]
        self.leaf_levels = [
            levels for levels, count in zip(factor_levels, term_counts) for _ in range(count)
        ]
        """Each leaf's level, for each dimension of a path."""
        self.prior_fractions = np.transpose(
            [1 / np.bincount(levels)[levels] for levels in self.leaf_levels]
        )
        """The prior loss of an effect is divided equally among the leaves below its level."""
        self._leaf_summing_matrix = _create_summing_matrix(self.row_leaves)

    def sum_by_leaf(self, row_values: Array) -> Array:
        sums = self._leaf_summing_matrix @ row_values.reshape(len(row_values), -1)
        return sums.reshape(-1, *row_values.shape[1:])

    def sum_by_level(self, leaf_values: Array, dimension: int) -> Array:
        """Return, for each leaf, the sum over the leaves with the same level in ``dimension``."""
        if dimension < self.term_counts[0]:
            return leaf_values
        levels = self.leaf_levels[dimension]
        return (_create_summing_matrix(levels) @ leaf_values)[levels]

    def sum_by_path_levels(self, leaf_values: Array) -> Array:
        """Apply ``sum_by_level`` to each dimension, which axis 1 of ``leaf_values`` indexes."""
        sums = [self.sum_by_level(leaf_values[:, d], d) for d in range(leaf_values.shape[1])]
        return np.stack(sums, axis=1)


def _label_runs(codes: Array) -> Array:
    return np.cumsum(np.diff(codes, prepend=codes[0]) != 0)


def _find_run_starts(codes: Array) -> Array:
    return np.flatnonzero(np.diff(codes, prepend=-1))


def _create_summing_matrix(codes: Array) -> Operand:
    run_bounds = np.flatnonzero(np.diff(codes, prepend=-1, append=-1))
    return scipy.sparse.csr_array((np.ones(len(codes)), np.arange(len(codes)), run_bounds))


@cache
def _create_rule(point_count: int, dimension: int) -> tuple[Array, Array]:
    """Return the nodes, and the logs of their weights divided by the standard normal kernel."""
    nodes, weights = hermegauss(point_count)
    indices = np.array(list(product(range(point_count), repeat=dimension)))
    return nodes[indices], (np.log(weights / weights.sum()) + nodes**2 / 2)[indices].sum(axis=1)


def _integrate_tree(
    likelihood: Likelihood,
    rows: Rows,
    eta: Array,
    columns: Array,
    modes: Array,
    predictors: Array,
    tree: _LevelTree,
    point_count: int,
) -> Integral:
    """Integrate one chunk.

    Subscripts: r row, l leaf, n node, a and b path, k and m predictor, x auxiliary.
    """
    derivatives, dimension = (
        likelihood.compute_flat_derivatives(rows, eta.ravel()),
        columns.shape[1],
    )
    weights = derivatives.working_weights.reshape(*eta.shape, -1)
    fractions, leaves = tree.prior_fractions, tree.row_leaves
    selector = np.eye(eta.shape[1])[predictors]  # (a, k)
    row_hessians = (
        weights[:, predictors[:, None], predictors] * columns[:, :, None] * columns[:, None]
    )
    leaf_hessians = tree.sum_by_leaf(row_hessians) + fractions[..., None] * np.eye(dimension)
    U = _compute_inverse_factors(leaf_hessians, tree)
    row_U, nodes = U[leaves], _create_rule(point_count, dimension)[0]
    loadings = np.einsum("rak,rab->rkb", columns[..., None] * selector, row_U)

    losses, scores, auxiliary_scores = _evaluate_nodes(likelihood, rows, eta, loadings, nodes)
    effects = modes[..., None] + (U.reshape(-1, dimension) @ nodes.T).reshape(*modes.shape, -1)
    losses = tree.sum_by_leaf(losses) + np.einsum("la,lan,lan->ln", fractions / 2, effects, effects)
    log_integral, posterior = _sum_over_nodes(-losses, tree, point_count)
    loss = -log_integral - (fractions * np.log(U.diagonal(axis1=1, axis2=2))).sum()

    # With the nodes fixed, the derivatives are posterior expectations of the scores.
    row_posterior = posterior[leaves]
    auxiliary_gradient = np.einsum("rn,rnx->x", row_posterior, auxiliary_scores)
    scores = (scores.mT * row_posterior[:, None]).reshape(-1, len(nodes))
    mean_scores, score_moments = scores.sum(axis=1), (scores @ nodes).reshape(loadings.shape)
    prior_scores = np.multiply(effects, posterior[:, None], out=effects)
    prior_scores *= fractions[..., None]

    # The nodes depend on U, and so on the working weights and the columns.
    U_gradient = tree.sum_by_leaf(np.einsum("rka,rkb->rab", loadings, score_moments))
    U_gradient += U.mT @ (prior_scores.reshape(-1, len(nodes)) @ nodes).reshape(U.shape)
    U_gradient = np.triu(tree.sum_by_path_levels(U_gradient) - np.eye(dimension))
    symmetric_gradient = U_gradient + np.triu(U_gradient, 1).mT
    U_scores = np.einsum("rab,rkb->rka", symmetric_gradient[leaves], loadings)
    weight_gradient = -np.einsum("rka,rma->rkm", U_scores, loadings) / 2
    weight_gradient = weight_gradient.reshape(derivatives.working_weights.shape)
    eta_gradient, auxiliary_part = likelihood.differentiate_weight_sum(rows, eta, weight_gradient)
    eta_gradient = (eta_gradient + mean_scores).reshape(eta.shape)
    auxiliary_gradient += auxiliary_part

    # They also depend on the mode, whose derivatives follow from the implicit function theorem.
    mode_gradient = tree.sum_by_leaf(columns * eta_gradient[:, predictors]) + prior_scores.sum(
        axis=2
    )
    whitened = tree.sum_by_path_levels(np.einsum("lab,la->lb", U, mode_gradient))
    adjoint = np.einsum("lab,lb->la", U, whitened)[leaves]
    eta_adjoint = -np.dot(columns * adjoint, selector)
    eta_gradient += np.einsum("rkm,rm->rk", weights, eta_adjoint)
    auxiliary_gradient += eta_adjoint.ravel() @ derivatives.cross_hessian
    column_gradient = eta_gradient[:, predictors] * modes[leaves]
    column_gradient -= derivatives.gradient.reshape(eta.shape)[:, predictors] * adjoint
    score_moments -= np.einsum("rkm,rma->rka", weights, U_scores)
    column_gradient += np.einsum("rab,rab->ra", row_U, score_moments[:, predictors])
    return Integral(loss, eta_gradient, column_gradient, auxiliary_gradient)


def _evaluate_nodes(
    likelihood: Likelihood, rows: Rows, eta: Array, loadings: Array, nodes: Array
) -> list[Array]:
    """Return each row's loss at each node, and its gradients in eta and auxiliary parameters."""
    multipliers, inputs = likelihood.family.split_weights(rows)
    shape, chunk_size = (len(eta), len(nodes)), max(_CHUNK_NODES // len(nodes), 1)
    results = [np.empty(shape + size) for size in ((), eta.shape[1:], likelihood.auxiliary.shape)]
    for start in range(0, len(eta), chunk_size):
        span = slice(start, start + chunk_size)
        changes = loadings[span].reshape(-1, nodes.shape[1]) @ nodes.T
        node_etas = (eta[span, :, None] + changes.reshape(*eta[span].shape, -1)).mT
        derivatives = likelihood.compute_derivatives(
            node_etas.reshape(-1, *likelihood.family.signature.eta_shape),
            rows.y[span].repeat(len(nodes)),
            inputs if inputs is None else inputs[span].repeat(len(nodes), axis=0),
        )
        outputs = derivatives.loss, derivatives.gradient, derivatives.auxiliary_gradient
        for result, output in zip(results, outputs):
            result[span] = output.reshape(result[span].shape)
    if multipliers is not None:
        for result in results:
            np.multiply(result.T, multipliers, out=result.T)
    for gradients in results[1:]:
        if not np.isfinite(gradients.sum()):  # a node with zero posterior weight may overflow
            np.nan_to_num(gradients, copy=False, posinf=0, neginf=0)
    return results


def _compute_inverse_factors(leaf_hessians: Array, tree: _LevelTree) -> Array:
    """Return each leaf's ``U``: eliminate the finest dimension first, then back-substitute."""
    dimension, cholesky_rows = leaf_hessians.shape[1], []
    for d in range(dimension):
        row = tree.sum_by_level(leaf_hessians[:, d] * (np.arange(dimension) >= d), d)
        row = row / np.sqrt(row[:, d, None])
        cholesky_rows.append(row)
        update = tree.prior_fractions[:, d, None, None] * row[:, :, None] * row[:, None]
        leaf_hessians = leaf_hessians - update
    inverse = np.zeros(leaf_hessians.shape)
    for d in reversed(range(dimension)):
        inverse[:, d] = np.eye(dimension)[d] - np.einsum("la,lab->lb", cholesky_rows[d], inverse)
        inverse[:, d] /= cholesky_rows[d][:, d, None]
    return inverse


def _sum_over_nodes(
    log_densities: Array, tree: _LevelTree, point_count: int
) -> tuple[float, Array]:
    """Return the log of the integral, and each leaf's posterior over the nodes of its path."""
    log_terms, conditionals = np.where(np.isnan(log_densities), -np.inf, log_densities), []
    for term_count, parents in zip(tree.term_counts, [*tree.parents, None]):
        log_weights = _create_rule(point_count, term_count)[1]
        log_terms = log_terms.reshape(len(log_terms), len(log_weights), -1) + log_weights[:, None]
        maxima = log_terms.max(axis=1, keepdims=True).clip(-1e300)
        densities = np.exp(log_terms - maxima)
        totals = densities.sum(axis=1, keepdims=True)
        conditionals.append(densities / totals.clip(1e-300))
        log_terms = (np.log(totals) + maxima)[:, 0]
        if parents is not None:
            log_terms = _create_summing_matrix(parents) @ log_terms
    posterior = conditionals.pop()
    for conditional, parents in zip(conditionals[::-1], tree.parents[::-1]):
        posterior = conditional * posterior.reshape(len(posterior), 1, -1)[parents]
    return float(log_terms.sum()), posterior.reshape(len(posterior), -1)
