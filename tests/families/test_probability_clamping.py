"""NumPyro's clamping of probabilities does not remove a row from the gradient."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import add_intercept
from scipy import stats

import pplglm as pg

DOSE = np.append(np.repeat([-1.0, 0, 1], 100), 5)
EVENT = np.append(np.arange(100) < np.array([[30], [63], [93]]), 0)


def cloglog(eta):
    return dist.Bernoulli(probs=1 - jnp.exp(-jnp.exp(eta)))


@pytest.mark.parametrize(
    "family", [cloglog, lambda eta: dist.Binomial(1, cloglog(eta).probs).expand(eta.shape)]
)
def test_clamped_row_contributes_to_glm_gradient(family):
    assert pg.glm(DOSE, EVENT, family=family).coef["x0"] == pytest.approx(0.46435, abs=1e-5)


def test_clamped_row_contributes_to_user_model_gradient():
    def model():
        coef = numpyro.sample("coef", dist.Normal(0, 1e4).expand([2]))
        with numpyro.plate("row", len(DOSE)):
            numpyro.sample("y", cloglog(coef[0] + coef[1] * DOSE), obs=EVENT)

    assert pg.fit_model(model).mode["coef"][1] == pytest.approx(0.46435, abs=1e-5)


def test_censored_tail_row_contributes_to_gradient():
    y = np.append(np.linspace(-1, 1, 9), 9.0)
    is_censored = y > 5

    def model():
        mean = numpyro.sample("mean", dist.Normal(0, 1e4))
        sd = numpyro.sample("sd", dist.HalfNormal(1e4))
        numpyro.sample(
            "y", dist.RightCensoredDistribution(dist.Normal(mean, sd), is_censored), obs=y
        )

    expected = stats.norm.fit(stats.CensoredData.right_censored(y, is_censored))
    np.testing.assert_allclose(list(pg.fit_model(model).mode.values()), expected, rtol=1e-3)


def test_mode_beyond_probs_precision_raises_but_converges_with_logits():
    counts = np.append(np.full(300, 100), 1)
    with pytest.raises(pg.ConvergenceError, match="logits="):
        pg.glm(DOSE, EVENT, family=cloglog, freq_weights=counts)

    def family(eta):
        return dist.Bernoulli(logits=jnp.log(-jnp.expm1(-jnp.exp(eta))) + jnp.exp(eta))

    fit = pg.glm(DOSE, EVENT, family=family, freq_weights=counts)
    hazard = np.exp(add_intercept(DOSE) @ fit.coef)
    scores = counts * hazard * np.where(EVENT, 1 / np.expm1(hazard), -1)
    assert abs(scores @ add_intercept(DOSE) * fit.stderr).max() < 1e-5
    assert pg.glm(DOSE[:-1], EVENT[:-1], family=cloglog).convergence.converged
