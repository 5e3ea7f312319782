"""Likelihoods. Each is a NumPyro function from the linear predictor to a distribution."""

from typing import Any

import numpyro.distributions as dist

from pplglm.core import checks
from pplglm.core.errors import DataError
from pplglm.families import (
    beta,
    excess_zeros,
    gamma,
    linear,
    logistic,
    lognormal,
    multinomial,
    negative_binomial,
    ordinal,
    poisson,
    probit,
    student_t,
    tweedie,
    weibull,
)
from pplglm.families.arguments import Variant
from pplglm.families.family import Family
from pplglm.families.variants import create_variant

_MODULES = [linear, logistic, probit, poisson, negative_binomial, gamma, student_t]
_MODULES += [multinomial, ordinal, beta, tweedie, weibull, lognormal]

FAMILIES = {
    family.name: family
    for family in (*(module.FAMILY for module in _MODULES), *excess_zeros.FAMILIES)
}

_PLAIN = Variant()

_ALIASES = {"binomial": "logistic", "gaussian": "linear", "normal": "linear"}


def resolve_family(family: Any, variant: Variant = _PLAIN) -> Family:
    """Return the family for the argument ``family=``: a name or a NumPyro function."""
    if isinstance(family, dist.Distribution):
        raise DataError(
            f"family= takes a function from eta to a distribution; got a {type(family).__name__} "
            "instance. Pass a function, such as family=lambda eta: dist.Poisson(jnp.exp(eta))."
        )
    if callable(family):
        return create_variant(Family.from_function(family), variant)
    checks.check_choice("family, if it is not a NumPyro function,", family, [*FAMILIES, *_ALIASES])
    return create_variant(FAMILIES[_ALIASES.get(family, family)], variant)
