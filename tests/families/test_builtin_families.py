"""The built-in families against statsmodels and analytic results."""

import numpy as np
import optax
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from family_references import beta, compute_scores_and_hessian, simulate_family_frame
from helpers import add_intercept, assert_matches, assert_same_fit, load_dataset
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats
from statsmodels.miscmodels.tmodel import TLinearModel

import pplglm as pg
from pplglm.families import FAMILIES

VISITS_FORMULA = "mdvis ~ lncoins + idp + physlm + disea"
SIMULATED_FAMILIES = ["probit", "poisson", "negative_binomial", "gamma", "student_t", beta]


def test_probit_and_poisson_match_statsmodels():
    formula, data = "vote ~ age + income + selfLR + educ", load_dataset("anes96")
    fit = pg.glm(formula, data, family="probit")
    reference = smf.probit(formula, data).fit(tol=1e-12)
    assert_matches(fit, reference.params, reference.bse)
    expected_stderr = reference.get_margeff().margeff_se
    np.testing.assert_allclose(fit.marginal_effects().stderr, expected_stderr, 1e-5)
    data = load_dataset("randhie")
    fit = pg.glm(VISITS_FORMULA, data, family="poisson")
    reference = smf.glm(VISITS_FORMULA, data, family=sm.families.Poisson()).fit(tol=1e-13)
    assert_matches(fit, reference.params, reference.bse)
    assert (fit.loglik, fit.aic) == pytest.approx((reference.llf, reference.aic))
    np.testing.assert_allclose(fit.fitted, reference.fittedvalues)
    np.testing.assert_allclose(fit.residuals("pearson"), reference.resid_pearson, atol=1e-8)
    np.testing.assert_allclose(fit.residuals("deviance"), reference.resid_deviance, atol=1e-6)
    dispersion = reference.pearson_chi2 / reference.df_resid
    assert f"Pearson dispersion {dispersion:.4g}: the data rejects" in str(fit)
    assert "rejects" not in str(pg.glm(VISITS_FORMULA, data, family="poisson", cov="HC1"))
    equidispersed = simulate_family_frame("poisson")
    assert "rejects" not in str(pg.glm("y ~ a + b + g", equidispersed, family="poisson"))


def test_overdispersed_trials_report_pearson_dispersion():
    schools = load_dataset("star98").eval("pupils = NABOVE + NBELOW")
    fit = pg.logistic("I(NABOVE / pupils) ~ LOWINC", schools, weights="pupils")
    assert f"dispersion {(fit.residuals('pearson') ** 2).sum() / 301:.4g}" in str(fit)
    assert 'cov="HC1"' in str(fit)


def test_negative_binomial_matches_statsmodels():
    data = load_dataset("randhie")
    model = smf.negativebinomial(VISITS_FORMULA, data)
    fit = pg.glm(VISITS_FORMULA, data, family="negative_binomial")
    start = model.fit(disp=0, maxiter=500).params
    for cov, cov_type in (("model", "nonrobust"), ("HC0", "HC0")):
        reference = model.fit(start, method="newton", tol=1e-13, disp=0, cov_type=cov_type)
        actual = pg.glm(VISITS_FORMULA, data, family="negative_binomial", cov=cov)
        assert_matches(actual, reference.params[:-1], reference.bse[:-1])
    assert 1 / fit.mode["concentration"] == pytest.approx(reference.params["alpha"])
    assert fit.aic == pytest.approx(reference.aic)


def test_gamma_matches_statsmodels():
    formula, data = "target ~ age + bmi + bp + s5", load_dataset("diabetes")
    fit = pg.glm(formula, data, family="gamma", cov="model")
    model = smf.glm(formula, data, family=sm.families.Gamma(sm.families.links.Log()))
    reference, scale = model.fit(tol=1e-14), 1 / fit.mode["shape"]
    cov = np.linalg.inv(-model.hessian(reference.params, scale=scale, observed=True))
    assert_matches(fit, reference.params.to_numpy(), np.sqrt(cov.diagonal()))
    assert_matches(pg.glm(formula, data, family="gamma"), reference.params, reference.bse)
    expected_shape = optimize.brentq(
        lambda k: np.log(k) - special.digamma(k) - reference.deviance / 884, 1, 99
    )
    assert fit.mode["shape"] == pytest.approx(expected_shape)
    np.testing.assert_allclose(fit.residuals("deviance"), reference.resid_deviance, atol=1e-6)


def test_student_t_matches_statsmodels():
    data = load_dataset("stackloss")
    fit = pg.glm("STACKLOSS ~ .", data, family="student_t", cov="model")
    model = TLinearModel(data.STACKLOSS.to_numpy(), add_intercept(data.iloc[:, 1:]), fix_df=4)
    point = np.append(fit.coef, fit.sigma)
    scores, hessian = compute_scores_and_hessian(
        model.loglikeobs, point, np.append(0.05 * fit.stderr, 0.02)
    )
    cov = np.linalg.inv(-hessian)
    assert np.abs(cov @ scores.sum(0) / np.sqrt(cov.diagonal())).max() < 1e-5
    np.testing.assert_allclose(fit.stderr, np.sqrt(cov.diagonal())[:-1], rtol=1e-4)
    assert fit.loglik == pytest.approx(model.loglike(point))
    assert fit.loglik >= model.fit(disp=0, maxiter=5000).llf - 1e-9


@pytest.mark.parametrize("family", ["gamma", "student_t"])
def test_nuts_and_lbfgs_match_default_fit(family):
    data = simulate_family_frame(family)
    fit = pg.glm("y ~ b", data, family=family, prior=pg.WeaklyInformative())
    draws = fit.sample(method="nuts").posterior["coef"].mean(("chain", "draw"))
    assert (abs(draws.to_numpy() - fit.coef) < 0.1 * fit.stderr).all()
    actual = pg.glm(
        "y ~ b", data, family=family, prior=pg.WeaklyInformative(), optimizer=optax.lbfgs()
    )
    assert_same_fit(actual, fit)


@given(st.sampled_from(SIMULATED_FAMILIES), st.integers(0, 1000), st.floats(-6, 6))
def test_fit_is_equivariant_to_column_scale(family, seed, exponent):
    data = simulate_family_frame(family, 300, seed)
    base = pg.glm("y ~ a + b", data, family=family)
    fit = pg.glm("y ~ a + b", data.assign(b=data.b * 10**exponent), family=family)
    assert_matches(fit, base.coef / [1, 1, 10**exponent], base.stderr / [1, 1, 10**exponent])


@pytest.mark.parametrize("eta", [-200.0, -40.0, 0.0, 40.0, 200.0])
def test_derivatives_are_accurate_in_both_tails(eta):
    p, q, mean = special.expit(eta), special.expit(-eta), np.exp(eta)
    inverse_mills_ratio = np.exp(stats.norm.logpdf(eta) - special.log_ndtr(eta))
    expected = {  # with y = 1, and each auxiliary parameter 1
        "logistic": (-q, p * q),
        "probit": (-inverse_mills_ratio, inverse_mills_ratio * (eta + inverse_mills_ratio)),
        "poisson": (mean - 1, mean),
        "negative_binomial": (p - q, 2 * p * q),
        "gamma": (1 - 1 / mean, 1 / mean),
        "linear": (eta - 1, 1),
        "student_t": (5 * (r := eta - 1) / (4 + r**2), 5 * (4 - r**2) / (4 + r**2) ** 2),
    }
    expected |= {
        "weibull": expected["gamma"],
        "lognormal": (eta, 1),
        "tweedie": (2 * np.sinh(eta / 2), np.cosh(eta / 2)),
        "zero_inflated_poisson": expected["poisson"],
        "zero_inflated_negative_binomial": expected["negative_binomial"],
    }
    differences = {"multinomial": expected["logistic"], "hurdle_negative_binomial": (p, p * q)}
    for name, values in (expected | differences).items():
        auxiliary = np.zeros(len(FAMILIES[name].traits.auxiliary_names))
        derivatives = FAMILIES[name].compute_derivatives(np.array([eta]), auxiliary, np.ones(1))
        actual = derivatives.gradient.item(), derivatives.working_weights.item()
        atol = 1e-12 if name in differences else 1e-300  # their terms, of size 1, cancel
        np.testing.assert_allclose(actual, values, rtol=1e-6, atol=atol, err_msg=name)


def test_poisson_jeffreys_prior_adds_half_count_to_each_level():
    fit = pg.glm(
        "y ~ 0 + g", {"g": [*"aabb"], "y": [0, 0, 2, 3]}, family="poisson", prior=pg.Jeffreys()
    )
    np.testing.assert_allclose(np.exp(fit.coef), [0.25, 2.75], rtol=1e-6)
