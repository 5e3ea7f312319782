"""The linear family: normal errors and an identity link, which is least squares."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from pplglm.families.family import FLAT_POSITIVE, Family
from pplglm.families.links import REAL_LINKS


def linear(eta: jax.Array) -> dist.Distribution:
    return dist.Normal(eta, numpyro.sample("sigma", FLAT_POSITIVE))


FAMILY = Family(
    "linear",
    linear,
    link_function=np.positive,
    links=REAL_LINKS,
    precision_power=-0.5,
    has_dispersion=True,
)
