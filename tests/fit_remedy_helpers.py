"""Data, fits and assertions for testing the remedies in errors from fits and their results.

A case is a tuple: a failing call, a phrase of its remedy, and then the corrected calls.
"""

import re
from functools import cache, partial

import dask.dataframe as dd
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import simulate_arrays
from matplotlib import pyplot
from matplotlib.axes import Axes

import pplglm as pg

X, Y, LABEL = simulate_arrays(60, 3)
X = (X - X.mean(axis=0)) / X.std(axis=0)
ROW_INDEX = np.arange(60)
DATA = pd.DataFrame(X, columns=["a", "b", "c"]).assign(
    y=Y + ROW_INDEX % 6,
    label=LABEL,
    g=ROW_INDEX % 6,
    h=ROW_INDEX % 2,
    row=ROW_INDEX,
    count=2 + ROW_INDEX % 2,
    one=1.0,
)
DATA = DATA.assign(copy=DATA.a, sign=(DATA.a > 0) * 1, first=(ROW_INDEX == 0) * 1)
DASK_DATA = dd.from_pandas(DATA, npartitions=2)
INCOMPLETE_DATA = DATA.assign(a=np.nan)
MIXED_FORMULA, COLLINEAR_FORMULA = "y ~ a + (1 | g)", "y ~ a + copy"
WEAK_PRIOR = pg.WeaklyInformative()
RIDGE, LASSO, CV_LASSO = pg.Ridge(0.1), pg.Lasso(0.01), pg.Lasso("cv")
NORMAL, LAPLACE, HALF_NORMAL = dist.Normal(0, 1), dist.Laplace(0, 1), dist.HalfNormal(5)
GRADIENT_DESCENT = pg.GradientDescent()


def fit_glm(formula="y ~ a + b", data=DATA, **keywords):
    return pg.glm(formula, data, **keywords)


def fit_logistic(formula="label ~ a + b", data=DATA, **keywords):
    return pg.logistic(formula, data, **keywords)


@cache
def fit_mixed_model():
    return fit_glm(MIXED_FORMULA)


def sample_coef(result, draws=50, **keywords):
    return result.sample(draws, 2, **keywords).posterior["coef"].to_numpy()


@cache
def sample_mixed_model():
    return sample_coef(fit_mixed_model(), 500)


def make_override_case(call, phrase, *corrections, **keywords):
    """Build a case where ``call(**keywords)`` fails and each correction overrides keywords."""
    failing_call = partial(call, **keywords)
    return (
        failing_call,
        phrase,
        *(partial(failing_call, **correction) for correction in corrections),
    )


def assert_valid_result(result):
    if isinstance(result, Axes):
        assert result.has_data()
        pyplot.close(result.figure)
        return
    if isinstance(result, pg.Fit | pg.ModelFit):
        assert result.convergence.converged
        result = np.hstack([np.ravel(value) for value in result.mode.values()])
    values = np.asarray(getattr(result, "p", result), dtype=float)
    assert values.size
    assert np.isfinite(values).all()


def assert_remedies_succeed(failing_call, phrase, *corrected_calls):
    with pytest.raises(pg.Error, match=re.escape(phrase)):
        failing_call()
    for corrected_call in corrected_calls:
        assert_valid_result(corrected_call())
