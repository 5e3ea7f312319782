"""NIST's certified linear regressions."""

import re

import numpy as np
import pytest
from helpers import REFERENCE, needs_reference

import pplglm as pg

DATASET_NAMES = [
    "Norris",
    "Pontius",
    "NoInt1",
    "NoInt2",
    "Filip",
    "Longley",
    *(f"Wampler{k}" for k in range(1, 6)),
]


def load_nist_dataset(name):
    """Return X, y, whether there is an intercept, and the certified coef and stderr."""
    lines = (REFERENCE / "nist" / f"{name}.dat").read_text().splitlines()
    certified = [line.split() for line in lines[:60] if re.match(r"\s+B\d+\s", line)]
    powers = [int(row[0][1:]) for row in certified]
    data = np.loadtxt(lines[60:])
    X = data[:, 1:] if name == "Longley" else data[:, 1:] ** np.array([p for p in powers if p])
    return X, data[:, 0], 0 in powers, *np.array([row[1:] for row in certified], float).T


@needs_reference
@pytest.mark.parametrize("name", DATASET_NAMES)
def test_linear_fit_matches_certified_values(name):
    X, y, intercept, coef, stderr = load_nist_dataset(name)
    fit = pg.linear(X, y, intercept=intercept)
    np.testing.assert_allclose(fit.coef, coef, rtol=1e-7 if name == "Filip" else 1e-12)
    if stderr.any():
        np.testing.assert_allclose(fit.stderr, stderr, rtol=1e-7 if name == "Filip" else 1e-9)
    else:
        np.testing.assert_allclose(fit.stderr, 0, atol=1e-12)
