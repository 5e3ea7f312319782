"""Errors about a formula name a remedy, and the corrected formulas fit."""

import pandas as pd
import pytest
from input_remedy_helpers import (
    DATA,
    FORMULA_CALL,
    INCOMPLETE_DATA,
    MISSPELT_DATA,
    MIXED_MODEL_CALL,
    assert_remedies_recover_slope,
    defer_linear,
    make_case,
    parametrize_cases,
)

import pplglm as pg


@parametrize_cases(
    make_case("Check its ~ and its brackets", defer_linear("y = x"), FORMULA_CALL),
    make_case("Remove it from the right", defer_linear("y ~ x + y"), FORMULA_CALL),
    make_case(
        "Put backticks around names",
        defer_linear("y ~ x + my z", DATA.rename(columns={"z": "my z"})),
        defer_linear("y ~ x + `my z`", DATA.rename(columns={"z": "my z"})),
    ),
    make_case(
        "I() around code", defer_linear("y ~ x + z > 1.5"), defer_linear("y ~ x + I(z > 1.5)")
    ),
    make_case("inside I(), as in", defer_linear("y ~ x + 2:z"), defer_linear("y ~ x + I(2 * z)")),
    make_case("as in I(z**2)", defer_linear("y ~ x + z^2"), defer_linear("y ~ x + I(z**2)")),
    make_case("Write ** for", defer_linear("y ~ x + I(z^2)"), defer_linear("y ~ x + I(z**2)")),
    make_case("Write C(x).", defer_linear("y ~ x + factor(k)"), defer_linear("y ~ x + C(k)")),
    make_case(
        "Write C(x, contr.treatment('baseline'))",
        defer_linear("y ~ x + relevel(g, 'b')"),
        defer_linear("y ~ x + C(g, contr.treatment('b'))"),
    ),
    make_case(
        "Make a column with pd.cut",
        defer_linear("y ~ x + cut(z, 3)"),
        defer_linear("y ~ x + bin", DATA.assign(bin=pd.cut(DATA.z, 3))),
    ),
    make_case("mean 'sqrt'?", defer_linear("y ~ x + sqr(z)"), defer_linear("y ~ x + sqrt(z)")),
    make_case("Check the term", defer_linear("y ~ x + log(g)"), defer_linear("y ~ x + log(z)")),
    make_case(
        "List every level",
        defer_linear("y ~ x + C(h, levels=['q'])"),
        defer_linear("y ~ x + C(h, levels=['q', 'p'])"),
    ),
    make_case(
        "the degree must be less than",
        defer_linear("y ~ x + poly(trials, 4)"),
        defer_linear("y ~ x + poly(trials, 3)"),
    ),
    make_case(
        "lower df, or give knots=",
        defer_linear("y ~ x + ns(trials, df=9)"),
        defer_linear("y ~ x + ns(trials, df=2)"),
        defer_linear("y ~ x + ns(trials, df=9, knots=[3, 4])"),
    ),
    make_case(
        "fill it in first, or make the term a column",
        defer_linear("y ~ x + I(z.isna() | (z > 1.5))", INCOMPLETE_DATA),
        defer_linear("y ~ x + I(z.isna() | (z.fillna(0) > 1.5))", INCOMPLETE_DATA),
        defer_linear(
            "y ~ x + flag",
            INCOMPLETE_DATA.assign(flag=INCOMPLETE_DATA.z.isna() | (INCOMPLETE_DATA.z > 1.5)),
        ),
    ),
    make_case(
        "Remove it from the formula", defer_linear("y ~ x + C(h)", DATA.assign(h="p")), FORMULA_CALL
    ),
    make_case(
        '"- h", and remove them from other terms',
        defer_linear("y ~ x * h", DATA.assign(h="p")),
        defer_linear("y ~ x + h - h", DATA.assign(h="p")),
    ),
    make_case(
        "Compute it as a column first, or use center(), scale(), poly() or bs()",
        defer_linear("y ~ x + I(z - z.mean())", freq_weights="trials"),
        defer_linear("y ~ x + z", DATA.assign(z=DATA.z - DATA.z.mean()), freq_weights="trials"),
        *(
            defer_linear(f"y ~ x + {term}", freq_weights="trials")
            for term in ("center(z)", "scale(z)", "poly(z, 2)", "bs(z, df=4)")
        ),
    ),
)
def test_formula_error_remedies_recover_slope(phrase, failing_call, corrected_calls):
    assert_remedies_recover_slope(phrase, failing_call, corrected_calls)


@parametrize_cases(
    make_case("Write random effects in brackets", defer_linear("y ~ x | 1 | g"), MIXED_MODEL_CALL),
    make_case("each added by itself", defer_linear("y ~ x * (1 | g)"), MIXED_MODEL_CALL),
    make_case("a column must follow the bar", defer_linear("y ~ x + (1 | 1)"), MIXED_MODEL_CALL),
    make_case("Remove its term", defer_linear("y ~ x + (1 | g)", DATA.assign(g="a")), FORMULA_CALL),
    make_case(
        "unless you write (0 + x | g)",
        defer_linear("y ~ x + (1 | g) + (x | g)"),
        defer_linear("y ~ x + (1 | g) + (0 + x | g)"),
    ),
    make_case(
        "write (1 | g:f)",
        defer_linear("y ~ x + (C(f) | h)", DATA.assign(f=DATA.index % 21)),
        defer_linear("y ~ x + (1 | h:f)", DATA.assign(f=DATA.index % 21)),
    ),
    make_case(
        "Spell them one way; or, if they are different groups, write C(g)",
        defer_linear("y ~ x + (1 | g)", MISSPELT_DATA),
        defer_linear("y ~ x + (1 | g)", MISSPELT_DATA.assign(g=MISSPELT_DATA.g.str.lower())),
        defer_linear("y ~ x + (1 | C(g))", MISSPELT_DATA),
    ),
    make_case(
        "by 'g'. Remove it", defer_linear("y ~ x + (z | g)", DATA.assign(z=2)), MIXED_MODEL_CALL
    ),
)
def test_random_effect_term_error_remedies_recover_slope(phrase, failing_call, corrected_calls):
    assert_remedies_recover_slope(phrase, failing_call, corrected_calls)


def test_suggested_terms_are_quoted_and_parse():
    spaced_name_data = MISSPELT_DATA.rename(columns={"g": "my g", "z": "my z"})
    for term, suggestion, corrected in (
        ("I(`my g`)", "C(I(`my g`))", "C(I(`my g`))"),
        ("(1 | `my g`)", "C(`my g`)", "(1 | C(`my g`))"),
        ("`my z`^3", "I(`my z`**3)", "I(`my z`**3)"),
        ("as.factor(k)", "C(x)", "C(k)"),
    ):
        failing_call = defer_linear(f"y ~ x + {term}", spaced_name_data)
        corrected_call = defer_linear(f"y ~ x + {corrected}", spaced_name_data)
        assert_remedies_recover_slope(suggestion, failing_call, [corrected_call])


def test_smooth_and_survival_term_errors_name_supported_alternatives(data):
    with pytest.raises(pg.DataError, match=r"s\(x\) or te\(x, z\)"):
        pg.linear("y ~ lo(a)", data)
    assert list(pg.linear("y ~ s(a)", data).smooths.index) == ["s(a)"]
    with pytest.raises(pg.DataError, match=r'right_censored= with family="weibull"'):
        pg.linear("Surv(w, label) ~ a", data)
