"""One fit of each type, and the outputs that its saved file must reproduce.

``python tests/saved_fit_cases.py`` writes the cases that tests/saved lacks, with their expected
outputs. Existing files represent files that users have saved, and are never overwritten.
"""

import json
import warnings
from contextlib import suppress
from pathlib import Path

import dask.dataframe as dd
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import scipy.sparse

import pplglm as pg
from pplglm.serialization.file import FORMAT_VERSION

SAVED_DIRECTORY = Path(__file__).with_name("saved")


def create_frame(row_count=240, start=0):
    """Create deterministic data that does not depend on NumPy's random generators."""
    k = np.arange(start, start + row_count)
    x, z, noise = 3 + 2 * np.sin(k * k / 7), np.cos(k * k / 3), np.sin(k * k * 1.3)
    firm, g = k * 7 % 60, np.array(["north", "south", "west"])[k * k // 5 % 3]
    eta = 0.4 * x - z + np.sin(firm) + np.cos(k % 6) * (1 + x / 2) / 2 + (g == "west") - 1.5
    return pd.DataFrame(
        {"x": x, "z": z, "g": g, "firm": firm, "year": k % 7, "site": k % 6}
    ).assign(
        y=eta + noise,
        label=np.where(eta + 3 * noise > 0, "yes", "no"),
        visits=np.exp(eta / 2 + 1.5 * noise + 1).astype(int),
        cost=np.exp(eta + noise),
        w=1 + k % 4,
        flag=k % 5 < 2,
        gappy=np.where(k % 9, np.sin(k), np.nan),
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta(k % 4, "D"),
        grade=pd.Categorical(np.array(["low", "mid", "top"])[k // 2 % 3], ordered=True),
        band=pd.cut(z, [-1.1, 0, 1.1]),
    )


def create_wide_matrix(data):
    return np.sin(np.outer(data.y + data.x, np.arange(1, 141)))


# The files in tests/saved record the names damped, weibull, KNOT and KNOTS, the column names
# and the keys of FIT_CASES, so these cannot be renamed.
def damped(x):
    return x / (1 + x**2)


def weibull(eta):
    return dist.Weibull(jnp.exp(eta), numpyro.sample("shape", dist.LogNormal(0, 1)))


USER_FUNCTIONS = {"damped": damped, "weibull": weibull}
KNOT, KNOTS = 2.5, np.array([2.0, 4.0])


FIT_CASES = {
    "linear": lambda d: pg.linear("y ~ x * g + flag", d, weights="w", offset="z"),
    "transforms": lambda d: pg.linear(
        "log(cost) ~ bs(x, knots=KNOTS, lower_bound=0, upper_bound=6) + poly(z, 2) + ns(firm, df=2)"
        " + cr(year, df=3, constraints='center')"
        " + scale(np.sqrt(w)):center(np.maximum(x - KNOT, 0))"
        " + C(grade, contr.poly) + gappy.fillna(0) + I((grade > 'low') & ~flag) + C(day) + band",
        d,
    ),
    "arrays": lambda d: pg.logistic(
        d[["x", "z"]].to_numpy(), d.label, prior=pg.WeaklyInformative()
    ),
    "sparse": lambda d: pg.linear(
        scipy.sparse.csr_array(d[["x", "z"]]), d.y, prior=pg.Ridge("loo")
    ),
    "wide": lambda d: pg.linear(create_wide_matrix(d[:12]), d.y[:12], prior=pg.Ridge(0.1)),
    "dask": lambda d: pg.glm("visits ~ x + g", dd.from_pandas(d, 2), family="poisson"),
    "negative_binomial": lambda d: pg.glm("visits ~ x", d, family="negative_binomial", cov="HC1"),
    "two_way": lambda d: pg.glm("cost ~ x + C(firm)", d, family="gamma", cluster=["firm", "year"]),
    "large_factor": lambda d: pg.linear("y ~ x + C(firm)", d, prior=pg.WeaklyInformative()),
    "collinear": lambda d: pg.linear("y ~ x + I(2 * x) + g", d, collinear="drop", sigma=2),
    "firth": lambda d: pg.logistic("label ~ x", d, prior=pg.Jeffreys()),
    "lasso": lambda d: pg.linear("y ~ x + z + g + flag", d, prior=pg.Lasso(0.3)),
    "bounded": lambda d: pg.glm("label ~ x + z", d, family="probit", prior=dist.HalfNormal(1)),
    "unconverged": lambda d: pg.linear("y ~ x", d, optimizer=pg.GradientDescent(steps=5)),
    "groups": lambda d: pg.linear("y ~ x + (x | site) + (1 | year)", d),
    "nested": lambda d: pg.glm("y ~ x + (1 | site/g)", d, family="student_t"),
    "gamma": lambda d: pg.glm("cost ~ x + g", d, family="gamma", weights="w"),
    "quasi": lambda d: pg.glm("visits ~ x + offset(log(w))", d, family="poisson", cov="quasi"),
    "survey": lambda d: pg.logistic(
        "label ~ x", d, sampling_weights="w", strata="g", cluster="firm"
    ),
    "quadrature": lambda d: pg.logistic("label ~ x + (1 | firm)", d),
    "own_code": lambda d: pg.glm("cost ~ damped(x) + z", d, family=weibull),
    "multinomial": lambda d: pg.glm(d[["x", "z"]].to_numpy(), d.g, family="multinomial"),
    "ordinal": lambda d: pg.glm("grade ~ x + z", d, family="ordinal", link="probit"),
    "censored": lambda d: pg.glm("cost ~ x + z", d, family="weibull", right_censored="flag"),
    "parameters": lambda d: pg.linear("y ~ x + (1 | site)", d, parameters={"sigma": "~ g + z"}),
    "smooths": lambda d: pg.glm(
        "visits ~ g + s(x, by=g, k=5) + te(z, firm, k=4, bs=['cr', 'cc'])", d, family="poisson"
    ),
    "fixed_effects": lambda d: pg.glm(
        "visits ~ x + z | firm + g:year", d, family="poisson", cluster="firm"
    ),
}


def compute_outputs(case_name, fit):
    """Return the printed summary, and each numeric output of `fit` as a flat list."""
    new_data = create_frame(4, start=500).assign(site=[0, 1, 2, 99])
    if case_name == "wide":
        new_data = create_wide_matrix(new_data)
    elif case_name in ("arrays", "sparse", "multinomial"):
        new_data = new_data[["x", "z"]].to_numpy()
    contrast_weights = dict(zip(fit.coef.index[-2:], (1, -2)))
    outputs = {
        "coef": fit.coef,
        "summary": fit.summary(),
        "contrast": fit.contrast(contrast_weights),
    }
    outputs |= {"statistics": fit.statistics, "prediction": fit.predict(new_data)}
    outputs |= {"figures": [fit.lam, fit.prior_sd, fit.sigma, fit.edf, fit.aic, fit.r_squared]}
    outputs |= {f"sd of {name}": sds for name, sds in fit.group_effects_sd.items()}
    for interval in ("mean", "observation"):
        with suppress(pg.DataError):
            outputs[interval] = fit.predict(new_data, interval)
    with suppress(pg.DataError):
        outputs["tests"] = pg.anova(fit)
    if case_name == "quadrature":
        outputs["population"] = fit.predict(new_data, "mean", groups="average")
    flattened_outputs = {
        name: np.ravel(np.asarray(x, float)).tolist() for name, x in outputs.items()
    }
    return {"printout": str(fit)} | flattened_outputs


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for case_name, create_fit in FIT_CASES.items():
        path = SAVED_DIRECTORY / f"{case_name}.{FORMAT_VERSION}.json"
        if not any(SAVED_DIRECTORY.glob(f"{case_name}.*.json")):
            (fit := create_fit(create_frame())).save(path)
            path.with_suffix(".answers").write_text(
                json.dumps(compute_outputs(case_name, fit)) + "\n"
            )
