"""This checkout against an earlier commit: ``python -m benchmarks.versions COMMIT [WORD ...]``.

Each version runs in a separate process, and their runs are interleaved. WORDs select jobs by name.
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import scipy.sparse
from scipy.special import expit

from benchmarks.common import print_table, simulate_arrays, simulate_factor_table

ROUND_COUNT = 7


def create_array_job(family, row_count, column_count, lam=None, **keywords):
    import pplglm as pg

    X, y, label = simulate_arrays(row_count, column_count)
    fit = partial(getattr(pg, family), X, y if family == "linear" else label, **keywords)
    prior = pg.WeaklyInformative() if lam == "weak" else lam and pg.Ridge(lam)
    return lambda: getattr(fit(prior=prior), "stderr" if row_count > column_count else "coef")


def create_formula_job(family, row_count):
    import pplglm as pg

    data, terms = simulate_factor_table(row_count)
    formula = f"{'y' if family == 'linear' else 'label'} ~ {terms}"
    return lambda: getattr(pg, family)(formula, data).stderr


def create_sparse_job(family):
    import pplglm as pg

    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((200_000, 50_000), density=6e-4, rng=rng, format="csr")
    eta = X @ rng.normal(size=50_000)
    y = eta + rng.normal(size=200_000) if family == "linear" else rng.random(200_000) < expit(eta)
    return partial(getattr(pg, family), X, y, prior=pg.Ridge(1e-5))


def create_path_job(family):
    import pplglm as pg

    X, y, label = simulate_arrays(20_000, 50)
    return partial(pg.ridge_path, X, y if family == "linear" else label, family=family)


def create_sampling_job(family):
    import xarray  # noqa: F401  (imports are not timed)

    import pplglm as pg

    X, y, label = simulate_arrays(10_000, 20, is_ill_conditioned=False)
    y = y if family == "linear" else label
    return lambda: getattr(pg, family)(X, y, prior=pg.WeaklyInformative()).sample()


def simulate_grouped_table(family, row_count):
    """Return a frame with 50 groups ``g``, 60 groups ``h``, and a response of the family."""
    rng = np.random.default_rng(0)
    data, _ = simulate_factor_table(row_count)
    g, h = rng.integers(50, size=row_count), rng.integers(60, size=row_count)
    x = rng.normal(size=row_count)
    eta = (0.5 + 0.3 * rng.normal(size=50)[g]) * x + 0.5 * rng.normal(size=50)[g]
    eta += 0.3 * rng.normal(size=60)[h]
    responses = {
        "linear": eta + rng.normal(size=row_count),
        "logistic": rng.random(row_count) < expit(eta),
        "poisson": rng.poisson(np.exp(eta)),
        "negative_binomial": rng.poisson(rng.gamma(2, np.exp(eta) / 2)),
        "gamma": rng.gamma(3, np.exp(eta)),
        "student_t": eta + rng.standard_t(4, row_count),
    }
    return data.assign(arm=data.g, g=g, h=h, x=x, y=responses[family])


def create_table_job(family, terms, row_count, query=lambda fit: fit.stderr, **keywords):
    import pplglm as pg

    data = simulate_grouped_table(family, row_count)
    return lambda: query(pg.glm(f"y ~ {terms}", data, family=family, **keywords))


def create_lasso_job(family, row_count, column_count, is_path):
    import pplglm as pg

    X, y, label = simulate_arrays(row_count, column_count, is_ill_conditioned=False)
    y = y if family == "linear" else label
    if is_path:
        return partial(pg.lasso_path, X, y, family=family)
    return partial(pg.glm, X, y, family=family, prior=pg.Lasso(0.02))


def create_user_model_job(column_count):
    import numpyro
    import numpyro.distributions as dist

    import pplglm as pg

    def model(X, label):
        coef = numpyro.sample("coef", dist.Normal().expand([X.shape[1]]).to_event())
        numpyro.sample("y", dist.Bernoulli(logits=X @ coef), obs=label)

    X, _, label = simulate_arrays(2000, column_count, is_ill_conditioned=False)
    return partial(pg.fit_model, model, X, label)


JOBS = {
    f"{family} {name}": partial(create_job, family, *arguments)
    for family in ("linear", "logistic")
    for name, create_job, *arguments in [
        ("1,000 x 10", create_array_job, 1000, 10),
        ("ridge 1,000 x 10", create_array_job, 1000, 10, 0.01),
        ("weak prior 1,000 x 10", create_array_job, 1000, 10, "weak"),
        ("8,000 x 25", create_array_job, 8000, 25),
        ("100,000 x 50", create_array_job, 100_000, 50),
        ("1,000,000 x 100", create_array_job, 10**6, 100),
        ("ridge 500 x 20,000", create_array_job, 500, 20_000, 0.1),
        ("formula, 1,000 rows", create_formula_job, 1000),
        ("formula, 1,000,000 rows", create_formula_job, 10**6),
        ("sparse ridge", create_sparse_job),
        ("path", create_path_job),
        ("draws", create_sampling_job),
        ("lasso 1,000 x 20", create_lasso_job, 1000, 20, False),
        ("lasso path 1,000 x 20", create_lasso_job, 1000, 20, True),
        ("lasso path 200 x 5,000", create_lasso_job, 200, 5000, True),
        ("(1 | g), 1,000 rows", create_table_job, "x + (1 | g)", 1000),
        ("(x | g), 1,000 rows", create_table_job, "x + (x | g)", 1000),
        ("crossed, 20,000 rows", create_table_job, "x + (1 | g) + (1 | h)", 20_000),
        ("large factor, 20,000 rows", create_table_job, "x + C(h)", 20_000),
        ("clusters, 20,000 rows", partial(create_table_job, cluster="g"), "x + arm", 20_000),
        ("printout, 1,000 rows", create_table_job, "x + arm", 1000, str),
        ("effects", create_table_job, "x + arm", 20_000, lambda fit: fit.marginal_effects()),
    ]
}
JOBS |= {
    f"{family}, {row_count:,} rows": partial(create_table_job, family, "x + x0 + x1", row_count)
    for family in ("poisson", "negative_binomial", "gamma", "student_t")
    for row_count in (1000, 200_000)
}
JOBS |= {f"user model, {k} parameters": partial(create_user_model_job, k) for k in (10, 300)}


@lru_cache(1)
def prepare_job(name):
    return JOBS[name]()


def time_job(name, min_total_seconds):
    """Return the median seconds of one or more calls that total ``min_total_seconds``."""
    call, times = prepare_job(name), []
    time.sleep(0.1)  # lets the other version's threads go idle
    while not times or sum(times) < min_total_seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return np.median(times)


def prepend_import_path(source_directory):
    sys.path.insert(0, str(source_directory))


def create_executor(source_directory):
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, prepend_import_path, (source_directory,))


def time_first_call(source_directory, name):
    with create_executor(source_directory) as executor:
        return executor.submit(time_job, name, 0).result()


def create_row(name, rounds):
    baseline_seconds, current_seconds = np.median(rounds, axis=0)
    return {
        "job": name,
        "then, ms": 1e3 * baseline_seconds,
        "now, ms": 1e3 * current_seconds,
        "now/then": current_seconds / baseline_seconds,
    }


if __name__ == "__main__":
    commit, *name_filters = sys.argv[1:]
    names = [name for name in JOBS if all(word in name for word in name_filters)]
    with tempfile.TemporaryDirectory() as baseline_directory:
        archive = subprocess.run(
            ["git", "archive", commit, "pplglm"], capture_output=True, check=True
        )
        subprocess.run(["tar", "-x", "-C", baseline_directory], input=archive.stdout, check=True)
        source_directories, rows = (baseline_directory, Path(__file__).parents[1]), []
        with (
            create_executor(source_directories[0]) as baseline,
            create_executor(source_directories[1]) as current,
        ):
            executors = baseline, current
            for name in names:
                timings = [
                    [executor.submit(time_job, name, 0.1).result() for executor in executors]
                    for _ in range(ROUND_COUNT + 1)
                ]
                rows.append(create_row(name, timings[1:]))
        print_table("Warm", rows)
        cold_names = [name for name in names if name.endswith(("formula, 1,000 rows", "draws"))]
        rounds = {
            n: [[time_first_call(f, n) for f in source_directories] for _ in range(3)]
            for n in cold_names
        }
        rows = [create_row(name, rounds[name]) for name in cold_names]
        print_table("A process's first call", rows)
