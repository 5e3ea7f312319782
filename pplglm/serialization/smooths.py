"""Serialize the bases of smooths, and what a fit reports of them."""

from pplglm.design.splines import Spline, SplineBasis
from pplglm.priors.smoothing import FittedSmooth, Smoothing
from pplglm.serialization.values import Json, read_numbers, write_numbers


def write_basis(basis: SplineBasis) -> Json:
    margins = [
        {
            "knots": write_numbers(m.knots),
            "cyclic": m.is_cyclic,
            "b_splines": write_numbers(m.coefficients),
        }
        for m in basis.margins
    ]
    return {
        "margins": margins,
        "means": None if basis.means is None else write_numbers(basis.means),
    }


def read_basis(serialized: Json) -> SplineBasis:
    margins = tuple(
        Spline(read_numbers(margin["knots"]), margin["cyclic"], read_numbers(margin["b_splines"]))
        for margin in serialized["margins"]
    )
    return SplineBasis(margins, serialized["means"] and read_numbers(serialized["means"]))


def write_smoothing(smoothing: Smoothing) -> Json:
    fits = [
        {key: write_numbers(value) for key, value in fit._asdict().items()}
        for fit in smoothing.fits
    ]
    return {"is_only_prior": bool(smoothing.is_only_prior), "fits": fits}


def read_smoothing(serialized: Json) -> Smoothing:
    fits = tuple(
        FittedSmooth(
            read_numbers(fit["lams"]),
            fit["edf"],
            fit["test_df"],
            read_numbers(fit["test_combinations"]),
            read_numbers(fit["lam_factor"]),
        )
        for fit in serialized["fits"]
    )
    return Smoothing(serialized["is_only_prior"], fits=fits)
