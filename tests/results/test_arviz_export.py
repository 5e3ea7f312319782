"""Compatibility of the posterior draws with ArviZ and netCDF."""

import subprocess
import sys

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from helpers import simulate_frame
from scipy import stats

import pplglm as pg


@pytest.mark.parametrize(("fit_function", "response"), [(pg.linear, "y"), (pg.logistic, "label")])
def test_arviz_accepts_draws_without_conversion(data, fit_function, response):
    fits = {
        terms: fit_function(f"{response} ~ {terms}", data, offset="o")
        for terms in ("a + b + c + g", "h")
    }
    draws = {k: fit.sample(300, log_likelihood=True, predictive=True) for k, fit in fits.items()}
    fit, full_draws = fits["a + b + c + g"], draws["a + b + c + g"]
    assert "coef[g[T.west]]" in az.summary(full_draws).index
    assert az.ess(full_draws)["coef"].min() > 500
    assert az.compare(draws).index[0] == "a + b + c + g"
    loo = az.loo(full_draws)
    assert loo.elpd == pytest.approx(-fit.aic / 2, abs=1.5)
    np.testing.assert_array_equal(full_draws.observed_data["y"], data[response])
    np.testing.assert_allclose(
        full_draws.posterior_predictive["y"].mean(("chain", "draw")), fit.fitted, atol=0.15
    )
    az.plot_forest(full_draws)
    az.plot_trace(full_draws)
    (az.plot_ppc_dist if response == "y" else az.plot_ppc_pava)(full_draws)
    plt.close("all")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("formula", ["y ~ a", "label ~ b + (b | firm)"])
def test_draws_support_arviz_workflow_after_netcdf_round_trip(formula, tmp_path):
    data, is_linear = simulate_frame(60).eval("firm = firm % 6"), formula[0] == "y"
    fit = pg.glm(
        formula, data, family="linear" if is_linear else "logistic", prior=pg.WeaklyInformative()
    )
    draws = fit.sample(500, log_likelihood=True, predictive=data, prior=True)
    draws.to_netcdf(tmp_path / "draws.nc")
    loaded = az.from_netcdf(tmp_path / "draws.nc")
    for group in (
        "posterior",
        "predictions",
        "prior",
        "prior_predictive",
        "log_prior",
        "observed_data",
    ):
        before, after = (xr.Dataset(dict(d[group].data_vars)) for d in (draws, loaded))
        xr.testing.assert_equal(before, after)
    if not is_linear:
        sd = draws.prior.firm_sd.sel(firm_term="b").to_numpy().ravel()
        assert stats.kstest(sd, stats.halfnorm(0, 2.5 / data.b.std(ddof=0)).cdf).pvalue > 1e-3
    az.plot_ppc_dist(loaded, group="prior_predictive", kind="ecdf", num_samples=5)
    az.plot_prior_posterior(loaded, var_names="coef")
    assert az.psense_summary(loaded, var_names="coef").prior.max() < 0.2
    r2 = az.bayesian_r2(loaded, "mean", "sigma" if is_linear else None, group="predictions")
    assert r2[0] == pytest.approx(fit.r_squared, abs=0.05) if is_linear else 0 < r2[0] < 1
    plt.close("all")


def test_reserved_site_names_are_escaped_and_scalar_observation_is_exported():
    def model():
        with numpyro.handlers.scope(prefix="m"):
            a = numpyro.sample("a", dist.Normal())
        numpyro.sample("m.a", dist.Normal(5))
        numpyro.sample("draw", dist.Normal(np.zeros(2)))
        numpyro.sample("chain", dist.Normal(a), obs=2.0)

    fit = pg.fit_model(model)
    draws = fit.sample(log_likelihood=True, predictive=True)
    assert set(draws.posterior.data_vars) == {"m.a_", "m.a", "draw_"}
    assert float(draws.posterior["m.a_"].mean()) == pytest.approx(1, abs=0.06)
    assert draws.observed_data["chain_"].item() == 2
    assert draws.log_likelihood["chain_"].shape == (4, 1000)
    assert len(az.summary(draws)) == 4
    with pytest.raises(pg.DataError, match="predictive= must be True or False"):
        fit.sample(predictive={"x": [1.0]})


def test_sampling_works_when_arviz_is_imported_first():
    script = """if True:
        import arviz as az
        import numpyro.distributions as dist
        import pplglm as pg
        fit = pg.linear([1.0, 2, 3, 4, 5], [1.0, 3, 2, 5, 4], prior=dist.Cauchy(0, 1))
        print(*az.summary(fit.sample()).index)
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.split() == ["coef[Intercept]", "coef[x0]", "sigma"], result.stderr
