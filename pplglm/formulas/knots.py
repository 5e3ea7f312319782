"""Choose a smooth's knots from the values of its variables."""

import math

import numpy as np

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.design.splines import Spline, SplineBasis
from pplglm.formulas.smooth_syntax import MIN_KNOT_COUNT
from pplglm.formulas.syntax import MarginOptions

_DEFAULT_KNOT_COUNT, _DEFAULT_MARGIN_KNOT_COUNT = 10, 5
_MAX_BASIS_SIZE = 2000

_MIN_RELATIVE_SPACING = 1e-8
"""Of knots, to their range. Below it, the penalty's eigenvalues span more digits than there are."""


def create_basis(name: str, margins: tuple[MarginOptions, ...], points: list[Array]) -> SplineBasis:
    """Return the uncentred basis of the smooth ``name``. ``points`` has each margin's values."""
    default_count = _DEFAULT_KNOT_COUNT if len(margins) == 1 else _DEFAULT_MARGIN_KNOT_COUNT
    knots = [_choose_knots(name, margin, x, default_count) for margin, x in zip(margins, points)]
    if (size := math.prod(map(len, knots))) > _MAX_BASIS_SIZE:
        raise DataError(
            f"{name} has {size:,} basis functions; the limit is {_MAX_BASIS_SIZE:,}. Lower k."
        )
    return SplineBasis(tuple(Spline.from_knots(k, m.is_cyclic) for k, m in zip(knots, margins)))


def _choose_knots(name: str, margin: MarginOptions, x: Array, default_count: int) -> Array:
    """Place them at quantiles of the distinct values, unless they were given."""
    factor, count, is_cyclic, given = margin
    distinct = np.unique(x)
    if len(distinct) < MIN_KNOT_COUNT:
        raise DataError(
            f"{name} needs at least {MIN_KNOT_COUNT} distinct values of {factor!r}; there are "
            f"{len(distinct)}. Make it an ordinary term, or the by= of another smooth."
        )
    if given and is_cyclic:
        wrapped = given[0] + (distinct - given[0]) % (given[-1] - given[0])
        distinct = np.unique(np.where(distinct == given[-1], distinct, wrapped))
    elif given and not given[0] <= distinct[0] <= distinct[-1] <= given[-1]:
        raise DataError(
            f"In {name}, knots= must span the values of {factor!r}, {distinct[0]:g} to "
            f"{distinct[-1]:g}. Widen them, or omit knots=."
        )
    if given and len(given) > 2:
        knots = np.array(given)
    elif (count := count or min(default_count, len(distinct))) > len(distinct):
        raise DataError(
            f"{name} has k={count}, but {factor!r} has only {len(distinct):,} distinct values. "
            "Lower k, or omit it."
        )
    else:
        if given:
            distinct = np.r_[
                given[0], distinct[(given[0] < distinct) & (distinct < given[1])], given[1]
            ]
        ranks = np.arange(len(distinct))
        knots = np.interp(np.linspace(0, ranks[-1], count), ranks, distinct)
    if not np.diff(knots).min() > _MIN_RELATIVE_SPACING * np.ptp(knots):
        raise DataError(
            f"In {name}, two knots are {np.diff(knots).min():.2g} apart in a range of "
            f"{np.ptp(knots):.2g}, which is too uneven for a spline. Correct or remove the extreme "
            f"values of {factor!r}, round it, or take its log."
        )
    return knots
