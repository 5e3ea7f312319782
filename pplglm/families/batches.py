"""Losses, means and simulated responses at many draws of the parameters, a tile at a time."""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np

from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.rows import Rows
from pplglm.families.chunks import pad_array, split_tiles
from pplglm.families.family import Family
from pplglm.families.weights import scale_mean

type TileArguments = Callable[[slice, tuple[int, int]], tuple[Array | None, ...]]
"""Gives a kernel's last arguments, from a tile's slice of the rows and its shape."""


def compute_row_losses(family: Family, auxiliary: Array, eta: Array, rows: Rows) -> Array:
    """Return the weighted loss of one observation of each row, with a row for each draw."""
    weights, inputs = family.split_weights(replace(rows, counts=None))

    def get_arguments(span: slice, shape: tuple[int, int]) -> tuple[Array | None, ...]:
        return _pad_span(rows.y, span, shape[1]), _pad_span(inputs, span, shape[1])

    losses = _map_tiles(family.kernels.compute_batch_losses, auxiliary, eta, get_arguments)
    return losses if weights is None else losses * weights


def sum_block_losses(family: Family, coef: Array, auxiliary: Array, block: RowBlock) -> Array:
    """Return the block's loss at each draw."""
    if block.is_traced:
        return _sum_traced_losses(family, coef, auxiliary, block)
    (height, width), draw_spans, row_spans = split_tiles(len(coef), len(block.y))
    draw_tiles = [
        [pad_array(part[span], (height, part.shape[1])) for part in (auxiliary, coef)]
        for span in draw_spans
    ]
    multipliers, inputs = family.split_weights(block.rows)
    multipliers = np.ones(len(block.y)) if multipliers is None else multipliers
    vectors = block.compute_eta(np.zeros(coef.shape[1])), block.y, multipliers, inputs
    eta_shape, totals = family.signature.eta_shape, np.zeros(height * len(draw_spans))
    columns = block.to_dense().T.reshape(coef.shape[1], len(block.y), *eta_shape)
    for span in row_spans:
        X = pad_array(columns[:, span].copy(), (len(columns), width))
        arguments = [_pad_span(vector, span, width) for vector in vectors]
        losses = [
            family.kernels.sum_batch_losses(
                auxiliary_tile, np.tensordot(coef_tile, X, 1), *arguments
            )
            for auxiliary_tile, coef_tile in draw_tiles
        ]
        totals += np.concatenate(losses)
    return totals[: len(coef)]


def _sum_traced_losses(family: Family, coef: Array, auxiliary: Array, block: RowBlock) -> Array:
    multipliers, inputs = family.split_weights(block.rows)
    multipliers = block.xp.ones(len(block.y)) if multipliers is None else multipliers
    arguments = block.compute_eta(0 * coef[0]), block.y, multipliers, inputs
    sum_losses = family.kernels.sum_batch_losses.__wrapped__  # type: ignore[attr-defined]
    return sum_losses(auxiliary, block.multiply_batch(coef), *arguments)


def compute_batch_means(family: Family, auxiliary: Array, eta: Array, rows: Rows) -> Array:
    """Return the response's mean for each draw and row."""

    def get_arguments(span: slice, shape: tuple[int, int]) -> tuple[Array | None, ...]:
        return np.empty(shape[0]), _pad_span(family.get_mean_inputs(rows), span, shape[1])

    return _map_tiles(family.kernels.compute_batch_means, auxiliary, eta, get_arguments)


def simulate_responses(
    family: Family, auxiliary: Array, eta: Array, rows: Rows, rng: np.random.Generator
) -> Array:
    """Return a new response for each draw and row."""
    weights = rows.weights_or_ones
    if family.weight_type == "trials":
        events = Rows(rows.X, np.ones(len(rows)), columns=rows.columns)
        probabilities = np.exp(-compute_row_losses(family, auxiliary, eta, events))
        return rng.binomial(weights.astype(int), probabilities) / weights
    inputs, kernel = family.split_weights(rows)[1], family.kernels.sample_responses

    def get_arguments(span: slice, shape: tuple[int, int]) -> tuple[Array | None, ...]:
        return rng.integers(2**62, size=shape[0]), _pad_span(inputs, span, shape[1])

    if family.weight_type == "exposure":
        return (
            _map_tiles(kernel, auxiliary, scale_mean(family, eta, weights), get_arguments) / weights
        )
    return _map_tiles(kernel, auxiliary, eta, get_arguments)


def _map_tiles(
    kernel: Callable[..., jax.Array], auxiliary: Array, eta: Array, get_arguments: TileArguments
) -> Array:
    results, (shape, draw_spans, row_spans) = np.empty(eta.shape[:2]), split_tiles(*eta.shape[:2])
    for draws in draw_spans:
        auxiliary_tile = pad_array(auxiliary[draws], (shape[0], auxiliary.shape[1]))
        for rows in row_spans:
            eta_tile, output = pad_array(eta[draws, rows], shape), results[draws, rows]
            values = kernel(auxiliary_tile, eta_tile, *get_arguments(rows, shape))
            output[...] = np.asarray(values)[: len(output), : output.shape[1]]
    return results


def _pad_span(vector: Array | None, span: slice, width: int) -> Array | None:
    return None if vector is None else pad_array(vector[span], (width,))
