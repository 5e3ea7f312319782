"""An ambiguous formula matches its explicit form, or raises an error."""

import pytest
from coef_assertions import assert_same_coef

import pplglm as pg


@pytest.mark.parametrize("formula", ["y ~ .", "y ~ `0` + `1` + `2`"])
def test_column_named_1_is_distinct_from_intercept(data, formula):
    numbered_data = data[["a", "b", "c", "y"]].set_axis([0, 1, 2, "y"], axis=1)
    fit = pg.linear(formula, numbered_data)
    assert list(fit.coef.index) == ["Intercept", "0", "1", "2"]
    assert_same_coef(fit, pg.linear("y ~ a + b + c", data))


@pytest.mark.parametrize("response", ["center(y.z)", "I(y.z * 2)", "np.exp(`y.z`)"])
def test_dot_excludes_response_columns(data, response):
    table = data[["a", "y"]].rename(columns={"y": "y.z"})
    assert list(pg.linear(f"{response} ~ .", table).coef.index) == ["Intercept", "a"]


@pytest.mark.parametrize(
    ("term", "compute_values"),
    [
        ("I((b > 0) + (c > 0))", lambda frame: 1 * (frame.b > 0) + 1 * (frame.c > 0)),
        ("I(label + (label & (c > 0)))", lambda frame: frame.label + frame.label * (frame.c > 0)),
        ("I(~label)", lambda frame: 1 - frame.label),
        ("I(-(c > 0))", lambda frame: -1 * (frame.c > 0)),
    ],
)
def test_boolean_arithmetic_matches_integer_arithmetic(data, term, compute_values):
    assert_same_coef(pg.linear(f"y ~ {term}", data), pg.linear(compute_values(data), data.y))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda frame, shuffled: pg.linear("y ~ np.log(shuffled.w)", frame), "index"),
        (lambda frame, shuffled: pg.linear("y ~ C(shuffled.g)", frame), "index"),
        (lambda frame, _: pg.linear("y ~ . - Firm", frame), "Did you mean 'firm'"),
        (lambda frame, _: pg.linear("y ~ C(h, levels=['p'])", frame), "'q'"),
    ],
)
def test_misaligned_variable_unknown_column_or_unlisted_level_raises_data_error(
    data, call, message
):
    with pytest.raises(pg.DataError, match=message):
        call(data, data.sample(frac=1, random_state=0))
