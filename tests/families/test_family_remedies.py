"""Errors from family= name a remedy, and the corrected calls succeed."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from fit_remedy_helpers import (
    DATA,
    HALF_NORMAL,
    NORMAL,
    assert_remedies_succeed,
    fit_glm,
    make_override_case,
)

FLAT_PRIOR = dist.ImproperUniform(dist.constraints.real, (), ())


def make_cauchy(eta):
    return dist.Cauchy(eta, 1.0)


def make_shifted_family(prior):
    return lambda eta: dist.Normal(eta + numpyro.sample("shift", prior), 1.0)


def make_scaled_family(name):
    return lambda eta: dist.Normal(eta, numpyro.sample(name, HALF_NORMAL))


# fmt: off
CASES = {
    "family without a mean": (
        lambda: fit_glm(family=make_cauchy).predict(), "Use fit.coef, or",
        lambda: fit_glm(family=make_cauchy).coef,
        lambda: fit_glm(family=make_cauchy).predict(scale="link")),
    "family returns no distribution": make_override_case(
        fit_glm, "lambda eta: dist.Poisson", {"family": lambda eta: dist.Poisson(jnp.exp(eta))},
        formula="count ~ a", family=jnp.exp),
    "family that uses NumPy": make_override_case(
        fit_glm, "must use jax.numpy", {"family": lambda eta: dist.Poisson(jnp.exp(eta))},
        formula="count ~ a", family=lambda eta: dist.Poisson(np.exp(eta))),
    "reserved site name": make_override_case(
        fit_glm, "Rename it", {"family": make_scaled_family("scale")},
        family=make_scaled_family("y")),
    "site confounded with the intercept": make_override_case(
        fit_glm, "such as the intercept",
        {"formula": "y ~ 0 + a"}, {"family": make_shifted_family(NORMAL)},
        family=make_shifted_family(FLAT_PRIOR)),
    "underdispersed counts": make_override_case(
        fit_glm, 'use family="poisson"', {"family": "poisson"},
        formula="count ~ a", family="negative_binomial"),
    "response outside the support": make_override_case(
        fit_glm, "remove those rows, or use another",
        {"data": DATA[DATA.a > 0]}, {"family": "linear"}, formula="a ~ b", family="gamma"),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_family_error_remedies_give_valid_results(name):
    assert_remedies_succeed(*CASES[name])
