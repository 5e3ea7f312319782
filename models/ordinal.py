"""Ordered classes: party identification, on a scale of seven, in the 1996 US election study.

A voter's class is the number of cutpoints below a logistic variable around the linear predictor.
The mode has no closed form.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.distributions import constraints
from numpyro.infer import SVI, Trace_ELBO, init_to_feasible
from numpyro.infer.autoguide import AutoDelta
from statsmodels.datasets import anes96

import pplglm as pg


def model(X, y):
    coef = numpyro.sample("coef", dist.ImproperUniform(constraints.real, (), (X.shape[1],)))
    flat_ordered = dist.ImproperUniform(constraints.ordered_vector, (), (6,))
    cutpoints = numpyro.sample("cutpoints", flat_ordered)
    numpyro.sample("y", dist.OrderedLogistic(X @ coef, cutpoints), obs=y)


@jax.jit  # faster: SVI's initialization is then compiled as a whole
def find_mode(X, y):
    guide = AutoDelta(model, init_loc_fn=init_to_feasible)
    svi = SVI(model, guide, numpyro.optim.SGD(1e-3), Trace_ELBO())
    result = svi.run(jax.random.key(0), 3000, X, y, progress_bar=False)
    return guide.median(result.params)


data = anes96.load_pandas().data
predictors = data[["age", "educ", "income"]]
predictors = (predictors - predictors.mean()) / predictors.std()  # so one step size suits all
X, y = predictors.to_numpy(), data.PID.to_numpy(int)

with jax.enable_x64(True):
    mode = jax.device_get(find_mode(X, y))

fit = pg.glm(predictors, data.PID, family="ordinal")

comparison = pd.DataFrame(
    {
        "NumPyro SVI": np.append(mode["coef"], mode["cutpoints"]),
        "pplglm": np.append(fit.coef, fit.mode["cutpoints"]),
    },
    index=[*fit.coef.index, *(f"cutpoints[{k}]" for k in range(6))],
)
print(fit, comparison.round(6), sep="\n\n")
