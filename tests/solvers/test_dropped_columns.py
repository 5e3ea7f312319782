"""``collinear="drop"``: estimates, predictions and tests of rank-deficient fits."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from simulated_designs import simulate_panel
from statsmodels_reference import REFERENCE_MODELS, parametrize_family

import pplglm as pg


@parametrize_family
@pytest.mark.parametrize("keywords", [{}, {"cov": "HC1"}, {"cluster": "firm"}])
def test_dropping_redundant_columns_matches_full_rank_fit(data, family, keywords):
    data = data[(data.g != "west") | (data.h != "q")].eval("redundant = 2 * a + 1").eval("k = 0.1")
    response = REFERENCE_MODELS[family][0]
    keywords = keywords | {"family": family}
    fit = pg.glm(f"{response} ~ a + redundant + k + g * h", data, collinear="drop", **keywords)
    dropped = ["redundant", "k", "g[T.west]:h[T.q]"]
    assert list(fit.coef.index[fit.coef.isna()]) == dropped
    expected = pg.glm(
        fit.design().drop(columns=["Intercept", *dropped]),
        data[response],
        **keywords | ({"cluster": data.firm} if "cluster" in keywords else {}),
    )
    np.testing.assert_allclose(fit.summary().dropna(), expected.summary(), rtol=1e-6)
    np.testing.assert_allclose(fit.statistics, expected.statistics, rtol=1e-7)
    np.testing.assert_allclose(
        fit.predict(data, "mean"), expected.predict(interval="mean"), rtol=1e-6
    )
    new_rows = data.head(4).assign(g="west", h=["p", "q", "p", "p"])
    new_rows.iloc[2, new_rows.columns.get_loc("redundant")] += 0.01
    new_rows.iloc[3, new_rows.columns.get_loc("k")] = 0.2
    assert fit.predict(new_rows).isna().tolist() == [False, True, True, True]
    assert fit.marginal_effects().effect.isna().to_dict() == {
        "a": True,
        "redundant": True,
        "g[south - north]": False,
        "g[west - north]": True,
        "h[q - p]": True,
    }
    assert fit.contrast(["redundant", "a + 2*redundant"]).estimate.isna().tolist() == [True, False]
    assert fit.test("g:h").df == 1 and "3 redundant" in str(fit)


def test_dummies_nested_in_large_factor_are_dropped():
    data = simulate_panel(12_000, 600).eval("region = firm // 100")
    fit = pg.linear("linear ~ x + C(firm) + C(region)", data, collinear="drop")
    expected = pg.linear("linear ~ x + C(firm)", data)
    np.testing.assert_allclose(fit.summary().dropna(), expected.summary(), rtol=1e-6)
    assert (
        fit.predict(data.head(200).assign(region=0)).isna().tolist() == [False] * 100 + [True] * 100
    )


@pytest.mark.parametrize("terms", ["C(region) + C(firm)", "C(firm) + C(region)"])
@pytest.mark.parametrize("firm_count", [12, 600])
def test_anova_is_invariant_to_which_column_is_dropped(terms, firm_count):
    data = simulate_panel(20 * firm_count, firm_count).eval("region = firm % 3")
    fit = pg.linear(f"linear ~ x + {terms}", data, collinear="drop")
    full_reference, reduced_reference = (
        smf.ols(f"linear ~ x + C({factor})", data).fit() for factor in ("firm", "region")
    )
    statistic, _, df = full_reference.compare_f_test(reduced_reference)
    table = pg.anova(fit)
    assert table.loc["C(firm)"][:2].tolist() == pytest.approx([statistic, df])
    assert table.df["C(region)"] == 0 and np.isnan(table.p["C(region)"])
    assert fit.contrast("C(region)[T.1]").estimate.isna().all()
    assert np.isinf(fit.vif()).to_dict() == {"x": False, "C(region)": True, "C(firm)": True}
