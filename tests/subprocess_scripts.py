"""Run a script in a subprocess, for tests that read or change process-wide state."""

import subprocess
import sys

SCRIPT_PREAMBLE = """
import numpy as np, pplglm as pg
rng = np.random.default_rng(0)
X = rng.normal(size=(30_000, 10))
y = X[:, 0] + rng.normal(size=30_000)
def fit_slope(_=None):
    return round(pg.logistic(X, y > 0).coef["x0"], 1)
"""


def run_script(script):
    """Run ``SCRIPT_PREAMBLE`` and ``script`` in a new interpreter, and return its stdout."""
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT_PREAMBLE + script],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not result.returncode, result.stderr
    return result.stdout
