"""Explain a descent that a link's domain, or a parameter's formula, leaves without a mode."""

import numpy as np

from pplglm.core.devices import Compilable, take_maximum, take_minimum
from pplglm.core.errors import ConvergenceError
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.design import Design
from pplglm.design.predictor_block import PredictorBlock
from pplglm.families.family import Family
from pplglm.families.links import CUMULATIVE_LINKS
from pplglm.linalg.cholesky import MAX_PLAIN_VIF, compute_inverse_factor, sum_row_squares
from pplglm.linalg.factorization import Factorization
from pplglm.objectives.joint_density import JointDensity

_MAX_LOG_RANGE, _MAX_UNCONVERGED_LOG_RANGE = 25, 10
"""Of a parameter over the rows. Beyond the first, an sd is at the level of rounding error."""

_MAX_LEVERAGE = 1 - 1e-7

MAX_VARIANCE_SUM = 1e11
"""Where a decrement of 1e-6 is reached along an asymptote, a predictor's sum exceeds 1e12."""


def sum_predictor_variances(design: Design, factorization: Factorization) -> Array:
    """Return the variance of each linear predictor, summed over the rows."""
    predictors, factor = design.centring.predictors, factorization.to_dense()
    assert predictors
    terms = ((design.augmented_gram[:-1, :-1] @ factor) * factor).sum(axis=1)
    return np.bincount(predictors.coef_predictors, terms, len(predictors.columns))


def compute_eta_ranges(design: Design, coef: Array) -> Array:
    """Return each predictor's minimum over the rows, and its maximum."""
    return np.array(design.reduce(Compilable(_find_eta_range, coef), _merge_ranges))


def _find_eta_range(coef: Array, block: RowBlock) -> tuple[Array, Array]:
    eta = block.compute_eta(coef)
    return eta.min(axis=0), eta.max(axis=0)


def _merge_ranges(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
    return take_minimum(left[0], right[0]), take_maximum(left[1], right[1])


def find_collapsed_predictors(density: JointDensity, point: Array, is_converged: bool) -> Array:
    """Return which predictors span an enormous range, or have a direction that one row has alone.

    The mean can pass through such a row, so any other mode is only a local one.
    """
    design, predictors = density.design, density.design.centring.predictors
    is_collapsed = np.zeros(density.family.predictor_count, bool)
    if not (predictors and (indices := _list_scale_predictors(density.family))):
        return is_collapsed
    widths = np.diff(compute_eta_ranges(design, point[: design.coef_count]), axis=0)[0]
    for k in indices.values():
        is_collapsed[k] = widths[k] > (
            _MAX_LOG_RANGE if is_converged else _MAX_UNCONVERGED_LOG_RANGE
        )
        is_flat = density.prior.flat_mask & (predictors.coef_predictors == k)
        if is_flat.sum() > 1 and len(predictors.columns[0]):
            is_collapsed[k] |= _compute_max_leverage(design, is_flat) > _MAX_LEVERAGE
    return is_collapsed


def _compute_max_leverage(design: Design, mask: Array) -> float:
    assert design.centring.predictors
    columns = design.centring.predictors.coef_columns[mask]
    factor, max_vif = compute_inverse_factor(design.augmented_gram[:-1, :-1][np.ix_(mask, mask)])
    if max_vif > MAX_PLAIN_VIF:
        return 0.0
    return design.reduce(Compilable(_find_max_leverage, columns, factor), take_maximum)


def _find_max_leverage(columns: Array, factor: Array, block: RowBlock) -> float:
    assert isinstance(block, PredictorBlock)
    return block.apply_weights(
        sum_row_squares(block.shared.to_operand()[:, columns] @ factor)
    ).max()


def check_no_collapse(family: Family, is_collapsed: Array) -> None:
    """A continuous density grows without bound where its scale goes to zero."""
    for name, index in _list_scale_predictors(family).items():
        if is_collapsed[index]:
            raise ConvergenceError(
                f"The formula of {name!r} lets the variance collapse to zero in rows that can be "
                "fitted exactly, such as the only row of a level, so the likelihood has no "
                f"maximum. Remove terms from parameters[{name!r}], merge rare levels, or add "
                "prior=pg.Ridge(0.1)."
            ) from None


def _list_scale_predictors(family: Family) -> dict[str, int]:
    if family.traits.discrete_bounds:
        return {}
    signature = family.signature
    return {name: signature.site_slices[name].start for name in signature.positive_sites}


def check_link_domain(family: Family) -> None:
    """Call this after a failure. Under such a link, the mode can lie at the edge of the support."""
    if (
        family.chosen_link
        and family.chosen_link not in CUMULATIVE_LINKS
        and family.links[0] != "identity"
    ):
        raise ConvergenceError(
            f"With link={family.link!r}, the descent leaves the range of the mean: "
            "the best fit is on its boundary in some rows, where no standard errors hold. "
            f"Use link={family.links[0]!r}."
        ) from None
