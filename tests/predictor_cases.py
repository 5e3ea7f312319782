"""Simulated data and SciPy densities for classes, censoring, links and parameters with formulas.

A density takes the table, and a dict of each row's values: ``eta``, the classes' predictors, and
the auxiliary parameters on their own scales.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from family_references import FLAT_POSITIVE
from scipy import special, stats

import pplglm as pg

FORMULA = "y ~ a + b"
ROW_COUNT, FIRM_COUNT = 480, 24


def meta_analysis(eta, se):
    return dist.Normal(eta, jnp.hypot(se, numpyro.sample("tau", FLAT_POSITIVE)))


@dataclass
class PredictorCase:
    keywords: dict
    simulate: Callable
    """Takes the table, eta and a generator, and returns the columns to add."""
    compute_log_density: Callable
    compute_mean: Callable | None = None
    """``None`` for classes."""
    precision: dict = field(default_factory=dict)
    """The parameter that a weight scales, and the weight's power."""

    @cached_property
    def data(self):
        rng = np.random.default_rng(0)
        data = pd.DataFrame(
            {
                "a": rng.normal(2, 1, ROW_COUNT),
                "b": rng.normal(size=ROW_COUNT),
                "firm": np.arange(ROW_COUNT) % FIRM_COUNT,
                "h": np.arange(ROW_COUNT) % 2,
                "n": rng.integers(1, 3, ROW_COUNT),
                "w": rng.uniform(0.5, 2, ROW_COUNT),
                "o": rng.normal(0, 0.1, ROW_COUNT),
            }
        )
        eta = 0.5 * data.a - 0.3 * data.b - 0.7 + rng.normal(0, 0.4, FIRM_COUNT)[data.firm]
        return data.assign(**self.simulate(data, eta.to_numpy(), rng))

    @cached_property
    def fit(self):
        return self.fit_glm()

    def fit_glm(self, formula_or_X=FORMULA, data_or_y=None, **keywords):
        data_or_y = self.data if data_or_y is None else data_or_y
        return pg.glm(formula_or_X, data_or_y, **self.keywords | keywords)

    def compute_values(self, fit, point, data, shifts=None):
        """``point`` is as from ``get_point``. ``shifts`` is added to the predictors, by name."""
        values, columns = dict(shifts or {}), data.assign(Intercept=1.0)
        for term, coef in zip(fit.coef.index, point):
            prefix, _, column = term.rpartition("~")
            name = prefix or "eta"
            values[name] = values.get(name, 0) + coef * columns[column].to_numpy()
        for name in self.keywords.get("parameters", ()):
            values[name] = (special.expit if name == "zero_probability" else np.exp)(values[name])
        start = len(fit.coef)
        for name in list(fit.mode)[1:]:
            values[name] = point[start : (start := start + np.size(fit.mode[name]))].squeeze()
        return values


def get_point(fit):
    return np.hstack(list(fit.mode.values()))


def create_counts(values):
    mean = np.exp(values["eta"])
    if (concentration := values.get("concentration")) is None:
        return stats.poisson(mean)
    return stats.nbinom(concentration, concentration / (concentration + mean))


def create_zero_case(family, **keywords):
    def simulate(data, eta, rng):
        noise = rng.gamma(3, 1 / 3, len(eta)) if family.endswith("binomial") else 1
        is_kept = rng.random(len(eta)) > special.expit(0.7 * data.b - 0.7)
        return {"y": rng.poisson(np.exp(eta + 1) * noise) * is_kept}

    def compute_count_weight(values):
        normalizer = create_counts(values).sf(0) if family.startswith("hurdle") else 1
        return (1 - values["zero_probability"]) / normalizer

    def compute_log_density(data, values):
        counts, weight, y = create_counts(values), compute_count_weight(values), data.y.to_numpy()
        return np.log(np.where(y > 0, weight * counts.pmf(y), 1 - weight * counts.sf(0)))

    def compute_mean(values):
        return compute_count_weight(values) * np.exp(values["eta"])

    keywords["family"] = family
    return PredictorCase(keywords, simulate, compute_log_density, compute_mean)


def simulate_classes(data, eta, rng):
    utilities = np.column_stack([0 * eta, eta, data.b / 2]) + rng.gumbel(size=(len(eta), 3))
    return {"y": np.array(["bus", "car", "rail"])[utilities.argmax(axis=1)]}


def compute_class_log_density(data, values):
    logits = {label: values.get(label, 0) for label in ("bus", "car", "rail")}
    observed = sum((data.y.to_numpy() == label) * logit for label, logit in logits.items())
    return observed - np.log(sum(map(np.exp, logits.values())))


def compute_ordinal_log_density(data, values):
    cutpoints, codes = np.r_[-np.inf, values["cutpoints"], np.inf], data.y.to_numpy()
    lower, upper = (special.expit(cutpoints[k] - values["eta"]) for k in (codes, codes + 1))
    return np.log(upper - lower)


def simulate_tweedie(data, eta, rng):
    counts = rng.poisson(np.exp(eta / 2))
    return {"y": rng.gamma(2 * counts, np.exp(eta / 2))}


def compute_tweedie_log_density(data, values):
    """Sum over the number of gamma amounts."""
    mean, dispersion, power = np.exp(values["eta"]), values["dispersion"], values["power"]
    rate = mean ** (2 - power) / dispersion / (2 - power)
    shape, scale = (2 - power) / (power - 1), dispersion * (power - 1) * mean ** (power - 1)
    y, counts = data.y.to_numpy(), np.arange(1, 30).reshape(-1, *[1] * mean.ndim)
    amounts = stats.gamma.logpdf(np.where(y > 0, y, 1), counts * shape, scale=scale)
    return np.where(
        y > 0, special.logsumexp(stats.poisson.logpmf(counts, rate) + amounts, 0), -rate
    )


def simulate_times(data, eta, rng):
    times, limits = np.exp(eta) * rng.weibull(1.5, len(eta)), rng.exponential(4, len(eta))
    return {"y": np.minimum(times, limits), "censored": times > limits}


def compute_weibull_log_density(data, values):
    times = stats.weibull_min(values["shape"], scale=np.exp(values["eta"]))
    return np.where(data.censored, times.logsf(data.y), times.logpdf(data.y))


def simulate_tobit(data, eta, rng):
    y = eta + rng.normal(size=len(eta))
    return {"y": y.clip(0), "censored": y < 0}


def compute_tobit_log_density(data, values):
    normal = stats.norm(values["eta"], values["sigma"])
    return np.where(data.censored, normal.logcdf(data.y), normal.logpdf(data.y))


def compute_beta_log_density(data, values):
    shapes = (values["concentration"] * special.expit(sign * values["eta"]) for sign in (1, -1))
    return stats.beta.logpdf(data.y, *shapes)


def compute_cloglog_mean(values):
    return -np.expm1(-np.exp(values["eta"]))


ZERO_FORMULA = {"zero_probability": "~ b"}

CASES = {
    "multinomial": PredictorCase(
        {"family": "multinomial"}, simulate_classes, compute_class_log_density
    ),
    "ordinal": PredictorCase(
        {"family": "ordinal"},
        lambda data, eta, rng: {"y": np.digitize(rng.logistic(eta), [-1, 0, 1.5])},
        compute_ordinal_log_density,
    ),
    "zero_inflated_poisson": create_zero_case("zero_inflated_poisson", parameters=ZERO_FORMULA),
    "zero_inflated_negative_binomial": create_zero_case("zero_inflated_negative_binomial"),
    "hurdle_poisson": create_zero_case("hurdle_poisson"),
    "hurdle_negative_binomial": create_zero_case(
        "hurdle_negative_binomial", parameters=ZERO_FORMULA
    ),
    "beta": PredictorCase(
        {"family": "beta", "parameters": {"concentration": "~ b"}},
        lambda data, eta, rng: {"y": rng.beta(*12 * special.expit([eta, -eta]))},
        compute_beta_log_density,
        lambda values: special.expit(values["eta"]),
    ),
    "tweedie": PredictorCase(
        {"family": "tweedie"},
        simulate_tweedie,
        compute_tweedie_log_density,
        lambda values: np.exp(values["eta"]),
        {"dispersion": -1},
    ),
    "weibull": PredictorCase(
        {"family": "weibull", "right_censored": "censored"},
        simulate_times,
        compute_weibull_log_density,
        lambda values: np.exp(values["eta"]) * special.gamma(1 + 1 / values["shape"]),
    ),
    "lognormal": PredictorCase(
        {"family": "lognormal"},
        lambda data, eta, rng: {"y": 1e3 * rng.lognormal(eta, 0.5)},
        lambda data, v: stats.lognorm.logpdf(data.y, v["sigma"], scale=np.exp(v["eta"])),
        lambda values: np.exp(values["eta"] + values["sigma"] ** 2 / 2),
        {"sigma": -0.5},
    ),
    "tobit": PredictorCase(
        {"left_censored": "censored"},
        simulate_tobit,
        compute_tobit_log_density,
        lambda values: values["eta"],
        {"sigma": -0.5},
    ),
    "sigma_formula": PredictorCase(
        {"parameters": {"sigma": "~ b"}},
        lambda data, eta, rng: {"y": rng.normal(100 + eta, np.exp(0.4 * data.b))},
        lambda data, values: stats.norm.logpdf(data.y, values["eta"], values["sigma"]),
        lambda values: values["eta"],
        {"sigma": -0.5},
    ),
    "columns": PredictorCase(
        {"family": meta_analysis, "columns": ["se"]},
        lambda data, eta, rng: {"se": data.w / 2, "y": rng.normal(eta, np.hypot(data.w / 2, 0.6))},
        lambda data, v: stats.norm.logpdf(data.y, v["eta"], np.hypot(data.se.to_numpy(), v["tau"])),
        lambda values: values["eta"],
    ),
    "cloglog": PredictorCase(
        {"family": "logistic", "link": "cloglog"},
        lambda data, eta, rng: {"y": rng.binomial(1, compute_cloglog_mean({"eta": eta - 0.5}))},
        lambda data, values: stats.bernoulli.logpmf(data.y, compute_cloglog_mean(values)),
        compute_cloglog_mean,
    ),
}
