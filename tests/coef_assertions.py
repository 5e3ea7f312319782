"""Assertions for fits that must agree up to rounding error."""

import numpy as np


def assert_same_coef(actual, expected):
    np.testing.assert_allclose(actual.coef, expected.coef, rtol=1e-9)
