"""A weighted subsample of a design's rows, stratified by whether y exceeds its mean."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from pplglm.core.devices import Compilable, get_namespace
from pplglm.core.types import Array, Operand
from pplglm.design.blocks import RowBlock
from pplglm.design.design import Design
from pplglm.design.rows import Rows
from pplglm.design.sources import ResidentSource

_SEED = 0x9E3779B9
"""An uncommon seed, so that the subsample is independent of data that users simulate."""


def create_subsample(design: Design, fraction: float) -> Design | None:
    """Return about ``fraction`` of the rows, reweighted to represent all of them.

    Dask data is sampled by partition. Return ``None`` if there are too few partitions, or if the
    sampled ones lack a stratum.
    """
    y_mean = design.response.mean
    if isinstance(resident := design.source, ResidentSource):
        sample = _sample_traced if design.is_on_device else _sample_stratified
        size = int(fraction * design.row_count)
        indices, strides = resident.evaluate_rows(Compilable(sample, y_mean, sample_size=size))
        scale_counts = partial(_scale_counts, y_mean=y_mean, stratum_multipliers=strides)
        subsample = resident.select_rows(indices).transform_rows(scale_counts, design.centring)
        return design.replace_rows(subsample, row_count=len(indices))
    source = design.source.sample_partitions(fraction)
    if source is None:
        return None
    row_count, stratum_sums = source.reduce(partial(_sum_strata, y_mean), design.centring)
    if not stratum_sums[0].all():
        return None
    # These multipliers preserve the sum of the weights and the mean of y.
    multipliers = np.linalg.solve(stratum_sums, [design.weight_sum, 0])
    scale_counts = partial(_scale_counts, y_mean=y_mean, stratum_multipliers=multipliers)
    source = source.transform_rows(scale_counts, design.centring)
    return design.replace_rows(source, row_count=row_count)


def _allocate_sample(sizes: Array, sample_size: int) -> tuple[Array, Array]:
    """Return each stratum's number of sampled rows, and the rows that each of them stands for.

    Up to half of the sample is from the smaller stratum, whose rows are more informative.
    """
    counts = (sample_size - sizes[::-1]).clip(sample_size // 2).clip(max=sizes)
    return counts, sizes / counts.clip(1)


def _sample_stratified(y_mean: float, rows: Rows, *, sample_size: int) -> tuple[Array, Array]:
    """Return the sorted indices of the sample, and the strata's strides."""
    rng = np.random.default_rng([_SEED, len(rows)])
    is_above_mean = rows.y > y_mean
    strata = np.flatnonzero(~is_above_mean), np.flatnonzero(is_above_mean)
    sample_counts, strides = _allocate_sample(np.array([*map(len, strata)]), sample_size)
    sampled_indices = [  # one random row from each interval of `stride` rows
        indices[((np.arange(count) + rng.random(count, np.float32)) * stride).astype(int)]
        for indices, count, stride in zip(strata, sample_counts, strides)
    ]
    return np.sort(np.concatenate(sampled_indices)), strides


def _sample_traced(y_mean: float, rows: Rows, *, sample_size: int) -> tuple[Array, Array]:
    """The strata's sizes are not constants, so draw from the rows' cumulative probabilities."""
    strata = (rows.y > y_mean).astype(int)
    sizes: Operand = jnp.array([len(rows) - strata.sum(), strata.sum()])
    strides = _allocate_sample(sizes, sample_size)[1]
    positions = jnp.cumsum(1 / strides[strata])
    fractions = jnp.arange(sample_size) + jax.random.uniform(jax.random.key(_SEED), (sample_size,))
    targets = fractions / sample_size * positions[-1]
    indices: Operand = jnp.searchsorted(positions[:-1], targets, method="scan_unrolled")
    return indices, strides


def _scale_counts(rows: Rows, y_mean: float, stratum_multipliers: Array) -> Rows:
    counts = get_namespace(rows.y).where(rows.y > y_mean, *stratum_multipliers[::-1])
    return replace(rows, counts=counts if rows.counts is None else counts * rows.counts)


def _sum_strata(y_mean: float, block: RowBlock) -> tuple[int, Array]:
    """Return the row count, and each stratum's weighted sums of 1 and of ``y - y_mean``."""
    indicators = np.array([block.y <= y_mean, block.y > y_mean], float)
    summands = np.array([np.ones(len(block.y)), block.y - y_mean])
    return len(block.y), summands @ block.apply_weights(indicators).T
