"""``pg.fit_many`` gives what a loop of single fits gives, and reports those that fail."""

import pickle
import tracemalloc

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import statsmodels.formula.api as smf
from helpers import assert_matches, assert_same_fit
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import pplglm as pg
from pplglm import many


def simulate_stores(sizes=(60, 75, 90, 200), seed=0):
    rng, row_count = np.random.default_rng(seed), sum(sizes)
    store = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x = rng.normal(size=row_count)
    eta = 0.3 * store - 0.5 + 0.6 * x
    columns = {
        "store": [f"s{index}" for index in store],
        "x": 50 * store + 10 * x,
        "arm": rng.choice(list("abc"), row_count),
        "linear": 1e3 * (eta + rng.normal(size=row_count)),
        "logistic": rng.random(row_count) < expit(eta),
        "poisson": rng.poisson(rng.gamma(2, np.exp(eta))),
        "gamma": rng.gamma(3, np.exp(eta)),
        "w": rng.uniform(0.5, 2, row_count),
        "n": rng.integers(0, 4, row_count),
        "o": rng.normal(size=row_count) / 3,
    }
    aliases = {"probit": "logistic", "negative_binomial": "poisson", "student_t": "linear"}
    return pd.DataFrame(columns | {name: columns[source] for name, source in aliases.items()})


DATA = simulate_stores()
BATCHED_FAMILIES = ["linear", "logistic", "probit", "poisson"]


@pytest.fixture
def single_fit_indices(monkeypatch):
    """Record the problems that the batches leave to single fits."""
    indices, fit_problem = [], many._fit_problem
    monkeypatch.setattr(many, "_fit_problem", lambda *a: indices.append(a[2]) or fit_problem(*a))
    return indices


def assert_matches_single_fit(collection, key, expected):
    assert_matches(expected, collection.coef.loc[key], collection.stderr.loc[key])
    table = expected.summary(intervals="wald")
    actual = collection.summary().loc[key][table.columns]
    np.testing.assert_allclose(actual, table, rtol=1e-4, atol=1e-6 * expected.stderr.max())


@pytest.mark.parametrize("family", BATCHED_FAMILIES)
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"freq_weights": "n", "offset": "o"},
        {"weights": "w", "cov": "model"},
        {"prior": pg.Ridge(0.05, exclude=["x"]), "freq_weights": "n"},
    ],
    ids=["plain", "counts", "weights", "ridge"],
)
def test_batched_fits_match_single_fits(family, keywords, single_fit_indices):
    formula = f"{family} ~ x + arm"
    collection = pg.fit_many(formula, DATA, by="store", family=family, **keywords)
    assert not single_fit_indices and list(collection) == ["s0", "s1", "s2", "s3"]
    for key, rows in DATA.groupby("store"):
        expected = pg.glm(formula, rows, family=family, **keywords)
        assert_matches_single_fit(collection, key, expected)
    assert str(collection[key]) == str(expected)


@pytest.mark.parametrize(
    ("family", "keywords"),
    [
        ("gamma", {"weights": "w"}),
        ("negative_binomial", {}),
        ("student_t", {}),
        ("poisson", {"weights": "w"}),
        ("poisson", {"prior": dist.Normal(0.1, 0.2)}),
        ("logistic", {"prior": pg.WeaklyInformative()}),
        ("logistic", {"prior": pg.Jeffreys()}),
        ("linear", {"prior": dist.Normal(0, 50)}),
        ("linear", {"prior": pg.Ridge("loo", standardize=True)}),
        ("linear", {"prior": pg.Ridge(0.1, standardize=True)}),
        ("linear", {"cov": "HC3"}),
        ("linear", {"cluster": "n"}),
        ("linear", {"sigma": 900}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_other_models_match_single_fits(family, keywords):
    formula = f"{family} ~ x + arm"
    collection = pg.fit_many(formula, DATA, by="store", family=family, **keywords)
    expected = pg.glm(formula, DATA[DATA.store == "s3"], family=family, **keywords)
    assert_matches_single_fit(collection, "s3", expected)


def test_fits_match_statsmodels():
    collection = pg.fit_many("poisson ~ 0 + x + w", DATA, by=DATA.store, family="poisson")
    for key, rows in DATA.groupby("store"):
        expected = smf.poisson("poisson ~ 0 + x + w", rows).fit(disp=0, tol=1e-12)
        np.testing.assert_allclose(collection.coef.loc[key], expected.params, rtol=1e-7)
        np.testing.assert_allclose(collection.stderr.loc[key], expected.bse, rtol=1e-6)


def test_lasso_gives_coefficients_alone():
    collection = pg.fit_many("linear ~ x + arm", DATA, by="store", prior=pg.Lasso(50))
    expected = pg.linear("linear ~ x + arm", DATA[DATA.store == "s1"], prior=pg.Lasso(50))
    np.testing.assert_allclose(collection.coef.loc["s1"], expected.coef, atol=1e-6)
    assert collection.stderr.isna().all(axis=None)


@pytest.mark.parametrize("family", [*BATCHED_FAMILIES, "gamma"])
def test_columns_of_y_match_single_fits(family):
    X = DATA[["x", "w"]].mask(DATA.index.to_numpy()[:, None] == [[5, -1]])
    y = DATA[family].astype(float)
    Y = pd.DataFrame({"a": y, "b": y[::-1].to_numpy(), "gaps": y.mask(DATA.o > 0.5)})
    keywords = {"family": family, "missing": "drop", "offset": DATA.o, "freq_weights": DATA.n}
    collection = pg.fit_many(X, Y, **keywords)
    for name, column in Y.items():
        assert_matches_single_fit(collection, name, pg.glm(X, column, **keywords))
    assert_same_fit(collection["b"], pg.glm(X, Y.b, **keywords))


def test_each_column_of_y_has_its_own_labels_and_errors():
    label, X = DATA.logistic, scipy.sparse.csr_array(DATA[["x"]].to_numpy())
    Y = {"bool": label, "sign": 2 * label - 1, "text": label.map({True: "y", False: "n"})}
    collection = pg.fit_many(X, pd.DataFrame(Y | {"count": DATA.n}), family="logistic")
    assert list(collection.errors) == ["count"]
    np.testing.assert_allclose(collection.coef[:3], [pg.logistic(X, label).coef] * 3, rtol=1e-7)
    rates = pg.fit_many(X, np.column_stack([DATA.poisson, DATA.gamma]), family="poisson")
    assert_matches_single_fit(rates, 1, pg.glm(X, DATA.gamma, family="poisson"))


@pytest.mark.parametrize("cov", [None, "HC1"], ids=["batched", "single"])
def test_irregular_groups_do_not_stop_the_rest(cov):
    rows = DATA[DATA.store == "s3"]
    groups = {
        "regular": rows,
        "lacks a level": rows[rows.arm != "c"],
        "lacks the baseline": rows[rows.arm != "a"],
        "constant": rows.assign(x=0.1),
        "separated": rows.assign(logistic=rows.x > 150),
        "separated by a level": rows.assign(logistic=rows.logistic | (rows.arm == "b")),
        "no events": rows.assign(logistic=False),
        "one row": rows[:1],
    }
    data = pd.concat(group.assign(store=name) for name, group in groups.items())
    collection = pg.fit_many("logistic ~ x + arm", data, by="store", family="logistic", cov=cov)
    errors = collection.errors
    assert set(groups) - set(errors) == {"regular", "lacks a level"}
    assert isinstance(errors["lacks the baseline"], pg.CollinearityError)
    assert isinstance(errors["separated by a level"], pg.SeparationError)
    assert collection.coef.loc[list(errors)].isna().all(axis=None) and "6 failed" in str(collection)
    expected = pg.logistic("logistic ~ x + arm", groups["lacks a level"], cov=cov)
    for table, values in ((collection.coef, expected.coef), (collection.stderr, expected.stderr)):
        np.testing.assert_allclose(table.loc["lacks a level"], [*values, np.nan], rtol=1e-6)
    assert np.isnan(collection["lacks a level"].coef["arm[T.c]"])
    with pytest.raises(pg.SeparationError):
        collection["separated"]


@given(st.integers(0, 999), st.sampled_from(BATCHED_FAMILIES))
def test_small_groups_succeed_or_fail_as_single_fits_do(seed, family):
    data, formula = simulate_stores((1, 2, 3, 4, 6, 9), seed), f"{family} ~ x + w"
    collection = pg.fit_many(formula, data, by="store", family=family)
    for key, rows in data.groupby("store"):
        try:
            expected = pg.glm(formula, rows, family=family)
        except pg.Error:
            assert key in collection.errors
        else:
            assert_matches(expected, collection.coef.loc[key], collection.stderr.loc[key])


@pytest.mark.parametrize(
    "keywords", [{"intercept": False}, {"prior": pg.WeaklyInformative()}], ids=str
)
def test_group_with_one_class_or_no_rows_is_an_error(keywords):
    y = DATA.logistic.astype(float).mask(DATA.store == "s0", 0).mask(DATA.store == "s1")
    X = DATA[["o"]]
    collection = pg.fit_many(X, y, by=[DATA.store], family="logistic", missing="drop", **keywords)
    assert "one class" in str(collection.errors["s0"]) and "no rows" in str(collection.errors["s1"])
    assert collection.coef.isna().all(axis=1).tolist() == [True, True, False, False]


def test_errors_of_a_group_with_labels_do_not_depend_on_groups_with_proportions():
    has_labels = DATA.store == "s0"
    data = DATA.assign(y=(DATA.n / 4).mask(has_labels, 1.0 * DATA.logistic), w=4 - 1.5 * has_labels)
    collection = pg.fit_many("y ~ x", data, by="store", family="logistic", weights="w")
    for key in ("s0", "s1"):
        expected = pg.logistic("y ~ x", data[data.store == key], weights="w")
        assert_matches_single_fit(collection, key, expected)


def test_fit_without_standard_errors_keeps_its_coefficients_and_the_reason():
    collection = pg.fit_many("gamma ~ x", DATA, by="store", family="poisson", prior=pg.Ridge(0.1))
    assert collection.coef.notna().all(axis=None) and 'cov="model"' in str(collection.errors["s0"])


def test_constant_first_column_fails_alone():
    Y = np.column_stack([np.ones(len(DATA)), DATA.linear])
    assert list(pg.fit_many(DATA[["x"]], Y, prior=pg.WeaklyInformative()).errors) == [0]


def test_masked_and_sparse_y_equal_dense_y():
    X, Y = DATA[["x"]].to_numpy(), DATA[["n", "poisson"]].to_numpy()
    assert pg.fit_many(X, scipy.sparse.csr_array(Y)).coef.equals(pg.fit_many(X, Y).coef)
    collection = pg.fit_many(X, np.ma.masked_array(Y, Y > 5), missing="drop")
    is_kept = Y[:, 1] <= 5
    assert_matches_single_fit(collection, 1, pg.linear(X[is_kept], Y[is_kept, 1]))


def test_keys_follow_the_columns_in_by():
    data = DATA[["linear", "x", "store", "n"]].assign(store=DATA.store.mask(DATA.index == 0))
    with pytest.raises(pg.DataError, match="missing"):
        pg.fit_many("linear ~ .", data, by=["store", "n"])
    collection = pg.fit_many("linear ~ .", pl.from_pandas(data), by=["store", "n"], missing="drop")
    assert list(collection) == [key for key, _ in data.groupby(["store", "n"])]
    assert collection.summary().index.names == ["store", "n", "term"]
    rows = data[(data.store == "s3") & (data.n == 2)]
    loaded = pickle.loads(pickle.dumps(collection))
    assert_same_fit(loaded["s3", 2], pg.linear("linear ~ x", rows))
    arrays = pg.fit_many(data[["x", "n"]], data.linear, by="n")
    assert_same_fit(arrays[2], pg.linear("linear ~ x", data[data.n == 2]))


def test_refit_of_modified_data_raises():
    X, Y = DATA[["x"]].to_numpy(copy=True), DATA[["linear", "gamma"]].to_numpy(copy=True)
    collection = pg.fit_many(X, Y)
    Y *= 2
    with pytest.raises(pg.DataError, match="changed in place"):
        collection[0]


def test_memory_is_bounded_by_the_data():
    rng = np.random.default_rng(0)
    X, y, groups = rng.normal(size=(10**6, 2)), rng.normal(size=10**6), np.arange(10**6) % 10**5
    tracemalloc.start()
    collection = pg.fit_many(X, y, by=groups)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(collection) == 10**5 and not collection.errors and peak < 8 * X.nbytes


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (("linear ~ x", DATA), {}, "requires by="),
        ((DATA[["x"]], DATA.linear), {}, "requires by="),
        ((DATA[["x"]], [[1, 2], [3]]), {}, "requires by="),
        (("linear ~ x", DATA), {"by": "stor"}, "'store'"),
        (("linear ~ x", DATA), {"by": [1, 2]}, "by"),
        (("linear ~ x + (1 | arm)", DATA), {"by": "store"}, "no random effects"),
        (("linear ~ x", DATA), {"by": "store", "prior": {"z": dist.Normal()}}, "no term 'z'"),
        (("linear ~ x", DATA), {"by": "store", "cov": "HC9"}, "cov must be"),
        ((DATA[["x"]], DATA[["linear"]][::-1]), {}, "index"),
    ],
)
def test_invalid_call_raises_once(arguments, keywords, message):
    with pytest.raises(pg.DataError, match=message):
        pg.fit_many(*arguments, **keywords)
