"""Maximum likelihood for a logistic model: votes in the 1996 American National Election Study.

The negative Bernoulli log-likelihood is the log loss. It is convex, but its minimum has no closed
form. Each slope is the change in the log odds of a vote for Dole per sd of its predictor.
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
    numpyro.sample("y", dist.Bernoulli(logits=X @ coef), obs=y)


@jax.jit  # faster: SVI's initialization is then compiled as a whole
def find_mode(X, y):
    guide = AutoDelta(model, init_loc_fn=init_to_feasible)
    svi = SVI(model, guide, numpyro.optim.SGD(3e-3), Trace_ELBO())
    result = svi.run(jax.random.key(0), 500, X, y, progress_bar=False)
    return guide.median(result.params)


data = anes96.load_pandas().data
predictors = data[["selfLR", "age", "educ", "income"]]
predictors = (predictors - predictors.mean()) / predictors.std()  # so one step size suits all
X, y = np.column_stack([np.ones(len(data)), predictors]), data.vote.to_numpy()

with jax.enable_x64(True):
    mode = jax.device_get(find_mode(X, y))

fit = pg.logistic(predictors, data.vote.map({0: "Clinton", 1: "Dole"}))

comparison = pd.DataFrame({"NumPyro SVI": mode["coef"], "pplglm": fit.coef})
print(fit, comparison.round(6), sep="\n\n")
