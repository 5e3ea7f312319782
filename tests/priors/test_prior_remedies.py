"""Errors from prior= and sigma= name a remedy, and the corrected calls succeed."""

import numpy as np
import numpyro.distributions as dist
import pytest
from fit_remedy_helpers import (
    DATA,
    HALF_NORMAL,
    LAPLACE,
    NORMAL,
    WEAK_PRIOR,
    assert_remedies_succeed,
    fit_glm,
    make_override_case,
)

import pplglm as pg

# fmt: off
CASES = {
    "prior of the wrong shape": make_override_case(
        fit_glm, "one distribution for all or one for each",
        {"prior": NORMAL}, {"prior": dist.Normal(np.zeros(2), 1)}, {"prior": {"Intercept": NORMAL}},
        prior=dist.Normal(np.zeros(3), 1)),
    "discrete prior": make_override_case(
        fit_glm, "dist.Normal, dist.Laplace or dist.HalfNormal",
        {"prior": NORMAL}, {"prior": LAPLACE}, {"prior": HALF_NORMAL}, prior=dist.Poisson(1.0)),
    "prior that is not smooth": make_override_case(
        fit_glm, "Use dist.Laplace, dist.Exponential",
        {"prior": LAPLACE}, {"prior": dist.Exponential(1.0)}, {"prior": NORMAL},
        prior=dist.AsymmetricLaplace()),
    "unbounded prior density": make_override_case(
        fit_glm, "dist.Exponential or dist.Uniform",
        {"prior": dist.Exponential(1.0)}, {"prior": dist.Uniform(0, 5)},
        prior=dist.Gamma(0.5, 1.0)),
    "empty range of a prior": make_override_case(
        fit_glm, "Widen them", {"prior": dist.Uniform(-5, 5)},
        prior=dist.Uniform(1, 1, validate_args=False)),
    "two priors of a coefficient": make_override_case(
        lambda names: fit_glm("y ~ a + C(h)", prior=dict.fromkeys(names, NORMAL)), "Remove one",
        {"names": ["C(h)"]}, {"names": ["C(h)[T.1]"]}, names=["C(h)", "C(h)[T.1]"]),
    "discrete prior of sigma": make_override_case(
        fit_glm, "such as dist.HalfNormal(10)", {"sigma": dist.HalfNormal(10)}, {"sigma": 1},
        sigma=dist.Poisson(1.0)),
    "sigma at a bound": make_override_case(
        fit_glm, "Widen the prior", {"sigma": dist.Uniform(0.1, 10)}, {"sigma": HALF_NORMAL},
        sigma=dist.Uniform(0.1, 0.2)),
    "family without sigma": make_override_case(
        fit_glm, "Omit sigma=", {"sigma": None}, formula="count ~ a", family="poisson", sigma=1),
    "Jeffreys for a linear model": make_override_case(
        fit_glm, "omit prior=", {"prior": None}, {"prior": WEAK_PRIOR}, prior=pg.Jeffreys()),
    "constant response": make_override_case(
        fit_glm, "state a prior such as", {"data": DATA},
        formula="h ~ a", data=DATA[::2], prior=WEAK_PRIOR),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_prior_error_remedies_give_valid_fits(name):
    assert_remedies_succeed(*CASES[name])
