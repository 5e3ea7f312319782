"""Fits on JAX arrays that are sharded by rows: they equal the host's, and no rows come back."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from device_helpers import ROW_COUNT, assert_agrees, call_on_both, record_transfers, shard_rows
from helpers import add_intercept, assert_matches, simulate_arrays, solve_logistic_newton

import pplglm as pg
from pplglm.design import device_passes
from pplglm.families import FAMILIES
from pplglm.solvers import newton

X, Y, LABEL = simulate_arrays(ROW_COUNT, 3)
X = X.astype(np.float32)
RNG = np.random.default_rng(1)
WEIGHTS, OFFSET = RNG.uniform(0.5, 3, ROW_COUNT), RNG.normal(size=ROW_COUNT) / 2
COUNTS = RNG.poisson(np.exp(Y / 2)) * (RNG.random(ROW_COUNT) < 0.7)
CLASSES = np.digitize(Y, [-0.5, 1])
RESPONSES = {
    "linear": Y,
    "student_t": Y,
    "logistic": LABEL,
    "probit": LABEL > 0,
    "multinomial": CLASSES,
    "ordinal": CLASSES,
    "beta": 1 / (1 + np.exp(-Y)),
    "tweedie": np.exp(Y / 2) * (COUNTS > 0),
} | dict.fromkeys(["gamma", "lognormal", "weibull"], np.exp(Y / 2))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_every_family_matches_host(family):
    assert_agrees(*call_on_both(pg.glm, X, RESPONSES.get(family, COUNTS), family=family))


def laplace_smoothed(eta):
    return dist.SoftLaplace(eta, numpyro.sample("scale", dist.HalfNormal(5.0)))


@pytest.mark.parametrize(
    "keywords",
    [
        {"weights": WEIGHTS, "offset": OFFSET, "cov": "HC3"},
        {"prior": pg.Ridge("loo", standardize=True), "freq_weights": np.ceil(WEIGHTS)},
        {"prior": pg.Lasso(0.05, exclude=["x0"])},
        {"parameters": {"sigma": "~ x1"}},
        {"right_censored": Y > 1.5},
        {"family": laplace_smoothed, "intercept": False},
    ],
    ids=lambda keywords: "-".join(keywords),
)
def test_options_match_host(keywords):
    fit, expected = call_on_both(pg.glm, X, Y, **{"family": "linear"} | keywords)
    np.testing.assert_allclose(fit.coef, expected.coef, rtol=1e-6, atol=1e-9)
    assert fit.loglik == pytest.approx(expected.loglik, rel=1e-9)
    if not isinstance(keywords.get("prior"), pg.Lasso):
        assert_agrees(fit, expected)


def test_bytes_to_host_do_not_grow_with_rows(monkeypatch):
    """The larger fit also takes its rows in chunks, and starts from a pilot."""
    monkeypatch.setattr(device_passes, "_MIN_CHUNK_SIZE", 2**15)
    monkeypatch.setattr(newton, "_MIN_DEVICE_PILOT_SIZE", 1)
    byte_counts = []
    for row_count in (ROW_COUNT, 50 * ROW_COUNT):
        X, _, label = simulate_arrays(row_count, 3)
        X = X.astype(np.float32)
        with record_transfers() as copies:
            fit = pg.logistic(shard_rows(X), shard_rows(label))
            assert fit.stderr.notna().all()
        byte_counts.append(sum(copy.nbytes for copy in copies))
    coef, covariance = solve_logistic_newton(add_intercept(X), label)
    assert_matches(fit, coef, np.sqrt(covariance.diagonal()))
    assert 0 < byte_counts[1] < 2 * byte_counts[0] < 2 * ROW_COUNT
    expected = 1 / (1 + np.exp(-add_intercept(X) @ coef))
    np.testing.assert_allclose(fit.fitted, expected, atol=1e-8)


@pytest.mark.parametrize(("function", "y"), [(pg.linear, Y), (pg.logistic, LABEL)])
def test_ill_conditioned_fit_matches_host(function, y):
    columns = np.column_stack([X[:, 0] + 1e6, X[:, 1], X[:, 1] + 1e-7 * OFFSET])
    assert_agrees(*call_on_both(function, columns, y))


@pytest.mark.parametrize("function", [pg.ridge_path, pg.lasso_path])
@pytest.mark.parametrize(("family", "y"), [("linear", Y), ("logistic", LABEL)])
def test_paths_match_host(function, family, y):
    def compute_tables(X, y):
        path = function(X, y, family=family, lams=[0.1, 0.001])
        return path.coef, path.table

    for table, expected in zip(*call_on_both(compute_tables, X, y)):
        pd.testing.assert_frame_equal(table, expected, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(("family", "y"), [("linear", Y), ("logistic", LABEL)])
def test_many_fits_match_host(family, y):
    groups = [*np.arange(ROW_COUNT - 3) % 7, 7, 7, 7]  # the last group is too small to fit
    by_group = call_on_both(lambda X, y: pg.fit_many(X, y, by=groups, family=family), X, y)
    by_column = call_on_both(pg.fit_many, X, np.column_stack([y, y[::-1]]), family=family)
    assert list(by_group[0].errors) == [7]
    for fits, expected in (by_group, by_column):
        pd.testing.assert_frame_equal(fits.coef, expected.coef, rtol=1e-6)
        pd.testing.assert_frame_equal(fits.stderr, expected.stderr, rtol=1e-6)
        assert_agrees(fits[1], expected[1])


@pytest.mark.parametrize("method", ["nuts", "auto"])
def test_sampling_reads_only_response_on_host(method):
    """ArviZ's groups hold y, and X too if it is small."""
    fit, expected = call_on_both(pg.logistic, X, LABEL)
    with record_transfers() as copies:
        draws = fit.sample(200, chains=2, warmup=100, method=method).posterior
    assert sum(len(copy) == ROW_COUNT for copy in copies if copy.ndim) == 2
    for term in fit.coef.index:
        mean, sd = draws["coef"].sel(term=term).mean(), draws["coef"].sel(term=term).std()
        assert abs(mean - expected.coef[term]) < 0.4 * expected.stderr[term]
        assert sd == pytest.approx(expected.stderr[term], rel=0.25)


def test_user_optimizer_runs_on_devices():
    fit, expected = call_on_both(pg.logistic, X, LABEL, optimizer=optax.sgd(0.9))
    np.testing.assert_allclose(fit.coef, expected.coef, rtol=1e-5)


def test_prediction_returns_only_values_by_row():
    fit = pg.logistic(X, LABEL)
    with record_transfers() as copies:
        predictions = fit.predict(shard_rows(X), interval="mean")
    assert [copy.shape for copy in copies] == [(ROW_COUNT,)] * 2
    pd.testing.assert_frame_equal(predictions, fit.predict(X, interval="mean"), rtol=1e-10)
