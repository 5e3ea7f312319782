"""Survey fits against R's svyglm, and pairwise comparisons against emmeans.

Give the path of an Rscript that has survey and emmeans as the argument.
"""

import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd
from scipy.special import expit

import pplglm as pg
from benchmarks.common import measure_median_seconds, print_table

FORMULA = "label ~ x + z + arm"
JOBS = {
    "survey, logistic": (
        lambda data: pg.logistic(
            FORMULA, data, sampling_weights="w", strata="stratum", cluster="unit"
        ).summary(),
        f"summary(survey::svyglm({FORMULA}, family = quasibinomial, "
        "survey::svydesign(~unit, strata = ~stratum, weights = ~w, data = d)))",
    ),
    "linear fit and 45 pairs": (
        lambda data: pg.linear("z ~ x + arm", data).average_predictions(
            {"arm": [*"abcdefghij"]}, compare="pairwise"
        ),
        "summary(pairs(emmeans::emmeans(lm(z ~ x + arm, d), ~arm)), infer = TRUE)",
    ),
}


def simulate_survey(row_count):
    rng, rows = np.random.default_rng(0), np.arange(row_count)
    x, z = rng.normal(size=(2, row_count))
    data = pd.DataFrame({"x": x, "z": z, "unit": rows % 200, "stratum": rows % 20})
    data["arm"] = rng.choice([*"abcdefghij"], row_count)
    return data.assign(w=rng.uniform(1, 9, row_count), label=rng.binomial(1, expit(x - z / 2)))


def time_in_r(rscript, code, data):
    """Return the minimum seconds of four runs in one R process."""
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        data.to_csv(file.name, index=False)
        script = f"d <- read.csv('{file.name}'); cat(min(replicate(4, system.time({code})[[3]])))"
        result = subprocess.run([rscript, "-e", script], capture_output=True, check=True)
    return float(result.stdout.split()[-1])


def compare_jobs(rscript):
    for row_count in (2000, 200_000):
        data = simulate_survey(row_count)
        for name, (run_job, code) in JOBS.items():
            seconds = measure_median_seconds(lambda f=run_job, d=data: f(d))[0]
            r_seconds = time_in_r(rscript, code, data)
            yield {
                "job": name,
                "rows": row_count,
                "s": seconds,
                "R": r_seconds,
                "ratio": r_seconds / seconds,
            }


if __name__ == "__main__":
    print_table("Surveys and comparisons", list(compare_jobs(sys.argv[1])))
