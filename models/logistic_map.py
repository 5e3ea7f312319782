"""A MAP where no MLE exists: these 30 columns separate the Wisconsin breast cancer data.

The likelihood rises without a maximum as the slopes grow. A Normal(0, TAU) prior on each slope
gives a finite mode: ridge, with lam = 1 / (2 * N * TAU^2). It has no closed form.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.distributions import constraints
from numpyro.infer import SVI, Trace_ELBO, init_to_feasible
from numpyro.infer.autoguide import AutoDelta
from sklearn.datasets import load_breast_cancer

import pplglm as pg

TAU = 1.0


def model(X, y):
    intercept = numpyro.sample("intercept", dist.ImproperUniform(constraints.real, (), ()))
    slopes = numpyro.sample("slopes", dist.Normal(0, TAU).expand([X.shape[1]]).to_event())
    numpyro.sample("y", dist.Bernoulli(logits=intercept + X @ slopes), obs=y)


@jax.jit  # faster: SVI's initialization is then compiled as a whole
def find_mode(X, y):
    # The columns are highly correlated, so momentum saves most of the steps.
    guide = AutoDelta(model, init_loc_fn=init_to_feasible)
    svi = SVI(model, guide, numpyro.optim.Momentum(1e-3, mass=0.9), Trace_ELBO())
    result = svi.run(jax.random.key(0), 3_000, X, y, progress_bar=False)
    return guide.median(result.params)


predictors, benign = load_breast_cancer(return_X_y=True, as_frame=True)
predictors = (predictors - predictors.mean()) / predictors.std()  # so one step size suits all
X, y = predictors.to_numpy(), benign.to_numpy()

with jax.enable_x64(True):
    mode = jax.device_get(find_mode(X, y))

lam = 1 / (2 * len(y) * TAU**2)
fit = pg.logistic(predictors, benign, prior=pg.Ridge(lam))  # Ridge("loo") would choose lam

comparison = pd.DataFrame(
    {"NumPyro SVI": np.append(mode["intercept"], mode["slopes"]), "pplglm": fit.coef}
)
print(fit, comparison.round(6), sep="\n\n")
