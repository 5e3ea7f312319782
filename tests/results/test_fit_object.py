"""The ``Fit`` object: immutability, pickling and the size limit on ``cov``."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import simulate_arrays

import pplglm as pg


def test_fit_is_immutable(data):
    fit = pg.linear("y ~ a", data)
    original_report = str(fit)
    with pytest.raises(AttributeError):
        fit.coef = 0
    coef = fit.coef
    cov = fit.cov
    coef.iloc[0] = cov.iloc[0, 0] = fit.mode["coef"][0] = 99
    coef.index.name = "changed"
    assert str(fit) == original_report
    assert fit.coef.index.name is None
    assert (fit.summary().dtypes == "float64").all()


def test_unpickled_fit_predicts_identically_in_another_process(data, tmp_path):
    # The formula refers to this local by name.
    saturate = lambda x: np.tanh(x)  # noqa: E731, F841
    secret = "not for the pickle"
    data["unused"] = secret
    fit = pg.logistic(
        "h ~ g * bs(a, df=4) + C(n, contr.sum) + saturate(b) + np.log(w)",
        data,
        prior=pg.Ridge(0.01),
    )
    assert secret.encode() not in pickle.dumps(fit)
    (tmp_path / "in").write_bytes(pickle.dumps((fit, data)))
    script = """if True:
        import pandas as pd
        fit, data = pd.read_pickle("in")
        fit.predict(data, "mean").to_pickle("out")
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    pd.testing.assert_frame_equal(pd.read_pickle(tmp_path / "out"), fit.predict(data, "mean"))


def test_oversized_covariance_raises_data_error():
    X, y, _ = simulate_arrays(10, 100_000)
    fit = pg.linear(X, y, prior=pg.Ridge(1))
    assert np.isfinite(fit.stderr).all()
    with pytest.raises(pg.DataError, match=r"100,001 x 100,001 elements \(80.0 GB\)"):
        _ = fit.cov
