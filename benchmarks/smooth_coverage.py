"""Coverage of smooths' 95% bands, averaged across the curve, and the size of their tests.

``make coverage`` runs it. It prints a table of docs/performance.md, and fails if a band's rate lies
outside 90% to 98%. The smooth's own band around the bump is reported only: it is known to be short.
"""

import sys
import zlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
from scipy.special import expit

import pplglm as pg
from benchmarks.coverage import MAX_RATE, MIN_RATE
from pplglm.results.smooths import evaluate_smooth

ROW_COUNT, GROUP_COUNT = 300, 20

# For each case: further terms, the keywords of pg.glm, and the response given eta and the table.
CASES = {
    "linear": ("1", {}, lambda eta, data, rng: rng.normal(eta)),
    "logistic": ("1", {"family": "logistic"}, lambda eta, data, rng: rng.binomial(1, expit(eta))),
    "poisson": ("1", {"family": "poisson"}, lambda eta, data, rng: rng.poisson(np.exp(eta))),
    "poisson, quasi": (
        "1",
        {"family": "poisson", "cov": "quasi"},
        lambda eta, data, rng: 4 * rng.poisson(np.exp(eta) / 4),
    ),
    "gamma": ("1", {"family": "gamma"}, lambda eta, data, rng: rng.gamma(2, np.exp(eta) / 2)),
    "student_t": (
        "1",
        {"family": "student_t"},
        lambda eta, data, rng: eta + rng.standard_t(4, len(eta)),
    ),
    "linear, robust": ("1", {"cov": "HC1"}, lambda eta, data, rng: rng.normal(eta, 0.3 + data.x)),
    "linear, smooth sigma": (
        "1",
        {"parameters": {"sigma": "~ s(x)"}},
        lambda eta, data, rng: rng.normal(eta, np.exp(np.sin(5 * data.x) / 2)),
    ),
    "linear, random effects": (
        "(1 | g)",
        {},
        lambda eta, data, rng: rng.normal(eta + rng.normal(size=GROUP_COUNT)[data.g] / 2),
    ),
}


# The bump is too faint to resolve from these rows, so smoothing biases the fit around it.
CURVES = {
    "sine": lambda x: np.sin(6 * x),
    "bump": lambda x: np.sin(6 * x) + np.exp(-50 * (x - 0.7) ** 2),
}


def check_band(case, compute_curve, rng):
    """``z`` has no effect, so a test of its smooth should reject in 5% of simulations."""
    terms, keywords, sample_response = CASES[case]
    data = pd.DataFrame(rng.random((ROW_COUNT, 2)), columns=["x", "z"])
    data["g"] = np.arange(ROW_COUNT) % GROUP_COUNT
    curve = compute_curve(data.x.to_numpy())
    data["y"] = sample_response(curve + 0.5, data, rng)
    fit = pg.glm(f"y ~ s(x) + s(z) + {terms}", data, **keywords)
    inference = fit._inference  # the band that pg.plots.smooth draws, at the rows
    smooth = inference.estimate.design.smooths[0]
    values, margins = evaluate_smooth(inference, smooth, data[["x"]].to_numpy(), 0.95)
    bounds = fit.predict(interval="mean", scale="link", groups="zero")
    return {
        "smooth": (abs(values - curve + curve.mean()) <= margins).mean(),
        "prediction": ((bounds.lower <= curve + 0.5) & (curve + 0.5 <= bounds.upper)).mean(),
        "false p < 0.05": fit.smooths.p["s(z)"] < 0.05,
    }


def measure_coverage(case, simulation_count=200):
    rates = {}
    for name, compute_curve in CURVES.items():
        rng = np.random.default_rng(zlib.crc32(case.encode()))
        results = [check_band(case, compute_curve, rng) for _ in range(simulation_count)]
        rates |= pd.DataFrame(results).mean().add_prefix(f"{name}: ").to_dict()
    return rates


def main():
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        table = pd.DataFrame(pool.map(measure_coverage, CASES), list(CASES))
    print((100 * table).to_markdown(floatfmt=".1f"))
    rates = table[["sine: smooth", "sine: prediction", "bump: prediction"]]
    return int(((rates < MIN_RATE) | (rates > MAX_RATE)).any(axis=None))


if __name__ == "__main__":
    sys.exit(main())
