"""The prior term that docs/architecture.md defines works with no other code."""

import jax
import numpy as np
import pytest
from doc_examples import EXAMPLE_PATTERN
from helpers import ROOT, add_intercept, simulate_arrays
from numpyro.infer.util import log_density
from scipy import optimize, special

import pplglm as pg

SCALE = 0.05


@pytest.fixture(scope="module")
def case():
    examples = EXAMPLE_PATTERN.findall((ROOT / "docs" / "architecture.md").read_text())
    variables = {"__name__": __name__}
    exec(next(code for code, _ in examples if "PseudoHuber" in code), variables)
    X, _, y = simulate_arrays(150, 2)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    return add_intercept(X), y, pg.logistic(X, y, prior=variables["PseudoHuber"](SCALE))


def compute_loss(coef, A, y):
    eta = A @ coef
    return (np.logaddexp(0, eta) - y * eta).sum() + np.hypot(1, coef[1:] / SCALE).sum()


def test_mode_and_stderr_match_direct_minimization(case):
    A, y, fit = case
    coef = optimize.minimize(compute_loss, np.zeros(3), (A, y), jac="3-point", tol=1e-10).x
    np.testing.assert_allclose(fit.coef, coef, atol=1e-6)
    weights = special.expit(A @ coef) * special.expit(-A @ coef)
    prior_hessian = np.diag([0, *np.hypot(1, coef[1:] / SCALE) ** -3 / SCALE**2])
    covariance = np.linalg.inv((A.T * weights) @ A + prior_hessian)
    np.testing.assert_allclose(fit.stderr, np.sqrt(covariance.diagonal()), rtol=1e-4)


def test_numpyro_model_has_the_same_density(case):
    A, y, fit = case
    with jax.enable_x64(True):
        actual = -float(log_density(fit.model, (), {}, {"coef": fit.coef.to_numpy()})[0])
    assert actual == pytest.approx(compute_loss(fit.coef.to_numpy(), A, y))


def test_draws_match_posterior_mean_on_a_grid(case):
    A, y, fit = case
    axes = [np.linspace(coef - 0.9, coef + 0.9, 41) for coef in fit.coef]
    grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 3)
    weights = special.softmax([-compute_loss(coef, A, y) for coef in grid])
    draws = fit.sample().posterior["coef"].to_numpy().reshape(-1, 3)
    assert (abs(draws.mean(axis=0) - weights @ grid) < 0.15 * draws.std(axis=0)).all()


def test_saved_fit_keeps_its_printout(case, tmp_path):
    case[2].save(tmp_path / "fit.json")
    assert "pseudo-Huber, scale 0.05" in repr(pg.load(tmp_path / "fit.json"))
