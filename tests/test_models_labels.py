"""The label encodings that ``pg.models.logistic`` accepts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import add_intercept, simulate_arrays
from numpyro.infer.util import log_density
from scipy import special

import pplglm as pg


def test_logistic_model_accepts_binary_encodings_and_rejects_other_labels():
    X, _, label = simulate_arrays(50, 2)
    X, coef = add_intercept(X), np.array([0.3, 0.1, -0.01])
    expected = special.log_expit((2 * label - 1) * (X @ coef)).sum()

    def compute_log_density(y):
        return log_density(pg.models.logistic, (X, y), {}, {"coef": coef})[0]

    for y in (label, 2 * label - 1, label == 1, label[:, None]):
        assert compute_log_density(y) == pytest.approx(expected, rel=1e-5)
        assert jax.jit(compute_log_density)(y) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(pg.DataError, match="y == event"):
        compute_log_density(label + 1)
    assert not jnp.isfinite(jax.jit(compute_log_density)(label + 1))
