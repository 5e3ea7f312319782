"""Overdispersed counts: doctor visits in the RAND Health Insurance Experiment.

The variance is mean + mean^2 / concentration, where a Poisson's is the mean. The MLE has no closed
form.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.distributions import constraints
from numpyro.infer import SVI, Trace_ELBO, init_to_feasible
from numpyro.infer.autoguide import AutoDelta
from statsmodels.datasets import randhie

import pplglm as pg


def model(X, y):
    coef = numpyro.sample("coef", dist.ImproperUniform(constraints.real, (), (X.shape[1],)))
    flat = dist.ImproperUniform(constraints.positive, (), ())
    concentration = numpyro.sample("concentration", flat)
    logits = X @ coef - jnp.log(concentration)  # the mean is then exp(X @ coef)
    numpyro.sample("y", dist.NegativeBinomialLogits(concentration, logits), obs=y)


@jax.jit  # faster: SVI's initialization is then compiled as a whole
def find_mode(X, y):
    guide = AutoDelta(model, init_loc_fn=init_to_feasible)
    svi = SVI(model, guide, numpyro.optim.SGD(5e-5), Trace_ELBO())
    result = svi.run(jax.random.key(0), 80, X, y, progress_bar=False)
    return guide.median(result.params)


data = randhie.load_pandas().data
predictors = data[["lncoins", "disea", "physlm"]]
predictors = (predictors - predictors.mean()) / predictors.std()  # so one step size suits all
X, y = np.column_stack([np.ones(len(data)), predictors]), data.mdvis.to_numpy()

with jax.enable_x64(True):
    mode = jax.device_get(find_mode(X, y))

fit = pg.glm(predictors, data.mdvis, family="negative_binomial")

comparison = pd.DataFrame(
    {
        "NumPyro SVI": np.append(mode["coef"], mode["concentration"]),
        "pplglm": np.append(fit.coef, fit.mode["concentration"]),
    },
    index=[*fit.coef.index, "concentration"],
)
print(fit, comparison.round(6), sep="\n\n")
