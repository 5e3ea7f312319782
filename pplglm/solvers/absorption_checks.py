"""Checks that a model with fixed effects identifies its slopes."""

from itertools import compress

import numpy as np

from pplglm.core.errors import CollinearityError, DataError, format_values
from pplglm.core.limits import check_array_size, check_factorization_size
from pplglm.design.design import Design
from pplglm.design.level_matrix import LevelMatrix
from pplglm.families.family import Family
from pplglm.priors.prior import Prior
from pplglm.solvers.aliasing import pin_redundant_columns


def check_can_absorb(design: Design, family: Family, prior: Prior, matrix: LevelMatrix) -> None:
    if prior.is_bias_reducing:
        raise DataError(
            "Jeffreys() does not absorb fixed effects. Write them as C(firm), or use "
            "pg.WeaklyInformative()."
        )
    remedy = "Move any large factor after the bar."
    check_factorization_size(design.coef_count, remedy)
    check_array_size("The projected columns", 2 * design.row_count, design.coef_count, remedy)
    if design.nobs <= matrix.rank and not prior.known_sigma:
        raise DataError(
            f"The {matrix.rank:,} fixed effects fit all {design.nobs:,g} observations exactly. "
            "Absorb factors with fewer levels."
        )


def pin_absorbed_columns(
    design: Design, family: Family, prior: Prior, drops_collinear: bool
) -> Prior:
    """Return the prior, with any redundant projected columns fixed at zero; or raise."""
    if not design.coef_count or prior.aliasing is not None:
        return prior
    is_absorbed = ~design.get_rows_in_memory().X[:].any(axis=0)
    pinned = pin_redundant_columns(design, family, prior) if prior.is_mle else prior
    if pinned.aliasing is not None and len(pinned.dropped_indices):
        if drops_collinear:
            return pinned
        is_absorbed |= pinned.aliasing.is_inestimable(np.eye(design.coef_count))
    if is_absorbed.any():
        raise CollinearityError(
            f"The fixed effects absorb {format_values(compress(design.terms, is_absorbed), 30)}: "
            "within their levels those do not vary, or are linearly dependent. Remove them; or, "
            'in a fit with no prior, pass collinear="drop".'
        )
    estimates_sigma = family.traits.sigma_index is not None and not prior.known_sigma
    if estimates_sigma and design.free_nobs <= prior.flat_mask.sum():
        raise DataError(
            "The slopes and the fixed effects leave nothing to estimate sigma from. Remove some."
        )
    return prior
