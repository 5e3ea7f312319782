"""A quick subset of ``make coverage``."""

import runpy

import pytest
from helpers import ROOT

COVERAGE_BENCHMARK = runpy.run_path(ROOT / "benchmarks" / "coverage.py")
QUICK_CASES = "gamma, precisions", "logistic, survey, 40 units", "poisson, 6 groups"


@pytest.mark.parametrize("name", QUICK_CASES)
@pytest.mark.slow
def test_default_intervals_have_nominal_coverage(name):
    case = next(case for case in COVERAGE_BENCHMARK["CASES"] if case.name == name)
    rates, error_count = COVERAGE_BENCHMARK["measure_coverage"](case, 150)
    assert error_count == 0
    # A rate from 150 simulations has a standard error of 0.018.
    assert 0.90 < rates.mean() < 0.98 and rates.min() > 0.86
