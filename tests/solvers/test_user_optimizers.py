"""``GradientDescent``, NumPyro's optimizers and Optax's, passed as ``optimizer=``."""

import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from helpers import (
    add_intercept,
    assert_same_fit,
    load_dataset,
    simulate_arrays,
    solve_logistic_newton,
)
from numpyro import optim
from scipy.special import expit

import pplglm as pg


def create_problem(family, row_count=150, lam=0.05):
    """Return X, y, the objective, its gradient, its smoothness constant and its minimiser."""
    X, y, label = simulate_arrays(row_count, 3)
    X = (X - X.mean(0)) / X.std(0) * [1, 2, 0.5] + 0.5
    A, penalty = add_intercept(X), lam * np.array([0, 1, 1, 1])
    y = y if family == "linear" else label

    def compute_loss(z):
        losses = (y - A @ z) ** 2 if family == "linear" else np.logaddexp(0, A @ z) - y * (A @ z)
        return losses.mean() + penalty @ z**2

    def compute_gradient(z):
        errors = 2 * (A @ z - y) if family == "linear" else expit(A @ z) - y
        return A.T @ errors / row_count + 2 * penalty * z

    hessian_bound = (2 if family == "linear" else 0.25) * A.T @ A / row_count + 2 * np.diag(penalty)
    if family == "linear":
        optimum = np.linalg.solve(hessian_bound, 2 * A.T @ y / row_count)
    else:
        optimum = solve_logistic_newton(A, y, 2 * row_count * penalty)[0]
    return X, y, compute_loss, compute_gradient, np.linalg.eigvalsh(hessian_bound)[-1], optimum


@pytest.mark.parametrize("family", ["linear", "logistic"])
@pytest.mark.parametrize(("row_count", "steps"), [(150, 0), (150, 7), (150, 300), (2500, 20)])
@pytest.mark.parametrize("step_size", [None, 0.03, lambda k: 0.1 / (k + 1) ** 0.5 if k else 0.01])
def test_gradient_descent_matches_reference_iterates(family, row_count, steps, step_size):
    X, y, compute_loss, compute_gradient, smoothness, _ = create_problem(family, row_count)
    z, losses = np.zeros(4), []
    for k in range(steps):
        losses.append(compute_loss(z))
        current_step_size = step_size(k) if callable(step_size) else step_size or 1 / smoothness
        z = z - current_step_size * compute_gradient(z)
    optimizer = pg.GradientDescent(step_size, steps)
    fit = getattr(pg, family)(X, y, prior=pg.Ridge(0.05), optimizer=optimizer)
    np.testing.assert_allclose(fit.coef, z, atol=1e-11)
    np.testing.assert_allclose(fit.convergence.losses, [*losses, compute_loss(z)], rtol=1e-11)
    assert fit.convergence.steps == steps
    if steps < 100:
        assert not fit.convergence.converged
        assert "NOT CONVERGED" in str(fit)


@pytest.mark.parametrize("family", ["linear", "logistic"])
@pytest.mark.parametrize("lam", [0, 0.05])
def test_gradient_descent_convergence_bound_holds_at_every_step(family, lam):
    X, y, compute_loss, _, smoothness, optimum = create_problem(family, lam=lam)
    fit = getattr(pg, family)(X, y, prior=pg.Ridge(lam), optimizer=pg.GradientDescent(steps=500))
    suboptimality = fit.convergence.losses[1:] - compute_loss(optimum)
    assert (suboptimality <= optimum @ optimum * smoothness / np.arange(1, 501)).all()
    assert fit.convergence.converged


@pytest.mark.parametrize("family", ["linear", "logistic"])
@pytest.mark.parametrize(
    "optimizer",
    [pg.GradientDescent(), optax.adam(0.05), optax.sgd(0.5, momentum=0.5), optax.lbfgs()],
)
def test_user_optimizer_matches_default_fit(family, optimizer):
    X, y, *_ = create_problem(family, row_count=1500)
    fit_function = getattr(pg, family)
    fit, expected = fit_function(X, y, optimizer=optimizer), fit_function(X, y)
    assert_same_fit(fit, expected)
    assert fit.mode.get("sigma") == pytest.approx(expected.mode.get("sigma"))


def test_sgd_matches_default_fit_with_ill_conditioning_or_normal_prior():
    data, formula = load_dataset("longley"), "TOTEMP ~ ."
    assert_same_fit(pg.linear(formula, data, optimizer=optax.sgd(0.7)), pg.linear(formula, data))
    X, y, _ = simulate_arrays()
    prior = dist.Normal(0, 0.2)
    assert_same_fit(
        pg.linear(X, y, prior=prior, optimizer=optax.sgd(0.1)), pg.linear(X, y, prior=prior)
    )


def test_excessive_step_size_diverges_and_raises():
    X, y, _, _, smoothness, _ = create_problem("linear")
    fit = pg.linear(X, y, optimizer=pg.GradientDescent(2.5 / smoothness, steps=30))
    assert fit.convergence.losses[-1] > 1e6 * fit.convergence.losses[0]
    with pytest.raises(pg.ConvergenceError, match="step size"):
        pg.linear(X, y, optimizer=pg.GradientDescent(2.5 / smoothness))


def test_fixed_step_count_decreases_loss_on_separated_data():
    fit = pg.logistic([-2, -1, 1, 2], [0, 0, 1, 1], optimizer=pg.GradientDescent(steps=200))
    assert not fit.convergence.converged
    assert (np.diff(fit.convergence.losses) < 0).all()


def test_invalid_optimizer_arguments_raise():
    X, y, _ = simulate_arrays()
    with pytest.raises(pg.DataError, match="Optax"):
        pg.linear(X, y, optimizer="adam")
    with pytest.raises(pg.DataError, match="step_size"):
        pg.GradientDescent(-1)
    with pytest.raises(pg.DataError, match="sigma="):
        pg.linear(X, y, prior=dist.Normal(), optimizer=pg.GradientDescent())


def test_divergence_with_an_auxiliary_parameter_blames_the_step_size():
    rng = np.random.default_rng(0)
    data = {"a": rng.normal(2, size=300), "h": np.arange(300) % 60}
    data["y"] = rng.gamma(2, np.exp(0.3 * data["a"]))
    for step_size in (2.0, 5.0, 20.0):
        with pytest.raises(pg.ConvergenceError, match="step size"):
            pg.glm("y ~ a + C(h)", data, family="gamma", optimizer=optax.sgd(step_size))


@pytest.mark.parametrize(
    "optimizer",
    [optim.SGD(0.5), optim.Adam(0.05), optim.Momentum(lambda index: 0.3, 0.5), optim.Minimize()],
    ids=lambda optimizer: type(optimizer).__name__,
)
def test_numpyro_optimizer_matches_newton_reference(optimizer):
    X, _, label = simulate_arrays(150, 3)
    fit = pg.logistic(X, label, optimizer=optimizer)
    coef, cov = solve_logistic_newton(add_intercept(X), label)
    assert (abs(fit.coef - coef) / np.sqrt(cov.diagonal())).max() < 1e-5


def test_numpyro_optimizer_that_cannot_converge_raises():
    X, _, label = simulate_arrays(150, 3)
    with pytest.raises(pg.ConvergenceError, match="step size"):
        pg.logistic(X, label, optimizer=optim.SGD(1e-6), max_steps=20)
    with pytest.raises(pg.DataError, match=r"numpyro\.optim\.Adam\(0\.05\)"):
        pg.logistic(X, label, optimizer=optim.Adam)
