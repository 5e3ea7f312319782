"""The printout of a fit names its estimation method, link and standard-error remedies."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from fit_remedy_helpers import ROW_INDEX, assert_valid_result, fit_glm

import pplglm as pg


def test_printout_reports_map_under_auxiliary_prior(data):
    def make_normal(eta):
        return dist.Normal(eta, numpyro.sample("s", dist.Exponential(9.0)))

    for formula in ("y ~ a", "y ~ a + (1 | firm)"):
        for keywords in ({"family": make_normal}, {"sigma": dist.HalfNormal(1.0)}):
            printout = str(pg.glm(formula, data, **keywords))
            assert "MAP" in printout
            assert "maximum likelihood" not in printout
    assert "maximum likelihood" in str(pg.linear("y ~ a", data, sigma=1))


def test_odds_ratios_depend_on_link_not_on_family_name(data):
    def logistic(eta):  # A probit link, deliberately named after the built-in logit family.
        return dist.Bernoulli(jax.scipy.special.ndtr(eta))

    def make_logit_bernoulli(eta):
        return dist.Bernoulli(jax.nn.sigmoid(eta))

    probit = pg.glm("label ~ a", data, family=logistic)
    assert str(probit).startswith("User-defined 'logistic' regression")
    with pytest.raises(pg.DataError, match="log odds"):
        probit.odds_ratios()
    expected = pg.logistic("label ~ b", data).odds_ratios()
    np.testing.assert_allclose(
        pg.glm("label ~ b", data, family=make_logit_bernoulli).odds_ratios(), expected, 1e-5
    )


def test_printout_lists_remedies_for_undefined_robust_errors():
    result = fit_glm("y ~ C(g)", cluster="g")
    assert "Use finer clusters or merge rare levels, or omit cov= and cluster=" in str(result)
    assert_valid_result(fit_glm("y ~ C(g)", cluster=ROW_INDEX // 2).stderr)
    assert_valid_result(fit_glm("y ~ C(h)", cluster="g").stderr)
    assert_valid_result(fit_glm("y ~ C(g)", cov="model").stderr)
