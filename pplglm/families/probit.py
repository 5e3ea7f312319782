"""The probit family: a binary response or a proportion of trials, with a probit link."""

import jax
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr
from scipy.special import ndtri

from pplglm.families.bernoulli import Bernoulli
from pplglm.families.family import Family


def probit(eta: jax.Array) -> dist.Distribution:
    return Bernoulli(logits=log_ndtr(eta) - log_ndtr(-eta))


FAMILY = Family("probit", probit, link_function=ndtri, links=("probit",))
