"""Absorbed fixed effects, against fixest and against the same model with dummies."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from panel_data import create_panel
from scipy.optimize import linprog

import pplglm as pg
from pplglm.design.level_matrix import LevelMatrix

PANEL = create_panel()
TWO_WAY = "x + z | worker + plant"


def create_doubled_normal(eta):
    return dist.Normal(2 * eta, numpyro.sample("sigma", dist.HalfNormal(30)))


# From fixest 0.14.2. It needs ssc(K.exact=TRUE) to count components, and ssc(K.adj=FALSE) for
# Poisson's model errors.
@pytest.mark.parametrize(
    ("formula", "component_count", "keywords", "coef", "stderr"),
    [
        (f"y ~ {TWO_WAY}", 1, {}, 0.35002913, 0.035827271),
        (f"y ~ {TWO_WAY}", 1, {"cov": "HC1"}, 0.35002913, 0.037137623),
        (f"y ~ {TWO_WAY}", 1, {"cluster": "region"}, 0.35002913, 0.032901518),
        (f"y ~ {TWO_WAY}", 1, {"cluster": "year"}, 0.35002913, 0.027498697),
        (f"y ~ {TWO_WAY}", 1, {"cluster": ["region", "year"]}, 0.35002913, 0.029576680),
        (f"y ~ {TWO_WAY} + year", 1, {}, 0.35564044, 0.036135837),
        (f"y ~ {TWO_WAY} + year", 1, {"cluster": ["region", "plant"]}, 0.35564044, 0.034879349),
        ("y ~ x + z | worker + g^year", 1, {"cluster": "region"}, 0.34774045, 0.035289208),
        (f"y ~ {TWO_WAY}", 2, {}, 0.35005068, 0.035766332),
        (f"y ~ {TWO_WAY}", 2, {"cluster": ["region", "plant"]}, 0.35005068, 0.036008996),
        (f"visits ~ {TWO_WAY}", 1, {}, 0.23046885, 0.017578641),
        (f"visits ~ {TWO_WAY}", 1, {"cov": "HC1"}, 0.23046885, 0.045006713),
        (f"visits ~ {TWO_WAY}", 1, {"cluster": "region"}, 0.23046885, 0.032408763),
        (f"visits ~ {TWO_WAY}", 1, {"cluster": ["region", "year"]}, 0.23046885, 0.022449627),
    ],
)
def test_matches_fixest(formula, component_count, keywords, coef, stderr):
    family = "linear" if formula.startswith("y") else "poisson"
    fit = pg.glm(formula, create_panel(component_count), family=family, **keywords)
    assert (fit.coef.x, fit.stderr.x) == pytest.approx((coef, stderr), rel=1e-6)


def test_within_r_squared_matches_fixest():
    fit = pg.linear(f"y ~ {TWO_WAY}", PANEL)
    assert fit.statistics["within_r_squared"] == pytest.approx(0.399002, abs=1e-6)
    assert "worker fixed effects" in str(pg.table([fit, pg.linear("y ~ x", PANEL)]))


@pytest.mark.parametrize(
    ("response", "keywords"),
    [
        ("y", {"weights": "w", "offset": "z"}),
        ("y", {"freq_weights": "w", "cov": "HC1"}),
        ("y", {"prior": pg.Ridge(0.1, exclude=["C(plant)", "C(year)"])}),
        ("y", {"family": create_doubled_normal}),
        ("hit", {"family": "logistic"}),
        ("hit", {"family": "probit"}),
        ("visits", {"family": "poisson", "offset": "z", "cov": "quasi"}),
        ("visits", {"family": "negative_binomial"}),
        ("cost", {"family": "gamma"}),
        ("cost", {"family": "weibull", "right_censored": "flag"}),
        ("grade", {"family": "ordinal"}),
    ],
)
def test_equals_fit_with_dummies(response, keywords):
    dummies = pg.glm(f"{response} ~ x + z + C(plant) + C(year)", PANEL, **keywords)
    keywords = keywords | ({"prior": pg.Ridge(0.1)} if "prior" in keywords else {})
    fit = pg.glm(f"{response} ~ x + z | plant + year", PANEL, **keywords)
    stderr = dummies.stderr[["x", "z"]]
    np.testing.assert_allclose(fit.coef / stderr, dummies.coef[["x", "z"]] / stderr, atol=1e-6)
    np.testing.assert_allclose(fit.stderr, stderr, rtol=1e-4)
    np.testing.assert_allclose(fit.predict(PANEL), dummies.predict(PANEL), rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose([fit.aic, fit.edf], [dummies.aic, dummies.edf])
    if keywords.get("cov") != "HC1":
        actual, expected = (f.average_predictions(by="year") for f in (fit, dummies))
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_random_sparse_panel_matches_least_squares(seed):
    rng, row_count = np.random.default_rng(seed), 400
    worker = rng.integers(120, size=row_count)
    firm = worker // 3 + (rng.random(row_count) < [0.1, 0.5][seed % 2])
    codes = [worker, firm, rng.integers(30, size=row_count)][: 2 + seed % 3 // 2]
    data = pd.DataFrame(dict(zip("abc", codes)))
    x, y = rng.normal(size=(2, row_count))
    fit = pg.linear(f"y ~ x | {' + '.join(data)}", data.assign(x=x, y=y))
    X = np.column_stack([x, pd.get_dummies(data.astype(str))])
    coef, _, rank, _ = np.linalg.lstsq(X, y, 1e-10)
    assert fit.coef.x == pytest.approx(coef[0], abs=1e-8)
    assert fit.sigma**2 == pytest.approx(((y - X @ coef) ** 2).sum() / (row_count - rank))


@pytest.mark.parametrize("max_cost", [0, np.inf])
def test_long_chain_of_firms_is_solved_exactly(max_cost, monkeypatch):
    """Each worker links two neighbouring firms, which is the slowest case for Jacobi's steps."""
    monkeypatch.setattr("pplglm.linalg.schur_cg._MAX_FACTORIZATION_COST", max_cost)
    worker = np.arange(12_000) // 4
    firm, effects = worker + np.arange(12_000) % 2, np.random.default_rng(0).normal(size=6001)
    matrix = LevelMatrix((firm, worker), (3001, 3000))
    target = matrix.multiply_vector(effects)
    gram = matrix.compute_gram(np.ones(12_000))
    solution = gram.solve_system(
        matrix.multiply_transpose(target), lambda quadratic_form: 1e-20 * quadratic_form
    )
    np.testing.assert_allclose(matrix.multiply_vector(solution), target, atol=1e-7)


def test_uninformative_rows_are_dropped_and_counted():
    data = PANEL.assign(visits=np.where(PANEL.worker < 3, 0, PANEL.visits + 1)).iloc[:-3]
    fit = pg.glm(f"visits ~ {TWO_WAY}", data, family="poisson")
    assert "Rows dropped: 1 singletons, 12 perfectly predicted" in str(fit)
    assert list(fit.fixed_effects["worker"].index) == list(range(3, 149))
    expected = pg.glm(f"visits ~ {TWO_WAY}", data.iloc[12:-1], family="poisson")
    np.testing.assert_allclose(fit.summary(), expected.summary(), rtol=1e-6)
    assert fit.predict(data).isna().sum() == 13


def test_effects_sum_to_prediction_which_is_nan_across_components():
    data = create_panel(2)
    fit = pg.linear(f"y ~ {TWO_WAY}", data)
    effects = sum(data[name].map(table) for name, table in fit.fixed_effects.items())
    np.testing.assert_allclose(data[["x", "z"]] @ fit.coef + effects, fit.fitted, atol=1e-8)
    new = pd.DataFrame({"x": 0, "z": 0, "worker": [0, 0, 999], "plant": [14, 15, 0]})
    assert fit.predict(new, unseen="nan").isna().tolist() == [False, True, True]
    with pytest.raises(pg.DataError, match="999"):
        fit.predict(new)


def test_absorbed_regressor_is_named_or_dropped():
    formula = f"y ~ I(region + plant) + {TWO_WAY}"
    with pytest.raises(pg.CollinearityError, match=r"absorb 'I\(region \+ plant\)':"):
        pg.linear(formula, PANEL)
    coef = pg.linear(formula, PANEL, collinear="drop").coef
    np.testing.assert_allclose(coef[:2], [np.nan, 0.35002913])
    fit = pg.linear("y ~ x * region | worker", PANEL, collinear="drop")
    assert fit.marginal_effects().effect.isna().tolist() == [False, True]


def test_separation_by_slope_and_factors_together_is_found():
    separator = np.sin(PANEL.worker) + PANEL.plant + ((PANEL.visits == 0) & PANEL.flag)
    data, formula = PANEL.assign(separator=separator), f"visits ~ separator + {TWO_WAY}"
    with pytest.raises(pg.SeparationError, match="'separator' can predict"):
        pg.glm(formula, data, family="poisson")
    fit = pg.glm(formula, data, family="poisson", prior=pg.WeaklyInformative())
    assert fit.coef.separator < 0


def count_separated_rows(X, signs):
    """Solve the definition of separation as one linear program over all the rows."""
    row_count, column_count = X.shape
    constraints = np.hstack([-signs[:, None] * X, np.eye(row_count)])
    costs, bounds = np.zeros(column_count + row_count), [(None, None)] * column_count
    costs[column_count:], bounds = -1, bounds + [(0, 1)] * row_count
    return round(-linprog(costs, constraints, np.zeros(row_count), bounds=bounds).fun)


@pytest.mark.parametrize("seed", range(12))
def test_separation_by_three_factors_matches_linear_program(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({name: rng.integers(12, size=70) for name in "abc"})
    dummies = pd.get_dummies(data.astype(str)).to_numpy(float)
    x, y = rng.normal(size=70), rng.integers(2, size=70)
    count, total = (count_separated_rows(X, 2 * y - 1) for X in (dummies, np.c_[x, dummies]))
    if count == total < 70:
        assert len(pg.logistic("y ~ x | a + b + c", data.assign(x=x, y=y)).fitted) == 70 - count
    else:
        with pytest.raises((pg.SeparationError, pg.DataError)):
            pg.logistic("y ~ x | a + b + c", data.assign(x=x, y=y))


def test_zeros_beside_large_counts_are_not_separated():
    level = np.repeat([0, 1], 50)
    count = np.random.default_rng(0).poisson(np.where(level, 1e6, 1))
    x = (count == 0) * (-1.0) ** np.cumsum(count == 0)
    data = pd.DataFrame({"level": level, "n": count, "x": x})
    fits = (pg.glm(f"n ~ x {rhs}", data, family="poisson") for rhs in ("| level", "+ C(level)"))
    np.testing.assert_allclose(*(fit.stderr.x for fit in fits), rtol=1e-5)


def test_exact_fit_and_absorbed_offset():
    data = PANEL.assign(y=0.3 * PANEL.worker + 0.7 * PANEL.plant, shift=30 * PANEL.plant)
    assert pg.linear(f"y ~ {TWO_WAY}", data).sigma == 0
    fit = pg.glm(f"visits ~ {TWO_WAY}", data, family="poisson", offset="shift")
    assert fit.coef.x == pytest.approx(0.23046885)


def test_three_poorly_connected_factors_predict_their_rows():
    rng, worker = np.random.default_rng(0), np.arange(12_000) // 4
    moved, own = rng.integers(300, size=(2, 12_000))
    firm = np.where(rng.random(12_000) < 0.03, moved, own[worker])
    data = pd.DataFrame(
        {"worker": worker, "firm": firm, "year": np.arange(12_000) % 4 + worker % 6}
    )
    data[["x", "y"]] = rng.normal(size=(12_000, 2))
    residuals = data.y - pg.linear("y ~ x | worker + firm + year", data).predict(data)
    assert residuals.notna().all() and residuals.groupby(firm).sum().abs().max() < 1e-6


def test_anova_matches_that_of_dummies():
    actual = pg.anova(*(pg.linear(f"y ~ {rhs}", PANEL) for rhs in ("x | worker", TWO_WAY)))
    formulas = "y ~ x + C(worker)", "y ~ x + z + C(worker) + C(plant)"
    expected = pg.anova(*(pg.linear(formula, PANEL) for formula in formulas))
    np.testing.assert_allclose(actual.p, expected.p, rtol=1e-6)


def test_two_factors_as_dummies_take_many_clusters():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"worker": np.arange(16_000) // 8, "firm": rng.integers(1200, size=16_000)})
    data[["x", "y"]] = rng.normal(size=(16_000, 2))
    dummies, absorbed = (
        pg.linear(formula, data, cluster="worker", cov="HC0").stderr.x
        for formula in ("y ~ x + C(worker) + C(firm)", "y ~ x | worker + firm")
    )
    assert dummies == pytest.approx(absorbed)


def test_clustered_intervals_cover():
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(200):
        x, noise = rng.normal(size=(2, 600)) * rng.normal(size=(2, 150))[:, PANEL.worker]
        data = PANEL.assign(x=x + PANEL.plant, y=x + PANEL.worker % 5 + noise)
        row = pg.linear("y ~ x | worker + plant", data, cluster="worker").summary().loc["x"]
        covered_count += row.lower < 1 < row.upper
    assert 0.90 < covered_count / 200 < 0.98


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pg.linear("y ~ x | worker[z]", PANEL), "Only factors"),
        (lambda: pg.linear("y ~ x + (1 | g) | worker", PANEL), "do not combine"),
        (lambda: pg.glm("g ~ x | worker", PANEL, family="multinomial"), "one linear predictor"),
        (lambda: pg.ridge_path("y ~ x | worker", PANEL), "takes no fixed effects"),
        (lambda: pg.linear("y ~ x | worker", PANEL, cov="HC3"), "leverages"),
        (lambda: pg.linear("y ~ x | worker", PANEL).sample(), "as coefficients"),
        (lambda: pg.linear("y ~ x | worker", PANEL).predict(interval="mean"), "no intervals"),
        (lambda: pg.linear("y ~ x | worker:year", PANEL), "every row exactly"),
    ],
)
def test_unsupported_use_is_refused(call, message):
    with pytest.raises(pg.DataError, match=message):
        call()
