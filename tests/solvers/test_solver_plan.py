"""Which route a problem takes, and how a solver reports the outcome."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.sparse
from helpers import assert_same_fit

import pplglm as pg
from pplglm.families import FAMILIES
from pplglm.inputs.build import build_design
from pplglm.priors.resolve import resolve_prior
from pplglm.solvers.plan import choose_plan, create_objective
from pplglm.solvers.quasi_newton import compute_bfgs_update, compute_secant_update
from pplglm.solvers.solver import StoppingRule


def create_problem(kind, family_name, prior):
    rng = np.random.default_rng(0)
    row_count = {"wide": 20, "sparse": 3000}.get(kind, 600)
    y = rng.integers(2, size=row_count).astype(float)
    arguments = {
        "tall": (rng.normal(size=(row_count, 3)), y),
        "wide": (rng.normal(size=(row_count, 200)), y),
        "sparse": (scipy.sparse.random_array((row_count, 2500), density=0.002, rng=rng), y),
        "factor": ("y ~ C(g)", pd.DataFrame({"y": y, "g": np.arange(row_count) % 60})),
    }[kind]
    family = FAMILIES[family_name]
    design = build_design(*arguments, {}, family=family)
    return design, family, resolve_prior(prior, None, design, family)


@pytest.mark.parametrize(
    ("kind", "family", "prior", "optimizer", "expected"),
    [
        ("tall", "logistic", None, None, "NewtonSolver dense none"),
        ("tall", "linear", None, None, "NewtonSolver dense r_factor"),
        ("tall", "linear", pg.Lasso(0.1), None, "WorkingSetSolver dense r_factor"),
        ("tall", "logistic", dist.HalfNormal(1), None, "WorkingSetSolver dense none"),
        ("tall", "logistic", None, pg.GradientDescent(), "OptimizerSolver dense none"),
        ("wide", "logistic", pg.Ridge(0.1), None, "NewtonSolver dense row_space"),
        ("sparse", "linear", pg.Ridge(0.1), None, "NewtonSolver diagonal none"),
        ("factor", "logistic", None, None, "NewtonSolver schur none"),
        ("factor", "logistic", dist.Cauchy(), None, "NewtonSolver dense none"),
    ],
)
def test_plan_matches_documented_route(kind, family, prior, optimizer, expected):
    plan = choose_plan(*create_problem(kind, family, prior), optimizer)
    assert f"{type(plan.solver).__name__} {plan.hessian} {plan.reduction}" == expected


def test_solver_returns_status_and_caller_raises():
    problem = create_problem("tall", "logistic", None)
    plan = choose_plan(*problem)
    objective, start = create_objective(plan, *problem), np.full(4, 2.0)
    assert plan.solver.find_mode(objective, start, StoppingRule()).status == "success"
    result = plan.solver.find_mode(objective, start, StoppingRule(max_steps=1))
    assert result.status == "step_limit"
    with pytest.raises(pg.ConvergenceError, match="after 1 step"):
        result.check_status()


def test_secant_updates_match_textbook_bfgs_and_dfp():
    """Nocedal and Wright (2006), equations 6.19 and 6.13."""
    rng = np.random.default_rng(0)
    hessian, true_hessian = (rows.T @ rows for rows in rng.normal(size=(2, 8, 4)))
    step = rng.normal(size=4)
    change, modelled = true_hessian @ step, hessian @ step
    rank_one = np.outer(change, change) / (change @ step)
    bfgs = rank_one - np.outer(modelled, modelled) / (modelled @ step)
    np.testing.assert_allclose(compute_bfgs_update(step, change, modelled), bfgs)
    projection = np.eye(4) - np.outer(change, step) / (change @ step)
    dfp = projection @ hessian @ projection.T + rank_one - hessian
    np.testing.assert_allclose(compute_secant_update(step, change - modelled, change), dfp)


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson"])
def test_strong_sparse_ridge_needs_no_hessian_and_matches_the_dense_fit(family):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((6000, 200), density=0.1, rng=rng, format="csr")
    y = 1.0 * (X @ rng.normal(size=200) + rng.logistic(size=6000) > 0)
    strong, weak = (pg.glm(X, y, family=family, prior=pg.Ridge(lam)) for lam in (0.01, 1e-7))
    assert strong._estimate.known_preconditioner is None
    assert weak._estimate.known_preconditioner is not None
    assert_same_fit(strong, pg.glm(X.toarray(), y, family=family, prior=pg.Ridge(0.01)))
