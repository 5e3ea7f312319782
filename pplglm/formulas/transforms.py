"""The functions that a formula may call: formulaic's transforms, and common R functions.

Each of ``STATEFUL_TRANSFORMS`` stores its fitted parameters in ``_state``, for prediction. It
weights the rows by ``_freq_weights``, or equally if that is ``None``.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from formulaic import FactorValues
from formulaic.transforms import TRANSFORMS as FORMULAIC_TRANSFORMS
from numpy.typing import ArrayLike
from scipy import special

from pplglm.core.types import Array

TransformState = dict[str, Any]
"""A transform's fitted parameters, in formulaic's format: the keys and types vary by transform."""

_Basis = Mapping[int, Array]
"""A spline's basis columns, by column name."""


def _scale_columns(
    data: ArrayLike | dict[str, Array],
    center: ArrayLike = True,
    scale: ArrayLike = True,
    ddof: float = 1,
    *,
    _state: TransformState,
    _freq_weights: Array | None,
) -> Array | dict[str, object]:
    if isinstance(data, dict):  # a spline's columns
        scale_column = partial(
            _scale_columns, center=center, scale=scale, ddof=ddof, _freq_weights=_freq_weights
        )
        return {key: scale_column(x, _state=_state.setdefault(key, {})) for key, x in data.items()}
    x = np.asarray(data, float)
    if not _state:
        mean = np.average(x, 0, _freq_weights) if center is True else np.asarray(center, float)
        weight_sum = len(x) if _freq_weights is None else _freq_weights.sum()
        if scale is True:
            variance = np.average((x - mean) ** 2, 0, _freq_weights)
            scale = np.sqrt(variance * weight_sum / (weight_sum - ddof))
        _state.update(mean=mean, sd=1 if scale is False else scale)
    return (x - _state["mean"]) / _state["sd"]


def _standardize_columns(
    x: ArrayLike | dict[str, Array],
    center: ArrayLike = True,
    rescale: ArrayLike = True,
    ddof: float = 0,
    *,
    _state: TransformState,
    _freq_weights: Array | None,
) -> Array | dict[str, object]:
    return _scale_columns(x, center, rescale, ddof, _state=_state, _freq_weights=_freq_weights)


def _evaluate_polynomials(
    x: ArrayLike,
    degree: int = 1,
    raw: bool = False,
    *,
    _state: TransformState,
    _freq_weights: Array | None,
) -> Array | FactorValues:
    """Evaluate orthonormal polynomials by their three-term recurrence, or powers if ``raw``."""
    x = np.asarray(x, float)
    if raw:
        return x[:, None] ** np.arange(1, degree + 1)
    if not _state and len(np.unique(x)) <= degree:
        raise ValueError("the degree must be less than the number of distinct values")
    weights = np.ones(len(x)) if _freq_weights is None else _freq_weights
    x = x - _state.setdefault("mean", np.average(x, weights=weights))
    basis = [np.full(len(x), _state.setdefault("constant", weights.sum() ** -0.5))]
    for k in range(degree):
        column = x * basis[-1]
        for j, previous in enumerate(basis[-2:]):
            column -= _state.setdefault(f"part {k} {j}", weights @ (column * previous)) * previous
        basis.append(column / _state.setdefault(f"norm {k}", np.sqrt(weights @ column**2)))
    names = tuple(str(k + 1) for k in range(degree))
    return FactorValues(np.column_stack(basis[1:]), column_names=names)


def _evaluate_b_spline(
    x: ArrayLike,
    df: int | None = None,
    knots: ArrayLike | None = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "raise",
    *,
    _state: TransformState,
    _freq_weights: Array | None,
) -> _Basis:
    """Evaluate formulaic's B-spline basis, with the default knots at weighted quantiles."""
    x = np.asarray(x, float)
    if _freq_weights is not None and knots is None and df and df > degree + include_intercept:
        bounds = (None, None) if extrapolation == "extend" else (lower_bound, upper_bound)
        knots = _compute_quantiles(x, _freq_weights, df - degree - include_intercept, *bounds)
        df = None
    options = degree, include_intercept, lower_bound, upper_bound, extrapolation
    return FORMULAIC_TRANSFORMS["bs"](x, df, knots, *options, _state=_state)


def _evaluate_cubic_spline(
    spline: Callable[..., _Basis],
    x: ArrayLike,
    df: int | None = None,
    knots: ArrayLike | None = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    constraints: ArrayLike | None = None,
    *,
    _state: TransformState,
    _freq_weights: Array | None,
    **options: object,
) -> _Basis:
    """Evaluate an mgcv cubic spline. Its knots depend only on the distinct values of ``x``."""
    evaluate_spline = partial(spline, knots=knots, lower_bound=lower_bound, upper_bound=upper_bound)
    if _freq_weights is not None and isinstance(constraints, str) and constraints == "center":
        unconstrained = evaluate_spline(x, df and df + 1, **options)
        constraints = np.array(
            [np.average(unconstrained[k], weights=_freq_weights) for k in unconstrained]
        )
    basis = evaluate_spline(x, df, constraints=constraints, _state=_state, **options)
    return FactorValues(dict(basis), spans_intercept=constraints is None)


def _evaluate_natural_spline(
    x: ArrayLike,
    df: int = 1,
    knots: ArrayLike | None = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    *,
    _state: TransformState,
    _freq_weights: Array | None,
) -> dict[int, Array]:
    """Evaluate R's natural spline: cubic B-splines except the first, linear beyond the bounds."""
    x = np.asarray(x, float)
    if not _state:
        low = x.min() if lower_bound is None else lower_bound
        high = x.max() if upper_bound is None else upper_bound
        if knots is None:
            knots = _compute_quantiles(x, _freq_weights, df - 1, low, high)
        knots = np.sort(np.ravel(knots))
        if (np.diff([low, *knots, high])[[0, -1]] <= 0).any():
            raise ValueError("a knot is not inside the range; lower df, or give knots=")
        _state["knots"] = np.r_[[low] * 4, knots, [high] * 4]
    from scipy.interpolate import BSpline  # slow to import

    knot_vector = _state["knots"]
    bounds = knot_vector[[0, -1]]
    coefficients = np.eye(len(knot_vector) - 4)[:, 1:]
    second_derivatives = BSpline(knot_vector, coefficients, 3)(bounds, 2)
    null_basis = np.linalg.qr(second_derivatives.T, "complete")[0][:, 2:]
    spline = BSpline(knot_vector, coefficients @ null_basis, 3)
    clipped = x.clip(*bounds)
    return dict(enumerate((spline(clipped) + (x - clipped)[:, None] * spline(clipped, 1)).T, 1))


def _compute_quantiles(
    x: Array, freq_weights: Array | None, count: int, low: float | None, high: float | None
) -> Array:
    """Return ``count`` evenly spaced interior quantiles of the ``x`` in ``[low, high]``.

    The result equals that of repeating each value ``freq_weights`` times.
    """
    order = np.argsort(x)
    is_in_bounds = (low is None or x >= low) & (high is None or x <= high)
    weights = np.ones(len(x)) if freq_weights is None else freq_weights
    cumulative_weights = np.cumsum((weights * is_in_bounds)[order])
    ranks = np.linspace(0, cumulative_weights[-1] - 1, count + 2)[1:-1]
    lower, upper = (
        x[order[cumulative_weights[:-1].searchsorted(ranks // 1 + k, "right")]] for k in (0, 1)
    )
    return lower + ranks % 1 * (upper - lower)


_BOUNDED_SPLINES: dict[str, Callable[..., _Basis]] = {
    "bs": _evaluate_b_spline,
    **{
        name: partial(_evaluate_cubic_spline, FORMULAIC_TRANSFORMS[name])
        for name in ("cr", "cs", "cc")
    },
}
"""The splines that raise outside their bounds by default."""

STATEFUL_TRANSFORMS: dict[str, Callable[..., object]] = {
    "scale": _scale_columns,
    "center": partial(_scale_columns, scale=False),
    "standardize": _standardize_columns,
    "poly": _evaluate_polynomials,
    "ns": _evaluate_natural_spline,
    **_BOUNDED_SPLINES,
}


def _evaluate_or_nan(
    spline: Callable[..., _Basis],
    x: ArrayLike,
    *args: object,
    _state: TransformState,
    **options: object,
) -> _Basis:
    """Evaluate ``spline``, giving NaN where it would raise for ``x`` outside its bounds."""
    x = np.asarray(x, float)
    clipped = x.clip(_state["lower_bound"], _state["upper_bound"])
    basis = spline(clipped, *args, _state=_state, **options)
    with suppress(ValueError):  # raised for out-of-bounds x, unless extrapolation= is set
        return spline(x, *args, _state=_state, **options)
    return {key: np.where(x == clipped, column, np.nan) for key, column in basis.items()}


LENIENT_TRANSFORMS = {
    name: partial(_evaluate_or_nan, spline) for name, spline in _BOUNDED_SPLINES.items()
}

_NUMPY_FUNCTIONS = (
    "sqrt log1p expm1 sin cos tan asin acos atan sinh cosh tanh floor ceil trunc sign"
)

TRANSFORMS: dict[str, object] = {
    **FORMULAIC_TRANSFORMS,
    **STATEFUL_TRANSFORMS,
    **{name: getattr(np, name) for name in _NUMPY_FUNCTIONS.split()},
    "log": lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    "exp10": special.exp10,  # formulaic's computes x**10
    "ceiling": np.ceil,
    "ifelse": np.where,
    "pmin": lambda *values: np.min(np.broadcast_arrays(*values), axis=0),
    "pmax": lambda *values: np.max(np.broadcast_arrays(*values), axis=0),
    "mean": np.mean,
    "median": np.median,
    "sd": partial(np.std, ddof=1),
    "plogis": special.expit,
    "qlogis": special.logit,
    "pnorm": special.ndtr,
    "qnorm": special.ndtri,
}
