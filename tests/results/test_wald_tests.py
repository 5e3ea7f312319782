"""Contrasts and Wald tests, against statsmodels."""

import numpy as np
import pytest
from simulated_designs import simulate_panel
from statsmodels_reference import fit_with_reference, parametrize_family

import pplglm as pg


@parametrize_family
@pytest.mark.parametrize("clustered", [False, True])
def test_contrasts_and_wald_tests_match_statsmodels(data, family, clustered):
    fit, reference = fit_with_reference(family, "a * g + b", data, clustered)
    contrasts = ["a + a:g[T.west]", "Intercept - 2*b = 1", "g[T.west] - g[T.south]"]
    table = fit.contrast(contrasts, 0.9)
    expected = reference.t_test(", ".join(contrasts))
    assert list(table.index) == contrasts
    np.testing.assert_allclose(table.estimate + np.array([0, 1, 0]), expected.effect, 1e-6)
    np.testing.assert_allclose(table[["stderr", "p"]], np.c_[expected.sd, expected.pvalue], 1e-5)
    ratio = fit.contrast({"g[T.west]": 1, "g[T.south]": -1}, 0.9, exponentiate=True)
    np.testing.assert_allclose(ratio[["lower", "upper"]], np.exp(expected.conf_int(0.1)[2:]), 1e-5)
    for hypothesis, reference_hypothesis in [
        ("a = b, Intercept = 1, 2*a = 2*b", "a = b, Intercept = 1"),
        ("a:g", "a:g[T.south], a:g[T.west]"),
        (["g", "b"], "g[T.south], g[T.west], b"),
    ]:
        actual = fit.test(hypothesis)
        expected = reference.wald_test(reference_hypothesis, scalar=True)
        assert (actual.statistic, actual.p) == pytest.approx(
            (expected.statistic, expected.pvalue), 1e-5
        )
    reduced_fit = fit_with_reference(family, "a + g + b", data, clustered)[0]
    if clustered:
        assert pg.anova(reduced_fit, fit) == pytest.approx(fit.test("a:g"))


@pytest.mark.parametrize(
    ("hypothesis", "reference_hypothesis"),
    [
        ("a = b = 0", "a = 0, b = 0"),
        ("a == b = -1", "a + 1, b + 1"),
        ("-a = -b", "a = b"),
        ("a * -2 + -1*b = 1e-3", "2000*a + 1000*b + 1"),
        ("g, a", "g[T.south], g[T.west], a"),
    ],
)
def test_equivalent_hypothesis_syntax_gives_same_p_value(data, hypothesis, reference_hypothesis):
    fit, reference = fit_with_reference("linear", "a + b + g", data)
    assert fit.test(hypothesis).p == pytest.approx(
        reference.f_test(reference_hypothesis).pvalue, 1e-6
    )


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("aa", "Did you mean 'a'"),
        ("a * b", "not a linear"),
        ("a - a", "no coefficient"),
        ("a = 0, a = 1", "contradict"),
        ({"z": 1}, "no coefficient 'z'"),
        (3, "Expected a string"),
    ],
)
def test_invalid_hypothesis_raises_data_error(data, hypothesis, message):
    with pytest.raises(pg.DataError, match=message):
        pg.linear("y ~ a + b", data).test(hypothesis)


def test_wald_test_of_large_factor_matches_anova():
    data = simulate_panel(12_000, 600)
    reduced_fit, full_fit = (
        pg.linear(f"linear ~ x + C(year){extra_term}", data) for extra_term in ("", " + C(firm)")
    )
    assert full_fit.test("firm") == pytest.approx(pg.anova(reduced_fit, full_fit))
    assert full_fit.test(["firm", "x"]) == pytest.approx(
        pg.anova(pg.linear("linear ~ C(year)", data), full_fit)
    )


def test_fit_with_prior_reports_intervals_and_rejects_hypothesis_tests(data):
    fit = pg.logistic("label ~ a + g", data, prior=pg.Ridge(0.1))
    for table in (
        fit.contrast("a"),
        fit.odds_ratios(),
        fit.average_predictions(by="g", compare="ratio"),
    ):
        assert "p" not in table and table.notna().all().all()
    for call in (lambda: fit.test("g"), lambda: pg.anova(fit), fit.vif):
        with pytest.raises(pg.DataError, match="no prior"):
            call()
