"""Densities, tail probabilities and draws, against SciPy, far out in both tails."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from predictor_cases import CASES
from scipy import special, stats

from pplglm.families import resolve_family
from pplglm.families.arguments import Variant
from pplglm.families.censoring import compute_log_tail

# For each family: its parameters, its SciPy distribution at eta = 1, and values of y.
TAIL_CASES = {
    "linear": ({"sigma": 2}, stats.norm(1, 2), [-70, 0.5, 70]),
    "student_t": ({"sigma": 2}, stats.t(4, 1, 2), [-1e4, 0.5, 1e4]),
    "lognormal": ({"sigma": 0.5}, stats.lognorm(0.5, scale=np.e), [1e-6, 2, 1e6]),
    "weibull": ({"shape": 2}, stats.weibull_min(2, scale=np.e), [1e-9, 2, 60]),
    "gamma": ({"shape": 3}, stats.gamma(3, scale=np.e / 3), [1e-9, 2, 200]),
    "beta": ({"concentration": 9}, stats.beta(*9 * special.expit([1, -1])), [1e-9, 0.5, 1 - 1e-6]),
    "poisson": ({}, stats.poisson(np.e), [0, 3, 80]),
    "negative_binomial": ({"concentration": 2}, stats.nbinom(2, 2 / (2 + np.e)), [0, 3, 300]),
}


def create_distribution(name, eta, values):
    function = handlers.substitute(resolve_family(name).function, jax.tree.map(jnp.array, values))
    return function(eta)


@pytest.mark.parametrize("name", TAIL_CASES)
def test_log_tails_match_scipy(name):
    values, reference, y = TAIL_CASES[name]
    y, values = np.array(y, float), {key: float(value) for key, value in values.items()}

    @jax.jit
    def compute_tails(eta):
        distribution = create_distribution(name, eta, values)
        return [compute_log_tail(distribution, y, is_upper) for is_upper in (False, True)]

    with jax.enable_x64(True):
        actual = compute_tails(np.ones(3))
    expected = reference.logcdf(y), reference.logsf(y - hasattr(reference, "pmf"))
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-12)


def test_tail_derivatives_in_a_shape_match_differences_of_scipy():
    y = np.array([0.01, 2, 30])

    def compute_loss(shape):
        return compute_log_tail(dist.Gamma(shape, 1.0), y, True).sum()

    with jax.enable_x64(True):
        actual = jax.jit(jax.jacfwd(jax.value_and_grad(compute_loss)))(3.0)
    low, middle, high = (stats.gamma.logsf(y, 3 + h).sum() for h in (-1e-3, 0, 1e-3))
    expected = (high - low) / 2e-3, (high - 2 * middle + low) / 1e-6
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_ordinal_loss_and_gradient_are_accurate_for_far_classes():
    """Far above its cutpoints, a middle class has the probability exp(-eta) * (e - 1)."""
    family = resolve_family("ordinal", Variant(class_count=4))
    eta = np.resize([200.0, -200.0], 40)
    derivatives = family.compute_derivatives(eta, np.zeros(3), np.ones(40))
    np.testing.assert_allclose(derivatives.loss[:2], 200 - np.log([np.e - 1, 1 - 1 / np.e]))
    np.testing.assert_allclose(derivatives.gradient[:2], [1, -1])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("hurdle_poisson", {"zero_probability": 0.3}),
        ("hurdle_negative_binomial", {"zero_probability": 0.3, "concentration": 0.7}),
        ("zero_inflated_poisson", {"zero_probability": 0.3}),
        ("tweedie", {"dispersion": 1.5, "power": 1.4}),
    ],
)
def test_draws_match_the_moments_the_cdf_and_the_reference_mass_at_zero(name, values):
    @jax.jit
    def summarize_distribution():
        draws = create_distribution(name, jnp.full(40_000, 0.2), values).sample(jax.random.key(0))
        one = create_distribution(name, jnp.full(2, 0.2), values)
        return draws, one.mean[0], one.variance[0], one.cdf(jnp.array([0.0, 2]))

    with jax.enable_x64(True):
        draws, mean, variance, cdf = jax.device_get(summarize_distribution())
    zero = pd.DataFrame({"y": [0]})
    log_mass = CASES[name].compute_log_density(zero, values | {"eta": np.array([0.2])})
    assert cdf[0] == pytest.approx(np.exp(log_mass.item()))
    assert [(draws == 0).mean(), (draws <= 2).mean()] == pytest.approx(cdf, abs=0.01)
    assert [draws.mean(), draws.var()] == pytest.approx(np.r_[mean, variance], rel=0.04)
