"""A formula for sigma: in Engel's data, richer households differ more in what they spend on food.

The log of sigma is a second linear predictor. The mode has no closed form.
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
from statsmodels.datasets import engel

import pplglm as pg


def model(X, y):
    flat = dist.ImproperUniform(constraints.real, (), (X.shape[1],))
    coef, sigma_coef = numpyro.sample("coef", flat), numpyro.sample("sigma_coef", flat)
    numpyro.sample("y", dist.Normal(X @ coef, jnp.exp(X @ sigma_coef)), obs=y)


@jax.jit  # faster: SVI's initialization is then compiled as a whole
def find_mode(X, y):
    guide = AutoDelta(model, init_loc_fn=init_to_feasible)
    svi = SVI(model, guide, numpyro.optim.SGD(1e-4), Trace_ELBO())
    result = svi.run(jax.random.key(0), 5000, X, y, progress_bar=False)
    return guide.median(result.params)


data = engel.load_pandas().data
data = (data - data.mean()) / data.std()  # so one step size suits all
X, y = np.column_stack([np.ones(len(data)), data.income]), data.foodexp.to_numpy()

with jax.enable_x64(True):
    mode = jax.device_get(find_mode(X, y))

fit = pg.linear("foodexp ~ income", data, parameters={"sigma": "~ income"})

comparison = pd.DataFrame(
    {"NumPyro SVI": np.append(mode["coef"], mode["sigma_coef"]), "pplglm": fit.coef}
)
print(fit, comparison.round(6), sep="\n\n")
