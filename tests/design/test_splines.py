"""Spline bases, against SciPy's interpolating splines and numerical integrals."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline

import pplglm as pg
from pplglm.design.matrices import stack_columns
from pplglm.design.splines import Spline, SplineBasis
from pplglm.formulas import encoder


def evaluate_spline(spline, x):
    return stack_columns([SplineBasis((spline,)).create_columns([x])], len(x))[:]


@given(st.lists(st.floats(0.01, 10), min_size=2, max_size=12), st.booleans())
def test_functions_are_interpolating_splines_with_identity_roughness(gaps, is_cyclic):
    knots = np.cumsum([-3, *gaps])
    spline = Spline.from_knots(knots, is_cyclic)
    values, period = evaluate_spline(spline, knots), np.ptp(knots)
    expected = CubicSpline(knots, values, bc_type="periodic" if is_cyclic else "natural")
    x = np.linspace(knots[0], knots[-1], 50)
    np.testing.assert_allclose(evaluate_spline(spline, x), expected(x), atol=1e-8)
    nodes, weights = np.polynomial.legendre.leggauss(2)
    curvatures = expected((knots[:-1] + np.outer(nodes + 1, gaps) / 2).ravel(), 2)
    roughness = period**3 * curvatures.T * np.outer(weights / 2, gaps).ravel() @ curvatures
    np.testing.assert_allclose(roughness, np.diag(spline.penalised_mask * 1.0), atol=1e-6)
    ends, steps = knots[[0, -1]], np.array([-0.7, 0.4]) * period
    beyond = (
        expected(ends + steps) if is_cyclic else expected(ends) + steps[:, None] * expected(ends, 1)
    )
    np.testing.assert_allclose(evaluate_spline(spline, ends + steps), beyond, atol=1e-7)


def test_lazy_basis_gives_stored_fit_with_memory_independent_of_k(monkeypatch):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.random(400_000)})
    data["y"] = rng.normal(np.sin(9 * data.x))
    stored = pg.linear("y ~ s(x)", data)
    monkeypatch.setattr(encoder, "_MAX_STORED_BASIS_SIZE", 0)
    assert pg.linear("y ~ s(x)", data).loglik == pytest.approx(stored.loglik, abs=1e-6)
    tracemalloc.start()
    pg.linear("y ~ s(x, k=80)", data)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < len(data) * 80 * 8 / 2
