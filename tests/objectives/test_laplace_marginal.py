"""The one marginal likelihood, against exact integrals and through each of its users."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pplglm as pg
from pplglm.linalg.factorization import DenseFactorization
from pplglm.objectives.laplace_marginal import LaplaceMarginal

GROUP_COUNT, ROW_COUNT = 12, 120
GROUPS = np.arange(ROW_COUNT) % GROUP_COUNT
DUMMIES = np.eye(GROUP_COUNT)[GROUPS]


def simulate_eta(rng):
    return 0.5 + DUMMIES @ rng.normal(0, 0.7, GROUP_COUNT)


def factorize(hessian):
    return DenseFactorization(np.linalg.inv(np.linalg.cholesky(hessian)).T)


def test_quadratic_marginal_matches_multivariate_normal_away_from_the_mode():
    rng = np.random.default_rng(0)
    y, point = rng.normal(simulate_eta(rng)), rng.normal(size=GROUP_COUNT)
    joint_loss = -stats.norm.logpdf(y, DUMMIES @ point).sum() - stats.norm.logpdf(point).sum()
    gradient = DUMMIES.T @ (DUMMIES @ point - y) + point
    factorization = factorize(DUMMIES.T @ DUMMIES + np.eye(GROUP_COUNT))
    squared_decrement = gradient @ factorization.solve_system(gradient)
    expected = -stats.multivariate_normal.logpdf(y, cov=np.eye(ROW_COUNT) + DUMMIES @ DUMMIES.T)
    actual = LaplaceMarginal(joint_loss, factorization, squared_decrement).loss
    assert actual == pytest.approx(expected, rel=1e-12)


def test_closed_form_evidence_matches_dense_marginal_integrated_over_sigma():
    rng = np.random.default_rng(1)
    y, lam = rng.normal(simulate_eta(rng)), 0.02
    A, penalty = np.hstack([np.ones((ROW_COUNT, 1)), DUMMIES]), ROW_COUNT * lam
    hessian = A.T @ A + np.diag([0] + [penalty] * GROUP_COUNT)
    mode, log_sigmas = np.linalg.solve(hessian, A.T @ y), np.linspace(-1, 1, 101)
    losses = []
    for sigma in np.exp(log_sigmas):
        joint_loss = -stats.norm.logpdf(y, A @ mode, sigma).sum()
        joint_loss -= stats.norm.logpdf(mode[1:], 0, sigma / np.sqrt(penalty)).sum()
        losses.append(LaplaceMarginal(joint_loss, factorize(hessian / sigma**2)).loss)
    expected = np.log(np.trapezoid(np.exp(-np.array(losses)), log_sigmas))
    actual = pg.ridge_path(DUMMIES, y, lams=[lam]).table.log_evidence.item()
    assert actual == pytest.approx(expected, abs=1e-8)


def test_reml_and_ridge_evidence_choose_the_same_lam():
    rng = np.random.default_rng(2)
    y = rng.normal(simulate_eta(rng))
    mixed = pg.linear("y ~ 1 + (1 | g)", pd.DataFrame({"y": y, "g": GROUPS}))
    ridge = pg.linear(DUMMIES, y, prior=pg.Ridge("evidence"))
    assert ridge.lam == pytest.approx(mixed.group_lam.item(), rel=1e-4)


def test_poisson_mixed_likelihood_equals_ridge_evidence_given_the_intercept():
    rng = np.random.default_rng(3)
    y = rng.poisson(np.exp(simulate_eta(rng)))
    data = pd.DataFrame({"y": y, "g": GROUPS})
    mixed = pg.glm("y ~ 1 + (1 | g)", data, family="poisson", quadrature=1)
    offset, lams = np.full(ROW_COUNT, mixed.coef.item()), [mixed.group_lam.item()]
    path = pg.ridge_path(DUMMIES, y, family="poisson", intercept=False, offset=offset, lams=lams)
    assert path.table.log_evidence.item() == pytest.approx(mixed.loglik, abs=1e-3)
