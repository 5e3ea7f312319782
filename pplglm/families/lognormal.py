"""The lognormal family, with a log link for its median: the log of y is normal around eta."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from pplglm.families.family import FLAT_POSITIVE, Family


def lognormal(eta: jax.Array) -> dist.Distribution:
    return dist.LogNormal(eta, numpyro.sample("sigma", FLAT_POSITIVE))


FAMILY = Family(
    "lognormal",
    lognormal,
    link_function=np.log,
    links=("log",),
    precision_power=-0.5,
    mean_reads_weights=True,
)
