"""Invalid arguments of the public functions raise errors whose remedies succeed."""

from functools import partial

import numpyro.distributions as dist
import pytest
from input_remedy_helpers import (
    ARRAY_CALL,
    DATA,
    FORMULA_CALL,
    X,
    Y,
    assert_remedies_recover_slope,
    defer_linear,
    make_case,
    parametrize_cases,
)

import pplglm as pg
from pplglm import closed_form


@parametrize_cases(
    make_case("(formula, data), such as", defer_linear("y ~ x", None), FORMULA_CALL, ARRAY_CALL),
    make_case(
        "Omit one",
        partial(FORMULA_CALL, data=DATA),
        FORMULA_CALL,
        partial(pg.linear, "y ~ x", data=DATA),
    ),
    make_case(
        "write 'y ~ 0 + x'", partial(FORMULA_CALL, intercept=False), defer_linear("y ~ 0 + x")
    ),
    make_case(
        'Pass family="logistic"',
        partial(pg.glm, "label ~ x", DATA, event=1),
        partial(pg.glm, "label ~ x", DATA, event=1, family="logistic"),
    ),
    make_case(
        "or censoring. Omit it",
        partial(pg.glm, "label ~ x + (1 | g)", DATA, family="logistic", reml=True),
        partial(pg.glm, "label ~ x + (1 | g)", DATA, family="logistic"),
    ),
    make_case(
        "needs sigma= to be None or a number",
        partial(FORMULA_CALL, prior=pg.Ridge("evidence"), sigma=dist.HalfNormal(1)),
        partial(FORMULA_CALL, prior=pg.Ridge("evidence")),
        partial(FORMULA_CALL, prior=pg.Ridge("evidence"), sigma=0.5),
    ),
    make_case(
        "Omit optimizer=",
        partial(FORMULA_CALL, prior=pg.Lasso(0.01), optimizer=pg.GradientDescent()),
        partial(FORMULA_CALL, prior=pg.Lasso(0.01)),
    ),
    make_case(
        "Give some values of lam, or omit it",
        partial(pg.ridge_path, X, Y, lams=[]),
        lambda: pg.ridge_path(X, Y, lams=[0.01]).coef.iloc[0],
        lambda: pg.ridge_path(X, Y).coef.sort_index().iloc[0],
    ),
    make_case(
        "Remove them, or fit them with pg.glm",
        partial(pg.ridge_path, "y ~ x + (1 | g)", DATA, lams=[0.01]),
        partial(pg.glm, "y ~ x + (1 | g)", DATA, prior=pg.Ridge(0.01)),
        lambda: pg.ridge_path("y ~ x", DATA, lams=[0.01]).coef.iloc[0],
    ),
    make_case(
        "Combine or omit the others",
        partial(FORMULA_CALL, cluster=["k", "g", "h"]),
        partial(FORMULA_CALL, cluster=[DATA.k, DATA.g + DATA.h]),
        partial(FORMULA_CALL, cluster=["k", "g"]),
    ),
)
def test_argument_error_remedies_recover_slope(phrase, failing_call, corrected_calls):
    assert_remedies_recover_slope(phrase, failing_call, corrected_calls)


@pytest.mark.parametrize(
    "call",
    [
        lambda fit: fit.score(DATA, 0),
        lambda fit: fit.save(None),
        lambda fit: pg.load(fit),
        lambda fit: fit.contrast("x", exponentiate="no"),
        lambda fit: fit.marginal_effects(at={"x": object()}),
        lambda fit: pg.plots.predictions(fit, 0),
        lambda fit: pg.plots.predictions(fit, "x", at=1.5),
        lambda fit: pg.Lasso(1e308),
        lambda fit: pg.Ridge(1, standardize="no"),
        lambda fit: pg.linear(X, Y, sigma=1e308),
        lambda fit: pg.linear(X, Y, reml=[[1], [1, 2]]),
        lambda fit: pg.ridge_path(X, Y, lams=[[1], [1, 2]]),
        lambda fit: closed_form.posterior(X, Y, pg.Lasso("cv")),
    ],
)
def test_argument_of_wrong_type_raises_data_error(call):
    with pytest.raises(pg.DataError):
        call(pg.linear("y ~ x", DATA))
