"""Separated data raises an error that names the terms, and nearly separated data is fitted."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import REFERENCE, add_intercept, assert_matches, needs_reference, solve_logistic_newton
from scipy import optimize

import pplglm as pg


def generate_separated_cases(row_count):
    """Yield a table, a response that it separates, and the separating columns."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["a", "b", "noise"])
    random_label, rare = rng.integers(0, 2, row_count), np.arange(row_count) < 4
    other = np.roll(rare, 10)
    yield table, table.a > 0.3, ["a"]
    yield table, table.a + table.b > 0, ["a", "b"]
    yield table.assign(rare=rare), random_label | rare, ["rare"]
    yield table.assign(rare=rare, other=other), (random_label | rare) & ~other, ["rare", "other"]
    yield table.assign(b=table.a + rare), random_label | rare, ["a", "b"]
    yield table.assign(a=1e9 + 1e3 * rare), random_label | rare, ["a"]


@pytest.mark.parametrize("row_count", [100, 40_000])
@pytest.mark.parametrize("case_index", range(6))
def test_separation_error_names_separating_columns(row_count, case_index):
    table, y, names = list(generate_separated_cases(row_count))[case_index]
    with pytest.raises(pg.SeparationError, match=r"prior=pg\.Jeffreys\(\)") as error_info:
        pg.logistic(table, y)
    assert [name for name in table if repr(name) in str(error_info.value)] == names
    assert pg.logistic(table, y, prior=pg.Ridge(0.01)).convergence.converged


def test_separation_raises_unless_separating_term_has_prior():
    data = {"x": [0, 0, 0, 1, 1], "z": [1, 2, 3, 1, 2], "y": [0, 1, 0, 1, 1]}
    with pytest.raises(pg.SeparationError, match="'x'"):
        pg.logistic("y ~ x", data)
    with pytest.raises(pg.SeparationError, match="'x'"):
        pg.logistic("y ~ x + z", data, prior={"z": dist.Normal()})
    fit = pg.logistic("y ~ x + z", data, prior={"x": dist.Normal(), "z": dist.Normal()})
    assert fit.coef["x"] > 0
    with pytest.raises(pg.SeparationError, match="'x0'"):
        pg.logistic([0, 1], [0.5, 1], weights=[4, 4])


@needs_reference
def test_published_separated_datasets_raise():
    with pytest.raises(pg.SeparationError, match="by 'NV':"):
        pg.logistic("HG ~ NV + PI + EH", pd.read_csv(REFERENCE / "separation" / "endometrial.csv"))
    with pytest.raises(pg.SeparationError, match="by 'dia':"):
        pg.logistic(
            "case ~ age + oc + vic + vicl + vis + dia",
            pd.read_csv(REFERENCE / "separation" / "sex2.csv"),
        )


@pytest.mark.parametrize("row_count", [40, 5000])
@pytest.mark.parametrize("gap", [1e-2, 1e-4, 1e-7])
def test_single_overlapping_pair_gives_finite_mle(row_count, gap):
    x = np.append(np.linspace(-1, 1, row_count), [-gap, gap])
    y = np.append(x[:-2] > 0, [1, 0])
    coef, cov = solve_logistic_newton(add_intercept(x), y)
    assert_matches(pg.logistic(x, y), coef, np.sqrt(cov.diagonal()))


def test_failed_linear_program_raises_convergence_error(monkeypatch):
    monkeypatch.setattr(
        optimize, "linprog", lambda *_, **__: optimize.OptimizeResult(status=4, success=False)
    )
    with pytest.raises(pg.ConvergenceError, match="nearly separated"):
        pg.logistic([0, 0, 0, 1, 1], [0, 1, 0, 1, 1])
