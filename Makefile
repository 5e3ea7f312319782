PYTHON ?= python3
VENV ?= .venv
# Some peers have no build for a later Python.
BENCH_PYTHON ?= python3.14
ADELIE_PYTHON ?= python3.12
RSCRIPT ?= Rscript
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal
BENCH := .venv-bench/bin/python

.PHONY: demo test test-slow lint docs coverage bench bench-all

demo: $(VENV)/installed
	@for name in linear_mle ridge_map logistic_mle; do $(BIN)/python models/$$name.py && echo || exit 1; done

# The workers, notebooks and scripts compile many of the same kernels.
test test-slow: export JAX_COMPILATION_CACHE_DIR ?= $(abspath $(VENV))/jax-cache
test test-slow: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS = 0
test: $(VENV)/installed
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/installed
	$(PYTEST) -m slow

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed
	$(BIN)/python docs/make_api.py
	$(BIN)/python docs/make_chart.py
	$(BIN)/jupyter-execute --inplace notebooks/*.ipynb

coverage: $(VENV)/installed
	$(BIN)/python -m benchmarks.coverage
	$(BIN)/python -m benchmarks.smooth_coverage

bench: .venv-bench/installed
	$(BENCH) -m benchmarks.fits

# RSCRIPT needs lme4, glmmTMB, glmnet, survey, emmeans, ordinal, survival, mgcv and pscl.
bench-all: bench .venv-bambi/installed .venv-adelie/installed
	for name in factors families post_estimation interactive many layouts path user_models sparse cluster; do $(BENCH) -m benchmarks.$$name || exit 1; done
	$(BENCH) -m benchmarks.random_problems $$$$
	$(BENCH) -m benchmarks.groups $(RSCRIPT)
	$(BENCH) -m benchmarks.predictors $(RSCRIPT)
	$(BENCH) -m benchmarks.smooths $(RSCRIPT)
	$(BENCH) -m benchmarks.fixed_effects $(RSCRIPT) $(BENCH)
	$(BENCH) -m benchmarks.surveys $(RSCRIPT)
	$(BENCH) -m benchmarks.lasso $(RSCRIPT) .venv-adelie/bin/python
	$(BENCH) -m benchmarks.sampling .venv-bambi/bin/python

# --clear, since the environment may be from another Python.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

.venv-bench/installed: pyproject.toml benchmarks/requirements.txt
	$(BENCH_PYTHON) -m venv --clear .venv-bench
	$(BENCH) -m pip install --quiet --editable ".[dask,sklearn]"
	$(BENCH) -m pip install --quiet --only-binary numba --requirement benchmarks/requirements.txt
	touch $@

.venv-bambi/installed:
	$(BENCH_PYTHON) -m venv --clear .venv-bambi
	.venv-bambi/bin/python -m pip install --quiet bambi nutpie
	touch $@

.venv-adelie/installed:
	$(ADELIE_PYTHON) -m venv --clear .venv-adelie
	.venv-adelie/bin/python -m pip install --quiet adelie
	touch $@
