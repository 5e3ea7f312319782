"""Average predictions and marginal effects, against statsmodels or a derivation."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from helpers import load_dataset
from simulated_designs import simulate_panel
from statsmodels_reference import fit_with_reference, parametrize_family

import pplglm as pg


@parametrize_family
def test_average_predictions_match_delta_method(data, family):
    fit, reference = fit_with_reference(family, "a * h + g", data, clustered=True)

    def compute_average(coef, h, g):
        rows = data[data.g == g].assign(h=h)
        A = fit.design(rows)[reference.params.index].to_numpy()
        return reference.model.predict(coef, A).mean()

    def assert_matches_delta_method(table, compute_estimate, column):
        coef = reference.params.to_numpy()
        steps = 1e-4 * np.diag(reference.bse) / 100
        gradient = np.array(
            [compute_estimate(coef + h) - compute_estimate(coef - h) for h in steps]
        ) / (2 * steps.diagonal())
        sd = np.sqrt(gradient @ reference.cov_params() @ gradient)
        actual = np.log(table) if column == "ratio" else table
        margin = (fit.summary().upper - fit.coef).iloc[0] / fit.stderr.iloc[0] * sd
        assert (actual[column], actual.upper) == pytest.approx(
            (compute_estimate(coef), compute_estimate(coef) + margin), 1e-5
        )

    factor_values = {"h": ["p", "q"]}
    assert_matches_delta_method(
        fit.average_predictions(factor_values, "g").loc["q", "west"],
        lambda b: compute_average(b, "q", "west"),
        "mean",
    )
    table = fit.average_predictions(factor_values, "g", "difference")
    assert_matches_delta_method(
        table.loc["q", "west"],
        lambda b: compute_average(b, "q", "west") - compute_average(b, "p", "west"),
        "difference",
    )
    effects = fit.marginal_effects(variables="h", by="g")
    np.testing.assert_allclose(effects, table)
    if family != "linear":
        ratio = fit.average_predictions(factor_values, "g", "ratio").loc["q", "south"]
        assert_matches_delta_method(
            ratio,
            lambda b: np.log(compute_average(b, "q", "south") / compute_average(b, "p", "south")),
            "ratio",
        )
    assert fit.average_predictions()["mean"].item() == pytest.approx(fit.fitted.mean())
    np.testing.assert_allclose(
        fit.average_predictions(by=data.n)["mean"], fit.fitted.groupby(data.n).mean()
    )


def test_average_predictions_group_by_external_arrays(data):
    data = data.assign(a=data.a.mask(data.index == 3)).set_axis(data.index // 2)
    fit = pg.linear("y ~ a", data, missing="drop")
    complete_rows = data.dropna()
    expected = fit.fitted.groupby([complete_rows.g.to_numpy(), complete_rows.h.to_numpy()]).mean()
    for by in (
        [data.g, data.h],
        [data.g.to_numpy(), list(data.h)],
        [complete_rows.g, complete_rows.h],
    ):
        assert fit.average_predictions(by=by)["mean"].to_dict() == pytest.approx(expected.to_dict())
    with pytest.raises(pg.DataError, match="index of 'by' differs"):
        fit.average_predictions(by=data.g.reset_index(drop=True))


def test_odds_ratios_and_marginal_effects_match_statsmodels():
    data = load_dataset("spector")
    reference = smf.logit("GRADE ~ GPA + TUCE + PSI", data).fit(disp=0, tol=1e-12)
    expected = reference.get_margeff(dummy=True)
    columns = ["GPA", "TUCE", "PSI"]
    for fit in (
        pg.logistic("GRADE ~ GPA + TUCE + PSI", data),
        pg.logistic(data[columns], data.GRADE),
    ):
        np.testing.assert_allclose(
            fit.odds_ratios()[["lower", "upper"]], np.exp(reference.conf_int()), rtol=1e-5
        )
        table = fit.marginal_effects()
        assert list(table.index) == columns
        np.testing.assert_allclose(table.effect, expected.margeff, rtol=1e-6)
        np.testing.assert_allclose(table[["lower", "upper"]], expected.conf_int(), rtol=1e-5)


def test_marginal_effects_apply_chain_rule_across_terms(data):
    fit = pg.logistic("label ~ b + I(b**2) + g * b + log(w) + C(n)", data)
    effects = fit.marginal_effects().effect
    coef = fit.coef
    p = fit.fitted
    slope = (
        coef["b"]
        + 2 * coef["I(b ** 2)"] * data.b
        + data.g.map({"north": 0, "south": coef["g[T.south]:b"], "west": coef["g[T.west]:b"]})
    )
    assert effects["b"] == pytest.approx((p * (1 - p) * slope).mean(), rel=1e-6)
    assert effects["w"] == pytest.approx((p * (1 - p) * coef["log(w)"] / data.w).mean(), rel=1e-6)
    difference = fit.predict(data.assign(g="west")) - fit.predict(data.assign(g="north"))
    assert effects["g[west - north]"] == pytest.approx(difference.mean())
    assert "n[4 - 1]" in effects


def test_marginal_effects_at_fixed_values_match_contrasts(data):
    fit = pg.linear("y ~ b * c + I(b**2)", data)
    table = fit.marginal_effects(variables=["b"], at={"b": [0, 1], "c": 3})
    expected = fit.contrast([f"b + 3*b:c + {2 * b}*I(b ** 2)" for b in (0, 1)])
    np.testing.assert_allclose(table, expected, rtol=1e-6)
    array_fit = pg.logistic(data[["b", "c"]], data.label)
    formula_fit = pg.logistic("label ~ b + c", data)
    np.testing.assert_allclose(
        *(f.marginal_effects(at={"c": [0, 5]}) for f in (array_fit, formula_fit))
    )
    np.testing.assert_allclose(
        array_fit.marginal_effects(variables="c"), formula_fit.marginal_effects()[1:], 1e-6
    )


@pytest.mark.parametrize("terms", ["x + C(firm)", "0 + C(firm) + C(w) + x"])
def test_batched_level_effects_match_per_level_effects(terms):
    data = simulate_panel(3000, 60)
    fit = pg.glm(f"gamma ~ {terms}", data, family="gamma", weights="w")
    np.testing.assert_allclose(
        fit.marginal_effects(), fit.marginal_effects(by=np.ones(3000), at={}), 1e-6
    )
    expected = fit.average_predictions({"firm": [0, 7]}, compare="difference")
    np.testing.assert_allclose(fit.marginal_effects().loc[["firm[7 - 0]"]], expected, 1e-7)


def test_marginal_effect_includes_offset_derivative(data):
    fit = pg.linear("y ~ a + b", data, offset="a")
    assert fit.marginal_effects().effect["a"] == pytest.approx(fit.coef["a"] + 1)
