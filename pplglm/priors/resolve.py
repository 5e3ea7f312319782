"""Turn the arguments ``prior=`` and ``sigma=`` into a ``Prior`` for one design."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import numpyro.distributions as dist

import pplglm.priors.distribution_prior  # noqa: F401 (registers NumPyro's distributions)
from pplglm.core import checks
from pplglm.core.errors import DataError
from pplglm.data.table import create_unknown_name_error
from pplglm.design.design import Design
from pplglm.families.family import Family
from pplglm.families.kernels import SitePriors
from pplglm.priors.distributions import check_positive_prior, check_sigma_prior, get_positive_bounds
from pplglm.priors.gaussian import GaussianPrior
from pplglm.priors.prior import Prior, create_prior
from pplglm.priors.smoothing import SmoothingPrior
from pplglm.priors.weakly_informative import WeaklyInformative


def resolve_prior(spec: Any, sigma: Any, design: Design, family: Family) -> Prior:
    spec, auxiliary_specs = _split_auxiliary_entries(spec, design, family)
    if "sigma" in auxiliary_specs:
        if sigma is not None:
            raise DataError("Sigma is given in both prior= and sigma=. Remove one.")
        sigma = auxiliary_specs.pop("sigma")
    prior = create_prior(spec, design, family)
    if spec is not None and design.smooths:
        prior = _exempt_smooths(prior, spec, design, family)
    if auxiliary_specs:
        prior = replace(prior, auxiliary_priors=_check_auxiliary_priors(auxiliary_specs, family))
    return prior if sigma is None else replace(prior, sigma=_check_sigma(sigma, family))


def _exempt_smooths(prior: Prior, spec: object, design: Design, family: Family) -> Prior:
    """Leave smooths to their own prior. Their linear parts keep only a weak or a named one.

    If a line were shrunk, REML would rebuild it from the penalised columns, with ripples.
    """
    if not prior.is_gaussian:
        raise DataError(
            "With smooths, the other coefficients' prior must be flat or normal. Use "
            "pg.Ridge(lam), pg.WeaklyInformative() or dist.Normal."
        )
    penalised, predictors = (
        SmoothingPrior.from_smooths(design.smooths).indices,
        design.centring.predictors,
    )
    for name in spec if isinstance(spec, Mapping) else ():
        if np.isin(design.get_term_indices(str(name)), penalised).all():
            raise DataError(f"REML chooses the prior of {name!r}. Remove it from prior=.")
    is_exempt = np.isin(np.arange(design.coef_count), penalised)
    for smooth in () if isinstance(spec, Mapping | WeaklyInformative) else design.smooths:
        # Under a penalty all classes have coefficients, and the first's need it to be identified.
        is_first_class = (
            family.has_first_class
            and predictors
            and not predictors.coef_predictors[smooth.indices[0]]
        )
        is_exempt[smooth.indices] |= not is_first_class
    precision, loc, _ = prior.gaussian
    gaussian = GaussianPrior(precision * ~is_exempt, loc * ~is_exempt)
    if not gaussian.precision.any():
        return Prior.create_flat(design.coef_count)
    return replace(prior, gaussian=gaussian, summary=prior.summary._replace(distributions=()))


def _split_auxiliary_entries(
    spec: object, design: Design, family: Family
) -> tuple[object, dict[str, object]]:
    """Separate a dict's entries for terms from those for the family's auxiliary parameters."""
    if not isinstance(spec, Mapping):
        return spec, {}
    names = [name for name in spec if name in family.traits.auxiliary_names]
    for name in spec:
        is_term = design.find_term_indices(str(name)) is not None
        if not (is_term or name in names):
            valid_names = *design.term_slices, *design.terms, *family.traits.auxiliary_names
            raise create_unknown_name_error("term", str(name), dict.fromkeys(valid_names))
        if is_term and name in names:
            raise DataError(
                f"In prior=, {name!r} is both a term and a parameter of the {family.name} family. "
                "Rename the column."
            )
    term_specs = {name: value for name, value in spec.items() if name not in names}
    return term_specs, {name: spec[name] for name in names if spec[name] is not None}


def _check_auxiliary_priors(specs: dict[str, object], family: Family) -> SitePriors:
    if not family.is_builtin:
        name = next(iter(specs))
        raise DataError(
            f"{name!r} is a site of a user-defined family. Remove it from prior=, and give its "
            f"prior in that function: numpyro.sample({name!r}, prior)."
        )
    priors = {}
    for name, spec in specs.items():
        if family.traits.site_shapes[name]:
            raise DataError(f"{name!r} takes no prior. Remove it from prior=.")
        priors[name], bounds = check_positive_prior(spec, name), family.traits.site_bounds[name]
        if bounds != (0, math.inf) and get_positive_bounds(priors[name]) != bounds:
            raise DataError(
                f"The prior of {name!r} must have the parameter's own range, {bounds[0]:g} to "
                f"{bounds[1]:g}. Use a dist.Beta or a dist.Uniform on that range."
            )
    return priors


def _check_sigma(sigma: object, family: Family) -> float | dist.Distribution:
    if "sigma" in family.signature.site_slices:
        raise DataError('Sigma has a formula. Omit sigma=; prior= takes terms such as "sigma~x".')
    if family.traits.sigma_index is None:
        raise DataError(f"The {family.name} family has no positive site named sigma. Omit sigma=.")
    if isinstance(sigma, dist.Distribution):
        return check_sigma_prior(sigma)
    value = checks.check_positive("sigma, if it is not a distribution,", sigma)
    return checks.check_magnitude("sigma", value, 1e100)
