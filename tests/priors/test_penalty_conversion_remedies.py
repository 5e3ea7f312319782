"""Errors from ``pg.convert_penalty`` name a remedy, and the corrected calls succeed."""

import pytest
from input_remedy_helpers import expect_error

import pplglm as pg


@pytest.mark.parametrize(
    ("phrase", "failing", "corrected"),
    [
        ("exactly one of", {"lam": 0.1, "glum": 0.1}, [{"lam": 0.1}, {"glum": 0.1}]),
        ("needs sigma=", {"prior_sd": 1}, [{"prior_sd": 1, "sigma": 1}]),
        ("needs sd_y=", {"glmnet": 0.2}, [{"glmnet": 0.2, "sd_y": 2}]),
        (
            "Give lam or sklearn",
            {"prior_sd": 1, "l1_ratio": 0.5},
            [{"lam": 0.1, "l1_ratio": 0.5}, {"sklearn": 0.075, "l1_ratio": 0.5}],
        ),
    ],
)
def test_penalty_conversion_remedies_give_expected_lam(phrase, failing, corrected):
    with expect_error(phrase):
        pg.convert_penalty("linear", 10, **failing)
    for keywords in corrected:
        assert pg.convert_penalty("linear", 10, **keywords).lam == pytest.approx(0.1)
