"""Pickled estimators exclude the training data and keep their results."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import simulate_arrays

import pplglm as pg
from pplglm.sklearn import GLMRegressor, LinearRegressor, LogisticClassifier


@pytest.mark.parametrize(
    "estimator", [LinearRegressor(), LogisticClassifier(pg.Ridge(0.1)), GLMRegressor("poisson")]
)
def test_pickled_estimator_excludes_training_rows(estimator):
    X, _, label = simulate_arrays(60_000, 8)
    pickled = pickle.dumps(estimator.fit(X, label))
    unpickled = pickle.loads(pickled)
    assert len(pickled) < 20_000
    np.testing.assert_allclose(unpickled.predict(X), estimator.predict(X))
    pd.testing.assert_frame_equal(unpickled.fit_.summary(), estimator.fit_.summary())
    assert len(estimator.fit_.residuals()) == 60_000


def test_pickled_wide_estimator_excludes_row_space_basis():
    X, y, _ = simulate_arrays(100, 1000)
    estimator = LinearRegressor(pg.Ridge(1)).fit(X, y)
    pickled = pickle.dumps(estimator)
    assert len(pickled) < X.nbytes / 4
    pd.testing.assert_frame_equal(pickle.loads(pickled).fit_.summary(), estimator.fit_.summary())
