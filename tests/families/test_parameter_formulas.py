"""``parameters=`` and ``columns=``: their predictions, tests and random effects."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from family_references import FLAT_POSITIVE
from helpers import assert_same_fit
from predictor_cases import CASES, FIRM_COUNT, FORMULA
from scipy import special, stats

import pplglm as pg

CASE = CASES["sigma_formula"]


def test_sigma_by_level_gives_each_levels_own_mle():
    fit = pg.linear("y ~ C(h)", CASE.data, parameters={"sigma": "~ C(h)"})
    sds = fit.predict({"h": [0, 1]}, "mean", parameter="sigma")
    expected, margin = CASE.data.groupby("h").y.std(ddof=0), 1.959964 / (2 * 240) ** 0.5
    np.testing.assert_allclose(sds, np.outer(expected, np.exp([0, -margin, margin])), rtol=1e-6)


def test_users_family_matches_the_builtin_one():
    def normal(eta):
        return dist.Normal(eta, numpyro.sample("sigma", FLAT_POSITIVE))

    assert_same_fit(CASE.fit_glm(family=normal), CASE.fit)


def test_vector_site_gets_a_predictor_for_each_entry():
    def normal(eta):
        logs = numpyro.sample("logs", dist.ImproperUniform(dist.constraints.real_vector, (), (2,)))
        return dist.Normal(eta + logs[..., 0], jnp.exp(logs[..., 1]))

    fit = pg.glm("y ~ 0 + a", CASE.data, family=normal, parameters={"logs": "~ b"})
    terms = ["logs[0]~Intercept", "a", "logs[0]~b", "logs[1]~Intercept", "logs[1]~b"]
    np.testing.assert_allclose(fit.coef[terms], CASE.fit.coef, rtol=1e-6)


def test_anova_tests_a_formula_against_a_constant():
    constant = pg.linear(FORMULA, CASE.data)
    result = pg.anova(constant, CASE.fit)
    assert (result.statistic, result.df) == pytest.approx(
        (2 * (CASE.fit.loglik - constant.loglik), 1)
    )


def test_observation_interval_widens_with_sigma():
    new = {"a": [2, 2], "b": [-2, 2]}
    bounds, sds = CASE.fit.predict(new, "observation"), CASE.fit.predict(new, parameter="sigma")
    np.testing.assert_allclose(bounds.upper - bounds.lower, 2 * 1.96 * sds, rtol=0.03)


def test_random_effect_in_sigma_maximises_the_marginal_likelihood():
    rng = np.random.default_rng(0)
    data = CASE.data.sort_values("firm")
    data["y"] = rng.normal(data.a, np.exp(rng.normal(0, 0.5, FIRM_COUNT)[data.firm]))
    fit = pg.linear("y ~ a", data, parameters={"sigma": "~ (1 | firm)"})
    nodes = np.linspace(-6, 6, 241)

    def compute_loglik(group_sd):
        sds = np.exp(fit.coef["sigma~Intercept"] + group_sd * nodes[:, None])
        rows = stats.norm.logpdf(data.y, fit.predict(data), sds)
        joint = rows.reshape(len(nodes), FIRM_COUNT, -1).sum(axis=2).T + stats.norm.logpdf(nodes)
        return special.logsumexp(joint, axis=1, b=0.05).sum()

    low, middle, high = map(
        compute_loglik, fit.group_sd["sigma~firm"].item() * np.r_[0.97, 1, 1.03]
    )
    assert max(low, high) < middle == pytest.approx(fit.loglik, abs=0.1)

    upper = fit.predict({"a": [2]}, "observation", groups="average").iloc[0]
    sds = np.exp(fit.coef["sigma~Intercept"] + fit.group_sd.item() * nodes)
    probability = 0.05 * stats.norm.pdf(nodes) @ stats.norm.cdf(upper.upper, upper["mean"], sds)
    assert probability == pytest.approx(0.975, abs=0.003)


def test_family_column_is_read_only_where_it_is_needed():
    fit = CASES["columns"].fit
    assert fit.predict({"a": [0], "b": [0]}).item() == pytest.approx(fit.coef["Intercept"])
    bounds = fit.predict({"a": [2], "b": [0], "se": [30]}, "observation")
    assert (bounds.upper - bounds.lower).item() == pytest.approx(2 * 1.96 * 30, rel=0.02)


def test_column_that_the_mean_reads_follows_new_rows_and_assigned_values():
    def shifted_normal(eta, b):
        return dist.Normal(eta + numpyro.sample("slope", dist.Normal(0, 10)) * b, 1.0)

    fit = pg.glm("y ~ a", CASE.data, family=shifted_normal, columns="b")
    np.testing.assert_allclose(fit.predict(CASE.data), fit.fitted)
    difference = fit.average_predictions(at={"b": [0, 1]})["mean"].diff().iloc[1]
    assert difference == pytest.approx(fit.mode["slope"])


def test_weighted_lognormal_mean_does_not_depend_on_the_weights_scale():
    data = CASES["lognormal"].data.assign(w=lambda data: 100 * data.w)
    fit = pg.glm(FORMULA, data, family="lognormal", weights="w")
    expected = np.exp(fit.predict(scale="link") + fit.mode["sigma"] ** 2 / data.w / 2)
    np.testing.assert_allclose([fit.fitted, fit.predict(data)], [expected, expected])
    assert fit.average_predictions()["mean"].item() == pytest.approx(expected.mean())


@pytest.mark.parametrize("prior", [None, pg.WeaklyInformative()])
def test_scale_of_precision_weights_moves_only_sigmas_intercept(prior):
    unit, large = (CASE.fit_glm(weights=k * CASE.data.w, prior=prior).coef for k in (1, 1e12))
    np.testing.assert_allclose(large - unit, [0, 0, 0, np.log(1e6), 0], atol=1e-6)
