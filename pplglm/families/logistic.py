"""The logistic family: a binary response or a proportion of trials, with a logit link."""

import jax
import numpyro.distributions as dist
from scipy.special import logit

from pplglm.families.bernoulli import Bernoulli
from pplglm.families.family import Family
from pplglm.families.links import PROBABILITY_LINKS


def logistic(eta: jax.Array) -> dist.Distribution:
    return Bernoulli(logits=eta)


FAMILY = Family(
    "logistic", logistic, link_function=logit, links=PROBABILITY_LINKS, entry_point="pg.logistic"
)
