"""Fits coexist with process-wide state: JAX options, warning filters, forks, lazy imports."""

import subprocess
import sys

import pytest
from subprocess_scripts import SCRIPT_PREAMBLE, run_script


def test_fits_ignore_and_preserve_jax_config():
    run_script("""
import jax, numpyro, numpyro.distributions as dist
options = {"jax_default_prng_impl": "rbg", "jax_legacy_prng_key": "error", "jax_disable_jit": True,
           "jax_numpy_dtype_promotion": "strict", "jax_numpy_rank_promotion": "raise"}
for name, value in options.items():
    jax.config.update(name, value)
assert fit_slope() == 1.7
assert abs(pg.linear(X, y).sample().posterior["sigma"].mean() - 1) < 0.02
fit = pg.logistic(X[:200, 0], y[:200] > 0, prior=dist.StudentT(3.0))
assert abs(fit.sample(method="nuts").posterior["coef"][..., 1].mean() - fit.coef["x0"]) < 0.1
fit = pg.fit_model(lambda: numpyro.sample("m", dist.Normal(2.0, 1.0)))
assert abs(fit.sample().posterior["m"].mean() - 2) < 0.1
assert all(jax.config.values[name] == value for name, value in options.items())
""")


def test_fit_preserves_numpyro_validation_and_warning_filters():
    run_script("""
import warnings, numpyro.distributions as dist, jax.numpy as jnp, pytest
filters = id(warnings.filters)
def check_state(value):
    assert id(warnings.filters) == filters
    with pytest.raises(ValueError):
        dist.Normal(0, -1)
    return value
def family(eta):
    return dist.Poisson(jnp.exp(check_state(eta)))
pg.glm("y ~ check_state(x)", {"x": X[:50, 0], "y": np.arange(50) % 4}, family=family)
""")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_forked_process_fits_or_error_recommends_spawn():
    output = run_script("""
import multiprocessing
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply(fit_slope) == fit_slope()
pg.logistic(X[:99], y[:99] > 0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    try:
        pool.apply(pg.logistic, (X[:99], y[:99] > 0))
    except pg.Error as error:
        print(error)
""")
    assert '"spawn"' in output


@pytest.mark.skipif(sys.platform != "linux", reason="forkserver is the default on Linux")
@pytest.mark.slow
def test_forkserver_error_recommends_main_guard_that_fixes_it(tmp_path):
    script = tmp_path / "script.py"
    pool_code = """
    import multiprocessing
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        print(pool.apply(fit_slope))
"""
    results = []
    for body in (
        "fit_slope()\nif __name__ == '__main__':",
        "if __name__ == '__main__':\n    fit_slope()",
    ):
        script.write_text(SCRIPT_PREAMBLE + body + pool_code)
        command = [sys.executable, script]
        results.append(subprocess.run(command, capture_output=True, text=True, timeout=300))
    assert 'if __name__ == "__main__"' in results[0].stderr
    assert results[1].stdout.split() == ["1.7"]


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports need Python 3.15")
def test_lazy_imports_resolve_in_formulas_and_families():
    run_script("""
lazy from scipy.special import cbrt
lazy from numpyro.distributions import Poisson
lazy import jax.numpy as jnp
lazy import statistics
lazy from absent_module import x
import pickle
data = {"x": np.arange(1.0, 9), "y": [1, 3, 2, 7, 9, 8, 15, 21]}
def family(eta):
    return Poisson(jnp.exp(eta))
fit = pg.glm("y ~ cbrt(x) + I(x * statistics.mean([1, 1]))", data, family=family)
expected = pg.glm("y ~ np.cbrt(x) + x", data, family="poisson")
np.testing.assert_allclose(pickle.loads(pickle.dumps(fit)).predict(data), expected.fitted)
""")
