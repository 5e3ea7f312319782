"""Marginal effects of discontinuous, nonsmooth and badly scaled terms."""

import numpy as np
import pytest
from fit_remedy_helpers import assert_valid_result, fit_glm

import pplglm as pg


@pytest.mark.parametrize(
    ("term", "column"),
    [
        ("I(c > 3)", "c"),
        ("C(firm // 10)", "firm"),
        ("np.sqrt(firm)", "firm"),
        ("np.floor(n / 2)", "n"),
        ("np.where(c >= 65, 1, 0)", "c"),
        ("c + I(c * (c > 65))", "c"),
        ("I(c - 0.5 * (c > 65))", "c"),
        ("I(c // 10)", "c"),
        ("np.round(c)", "c"),
        ("np.sign(b)", "b"),
        ("np.where(firm == 7, 1, 0)", "firm"),
        ("n.map({1: 0, 2: 5, 3: 1, 4: 2})", "n"),
        ("incomplete.fillna(0)", "incomplete"),
    ],
)
def test_discontinuous_term_warns_and_has_nan_marginal_effect(data, term, column):
    fit = pg.linear(f"y ~ a + {term}", data.assign(incomplete=data.b.shift()))
    with pytest.warns(UserWarning, match=f"'{column}' has no marginal effect"):
        table = fit.marginal_effects()
    assert table.loc[column].isna().all()
    assert list(table.attrs["notes"]) == [column]
    np.testing.assert_allclose(table.loc["a"][:2], [fit.coef["a"], fit.stderr["a"]])


def test_discontinuous_term_has_finite_effect_as_precomputed_column():
    result = fit_glm("y ~ I(a > 0)")
    with pytest.warns(UserWarning, match="Compute that term as a column"):
        result.marginal_effects()
    assert_valid_result(fit_glm("y ~ sign").marginal_effects())
    assert_valid_result(result.average_predictions({"a": [-1, 1]}, compare="difference"))


@pytest.mark.parametrize("unit", [1, 300, 1e6])
@pytest.mark.parametrize(
    ("term", "compute_slope"),
    [
        ("np.log1p(x)", lambda frame: 1 / (1 + frame.x)),
        ("log(x + 0.01)", lambda frame: 1 / (frame.x + 0.01)),
        ("pmax(x - 2.5 * unit, 0)", lambda frame: frame.x > 2.5 * frame.unit),
        ("I((x - 2.5 * unit) * (x > 2.5 * unit))", lambda frame: frame.x > 2.5 * frame.unit),
        ("I(1 / (x - z))", lambda frame: -1 / (frame.x - frame.z) ** 2),
        ("log(x - z)", lambda frame: 1 / (frame.x - frame.z)),
    ],
)
def test_marginal_effect_of_steep_or_piecewise_term_matches_analytic_slope(
    data, term, compute_slope, unit
):
    x = unit * np.resize([0, 0, 1, 2, 3, 5, 8, 0], len(data))
    data = data.assign(x=x, z=x - unit * data.w, unit=unit)
    fit = pg.linear(f"y ~ {term}", data)
    expected = fit.coef.iloc[1] * compute_slope(data).mean()
    assert fit.marginal_effects().effect["x"] == pytest.approx(expected, rel=1e-6, abs=0)


def test_marginal_effect_is_accurate_under_cancellation_and_float32_rounding(data):
    effects = pg.linear("y ~ I(center(b)**2)", data).marginal_effects().effect
    assert effects.item() == pytest.approx(0, abs=1e-9)
    fit = pg.linear("y ~ b.astype('float32')", data)
    assert fit.marginal_effects().effect.item() == pytest.approx(fit.coef.iloc[1], rel=1e-2)


def test_marginal_effect_is_invariant_to_column_units_origin_and_name(data):
    expected = pg.logistic(data.b, data.label).marginal_effects().effect.item()
    rescaled_fit = pg.logistic(data.b * 1e-13, data.label)
    assert rescaled_fit.marginal_effects().effect.item() * 1e-13 == pytest.approx(expected)
    shifted_fit = pg.logistic(
        "label ~ self", data.assign(x=data.b + 1e11).rename(columns={"x": "self"})
    )
    assert shifted_fit.marginal_effects().effect.item() == pytest.approx(expected, rel=1e-3)
