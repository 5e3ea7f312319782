"""The assertion that the formula tests share."""

import numpy as np


def assert_least_squares_fit(fit, data, *columns, y=None):
    """Assert that the fit and its predictions match OLS on an intercept and ``columns``."""
    A = np.column_stack([np.ones(len(data)), *columns]).astype(float)
    expected = A @ np.linalg.lstsq(A, data.y if y is None else y)[0]
    np.testing.assert_allclose(fit.fitted, expected, atol=1e-7)
    np.testing.assert_allclose(fit.predict(data[:9]), expected[:9], atol=1e-7)
