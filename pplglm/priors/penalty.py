"""Convert a penalty between ``lam``, a prior's sd, and the parameters of other libraries."""

import math
from typing import NamedTuple

from pplglm.core import checks
from pplglm.core.errors import DataError
from pplglm.core.types import Array


class Penalty(NamedTuple):
    lam: float
    prior_sd: float | None
    sklearn: float
    """``C`` of ``LogisticRegression``, or ``alpha`` of the other estimators."""
    glum: float
    """glum's ``alpha``."""
    glmnet: float | None
    """glmnet's ``lambda``, with ``standardize=FALSE``."""


def compute_normal_sd[Lam: (float, Array)](lam: Lam, n: float, is_least_squares: bool) -> Lam:
    """Return the sd of the normal prior that is equivalent to a ridge penalty.

    For least squares it is in units of sigma, and a row's loss is its squared residual, which is
    twice its negative log-likelihood.
    """
    return ((1 if is_least_squares else 2) * n * lam) ** -0.5


def compute_laplace_scale[Lam: (float, Array)](lam: Lam, n: float, is_least_squares: bool) -> Lam:
    """Return the scale of the lasso's Laplace prior; for least squares, in units of sigma^2."""
    return (2 if is_least_squares else 1) / (n * lam)


def compute_prior_sd[Lam: (float, Array)](
    lam: Lam, l1_ratio: float, n: float, sigma: Lam | None
) -> Lam:
    """Return the prior sd of a pure ridge or lasso. ``sigma`` is given for least squares only."""
    scale = 1.0 if sigma is None else sigma
    if l1_ratio:
        return math.sqrt(2) * compute_laplace_scale(lam, n, sigma is not None) * scale**2
    return compute_normal_sd(lam, n, sigma is not None) * scale


def convert_penalty(
    family: str,
    n: float,
    *,
    l1_ratio: float = 0.0,
    sigma: float | None = None,
    sd_y: float | None = None,
    **given: float,
) -> Penalty:
    """Convert one of ``lam``, ``prior_sd``, ``sklearn``, ``glum`` and ``glmnet`` to all five.

    ``family`` is ``"linear"``, ``"logistic"`` or ``"poisson"``.
    ``n`` is the number of rows, or the sum of the weights. For ``family="linear"``,
    ``prior_sd`` needs ``sigma`` and ``glmnet`` needs ``sd_y``, the sd of y over N. Without
    them, those are ``None``.

    ``l1_ratio=1`` converts the lasso's lam, and needs no ``sd_y``. An elastic net, between 0 and
    1, has no ``prior_sd``; the other libraries' mixing parameter is
    ``l1_ratio / (2 - l1_ratio)``.
    """
    checks.check_choice("family", family, ("linear", "logistic", "poisson"))
    n = checks.check_positive("n", n)
    if len(given) != 1 or not given.keys() <= set(Penalty._fields):
        raise DataError(
            f"Pass exactly one of {', '.join(Penalty._fields)}, as a keyword; got {list(given)}."
        )
    l1_ratio = checks.check_fraction("l1_ratio", l1_ratio)
    conversions = _create_conversions(family, n, l1_ratio, sigma, sd_y)
    ((name, value),) = given.items()
    if name not in conversions:
        if 0 < l1_ratio < 1:
            raise DataError(
                f"An elastic net with l1_ratio={l1_ratio:g} has no equivalent {name}. "
                "Give lam or sklearn."
            )
        required = "sigma" if name == "prior_sd" else "sd_y"
        raise DataError(f"For a linear model, converting {name} needs {required}= as well.")
    factor, power = conversions[name]
    lam = (checks.check_positive(name, value) / factor) ** (1 / power)
    values = {name: factor * lam**power for name, (factor, power) in conversions.items()}
    return Penalty(
        lam, values.get("prior_sd"), values["sklearn"], values["glum"], values.get("glmnet")
    )


def _create_conversions(
    family: str, n: float, l1_ratio: float, sigma: float | None, sd_y: float | None
) -> dict[str, tuple[float, float]]:
    """Return ``(factor, power)`` for each available parameter, which is ``factor * lam**power``."""
    is_linear = family == "linear"
    alpha = (2 - l1_ratio) / (1 + is_linear)
    conversions: dict[str, tuple[float, float]] = {"lam": (1, 1), "glum": (alpha, 1)}
    conversions["sklearn"] = (1 / (alpha * n), -1) if family == "logistic" else (alpha, 1)
    if is_linear and not l1_ratio:
        conversions["sklearn"] = n, 1
    if l1_ratio == 1 or not is_linear:
        conversions["glmnet"] = alpha, 1
    elif not l1_ratio and sd_y is not None:
        conversions["glmnet"] = checks.check_positive("sd_y", sd_y), 1
    if l1_ratio in (0, 1) and not (is_linear and sigma is None):
        sigma = checks.check_positive("sigma", sigma) if is_linear else None
        conversions["prior_sd"] = compute_prior_sd(1.0, l1_ratio, n, sigma), -(1 + l1_ratio) / 2
    return conversions
