"""The Student-t family, with 4 degrees of freedom and an identity link: robust to outliers."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from pplglm.families.family import FLAT_POSITIVE, Family
from pplglm.families.links import REAL_LINKS


def student_t(eta: jax.Array) -> dist.Distribution:
    return dist.StudentT(4.0, eta, numpyro.sample("sigma", FLAT_POSITIVE))


FAMILY = Family(
    "student_t", student_t, link_function=np.positive, links=REAL_LINKS, precision_power=-0.5
)
