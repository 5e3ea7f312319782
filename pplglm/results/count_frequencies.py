"""How often each count occurs in the data, and how often the fit expects it."""

import numpy as np

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.families.cdf import compute_response_cdf
from pplglm.families.weights import get_totals
from pplglm.solvers.estimate import Estimate

_MAX_COUNT = 100
_SHOWN_QUANTILE = 0.995


def tabulate_counts(estimate: Estimate) -> tuple[Array, Array]:
    """Return the observed and the expected frequencies, from 0 to a count that few rows exceed."""
    family, likelihood, coef = estimate.family, estimate.likelihood, estimate.coef
    rows = estimate.get_verified_rows("A rootogram")
    y = rows.y * get_totals(family, rows)
    is_count = family.traits.discrete_bounds and not (
        family.class_type or estimate.design.response.labels
    )
    if not (is_count and np.allclose(y, y.round())) or family.signature.censored_sides:
        raise DataError("A rootogram needs whole, uncensored counts. Use pg.plots.qq(fit).")
    size = min(int(np.quantile(y, _SHOWN_QUANTILE)) + 1, _MAX_COUNT) + 1

    def sum_block(block: RowBlock) -> Array:
        rows, etas = block.rows, block.compute_eta(coef)[:, None]
        weights = rows.effective_weights if family.weight_type == "likelihood" else rows.counts
        weights = np.ones(len(rows)) if weights is None else weights
        counts = (rows.y * get_totals(family, rows)).round().clip(max=size).astype(int)
        cumulative = [
            weights
            @ compute_response_cdf(likelihood, rows, etas, np.full(len(rows), float(k)))[:, 0]
            for k in range(size)
        ]
        return np.array(
            [np.bincount(counts, weights, size + 1)[:size], np.diff(cumulative, prepend=0)]
        )

    observed, expected = estimate.design.reduce(sum_block)
    return observed, expected.clip(0)
