"""Random effects: the investment of Grunfeld's eleven firms over twenty years.

Each firm adds an effect ~ Normal(0, firm_sd) to its rows. The joint density of the effects and
firm_sd is unbounded as both go to zero, so the model integrates the effects out: a firm's rows are
multivariate normal, with covariance sigma^2 I + firm_sd^2 11'. SVI finds that likelihood's maximum,
as reml=False does. The closed form, generalized least squares, conditions on SVI's two sds.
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
from statsmodels.datasets import grunfeld

import pplglm as pg

FIRM_COUNT, YEAR_COUNT = 11, 20


def model(X, y):  # indexed by firm, then year
    coef = numpyro.sample("coef", dist.ImproperUniform(constraints.real, (), (X.shape[-1],)))
    sigma = numpyro.sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
    firm_sd = numpyro.sample("firm_sd", dist.ImproperUniform(constraints.positive, (), ()))
    covariance = sigma**2 * jnp.eye(YEAR_COUNT) + firm_sd**2
    numpyro.sample("y", dist.MultivariateNormal(X @ coef, covariance), obs=y)


@jax.jit  # faster: SVI's initialization is then compiled as a whole
def find_mode(X, y):
    guide = AutoDelta(model, init_loc_fn=init_to_feasible)
    svi = SVI(model, guide, numpyro.optim.SGD(1e-3), Trace_ELBO())
    result = svi.run(jax.random.key(0), 2_000, X, y, progress_bar=False)
    return guide.median(result.params)


data = grunfeld.load_pandas().data.sort_values(["firm", "year"])
# In these units one step size suits every parameter.
data[["invest", "value", "capital"]] /= [100, 1000, 300]
X = np.column_stack([np.ones(len(data)), data.value, data.capital])
X, y = X.reshape(FIRM_COUNT, YEAR_COUNT, -1), data.invest.to_numpy().reshape(FIRM_COUNT, YEAR_COUNT)

with jax.enable_x64(True):
    mode = jax.device_get(find_mode(X, y))

fit = pg.linear("invest ~ value + capital + (1 | firm)", data, reml=False)

precision = np.linalg.inv(mode["sigma"] ** 2 * np.eye(YEAR_COUNT) + mode["firm_sd"] ** 2)
exact_coef = np.linalg.solve((X.mT @ precision @ X).sum(0), np.matvec(X.mT @ precision, y).sum(0))

comparison = pd.DataFrame(
    {
        "NumPyro SVI": np.append(mode["coef"], [mode["sigma"], mode["firm_sd"]]),
        "pplglm": np.append(fit.coef, [fit.sigma, fit.group_sd["firm"].item()]),
        "closed form, given sds": np.append(exact_coef, [np.nan, np.nan]),
    },
    index=[*fit.coef.index, "sigma", "firm_sd"],
)
print(fit, comparison.to_string(float_format="%.6f", na_rep=""), sep="\n\n")
