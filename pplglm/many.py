"""Fit many regressions: together where that is possible, and otherwise one at a time."""

from collections.abc import Hashable
from functools import partial
from itertools import batched
from threading import Lock

import numpy as np
from tqdm import tqdm

from pplglm.core.devices import Compilable
from pplglm.core.errors import CollinearityError, DataError, Error
from pplglm.core.runtime import is_interactive
from pplglm.core.types import Array
from pplglm.design.threads import map_reduce
from pplglm.fitting import FitOptions, fit_design
from pplglm.inference.choice import find_pseudo_likelihood
from pplglm.inputs.problems import Problems
from pplglm.objectives import batch_sums
from pplglm.priors.penalised import Lasso, Ridge
from pplglm.priors.prior import Prior
from pplglm.priors.resolve import resolve_prior
from pplglm.priors.weakly_informative import WeaklyInformative
from pplglm.results.collection import CollectionTables, FitCollection
from pplglm.results.fit import Fit
from pplglm.solvers.batch import (
    BatchEstimates,
    BatchPrior,
    CentredColumns,
    can_solve_batch,
    centre_columns,
    solve_batch,
)

_BATCHES_PER_UPDATE = 64
"""Of the progress bar. Their results are held together."""

_PROGRESS_BAR_DELAY = 2
"""In seconds."""


def fit_problems(problems: Problems, options: FitOptions) -> FitCollection:
    keys, terms = problems.keys, problems.design.terms
    prior = _resolve_shared_prior(problems, options)
    coef, stderr = np.full((2, len(keys), len(terms)), np.nan)
    df, is_solved = np.full(len(keys), np.inf), np.zeros(len(keys), bool)
    errors: dict[Hashable, Error] = {}
    progress = tqdm(
        total=len(keys), unit="fit", delay=_PROGRESS_BAR_DELAY, disable=not is_interactive()
    )
    with progress:
        if prior is not None and _can_batch(problems, options, prior):
            solve = _BatchSolver(problems, prior, isinstance(options.prior, Ridge)).solve_problems
            for batches in batched(problems.split_into_batches(), _BATCHES_PER_UPDATE):
                for indices, estimates in zip(batches, map_reduce(solve, batches)):
                    coef[indices], stderr[indices], df[indices], is_solved[indices] = estimates
                    progress.update(estimates.is_solved.sum())
        for index in np.flatnonzero(~is_solved).tolist():
            coef[index] = stderr[index] = np.nan
            try:
                fit = _fit_problem(problems, options, index)
                if fit._estimate.design.terms != terms:
                    raise DataError(
                        "Its classes differ from those of Y's first column. Fit it alone."
                    )
                coef[index] = fit.coef.to_numpy()
                # A fit may have coefficients but no covariance. It then keeps them, with its error.
                stderr[index], df[index] = fit.stderr.to_numpy(), fit._inference.df or np.inf
            except Error as error:
                errors[keys[index]] = type(error)(*error.args)  # a traceback would hold the rows
            progress.update()
    has_tests = prior is not None and prior.is_mle
    tables = CollectionTables(keys, terms, coef, stderr, df, has_tests, problems.design.basis_names)
    return FitCollection(tables, errors, partial(_fit_problem, problems, options))


def _resolve_shared_prior(problems: Problems, options: FitOptions) -> Prior | None:
    """Raise for an argument that every fit would reject. ``None`` means that each has its own."""
    design, family, spec = problems.design, problems.family, options.prior
    options.create_covariance_request(design, family)
    is_lam_chosen = isinstance(spec, Ridge | Lasso) and isinstance(spec.lam, str)
    if is_lam_chosen or isinstance(spec, WeaklyInformative):
        return None
    return resolve_prior(spec, options.sigma, design, family)


def _can_batch(problems: Problems, options: FitOptions, prior: Prior) -> bool:
    """Whether every problem has the same normal prior, and the model's errors."""
    design, family = problems.design, problems.family
    has_special_terms = design.encoder.smooths or design.encoder.fixed_factors
    if not can_solve_batch(family) or has_special_terms or "cluster" in design.metadata.keywords:
        return False
    is_pseudo_likelihood = not problems.shares_predictors and find_pseudo_likelihood(design, family)
    has_model_errors = options.cov == "model" or not (options.cov or is_pseudo_likelihood)
    has_flat_intercept = not prior.gaussian.precision[: design.slopes.start].any()
    is_conjugate = family.dispersion_model != "profiled" or prior.is_mode_independent_of_sigma
    is_simple = prior.is_gaussian and prior.sigma is None and is_conjugate and has_flat_intercept
    return has_model_errors and is_simple and not prior.summary.is_standardized


class _BatchSolver:
    def __init__(self, problems: Problems, prior: Prior, is_penalty: bool) -> None:
        self.problems, self.prior, self.is_penalty = problems, prior, is_penalty
        self.shared_columns: CentredColumns | None = None
        self.lock = Lock()

    def solve_problems(self, indices: Array) -> list[BatchEstimates]:
        design, family = self.problems.design, self.problems.family
        batch, precision = self.problems.create_batch(indices), self.prior.gaussian.precision[None]
        if self.is_penalty:  # lam is relative to each problem's mean loss
            weight_sums = batch.summarize_rows(Compilable(batch_sums.sum_weights))
            precision = precision * weight_sums / design.weight_sum
        prior = BatchPrior(precision, self.prior.gaussian.loc)
        arguments = family, batch, prior, design.centring.has_intercept
        if not self.problems.shares_predictors:
            return [solve_batch(*arguments, centre_columns(*arguments))]
        with self.lock:
            self.shared_columns = self.shared_columns or centre_columns(*arguments)
        return [solve_batch(*arguments, self.shared_columns)]


def _fit_problem(problems: Problems, options: FitOptions, index: int) -> Fit:
    """A column that is zero in all of the problem's rows, as for an absent level, gets NaN."""
    design = problems.create_design(index)
    try:
        return fit_design(design, problems.family, options)
    except (CollinearityError, DataError) as error:
        if options.drops_collinear:
            raise
        statistics, first_slope = design.column_statistics, design.slopes.start
        is_zero = (statistics.sd == 0) & (statistics.mean + design.centring.centre == 0)
        if not is_zero.any():
            raise
        fit = fit_design(design, problems.family, options._replace(drops_collinear=True))
        if not is_zero[fit._estimate.prior.dropped_indices - first_slope].all():
            raise error from None
        return fit
