"""Errors about the response name a remedy, and the corrected calls succeed."""

from functools import partial

import numpy as np
import pytest
from error_helpers import capture_error_message
from input_remedy_helpers import (
    DATA,
    X,
    assert_remedies_recover_slope,
    defer_logistic,
    make_case,
    parametrize_cases,
)

import pplglm as pg

BINARY_CALL = defer_logistic("label ~ x")
BINOMIAL_CALL = defer_logistic("proportion ~ x", weights="trials")


@parametrize_cases(
    make_case(
        "needs rows of both", defer_logistic("label ~ x", DATA.query("label == 1")), BINARY_CALL
    ),
    make_case(
        "Recode it to two. For counts of successes, give their proportion and weights=trials",
        defer_logistic("successes ~ x"),
        defer_logistic("I(2 * successes > trials) ~ x", prior=pg.Ridge(0.05)),
        defer_logistic("successes / trials ~ x", weights="trials"),
    ),
    make_case(
        "number of trials as weights=, or recode it",
        defer_logistic(X, DATA.proportion),
        defer_logistic(X, DATA.proportion, weights=DATA.trials),
        defer_logistic(X, DATA.proportion > 0.5, prior=pg.Ridge(0.05)),
    ),
    make_case("use 0, 1", partial(BINARY_CALL, event="yes"), partial(BINARY_CALL, event=1)),
    make_case("contains proportions. Omit it", partial(BINOMIAL_CALL, event=1), BINOMIAL_CALL),
    make_case(
        "a proportion, and pass weights=trials",
        defer_logistic("cbind(successes, trials - successes) ~ x"),
        BINOMIAL_CALL,
    ),
)
def test_binary_response_error_remedies_recover_slope(phrase, failing_call, corrected_calls):
    assert_remedies_recover_slope(phrase, failing_call, corrected_calls)


def test_equal_numeric_strings_raise_single_class_error(data):
    assert "one class" in capture_error_message(
        pg.logistic, data.a, np.take(["1", "1.0"], data.label)
    )


def test_text_response_error_suggests_mapping_or_classes(data):
    data["answer"] = np.take(["agree", "neutral", "disagree"], data.n % 3)
    with pytest.raises(pg.DataError, match=r"column\.map\(.*multinomial") as error_info:
        pg.linear("answer ~ a", data)
    assert "to_numeric" not in str(error_info.value)
    scores = data.answer.map({"disagree": 0, "neutral": 1, "agree": 2})
    assert pg.linear("answer ~ a", data.assign(answer=scores)).nobs == 200
    assert pg.glm("answer ~ a", data, family="multinomial").nobs == 200
