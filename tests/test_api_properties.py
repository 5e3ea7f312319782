"""Property-based tests: equivariance of fits, and edge-case frames that fit correctly or raise."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_matches, assert_same_fit, simulate_arrays, solve_logistic_newton
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

import pplglm as pg

SEEDS = st.integers(0, 10_000)
FAMILIES = st.sampled_from(["linear", "logistic"])


def create_problem(family, seed):
    X, y, label = simulate_arrays(120, 3, seed)
    return getattr(pg, family), X, y if family == "linear" else label


def create_triple_strategy(elements):
    return st.lists(elements, min_size=3, max_size=3).map(np.array)


@given(
    FAMILIES,
    SEEDS,
    create_triple_strategy(st.floats(-8, 8)),
    create_triple_strategy(st.floats(-1e4, 1e4)),
    st.permutations(range(3)),
)
def test_fit_is_equivariant_to_column_scale_shift_and_order(family, seed, exponents, shifts, order):
    fit_regression, X, y = create_problem(family, seed)
    original_fit = fit_regression(X, y)
    scales = 10.0**exponents
    transform = np.diag([1, *1 / scales])
    transform[0, 1:] = -shifts
    transform = transform[[0, *(1 + k for k in order)]]
    stderr = np.sqrt((transform @ original_fit.cov.to_numpy() @ transform.T).diagonal())
    assert_matches(
        fit_regression(((X + shifts) * scales)[:, order], y),
        transform @ original_fit.coef.to_numpy(),
        stderr,
    )


@given(FAMILIES, SEEDS, st.sampled_from([None, pg.Ridge(0.1), pg.WeaklyInformative()]))
def test_frequency_weights_match_permuted_repeated_rows(family, seed, prior):
    fit_regression, X, y = create_problem(family, seed)
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 4, len(y))
    row_indices = rng.permutation(np.repeat(np.arange(len(y)), counts))
    assert_same_fit(
        fit_regression(X, y, freq_weights=counts, prior=prior),
        fit_regression(X[row_indices], y[row_indices], prior=prior),
    )


@st.composite
def generate_edge_case_frame(draw):
    row_count = draw(st.integers(0, 16))

    def draw_column(values, dtypes):
        common, rare = values
        cells = st.sampled_from(common * 12 + rare)
        return pd.Series(
            draw(st.lists(cells, min_size=row_count, max_size=row_count)),
            dtype=draw(st.sampled_from(dtypes)),
        )

    return pd.DataFrame(
        {
            "y": draw_column(([0, 1], [None]), [float, "Int64", object]),
            "x": draw_column(
                ([-2, -1, 0, 0.5, 1, 3], [None, 1e4, np.inf]), [float, "Float64", "float32"]
            ),
            "k": draw_column(([0, 1, 100], []), ["int8", "Int64", "int64[pyarrow]"]),
            "g": draw_column((["a", "b"], ["c", None]), [object, "string", "category"]),
        }
    )


def is_separable(A, y):
    """Test for complete or quasi-complete separation with a linear program."""
    signed_rows = A * (2 * y - 1)[:, None] / np.abs(A).max(0)
    return linprog(-signed_rows.sum(0), -signed_rows, np.zeros(len(y)), bounds=(-1, 1)).fun < -1e-7


@settings(max_examples=300)
@given(FAMILIES, generate_edge_case_frame())
def test_edge_case_frame_matches_reference_solver_or_raises(family, data):
    complete_rows = data.dropna()
    dummies = pd.get_dummies(complete_rows.g.astype(str), drop_first=True)
    A = np.column_stack(
        [
            np.ones(len(complete_rows)),
            complete_rows.x.astype(float),
            complete_rows.k.astype(float),
            dummies,
        ]
    ).astype(float)
    y = complete_rows.y.to_numpy(float)
    is_estimable = (
        np.isfinite(A).all() and dummies.shape[1] and len(y) >= A.shape[1] + (family == "linear")
    )
    is_estimable = is_estimable and np.linalg.matrix_rank(A) == A.shape[1]
    if not is_estimable or (family == "logistic" and is_separable(A, y)):
        with pytest.raises(pg.Error):
            getattr(pg, family)("y ~ x + k + g", data, missing="drop")
        return
    fit = getattr(pg, family)("y ~ x + k + g", data, missing="drop")
    assert not fit.summary().isna().any().any()
    if family == "linear":
        np.testing.assert_allclose(fit.coef, np.linalg.lstsq(A, y)[0], atol=1e-8)
    else:
        coef, cov = solve_logistic_newton(A, y)
        assert_matches(fit, coef, np.sqrt(cov.diagonal()))
