"""Maximum likelihood for a linear model: Engel's food expenditure of 235 Belgian households.

SVI with a Delta guide is gradient descent on the negative log-likelihood. Under normal errors its
minimum is the least squares solution.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.distributions import constraints
from numpyro.infer import SVI, Trace_ELBO, init_to_feasible
from numpyro.infer.autoguide import AutoDelta
from statsmodels.datasets import engel

import pplglm as pg


def model(X, y):
    coef = numpyro.sample("coef", dist.ImproperUniform(constraints.real, (), (X.shape[1],)))
    sigma = numpyro.sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
    numpyro.sample("y", dist.Normal(X @ coef, sigma), obs=y)


@jax.jit  # faster: SVI's initialization is then compiled as a whole
def find_mode(X, y):
    guide = AutoDelta(model, init_loc_fn=init_to_feasible)
    svi = SVI(model, guide, numpyro.optim.SGD(1e-4), Trace_ELBO())
    result = svi.run(jax.random.key(0), 10_000, X, y, progress_bar=False)
    return guide.median(result.params)


data = engel.load_pandas().data
log_income, y = np.log(data.income.to_numpy()), np.log(data.foodexp.to_numpy())
# Gradient descent converges in far fewer steps on a centred column.
X = np.column_stack([np.ones(len(y)), log_income - log_income.mean()])

with jax.enable_x64(True):
    mode = jax.device_get(find_mode(X, y))

fit = pg.linear("log(foodexp) ~ center(log(income))", data)

exact_coef = np.linalg.solve(X.T @ X, X.T @ y)
exact_sigma = np.sqrt(np.mean((y - X @ exact_coef) ** 2))

comparison = pd.DataFrame(
    {
        "NumPyro SVI": np.append(mode["coef"], mode["sigma"]),
        "pplglm": np.append(fit.coef, fit.mode["sigma"]),
        "closed form": np.append(exact_coef, exact_sigma),
    },
    index=[*fit.coef.index, "sigma (MLE)"],
)
print(fit, comparison.round(6), sep="\n\n")
