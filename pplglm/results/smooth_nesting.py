"""Compare two fits that have smooths."""

import numpy as np

from pplglm.core.types import Array
from pplglm.solvers.estimate import Estimate


def find_added_coefficients(reduced: Estimate, full: Estimate) -> Array | None:
    """Return those that turn ``full`` into ``reduced`` if they are zero; ``None`` if none do."""
    reduced_names, full_names = map(_list_estimated_names, (reduced, full))
    if not {*reduced_names} <= {*full_names}:  # as when a term replaces a smooth's linear part
        return None
    is_added = ~np.isin(full.design.terms, reduced.design.terms) & full.design.slope_mask
    is_intercept_added = full.design.encoder.intercept and not reduced.design.encoder.intercept
    return None if is_intercept_added else np.flatnonzero(is_added)


def _list_estimated_names(estimate: Estimate) -> list[str]:
    smoothing = estimate.prior.smoothing
    indices = [*estimate.prior.dropped_indices, *(smoothing.redundant_indices if smoothing else ())]
    return np.delete(np.array(estimate.design.terms, object), indices).tolist()


def count_test_parameters(estimate: Estimate) -> float:
    fits = estimate.prior.smoothing.fits if estimate.prior.smoothing else ()
    return estimate.parameter_count + sum(fit.test_df - fit.edf for fit in fits)
