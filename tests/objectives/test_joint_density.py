"""The solvers', the samplers' and ``fit.model``'s forms of the joint density agree."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density

import pplglm as pg

PRIORS = {
    "ridge": lambda: pg.Ridge(0.3),
    "weak": pg.WeaklyInformative,
    "intercept": lambda: {"Intercept": dist.Cauchy(1, 2), "x0": dist.Normal(1, 0.5)},
    "jeffreys": pg.Jeffreys,
}


@pytest.mark.parametrize(
    ("family", "prior"),
    [("linear", "ridge"), ("linear", "weak"), ("gamma", "intercept"), ("poisson", "jeffreys")],
)
def test_all_forms_give_the_same_differences_of_loss(family, prior):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(5, 1, (30, 2)), rng.integers(1, 4, 30)
    fit = pg.glm(X, 1 + rng.poisson(3, 30), family=family, prior=PRIORS[prior](), weights=weights)
    estimate = fit._estimate
    density = estimate.create_density()
    points = estimate.point + 0.1 * rng.normal(size=(3, len(estimate.point)))
    by_passes = [density.compute_derivatives(point).loss for point in points]
    traced, by_model = [], []
    with jax.enable_x64(True):
        compute_loss = density.create_traced_loss(points[0], "This", is_sampling=False)
        for point in points:
            coef, auxiliary = density.layout.split_point(point)
            sites = dict(zip(estimate.family.traits.auxiliary_names, np.exp(auxiliary)))
            sites["coef"] = estimate.design.centring.to_user_coefficients(coef)
            by_model.append(-float(log_density(fit.model, (), {}, sites)[0]))
            traced.append(float(compute_loss(point)))
    np.testing.assert_allclose(traced, by_passes, rtol=1e-11)
    np.testing.assert_allclose(np.diff(by_model), np.diff(by_passes), rtol=1e-9)
