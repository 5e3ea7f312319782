"""Data and a sample site that the `fit_model` tests share."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

# The eight schools data.
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
STANDARD_ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def sample_flat_site(name, shape=(), support=constraints.real):
    return numpyro.sample(name, dist.ImproperUniform(support, (), shape))
