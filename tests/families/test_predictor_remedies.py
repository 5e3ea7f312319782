"""Errors from classes, censoring, links and ``parameters=`` name a remedy that works."""

from functools import partial

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from fit_remedy_helpers import WEAK_PRIOR, assert_remedies_succeed, make_override_case
from predictor_cases import CASES, ROW_COUNT

import pplglm as pg

NOMINAL, ORDINAL, TOBIT = CASES["multinomial"], CASES["ordinal"], CASES["tobit"]
DATA, RNG = NOMINAL.data, np.random.default_rng(0)
FRACTIONS = DATA.assign(y=np.r_[0, 1, DATA.w[2:] / 3])
ONE_ROW_LEVEL = DATA.assign(g=np.r_[2, DATA.h[1:]], y=DATA.a)
SMALL_COUNTS = DATA.assign(y=RNG.poisson(np.exp(2 * DATA.a - 4)))
FEW_ZEROS = DATA.assign(y=RNG.binomial(4, 0.4, ROW_COUNT))
SIGMA_FIT = partial(pg.glm, "y ~ b", data=ONE_ROW_LEVEL)


def sample_coef(fit):
    return fit.sample(200, 2).posterior["coef"]


# fmt: off
REMEDY_CASES = {
    "separated class": make_override_case(
        NOMINAL.fit_glm, "class(es) 'rail' of 'y' are separated", {"prior": WEAK_PRIOR},
        data_or_y=DATA.assign(y=np.where(DATA.a > 3, "rail", np.where(DATA.h, "bus", "car")))),
    "separated first class": make_override_case(
        NOMINAL.fit_glm, "class(es) 'bus' of 'y' are separated", {"prior": WEAK_PRIOR},
        data_or_y=DATA.assign(y=np.where(DATA.a > 3, "bus", np.where(DATA.h, "rail", "car")))),
    "separated ordered classes": make_override_case(
        ORDINAL.fit_glm, "are separated by 'a'", {"prior": WEAK_PRIOR},
        data_or_y=DATA.assign(y=np.digitize(DATA.a, [1, 2, 3]))),
    "text with no order": make_override_case(
        ORDINAL.fit_glm, "no declared order",
        {"data_or_y": DATA.assign(y=pd.Categorical(DATA.y, ["car", "bus", "rail"], ordered=True))},
        data_or_y=DATA),
    "continuous classes": make_override_case(
        partial(pg.glm, "a ~ b", DATA), "fit it as a number", {"family": "linear"},
        family="multinomial"),
    "every row censored": make_override_case(
        TOBIT.fit_glm, "Every row of 'y' is censored", {"left_censored": "censored"},
        left_censored=np.ones(ROW_COUNT, bool)),
    "every row of a level censored": make_override_case(
        partial(TOBIT.fit_glm, "y ~ h"), "coefficient(s) of 'h' grow", {"prior": WEAK_PRIOR},
        left_censored=DATA.h == 1),
    "status codes as censoring": make_override_case(
        TOBIT.fit_glm, "must be True or False", {"left_censored": DATA.n == 2}, left_censored="n"),
    "censoring with no cdf": make_override_case(
        partial(pg.glm, "n ~ a", DATA), "needs a cdf", {"right_censored": None},
        family=lambda eta: dist.Binomial(9, logits=eta), right_censored=DATA.h == 1),
    "beta response of 0 and 1": make_override_case(
        partial(pg.glm, "y ~ b"), "It excludes exactly 0 and 1", {"data": FRACTIONS[2:]},
        {"family": "logistic", "weights": np.ones(ROW_COUNT), "cov": "HC1"},
        data=FRACTIONS, family="beta"),
    "tweedie for counts": make_override_case(
        partial(pg.glm, "y ~ b", FEW_ZEROS), 'for counts family="poisson"', {"family": "poisson"},
        family="tweedie"),
    "link leaves the support": make_override_case(
        partial(pg.glm, "y ~ a", SMALL_COUNTS), "Use link='log'", {"link": "log"},
        family="poisson", link="identity"),
    "link does not suit the family": make_override_case(
        partial(pg.glm, "n ~ a", DATA), "link must be one of 'log', 'identity'",
        {"link": "identity"}, family="poisson", link="logit"),
    "log link for a negative mean": make_override_case(
        partial(pg.glm, "I(b - 3) ~ a", DATA), "no finite estimate", {"link": None}, link="log"),
    "variance collapses": make_override_case(
        SIGMA_FIT, "lets the variance collapse", {"prior": pg.Ridge(0.1)},
        {"parameters": {"sigma": "~ C(h)"}}, parameters={"sigma": "~ C(g)"}),
    "variance collapses in a constant level": make_override_case(
        partial(pg.glm, "y ~ h", DATA.assign(y=DATA.a * DATA.h)), "lets the variance collapse",
        {"parameters": None}, parameters={"sigma": "~ h"}),
    "unknown parameter": make_override_case(
        SIGMA_FIT, "There are: 'sigma'", {"parameters": {"sigma": "~ b"}},
        parameters={"sd": "~ b"}),
    "parameter with no formula": make_override_case(
        SIGMA_FIT, 'a formula such as "~ x"', {"parameters": {"sigma": "~ b"}},
        parameters={"sigma": "b"}),
    "leverages with two predictors": make_override_case(
        SIGMA_FIT, 'Use "HC1"', {"cov": "HC1"}, parameters={"sigma": "~ b"}, cov="HC3"),
    "prior draws of cutpoints": (
        lambda: ORDINAL.fit_glm(prior=WEAK_PRIOR).sample(50, prior=True),
        'parameters={"cutpoints": "~ 1"}',
        lambda: ORDINAL.fit_glm(prior=WEAK_PRIOR, parameters={"cutpoints": "~ 1"}).sample(
            200, 2, prior=True).prior["coef"]),
    "sampling on the boundary": (
        lambda: pg.glm("y ~ a", FEW_ZEROS, family="zero_inflated_poisson").sample(),
        'prior={"zero_probability": dist.Beta(2, 2)}',
        lambda: sample_coef(pg.glm("y ~ a", FEW_ZEROS, family="zero_inflated_poisson",
                                   prior={"zero_probability": dist.Beta(2, 2)}))),
}
# fmt: on


@pytest.mark.parametrize("name", REMEDY_CASES)
def test_error_names_a_remedy_that_succeeds(name):
    assert_remedies_succeed(*REMEDY_CASES[name])
