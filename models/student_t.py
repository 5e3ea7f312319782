"""A model of your own: Student-t errors resist the outliers in Brownlee's stack loss data.

pg.fit_model takes the NumPyro model unchanged, and needs no step size. The mode has no closed form.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import SVI, Trace_ELBO, init_to_feasible
from numpyro.infer.autoguide import AutoDelta
from statsmodels.datasets import stackloss

import pplglm as pg


def model(X, y):
    intercept = numpyro.sample("intercept", dist.Normal(0, 100))
    slopes = numpyro.sample("slopes", dist.Normal(0, 10).expand([X.shape[1]]).to_event())
    scale = numpyro.sample("scale", dist.HalfNormal(10))
    numpyro.sample("y", dist.StudentT(4, intercept + X @ slopes, scale), obs=y)


@jax.jit  # faster: SVI's initialization is then compiled as a whole
def find_mode(X, y):
    guide = AutoDelta(model, init_loc_fn=init_to_feasible)
    svi = SVI(model, guide, numpyro.optim.SGD(0.02), Trace_ELBO())
    result = svi.run(jax.random.key(0), 5_000, X, y, progress_bar=False)
    return guide.median(result.params)


data = stackloss.load_pandas()
predictors = data.exog
predictors = (predictors - predictors.mean()) / predictors.std()  # so one step size suits all
X, y = predictors.to_numpy(), data.endog.to_numpy()

with jax.enable_x64(True):
    mode = jax.device_get(find_mode(X, y))

fit = pg.fit_model(model, X, y)

sites = ["intercept", "slopes", "scale"]
comparison = pd.DataFrame(
    {
        "NumPyro SVI": np.hstack([mode[site] for site in sites]),
        "pplglm": np.hstack([fit.mode[site] for site in sites]),
    },
    index=["intercept", *predictors, "scale"],
)
print(fit, comparison.round(6), sep="\n\n")
