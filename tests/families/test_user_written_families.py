"""Families that are defined by a user's NumPyro function."""

import pickle
from dataclasses import replace

import dask.dataframe as dd
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.sparse
import statsmodels.api as sm
import statsmodels.formula.api as smf
from doc_examples import EXAMPLE_PATTERN
from family_references import FLAT_POSITIVE, beta, simulate_family_frame
from helpers import (
    ROOT,
    add_intercept,
    assert_matches,
    assert_same_fit,
    load_dataset,
    simulate_arrays,
    simulate_frame,
)
from numpyro.infer.util import log_density
from scipy import stats
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.othermod.betareg import BetaModel

import pplglm as pg
from pplglm.families import FAMILIES


def lognormal(eta):
    return dist.LogNormal(eta, numpyro.sample("scale", FLAT_POSITIVE))


def test_beta_regression_matches_statsmodels():
    data = load_dataset("star98").eval("proportion = NABOVE / (NABOVE + NBELOW)")
    formula = "proportion ~ LOWINC + PERASIAN + PERBLACK"
    model = BetaModel.from_formula(formula, data)
    fit = pg.glm(formula, data, family=beta, cov="model")
    reference = model.fit(model.fit(disp=0).params, method="newton", tol=1e-13, disp=0)
    assert_matches(fit, reference.params[:-1], reference.bse[:-1])
    assert np.log(fit.mode["phi"]) == pytest.approx(reference.params.iloc[-1])
    phi = fit.mode["phi"]
    assert f"phi {phi:.4g} (stderr {phi * reference.bse.iloc[-1]:.4g})" in str(fit)
    unpickled = pickle.loads(pickle.dumps(fit))
    np.testing.assert_allclose(unpickled.predict(data), reference.fittedvalues)


def test_mean_interval_includes_auxiliary_parameter_uncertainty():
    y = np.random.default_rng(0).lognormal(0, 2, 200)
    fit, variance = pg.glm("y ~ 1", {"y": y}, family=lognormal), np.log(y).var()
    sd = np.sqrt(variance / 200 + variance**2 / 400)
    expected = np.log(y).mean() + variance / 2 + np.array([0, -1, 1]) * stats.norm.ppf(0.975) * sd
    np.testing.assert_allclose(np.log(fit.predict(interval="mean").iloc[0]), expected)


@pytest.mark.parametrize("row_count", [500, 50_000])
@pytest.mark.parametrize("layout", ["dense", "sparse", "dask"])
def test_replacing_builtin_family_function_changes_every_result(row_count, layout, monkeypatch):
    def probit(eta):
        return dist.Bernoulli(jax.scipy.special.ndtr(eta))

    monkeypatch.setitem(FAMILIES, "logistic", replace(FAMILIES["logistic"], function=probit))
    X, _, label = simulate_arrays(row_count, 2)
    reference = sm.Probit(label, add_intercept(X)).fit(tol=1e-12, disp=0)
    dask_array = dd.from_array(X, chunksize=row_count // 2).to_dask_array(lengths=True)
    matrices = {"dense": X, "sparse": scipy.sparse.csr_array(X), "dask": dask_array}
    fit = pg.logistic(matrices[layout], label)
    assert_matches(fit, reference.params, reference.bse)
    assert fit.loglik == pytest.approx(reference.llf)
    draws = fit.sample(250).posterior["coef"].to_numpy().reshape(-1, 3)
    assert (abs(draws.mean(0) - reference.params) < 0.25 * reference.bse).all()
    np.testing.assert_allclose(draws.std(0), reference.bse, rtol=0.15)
    values = {"coef": reference.params}
    density = log_density(pg.models.logistic, (add_intercept(X), label), {}, values)[0]
    assert density == pytest.approx(reference.llf, rel=1e-3)


def test_family_closure_is_captured_at_fit_time():
    data, df = simulate_family_frame("student_t"), [4.0]

    def family(eta):
        return dist.StudentT(df[0], eta, numpyro.sample("scale", FLAT_POSITIVE))

    first_fit = pg.glm("y ~ b", data, family=family)
    df[0] = 1e9
    assert_same_fit(first_fit, pg.glm("y ~ b", data, family="student_t"))
    np.testing.assert_allclose(
        pg.glm("y ~ b", data, family=family).coef, pg.linear("y ~ b", data).coef
    )


def test_auxiliary_prior_is_included_in_mode():
    def family(eta):
        return dist.Normal(eta, numpyro.sample("noise", dist.Exponential(20.0)))

    data = simulate_frame()
    fit = pg.glm("y ~ a", data, family=family)
    expected = pg.linear("y ~ a", data, sigma=dist.Exponential(20.0)).mode["sigma"]
    assert fit.mode["noise"] == pytest.approx(expected)
    assert "noise ~ Exponential" in str(fit)


def test_vector_auxiliary_parameter_matches_statsmodels_ordered_logit():
    def family(eta):
        prior = dist.ImproperUniform(dist.constraints.ordered_vector, (), (3,))
        return dist.OrderedLogistic(eta, numpyro.sample("cutpoints", prior))

    X, y, _ = simulate_arrays(400, 2)
    X, grade = (X - X.mean(0)) / X.std(0), np.digitize(y, [-0.5, 0.3, 1.2])
    model = OrderedModel(grade, X, distr="logit")
    reference = model.fit(model.fit(method="bfgs", disp=0).params, method="newton", disp=0)
    fit = pg.glm(X, grade, family=family, intercept=False)
    np.testing.assert_allclose(fit.coef, reference.params[:2], rtol=1e-5)
    np.testing.assert_allclose(fit.stderr, reference.bse[:2], rtol=1e-4)


def test_documented_example_family_matches_statsmodels(monkeypatch):
    namespace = {}
    exec(EXAMPLE_PATTERN.search((ROOT / "docs" / "architecture.md").read_text())[1], namespace)
    monkeypatch.setitem(FAMILIES, "exponential", namespace["FAMILY"])
    data = simulate_family_frame("gamma")
    model = smf.glm("y ~ a + b", data, family=sm.families.Gamma(sm.families.links.Log()))
    coef = model.fit(tol=1e-14).params.to_numpy()
    stderr = np.linalg.inv(-model.hessian(coef, scale=1, observed=True)).diagonal() ** 0.5
    assert_matches(pg.glm("y ~ a + b", data, family="exponential"), coef, stderr)
    with pytest.raises(pg.DataError, match="cannot give"):
        pg.glm("b ~ a", data, family="exponential")


def test_families_differing_only_in_mean_have_distinct_fitted_values(data):
    class Median(dist.LogNormal):
        mean = property(lambda self: jnp.exp(self.loc))

    for distribution, power in ((Median, 0), (dist.LogNormal, 0.5)):

        def family(eta, distribution=distribution):
            return distribution(eta, numpyro.sample("s", FLAT_POSITIVE))

        fit = pg.glm("w ~ 1", data, family=family)
        expected = np.exp(np.log(data.w).mean() + power * np.log(data.w).var(ddof=0))
        assert fit.fitted[0] == pytest.approx(expected)
        residuals = (np.log(data.w) - fit.coef.item()) / fit.mode["s"]
        np.testing.assert_allclose(fit.residuals("deviance"), residuals, atol=1e-6)


def test_other_links_and_supports_match_reference_fits(data):
    model = smf.glm("I(n - 1) + I(5 - n) ~ b", data, family=sm.families.Binomial())
    reference = model.fit(tol=1e-13)
    fit = pg.glm("n - 1 ~ b", data, family=lambda eta: dist.Binomial(4, logits=eta))
    assert_matches(fit, reference.params, reference.bse)
    data["rare"] = 1 * (data.n == 4)
    reference = smf.glm("rare ~ b", data, family=sm.families.Binomial(sm.families.links.Log()))
    fit = pg.glm("rare ~ b", data, family=lambda eta: dist.Bernoulli(jnp.exp(eta)))
    np.testing.assert_allclose(fit.coef, reference.fit(tol=1e-14).params, rtol=1e-5)
    fit = pg.glm("y ~ 0 + x", {"x": [1, 2, 3, 4], "y": [1, 3, 2, 6]}, family=dist.Poisson)
    assert fit.coef.item() == pytest.approx(1.2)
    with pytest.raises(pg.DataError, match="no mean"):
        pg.glm("y ~ a", data, family=dist.Cauchy).predict(data)
