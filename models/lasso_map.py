"""The lasso as a MAP estimate: the diabetes data of Efron and others.

With noise of sd SIGMA and a Laplace(0, SCALE) prior on each slope, the posterior mode minimises the
mean squared error plus lam * sum(|slopes|), where lam = 2 * SIGMA^2 / (N * SCALE).

The prior's gradient jumps at zero, so a slope whose mode is zero oscillates around it, with an
amplitude of about step size / SCALE. A decaying step size makes that small, but not zero, and it
stops the other slopes slightly short of their mode. pplglm's proximal steps give exact zeros.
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

SIGMA, SCALE = 54.0, 2.5


def model(X, y):
    intercept = numpyro.sample("intercept", dist.ImproperUniform(constraints.real, (), ()))
    slopes = numpyro.sample("slopes", dist.Laplace(0, SCALE).expand([X.shape[1]]).to_event())
    numpyro.sample("y", dist.Normal(intercept + X @ slopes, SIGMA), obs=y)


@jax.jit  # faster: SVI's initialization is then compiled as a whole
def find_mode(X, y):
    guide = AutoDelta(model, init_loc_fn=init_to_feasible)
    svi = SVI(model, guide, numpyro.optim.SGD(lambda step: 0.9996**step), Trace_ELBO())
    result = svi.run(jax.random.key(0), 30_000, X, y, progress_bar=False)
    return guide.median(result.params)


predictors, target = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
predictors = (predictors - predictors.mean()) / predictors.std()  # so one step size suits all
X, y = predictors.to_numpy(), target.to_numpy()

with jax.enable_x64(True):
    mode = jax.device_get(find_mode(X, y))

lam = 2 * SIGMA**2 / (len(y) * SCALE)
fit = pg.linear(predictors, target, prior=pg.Lasso(lam), sigma=SIGMA)

# There is a closed form only given the slopes' signs, which are taken from pplglm's fit.
signs = np.sign(fit.coef.to_numpy()[1:])
is_active = signs != 0
active_X, exact_slopes = X[:, is_active], np.zeros(len(signs))
exact_slopes[is_active] = np.linalg.solve(
    active_X.T @ active_X, active_X.T @ y - len(y) * lam / 2 * signs[is_active]
)

comparison = pd.DataFrame(
    {
        "NumPyro SVI": np.append(mode["intercept"], mode["slopes"]),
        "pplglm": fit.coef,
        "closed form, given signs": np.append(y.mean(), exact_slopes),
    }
)
print(fit, comparison.round(6), sep="\n\n")
errors = abs(mode["slopes"] - exact_slopes)
print(
    f"\nSVI ends within {errors[~is_active].max():.0e} of the slopes that are exactly 0, "
    f"and within {errors[is_active].max():.0e} of the others."
)
