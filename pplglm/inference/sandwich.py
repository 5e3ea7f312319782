"""Robust and clustered sandwich covariances, summed in the basis that whitens the Hessian."""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple, Self

import jax
import numpy as np
import pandas as pd
import scipy.sparse

from pplglm.core.devices import Compilable, bind_arguments
from pplglm.core.errors import DataError
from pplglm.core.types import Array, Operand
from pplglm.design.blocks import CACHE_SIZE, RowBlock
from pplglm.design.level_matrix import LevelMatrix
from pplglm.design.predictors import apply_row_matrices
from pplglm.design.rows import Rows
from pplglm.design.threads import add_summaries
from pplglm.families.family import RowDerivatives
from pplglm.families.likelihood import Likelihood
from pplglm.inference.covariance import (
    Covariance,
    ExactFitCovariance,
    LevelCovariance,
    compute_model_covariance,
)
from pplglm.linalg.factorization import Factorization
from pplglm.solvers.estimate import Estimate
from pplglm.solvers.fixed_effects import Absorption

type _LabelFunction = Callable[[Rows], Array | None]

_MIN_CHUNK_ROW_COUNT = 8192
"""The minimum number of rows whose scores are whitened together."""

_MIN_VARIANCE_RATIO = 1e-11
"""A robust variance below this fraction of the model-based variance is rounding error."""


class _Clusters(NamedTuple):
    cluster_count: int
    get_labels: _LabelFunction


class _Meat(NamedTuple):
    """Sums of products of the scores, in the whitened basis."""

    gram: Array
    level_cross_products: Array
    """``level_influences.T`` times the whitened scores; zero if no factor is eliminated."""
    level_influences: Operand | None
    """The scores times the bread's diagonal, or any matrix that has the same Gram matrix."""


class _Bread(NamedTuple):
    """The inverse Hessian: a dense factor, plus ``diagonal`` for any eliminated levels."""

    coef_factor: Array
    auxiliary_factor: Array
    diagonal: Array | float

    @classmethod
    def from_estimate(cls, estimate: Estimate) -> Self:
        (factor, diagonal), layout = estimate.split_covariance_factor, estimate.layout
        return cls(factor[layout.all_coef], factor[layout.auxiliary], diagonal)

    def compute_meat(self, scores: Operand, auxiliary_scores: Array) -> _Meat:
        """Whiten the scores in chunks, since that makes sparse ones dense."""
        influences = (
            scores @ scipy.sparse.diags_array(self.diagonal) if np.ndim(self.diagonal) else None
        )

        is_traced = isinstance(scores, jax.Array)

        def sum_chunk(chunk: slice) -> tuple[Array, Array]:
            whitened = scores[chunk] @ self.coef_factor
            if is_traced or self.auxiliary_factor.any():
                whitened = whitened + auxiliary_scores[chunk] @ self.auxiliary_factor
            cross_products = np.zeros(()) if influences is None else influences[chunk].T @ whitened
            return whitened.T @ whitened, cross_products

        size = len(scores) if is_traced else max(len(self.coef_factor), _MIN_CHUNK_ROW_COUNT)
        chunks = (slice(k, k + size) for k in range(0, scores.shape[0], size))
        gram, cross_products = reduce(add_summaries, map(sum_chunk, chunks))
        return _Meat(gram, cross_products, influences)


def compute_robust_covariance(estimate: Estimate, kind: str, label_suffix: str = "") -> Covariance:
    leverage_power = {"HC2": 1, "HC3": 2}.get(kind, 0)
    factorization = estimate.coef_factorization
    correction = (estimate.design.nobs / _get_positive_residual_df(estimate)) ** (kind == "HC1")
    compute_scales = Compilable(
        _scale_scores, factorization, correction, leverage_power=leverage_power
    )
    return replace(sum_row_scores(estimate, compute_scales), label=f"robust ({kind}){label_suffix}")


def _scale_scores(
    factorization: Factorization,
    correction: float,
    block: RowBlock,
    derivatives: RowDerivatives,
    *,
    leverage_power: int,
) -> Array:
    # A row with a frequency weight is that many observations, each with part of its score.
    counts, xp = block.rows.counts, block.xp
    weights = xp.ones(len(block.y)) if counts is None else 1 / xp.where(counts > 0, counts, np.inf)
    if leverage_power:
        row_variances = block.compute_row_variances(factorization)
        complements = 1 - weights * derivatives.working_weights * row_variances  # 1 - leverage
        weights = weights / xp.where(complements > 1e-10, complements, np.nan) ** leverage_power
    return xp.sqrt(correction * weights)


def sum_row_scores(
    estimate: Estimate, compute_scales: Callable[[RowBlock, RowDerivatives], Array]
) -> Covariance:
    """Return the sandwich covariance of the rows' scores, each multiplied by its scale."""
    design, bread = estimate.design, _Bread.from_estimate(estimate)
    arguments = estimate.likelihood, estimate.coef, bread, estimate.absorption, compute_scales
    sum_block = bind_arguments(_sum_scores, *arguments)
    is_dense = design.largest_factor_indices is None
    gram, cross_products, level_squares = design.reduce(sum_block, dense=is_dense)
    if np.isnan(gram).any():
        raise DataError(
            'cov="HC2" and cov="HC3" are undefined if a row has leverage 1, as the only row of a '
            'level does. Use cov="HC1", or remove that row and any column that only it uses.'
        )
    # Each row has one level, so the Gram matrix of the level influences is diagonal.
    influences = None
    if np.ndim(level_squares):
        influences = scipy.sparse.diags_array(np.sqrt(level_squares))
    return _create_sandwich(estimate, _Meat(gram, cross_products, influences))


def _sum_scores(
    likelihood: Likelihood,
    coef: Array,
    bread: _Bread,
    absorption: Absorption | None,
    compute_scales: Callable[[RowBlock, RowDerivatives], Array],
    block: RowBlock,
) -> tuple[Array, Array, Array]:
    derivatives = likelihood.compute_block_derivatives(block, coef)
    scales = compute_scales(block, derivatives)
    scores = block.compute_row_gradients((derivatives.gradient.T * scales).T)
    auxiliary_scores = _compute_auxiliary_scores(absorption, block, derivatives) * scales[:, None]
    gram, cross_products, influences = bread.compute_meat(scores, auxiliary_scores)
    return gram, cross_products, _sum_column_squares(influences)


def compute_clustered_covariance(estimate: Estimate, kind: str | None) -> Covariance:
    """Return the one-way covariance, or the sum of two less that of their intersection."""
    has_second = "second cluster" in estimate.design.metadata.keywords
    residual_df, min_count = _get_positive_residual_df(estimate), None
    if estimate.absorption:  # these are fixest's conventions
        rows = estimate.design.get_rows_in_memory()
        all_labels = [pd.factorize(x) for x in (rows.cluster, rows.second_cluster) if x is not None]
        residual_df += _count_nested_effects(
            estimate.absorption.matrix, [codes for codes, _ in all_labels]
        )
        min_count = min(len(labels) for _, labels in all_labels)
    df_correction = 1 if kind == "HC0" else (estimate.design.nobs - 1) / residual_df

    def compute_correction(cluster_count: int) -> float:
        if (count := min_count or cluster_count) < 2:
            raise DataError(
                "cluster has only one label. Clustered standard errors need at least two."
            )
        return count / (count - 1) * df_correction

    def sum_scores(get_labels: _LabelFunction) -> Covariance:
        return sum_cluster_scores(estimate, get_labels, lambda _: 1.0, compute_correction)

    first = sum_scores(lambda rows: rows.cluster)
    assert first.df
    label = f"clustered{' (HC0)' * (kind == 'HC0')}, {first.df + 1:,.0f}"
    if not has_second:
        return replace(first, label=f"{label} clusters")
    second = sum_scores(lambda rows: rows.second_cluster)
    intersection = sum_scores(lambda rows: hash_label_pairs(rows.cluster, rows.second_cluster))
    assert second.df
    return replace(
        first,
        label=f"{label} by {second.df + 1:,.0f} clusters",
        df=min(first.df, second.df),
        signed_terms=((1, second), (-1, intersection)),
    )


def _count_nested_effects(matrix: LevelMatrix, cluster_codes: list[Array]) -> int:
    """Count those of the factors whose levels each lie in one cluster, less an intercept."""

    def is_nested(k: int, clusters: Array) -> bool:
        level_clusters = np.zeros(matrix.level_counts[k], clusters.dtype)
        level_clusters[matrix.codes[k]] = clusters
        return np.array_equal(level_clusters.take(matrix.codes[k]), clusters)

    nested = [k for k in range(len(matrix.codes)) if any(is_nested(k, c) for c in cluster_codes)]
    return matrix.select_factors(nested).rank - 1 if nested else 0


def add_smoothing_bias(covariance: Covariance, estimate: Estimate) -> Covariance:
    """Add the expected square of the shrinkage's bias, which the model's covariance includes."""
    assert estimate.prior.smoothing
    indices = np.concatenate([smooth.indices for smooth in estimate.design.smooths])
    precision = estimate.prior.gaussian.precision[indices] * estimate.prior.smoothing.dispersion
    scores = np.zeros((len(indices), estimate.layout.size))
    scores[np.arange(len(indices)), indices] = np.sqrt(precision) * (estimate.residual_sd or 1)
    coef, auxiliary = estimate.layout.split_point(estimate.preconditioner.solve_system(scores))
    return covariance.add_factors(coef.T, auxiliary.T)


def hash_label_pairs(first_labels: Array | None, second_labels: Array | None) -> Array:
    """Return an integer for each pair of labels that, unlike a code, is equal across blocks."""

    def hash_labels(labels: Array | None) -> Array:
        codes, unique_labels = pd.factorize(labels)
        return pd.util.hash_array(np.asarray(unique_labels))[codes]

    return pd.util.hash_array(hash_labels(first_labels)) ^ hash_labels(second_labels)


def sum_cluster_scores(
    estimate: Estimate,
    get_labels: _LabelFunction,
    compute_scales: Callable[[Rows], Array | float],
    compute_correction: Callable[[int], float] = lambda _: 1.0,
    keeps_zero_variances: bool = False,
) -> Covariance:
    """Return the sandwich covariance of the clusters' sums of scaled scores.

    It is multiplied by ``compute_correction(cluster_count)``. Zero variances become NaN unless
    ``keeps_zero_variances`` is set, as a term of a larger sum requires.
    """
    design, likelihood, coef = estimate.design, estimate.likelihood, estimate.coef
    compute_auxiliary_scores = partial(_compute_auxiliary_scores, estimate.absorption)

    def sum_block(block: RowBlock) -> list[tuple[Array, Operand, Array]]:
        derivatives = likelihood.compute_block_derivatives(block, coef)
        labels, indicators = _create_indicator_matrix(get_labels(block.rows))
        scales = compute_scales(block.rows)
        scores = block.compute_row_gradients((derivatives.gradient.T * scales).T)
        auxiliary_scores = indicators @ (compute_auxiliary_scores(block, derivatives).T * scales).T
        indicators = indicators.tocsr() if scipy.sparse.issparse(scores) else indicators
        return [(labels, indicators @ scores, auxiliary_scores)]

    # A few columns take larger blocks, in which each cluster has more rows.
    is_dense = design.largest_factor_indices is None and design.coef_count > 8
    labels, scores, auxiliary_scores = zip(*design.reduce(sum_block, dense=is_dense))
    indicators = _create_indicator_matrix(np.concatenate(labels))[1]
    cluster_count = indicators.shape[0]
    indicators = indicators.tocsr() * math.sqrt(compute_correction(cluster_count))
    stack_rows = scipy.sparse.vstack if scipy.sparse.issparse(scores[0]) else np.vstack
    meat = _Bread.from_estimate(estimate).compute_meat(
        indicators @ stack_rows(scores), indicators @ np.vstack(auxiliary_scores)
    )
    if keeps_zero_variances:
        return replace(_create_sandwich(estimate, meat), exact_fit=None)
    return _create_sandwich(estimate, meat, _Clusters(cluster_count, get_labels))


def _compute_auxiliary_scores(
    absorption: Absorption | None, block: RowBlock, derivatives: RowDerivatives
) -> Array:
    """Project any fixed effects out of them, as they are out of the columns."""
    if not (absorption and block.rows.membership and absorption.auxiliary_information.size):
        return derivatives.auxiliary_gradient
    matrix = replace(absorption.matrix, codes=block.rows.membership.codes)
    shifts = np.array([*map(matrix.multiply_vector, absorption.auxiliary_sensitivities)])
    return derivatives.auxiliary_gradient - (shifts * derivatives.gradient).T


def _create_sandwich(
    estimate: Estimate, meat: _Meat, clusters: _Clusters | None = None
) -> Covariance:
    layout = estimate.layout
    eigenvalues, eigenvectors = np.linalg.eigh(meat.gram)
    sigma = estimate.residual_sd or 1
    is_null = eigenvalues <= _MIN_VARIANCE_RATIO * eigenvalues.max(initial=sigma**2)
    null_directions = eigenvectors[:, is_null]
    if null_directions.size and clusters and (~is_null).sum() >= clusters.cluster_count - 1:
        # The number of clusters limits the rank, so a null direction need not be an exact fit.
        null_directions = _find_single_cluster_directions(estimate, clusters)
    factor = estimate.split_covariance_factor[0] @ (eigenvectors * np.sqrt(eigenvalues.clip(0)))
    level_covariance = None
    if meat.level_influences is not None:
        # Complete the square: move the cross term of levels and whitened scores into the factor.
        inverse_sds = np.where(is_null, 0, eigenvalues.clip(1e-300) ** -0.5)
        cross_factor = meat.level_cross_products @ (eigenvectors * inverse_sds)
        factor[layout.all_coef] += cross_factor
        level_covariance = LevelCovariance(meat.level_influences, cross_factor)
    return Covariance(
        factor[layout.all_coef],
        estimate.design.centring,
        factor[layout.auxiliary],
        df=None if clusters is None else clusters.cluster_count - 1.0,
        level_covariance=level_covariance,
        exact_fit=_compute_exact_fit_covariance(estimate, null_directions, meat.level_influences),
    )


def _compute_exact_fit_covariance(
    estimate: Estimate, null_directions: Array, level_influences: Operand | None
) -> ExactFitCovariance | None:
    """Restrict the model-based covariance to ``null_directions`` and to levels with zero scores."""
    model_covariance = compute_model_covariance(estimate)
    level_covariance = None
    if level_influences is not None:
        variances = (estimate.residual_sd or 1) ** 2 * estimate.split_covariance_factor[1]
        is_exact = _sum_column_squares(level_influences) <= _MIN_VARIANCE_RATIO * variances
        if (sds := np.sqrt(variances * is_exact)).any():
            level_covariance = LevelCovariance(scipy.sparse.diags_array(sds))
    if not null_directions.size and level_covariance is None:
        return None
    unestimated = replace(
        model_covariance,
        factor=model_covariance.factor @ null_directions,
        auxiliary_factor=model_covariance.auxiliary_factor @ null_directions,
        level_covariance=level_covariance,
    )
    return ExactFitCovariance(model_covariance, unestimated)


def _find_single_cluster_directions(estimate: Estimate, clusters: _Clusters) -> Array:
    """Return the whitened directions in which one cluster has leverage 1, and so a zero score.

    Those scores are zero for any response. So fit random ones, until the clusters' scores are too
    many for their number to limit the rank.
    """
    design, likelihood, coef = estimate.design, estimate.likelihood, estimate.coef
    factor = estimate.coef_factorization.split_factor()[0]
    trial_count = math.ceil((2 * factor.shape[1] + 8) / (clusters.cluster_count - 1))
    step, gram = max(CACHE_SIZE * 4 // design.row_count, 1), np.zeros((factor.shape[1],) * 2)

    def sum_block(
        seeds: range, steps: Array | None, block: RowBlock
    ) -> list[tuple[Array, list[Operand]]]:
        """Return each cluster's score for each trial, after the fit's ``steps``."""
        labels, indicators = _create_indicator_matrix(clusters.get_labels(block.rows))
        derivatives = likelihood.compute_block_derivatives(block, coef)
        scores, indicators, checksum = (
            [],
            indicators.tocsr(),
            zlib.crc32(derivatives.gradient.tobytes()),
        )
        for k, seed in enumerate(seeds):
            values = np.random.default_rng([seed, checksum]).normal(size=derivatives.gradient.size)
            if steps is not None:
                values -= block.multiply_vector(steps[k]).ravel()
            values = apply_row_matrices(derivatives.working_weights, values)
            scores.append(
                indicators @ block.compute_row_gradients(values.reshape(derivatives.gradient.shape))
            )
        return [(labels, scores)]

    def sum_scores(seeds: range, steps: Array | None) -> list[Array]:
        labels, scores = zip(
            *design.reduce(
                partial(sum_block, seeds, steps), dense=design.largest_factor_indices is None
            )
        )
        indicators = _create_indicator_matrix(np.concatenate(labels))[1]
        return [indicators @ np.vstack([part @ factor for part in parts]) for parts in zip(*scores)]

    for seeds in (
        range(trial_count)[start : start + step] for start in range(0, trial_count, step)
    ):
        steps = np.array([factor @ scores.sum(axis=0) for scores in sum_scores(seeds, None)])
        gram += sum(scores.T @ scores for scores in sum_scores(seeds, steps))
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    free_auxiliary_count = estimate.split_covariance_factor[0].shape[1] - len(eigenvectors)
    is_null = eigenvalues < 1e-8 * eigenvalues.max(initial=0)
    return np.pad(eigenvectors[:, is_null], ((0, free_auxiliary_count), (0, 0)))


def _create_indicator_matrix(labels: Array | None) -> tuple[Array, scipy.sparse.csc_array]:
    """Return the unique labels, and a matrix with a row of membership indicators for each."""
    codes, unique_labels = pd.factorize(labels)
    entries = np.ones(len(codes)), codes, np.arange(len(codes) + 1)
    return unique_labels, scipy.sparse.csc_array(entries, (len(unique_labels), len(codes)))


def _sum_column_squares(matrix: Operand | None) -> Array:
    return np.zeros(()) if matrix is None else (matrix * matrix).sum(axis=0)


def _get_positive_residual_df(estimate: Estimate) -> float:
    if estimate.residual_df <= 0:
        raise DataError(
            "Robust standard errors need more rows than coefficients; the residual degrees of "
            f"freedom are {estimate.residual_df:g}. Add rows."
        )
    return estimate.residual_df
