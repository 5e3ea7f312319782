"""A model of your own: doctor visits in the RAND Health Insurance Experiment, by Poisson MLE."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from statsmodels.datasets import randhie

import pplglm as pg


def poisson(X, visits):
    coef = numpyro.sample("coef", dist.ImproperUniform(constraints.real, (), (X.shape[1],)))
    numpyro.sample("visits", dist.Poisson(jnp.exp(X @ coef)), obs=visits)


data = randhie.load_pandas()
X, visits = data.exog.assign(intercept=1.0).to_numpy(), data.endog.to_numpy()
fit = pg.fit_model(poisson, X, visits)
print(fit)
