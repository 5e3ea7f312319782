"""Covariance and Wald test errors name a remedy, and the corrected calls succeed."""

import pytest
from fit_remedy_helpers import (
    LASSO,
    MIXED_FORMULA,
    RIDGE,
    assert_remedies_succeed,
    fit_glm,
    make_override_case,
    sample_coef,
)

# fmt: off
CASES = {
    "random effects with robust errors": make_override_case(
        fit_glm, "or the random effects", {"cluster": None}, {"formula": "y ~ a"},
        formula=MIXED_FORMULA, cluster="g"),
    "clustered HC3": make_override_case(
        fit_glm, 'Omit cov=, or use "HC0"', {"cov": None}, {"cov": "HC0"},
        cov="HC3", cluster="g"),
    "robust errors with a prior": make_override_case(
        fit_glm, "Omit prior= and sigma=", {"prior": None}, {"cov": None},
        cov="HC1", prior=RIDGE),
    "leverage of one": make_override_case(
        fit_glm, 'Use cov="HC1", or remove', {"cov": "HC1"}, formula="y ~ a + first", cov="HC3"),
    "test under a prior": (
        lambda: fit_glm(prior=RIDGE).test("a"), "read the intervals of contrast()",
        lambda: fit_glm(prior=RIDGE).contrast("a"),
        lambda: fit_glm(prior=RIDGE).sample(50, log_likelihood=True).log_likelihood["y"]),
    "too few clusters to test": (
        lambda: fit_glm(cluster="h").test("a, b"), "Test fewer, or use finer clusters",
        lambda: fit_glm(cluster="h").test("a"), lambda: fit_glm(cluster="g").test("a, b")),
    "interval of a lasso": (
        lambda: fit_glm(prior=LASSO).predict(interval="mean"), "with sample()",
        lambda: sample_coef(fit_glm(prior=LASSO), 200)),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_inference_error_remedies_give_valid_results(name):
    assert_remedies_succeed(*CASES[name])
