"""Coverage rates of the default 95% intervals, in simulations from the fitted model.

Run it with ``make coverage``. It prints the table of docs/performance.md, and fails if any rate
lies outside 90% to 98%. Arguments select the cases whose names contain them.
"""

import sys
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.polynomial.hermite_e import hermegauss
from scipy import stats
from scipy.special import expit, gamma, ndtr

import pplglm as pg

MIN_RATE, MAX_RATE = 0.90, 0.98
INTERCEPT, SLOPE, ARM_EFFECT = 0.3, 0.5, 0.4
INVERSE_LINKS = {"linear": np.positive, "student_t": np.positive, "logistic": expit, "probit": ndtr}
NODES, NODE_WEIGHTS = hermegauss(60)


def compute_zero_modified_mean(eta, concentration, is_hurdle):
    """Three rows in ten are extra zeros, and the counts have the mean ``exp(eta)``."""
    zero_probability = (1 + np.exp(eta) / concentration) ** -concentration
    return 0.7 * np.exp(eta) / (1 - is_hurdle * zero_probability)


def sample_zero_modified(eta, rng, concentration, is_hurdle):
    counts = stats.nbinom(concentration, concentration / (concentration + np.exp(eta)))
    values = counts.ppf(rng.uniform(is_hurdle * counts.pmf(0), 1, len(eta)))
    return {"y": values * (rng.random(len(eta)) > 0.3)}


def sample_classes(eta, rng):
    utilities = np.column_stack([0 * eta, 0 * eta, eta]) + rng.gumbel(size=(len(eta), 3))
    return {"y": utilities.argmax(axis=1)}


def censor_values(values, limit):
    return {"y": np.minimum(values, limit), "censored": values > limit}


class Model(NamedTuple):
    """A response to simulate from eta. For classes, the mean is the last one's probability."""

    compute_mean: Callable
    sample_columns: Callable
    keywords: Mapping = MappingProxyType({})


MODELS = {
    "multinomial": Model(lambda eta: expit(eta - np.log(2)), sample_classes),
    "ordinal": Model(
        lambda eta: expit(eta - 1),
        lambda eta, rng: {"y": np.digitize(rng.logistic(eta), [-1, 0, 1])},
    ),
    **{
        f"{kind}_{counts}": Model(
            partial(compute_zero_modified_mean, concentration=size, is_hurdle=kind == "hurdle"),
            partial(sample_zero_modified, concentration=size, is_hurdle=kind == "hurdle"),
        )
        for kind in ("zero_inflated", "hurdle")
        for counts, size in (("poisson", 1e8), ("negative_binomial", 2))
    },
    "beta": Model(expit, lambda eta, rng: {"y": rng.beta(*10 * expit([eta, -eta]))}),
    "tweedie": Model(
        np.exp, lambda eta, rng: {"y": rng.gamma(rng.poisson(np.exp(eta / 2)), np.exp(eta / 2))}
    ),
    "lognormal": Model(
        lambda eta: np.exp(eta + 1 / 8), lambda eta, rng: {"y": rng.lognormal(eta, 0.5)}
    ),
    "weibull, censored": Model(
        lambda eta: np.exp(eta) * gamma(1.5),
        lambda eta, rng: censor_values(np.exp(eta) * rng.weibull(2, len(eta)), 2.5),
        {"right_censored": "censored"},
    ),
    "linear, censored": Model(
        np.positive,
        lambda eta, rng: censor_values(rng.normal(eta), 1),
        {"right_censored": "censored"},
    ),
    "linear, formula for sigma": Model(
        np.positive,
        lambda eta, rng: {"y": rng.normal(eta, np.exp(eta))},
        {"parameters": {"sigma": "~ x + arm"}},
    ),
    "logistic, cloglog": Model(
        lambda eta: -np.expm1(-np.exp(eta)),
        lambda eta, rng: {"y": 1 * (rng.exponential(size=len(eta)) < np.exp(eta))},
        {"link": "cloglog"},
    ),
}


@dataclass(frozen=True)
class Case:
    family: str
    design: str
    row_count: int = 100
    weights: str = ""
    level_count: int = 0
    """Number of levels of ``g``. ``arm`` is constant within a level, unless ``term`` is C(g)."""
    term: str = ""
    group_sd: float = 1.0

    @property
    def name(self):
        return f"{self.family}, {self.design}"

    @property
    def is_mixed(self):
        return "|" in self.term

    @property
    def model(self):
        return MODELS.get(self.name) or MODELS.get(self.family)

    def compute_mean(self, eta, sd=0.0):
        """Return the mean at ``eta``, marginal over a normal random effect with this ``sd``."""
        etas = np.asarray(eta)[..., None] + np.asarray(sd)[..., None] * NODES
        function = self.model.compute_mean if self.model else INVERSE_LINKS.get(self.family, np.exp)
        return function(etas) @ NODE_WEIGHTS / NODE_WEIGHTS.sum()


CASES = [
    *(Case(f, "30 rows", 30) for f in ("linear", "student_t", "gamma", "poisson")),
    *(Case(f, "100 rows") for f in ("negative_binomial", "logistic", "probit")),
    *(Case(f, "precisions", 40, "weights") for f in ("linear", "student_t", "gamma")),
    Case("poisson", "exposures", 40, "weights"),
    Case("logistic", "trials", 40, "weights"),
    Case("negative_binomial", "likelihood weights", 200, "weights"),
    Case("poisson", "frequencies", 60, "freq_weights"),
    Case("poisson", "amounts", 300),
    Case("poisson", "quasi"),
    *(Case(f, "survey, 40 units", 600, "sampling_weights", 40) for f in ("linear", "logistic")),
    Case("gamma", "survey", 400, "sampling_weights"),
    Case("poisson", "20 clusters", 300, level_count=20),
    *(Case(f, "2 rows a level", 120, "", 60, "C(g)") for f in ("linear", "gamma")),
    Case("student_t", "4 rows a level", 160, "", 40, "C(g)"),
    Case("negative_binomial", "2 rows a level", 120, "", 60, "C(g)"),
    *(Case(f, "6 groups", 180, "", 6, "(1 | g)") for f in ("linear", "logistic", "poisson")),
    Case("logistic", "6 groups, small sd", 180, "", 6, "(1 | g)", 0.4),
    Case("gamma", "12 groups, precisions", 96, "weights", 12, "(1 | g)", 0.5),
    Case("negative_binomial", "20 groups", 200, "", 20, "(1 | g)", 0.5),
    Case("logistic", "300 pairs", 600, "", 300, "(1 | g)", 2.0),
    Case("poisson", "150 pairs", 300, "", 150, "(1 | g)"),
    Case("linear", "dropout", 500, "", 100, "(1 | g)"),
    Case("poisson", "random slopes", 240, "", 30, "(x | g)", 0.5),
    Case("logistic", "nested", 480, "", 20, "(1 | g) + (1 | g:h)"),
    Case("logistic", "crossed", 480, "", 40, "(1 | g) + (1 | h)"),
    *(Case(name, "300 rows", 300) for name in MODELS if "," not in name),
    *(Case(*name.split(", "), 150) for name in MODELS if "," in name),
    Case("ordinal", "20 groups", 200, "", 20, "(1 | g)"),
]


def sample_response(case, mean, weights, rng):
    if case.design == "amounts":
        return rng.gamma(2, mean / 2)
    if case.design == "quasi":  # a variance of three times the mean
        return rng.negative_binomial(mean / 2, 1 / 3)
    match case.family:
        case "linear":
            return mean + rng.normal(size=len(mean)) / np.sqrt(weights)
        case "student_t":
            return mean + rng.standard_t(4, len(mean)) / np.sqrt(weights)
        case "gamma":
            return rng.gamma(2 * weights, mean / (2 * weights))
        case "poisson":
            return rng.poisson(mean * weights) / weights
        case "negative_binomial":
            return rng.negative_binomial(2, 2 / (2 + mean))
    return rng.binomial(weights.astype(int), mean) / weights


def simulate_case(case, rng):
    """Return the data, the fit's keywords, and the true intercept."""
    n, level_count = case.row_count, case.level_count or case.row_count
    g = np.arange(n) * level_count // n
    data = pd.DataFrame({"x": rng.normal(size=n), "g": g, "h": np.arange(n) % 12})
    data["arm"] = (np.arange(n) if case.term == "C(g)" else g) % 2
    data["w"] = rng.integers(2, 30, n) if case.weights else 1
    intercept = INTERCEPT + 3 * (case.term == "C(g)")
    eta = intercept + SLOPE * data.x + ARM_EFFECT * data.arm
    if case.is_mixed:
        eta += case.group_sd * rng.normal(size=level_count)[g]
    if "x |" in case.term:
        eta += case.group_sd * rng.normal(size=level_count)[g] * data.x
    if "h)" in case.term:
        data["h"] %= 6 if "g:h" in case.term else 12
        labels = g * 12 + data.h if "g:h" in case.term else data.h
        eta += case.group_sd * rng.normal(size=n)[labels]
    weights = data.w.to_numpy() if case.weights == "weights" else np.ones(n)
    keywords = {"family": case.family} | ({case.weights: "w"} if case.weights else {})
    if case.model:
        data = data.assign(**case.model.sample_columns(eta.to_numpy(), rng))
        return data, keywords | dict(case.model.keywords), intercept
    data["y"] = sample_response(case, case.compute_mean(eta.to_numpy()), weights, rng)
    if case.weights == "freq_weights":
        rows = data.loc[data.index.repeat(data.w)]
        rows["y"] = rng.poisson(case.compute_mean(eta[rows.index].to_numpy()))
        data = rows.groupby(["x", "arm", "y"]).size().reset_index(name="w")
    if case.design == "dropout":  # missing at random: a low first value ends the follow-up
        is_first = ~data.g.duplicated()
        data = data[is_first | (data.groupby("g").y.transform("first") > 0.5)]
    if case.level_count and not case.term:
        keywords["cluster"] = "g"
    if case.weights == "sampling_weights":
        keywords["strata"] = g * 4 // level_count
    return data, keywords | ({"cov": "quasi"} if case.design == "quasi" else {}), intercept


def check_intervals(case, rng):
    """Return, for each quantity, whether its interval covers the true value in one simulation."""
    data, keywords, intercept = simulate_case(case, rng)
    fit = pg.glm(f"y ~ x + arm + {case.term or 1}", data, **keywords)

    def compute_sd(x):
        variances = ("x |" in case.term) * x**2 + 1 + ("h)" in case.term)
        return case.is_mixed * case.group_sd * np.sqrt(variances)

    def compute_average(arm):
        means = case.compute_mean(intercept + SLOPE * data.x + ARM_EFFECT * arm, compute_sd(data.x))
        has_count_weights = case.weights and not (case.weights == "weights" and is_precision)
        return np.average(means, weights=data.w if has_count_weights else None)

    is_precision = case.family in ("linear", "student_t", "gamma")
    new_row, eta = {"x": [0.5], "arm": [1], "g": [0], "w": [5]}, intercept + SLOPE / 2 + ARM_EFFECT
    at, summary = {"arm": [0, 1]}, fit.summary()
    x, arm = ("2~" * (case.family == "multinomial") + term for term in ("x", "arm"))
    checks = {
        "slope": (summary.loc[[x]], SLOPE),
        "arm": (summary.loc[[arm]], ARM_EFFECT),
        "contrast": (fit.contrast({x: 1, arm: -1}), SLOPE - ARM_EFFECT),
        "average": (fit.average_predictions({"arm": 1}), compute_average(1)),
        "difference": (
            fit.average_predictions(at, compare="difference"),
            compute_average(1) - compute_average(0),
        ),
        "prediction": (
            fit.predict(new_row, "mean", groups="average"),
            case.compute_mean(eta, compute_sd(0.5)),
        ),
    }
    if is_precision and case.weights != "sampling_weights" and not case.model:
        # A discrete response's interval covers more than its level.
        mean = case.compute_mean(np.array([eta + compute_sd(0.5) * rng.normal()]))
        y = sample_response(case, mean, np.array([5 if case.weights else 1]), rng)[0]
        checks["observation"] = fit.predict(new_row, "observation", groups="average"), y
    return {
        name: np.ravel(table.lower)[-1] <= expected <= np.ravel(table.upper)[-1]
        for name, (table, expected) in checks.items()
    }


def measure_coverage(case, simulation_count=None):
    """Return the coverage rates of the successful fits, and the number that raised ``pg.Error``."""
    simulation_count = simulation_count or (400 if case.is_mixed else 600)
    rng, results = np.random.default_rng(zlib.crc32(case.name.encode())), []
    for _ in range(simulation_count):
        try:
            results.append(check_intervals(case, rng))
        except pg.Error:
            continue
    return pd.DataFrame(results).mean(), simulation_count - len(results)


def main(filters):
    cases = [case for case in CASES if not filters or any(x in case.name for x in filters)]
    rates, refusal_counts = {}, {}
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for case, (case_rates, refusal_count) in zip(cases, pool.map(measure_coverage, cases)):
            rates[case.name], refusal_counts[case.name] = case_rates, str(refusal_count)
            print(case.name, case_rates.round(3).tolist(), refusal_count, file=sys.stderr)
    table = pd.DataFrame(rates).T[max(rates.values(), key=len).index]
    percentages = table.map(lambda rate: "" if np.isnan(rate) else f"{100 * rate:.1f}")
    print(percentages.assign(refused=refusal_counts).to_markdown(disable_numparse=True))
    return int(((table < MIN_RATE) | (table > MAX_RATE)).any(axis=None))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
