"""The cumulative distribution of each row's response, with its weight."""

import numpy as np
from scipy import special

from pplglm.core.types import Array
from pplglm.design.rows import Rows
from pplglm.families.chunks import map_in_chunks
from pplglm.families.likelihood import Likelihood
from pplglm.families.weights import get_totals, scale_mean


def compute_response_cdf(likelihood: Likelihood, rows: Rows, etas: Array, y: Array) -> Array:
    """Return P(Y <= y) for each row, at each of several values of eta along the second axis.

    With trials or exposures, ``y`` is a count.
    """
    family, node_count = likelihood.family, etas.shape[1]
    totals = get_totals(family, rows)[:, None]
    if family.class_type:
        codes = np.arange(y.max(initial=0) + 1, dtype=int)
        probabilities = (likelihood._replace(class_code=code).compute_mean(etas) for code in codes)
        return sum(p * (code <= y[:, None]) for code, p in zip(codes, probabilities)) + 0 * totals
    if family.is_binary:
        trials, events = totals.round().astype(int), np.floor(y)[:, None]
        cdf = special.bdtr(events.clip(0, trials), trials, likelihood.compute_mean(etas, rows))
        return cdf * (events >= 0)
    if family.weight_type == "exposure":
        etas = scale_mean(family, etas, totals)
    inputs = family.split_weights(rows)[1]
    cdf = map_in_chunks(
        family.kernels.compute_cdf,
        likelihood.auxiliary,
        etas.reshape(-1, *family.signature.eta_shape),
        y.repeat(node_count),
        None if inputs is None else inputs.repeat(node_count, axis=0),
    )[0]
    return cdf.reshape(-1, node_count)
