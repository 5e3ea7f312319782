"""A likelihood of your own: the proportion of pupils above the median in California's districts.

A family maps the linear predictor to the response's distribution. The same function serves the
NumPyro model and pg.glm. The mode has no closed form.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.distributions import constraints
from numpyro.infer import SVI, Trace_ELBO, init_to_feasible
from numpyro.infer.autoguide import AutoDelta
from statsmodels.datasets import star98

import pplglm as pg


def beta(eta):
    phi = numpyro.sample("phi", dist.HalfNormal(100))
    mean = jax.nn.sigmoid(eta)
    return dist.Beta(mean * phi, (1 - mean) * phi)


def model(X, y):
    coef = numpyro.sample("coef", dist.ImproperUniform(constraints.real, (), (X.shape[1],)))
    numpyro.sample("y", beta(X @ coef), obs=y)


@jax.jit  # faster: SVI's initialization is then compiled as a whole
def find_mode(X, y):
    guide = AutoDelta(model, init_loc_fn=init_to_feasible)
    svi = SVI(model, guide, numpyro.optim.SGD(5e-4), Trace_ELBO())
    result = svi.run(jax.random.key(0), 500, X, y, progress_bar=False)
    return guide.median(result.params)


data = star98.load_pandas().data
proportion = (data.NABOVE / (data.NABOVE + data.NBELOW)).rename("proportion")
predictors = data[["LOWINC", "PTRATIO"]]
predictors = (predictors - predictors.mean()) / predictors.std()  # so one step size suits all
X, y = np.column_stack([np.ones(len(data)), predictors]), proportion.to_numpy()

with jax.enable_x64(True):
    mode = jax.device_get(find_mode(X, y))

fit = pg.glm(predictors, proportion, family=beta)

comparison = pd.DataFrame(
    {
        "NumPyro SVI": np.append(mode["coef"], mode["phi"]),
        "pplglm": np.append(fit.coef, fit.mode["phi"]),
    },
    index=[*fit.coef.index, "phi"],
)
print(fit, comparison.round(6), sep="\n\n")
