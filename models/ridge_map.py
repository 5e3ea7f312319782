"""Ridge as a MAP estimate: the diabetes data of Efron and others.

With noise of sd SIGMA and a Normal(0, TAU) prior on each slope, the posterior mode minimises the
mean squared error plus lam * |slopes|^2, where lam = SIGMA^2 / (N * TAU^2).
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.distributions import constraints
from numpyro.infer import SVI, Trace_ELBO, init_to_feasible
from numpyro.infer.autoguide import AutoDelta
from sklearn.datasets import load_diabetes

import pplglm as pg

SIGMA, TAU = 54.0, 8.0


def model(X, y):
    intercept = numpyro.sample("intercept", dist.ImproperUniform(constraints.real, (), ()))
    slopes = numpyro.sample("slopes", dist.Normal(0, TAU).expand([X.shape[1]]).to_event())
    numpyro.sample("y", dist.Normal(intercept + X @ slopes, SIGMA), obs=y)


@jax.jit  # faster: SVI's initialization is then compiled as a whole
def find_mode(X, y):
    guide = AutoDelta(model, init_loc_fn=init_to_feasible)
    svi = SVI(model, guide, numpyro.optim.SGD(1.0), Trace_ELBO())
    result = svi.run(jax.random.key(0), 2_000, X, y, progress_bar=False)
    return guide.median(result.params)


predictors, target = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
predictors = (predictors - predictors.mean()) / predictors.std()  # so one step size suits all
X, y = predictors.to_numpy(), target.to_numpy()
row_count, column_count = X.shape

with jax.enable_x64(True):
    mode = jax.device_get(find_mode(X, y))

lam = SIGMA**2 / (row_count * TAU**2)
fit = pg.linear(predictors, target, prior=pg.Ridge(lam), sigma=SIGMA)

# (X'X/N + lam I)^-1 X'y/N. The columns are centred, so the intercept is the mean of y.
penalised_gram = X.T @ X / row_count + lam * np.eye(column_count)
exact_slopes = np.linalg.solve(penalised_gram, X.T @ y / row_count)

comparison = pd.DataFrame(
    {
        "NumPyro SVI": np.append(mode["intercept"], mode["slopes"]),
        "pplglm": fit.coef,
        "closed form": np.append(y.mean(), exact_slopes),
    }
)
print(fit, comparison.round(6), sep="\n\n")
