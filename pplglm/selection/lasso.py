"""The lasso path over many values of lam, with its cross-validated losses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import batched, chain
from typing import NamedTuple

import numpy as np

from pplglm.core.devices import Compilable
from pplglm.core.errors import CollinearityError, ConvergenceError, DataError, Error
from pplglm.core.runtime import map_in_batches
from pplglm.core.types import Array
from pplglm.design.blocks import CACHE_SIZE, RowBlock
from pplglm.design.design import Design
from pplglm.design.row_sums import RowSums
from pplglm.design.sources import ResidentSource
from pplglm.families.family import Family
from pplglm.families.likelihood import Likelihood
from pplglm.linalg.cholesky import compute_cholesky
from pplglm.objectives.block_sums import get_row_weights
from pplglm.objectives.data_loss import DEVICE_POINT_COUNT, create_data_loss
from pplglm.objectives.joint_density import JointDensity
from pplglm.objectives.r_factor import RFactorLoss
from pplglm.priors.penalised import Lasso, create_lasso_prior
from pplglm.selection.folds import create_folds, subtract_counts
from pplglm.selection.ridge_solver import GRID_SIZE
from pplglm.solvers.nonsmooth import create_nonsmooth_start, search_nonsmooth_modes
from pplglm.solvers.plan import choose_nonsmooth_plan, create_nonsmooth_data_loss
from pplglm.solvers.proximal import fix_sigma
from pplglm.solvers.quadratic_path import (
    PathEstimates,
    PathProblem,
    can_batch_path,
    solve_quadratic_paths,
)
from pplglm.solvers.solver import StoppingRule
from pplglm.solvers.working_set import NonsmoothResult

_TALL_MIN_LAM_RATIO, _WIDE_MIN_LAM_RATIO = 1e-3, 1e-2
"""The smallest lam of a grid, as a fraction of the largest."""

_LONG_PATH_LAM_RATIO = 0.02
"""A path whose smallest lam is below this fraction of its largest is not screened."""

_NULL_MODEL_LAM = 1e100
"""Large enough that every penalised slope is zero."""

_FOLD_STOPPING = StoppingRule(200, 1e-3)
"""This tolerance changes a held-out loss by far less than its standard error."""

_MAX_START_DISTANCE = 1
"""In standard errors. An estimate this near its mode is a better start than the last lam's mode."""

_MODE_SEARCH_COUNT = 8
"""The approximate number of lams at which other modes are searched. The rest use warm starts."""

_FOLD_BATCH_SIZE = 2**15
"""Folds are solved together while their paths have up to this many coefficients in all."""

_MIN_PIVOT = 1e-6
"""Of a column's sum of squares. If a fold leaves less, subtracting it would lose digits."""


class LassoPoints(NamedTuple):
    """The first axis of each array indexes lam."""

    lams: Array
    points: Array
    edf: Array
    """Exact where it is read: for a linear path on all the rows."""


class LassoPathSolver:
    def __init__(
        self,
        design: Design,
        family: Family,
        spec: Lasso,
        sigma: float | None = None,
        full_design: Design | None = None,
        lams: Array | None = None,
    ) -> None:
        """Prepare the solver. If ``design`` omits a fold, ``full_design`` has all the rows.

        ``lams`` are the values that it will solve for, if not those of ``create_grid``.
        """
        if design.encoder.groupings:
            raise DataError(
                "The lasso does not support random effects. Remove them, or use pg.Ridge(lam)."
            )
        self.design, self.family, self.spec, self.sigma = design, family, spec, sigma
        self.has_all_rows = full_design is None
        unit_prior = create_lasso_prior(replace(spec, lam=1.0), design, family)
        self.unit_prior = replace(unit_prior, sigma=sigma)
        if (nonsmooth := self.unit_prior.nonsmooth) is None:
            raise DataError(
                "There is no slope for the lasso to penalise. Add a predictor or exclude fewer "
                "terms. For l1_ratio=0, use pg.Ridge or pg.ridge_path."
            )
        if full_design and design.centring.has_intercept:
            # A fold may hold all the rows of a rare level. Penalise the constant column left.
            is_constant = design.column_statistics.sd <= 1e-9 * full_design.column_statistics.sd
            nonsmooth.l1_weight[1:][
                is_constant & (design.slope_mask & ~nonsmooth.has_prior)[1:]
            ] = 1
        is_long_path = lams is None or bool(lams.min() < _LONG_PATH_LAM_RATIO * lams.max())
        plan = choose_nonsmooth_plan(design, family, self.unit_prior, is_long_path)
        self.solver, self.data = plan.solver, create_nonsmooth_data_loss(plan, family)
        self.start = create_nonsmooth_start(self.solver, JointDensity(self.data, self.unit_prior))

    def create_grid(self) -> Array:
        """Return decreasing lams, from the smallest at which every penalised slope is zero."""
        nonsmooth = self._create_density(1.0).prior.nonsmooth
        assert nonsmooth is not None
        derivatives = self.data.compute_derivatives(self._null_mode.point)
        gradient, is_penalised = (
            derivatives.gradient[self.data.layout.all_coef],
            nonsmooth.has_prior,
        )
        max_lam = np.max(abs(gradient[is_penalised]) / nonsmooth.l1_weight[is_penalised])
        if not max_lam > 0:
            raise DataError("Every slope is zero at any lam. Add a predictor that varies with y.")
        is_tall = self.design.coef_count < self.design.row_count
        min_ratio = _TALL_MIN_LAM_RATIO if is_tall else _WIDE_MIN_LAM_RATIO
        return max_lam * np.geomspace(1, min_ratio, GRID_SIZE)

    def solve_path(
        self, lams: Array, stopping: StoppingRule, allow_early_stop: bool = False
    ) -> LassoPoints:
        """Fit ``lams`` from the largest down, and return the results in the order of ``lams``.

        If an early stop is allowed, the path ends where an auxiliary parameter has no estimate.
        """
        estimates = _estimate_paths([self], lams, stopping.tol)[0]
        return self._complete_path(lams, estimates, stopping, allow_early_stop)

    def _complete_path(
        self,
        lams: Array,
        estimates: PathEstimates | None,
        stopping: StoppingRule,
        allow_early_stop: bool,
    ) -> LassoPoints:
        """Solve for each lam whose estimate is absent, or not within the tolerance of its mode."""
        has_boundary = not (self.data.is_profiled or self.family.class_type)
        can_stop = allow_early_stop and self.family.traits.auxiliary_names and has_boundary
        unsolved = np.full(len(lams), np.inf)
        points, distances, kkt_violations = estimates or PathEstimates(
            np.zeros((len(lams), len(self.start))), unsolved, unsolved
        )
        coefs = points[:, self.data.layout.all_coef]
        edf = ((coefs != 0) | (self.unit_prior.improper_mask)).sum(axis=1, dtype=float)
        is_solved, order = distances <= stopping.tol, np.argsort(-lams, kind="stable")
        if self.has_all_rows:  # only a factorization gives an elastic net's edf
            is_solved &= (kkt_violations <= stopping.tol) & (self.spec.l1_ratio == 1)
        search_indices = order[:: -max(1, len(order) // _MODE_SEARCH_COUNT)]
        mode: NonsmoothResult | Array | None = None
        for index in order:
            if is_solved[index] or distances[index] < _MAX_START_DISTANCE:
                mode = points[index]
            if is_solved[index]:
                continue
            try:
                density = self._create_density(lams[index])
                start = self._null_mode if mode is None else mode
                mode = self.solver.find_mode(density, start, stopping).check_status()
                if not self.family.is_log_concave and index in search_indices:
                    mode = search_nonsmooth_modes(self.solver, density, mode, stopping)[0]
            except (ConvergenceError, CollinearityError):
                if can_stop and is_solved.any():
                    break
                raise
            points[index], is_solved[index] = mode.point, True
            if details := mode.evaluation.details:
                edf[index] = details.compute_edf()
            elif self.has_all_rows and self.data.is_profiled:  # only a path's sigma needs it
                edf[index] = self.solver.compute_edf(self.family, density.prior, mode.point)
        return LassoPoints(lams[is_solved], points[is_solved], edf[is_solved])

    def cross_validate(self, lams: Array) -> tuple[Array, Array]:
        """Return the mean loss of held-out rows at each lam, and its standard error."""
        folds = create_folds(self.design, self.spec.seed)
        batch_size = max(_FOLD_BATCH_SIZE // (len(lams) * self.design.coef_count), 1)
        try:
            results = [
                result
                for batch in batched(folds, batch_size)
                for result in self._evaluate_folds(batch, lams)
            ]
        except Error as error:
            raise type(error)(f"With one cross-validation fold held out: {error}") from None
        fold_means, fold_weights = zip(*results)
        with np.errstate(invalid="ignore"):
            mean = np.average(fold_means, axis=0, weights=fold_weights)
            variance = np.average((fold_means - mean) ** 2, axis=0, weights=fold_weights)
        return mean, np.sqrt(variance / (len(folds) - 1))

    def choose_lam(self, criterion: str) -> tuple[float, str]:
        """Return the best lam by cross-validation, and a note of how it was chosen."""
        lams = self.create_grid()
        best_index = int(np.argmin(self.cross_validate(lams)[0]))
        boundary_note = "; at the lower edge of the range" * (best_index == len(lams) - 1)
        return float(lams[best_index]), f"chosen by cross-validation{boundary_note}"

    @cached_property
    def _null_mode(self) -> NonsmoothResult:
        density = self._create_density(_NULL_MODEL_LAM)
        return self.solver.find_mode(density, self.start, StoppingRule()).check_status()

    def _create_density(self, lam: float) -> JointDensity:
        auxiliary = self.start[self.data.layout.auxiliary]
        return JointDensity(self.data, fix_sigma(self.unit_prior.scale_loss(lam), auxiliary))

    def _evaluate_folds(self, folds: Sequence[Array], lams: Array) -> Iterator[tuple[Array, float]]:
        """Yield the held-out rows' mean loss at each lam, and their total weight.

        The loss is infinite at lams that the path does not reach.
        """
        source = self.design.get_resident_source()
        solvers, test_designs = [], []
        for test_counts in folds:
            test_source = source.replace_vectors(counts=test_counts)
            if not self.design.is_on_device:  # there, other shapes would be compiled again
                test_source = test_source.select_rows(np.flatnonzero(test_counts))
            test_designs.append(replace(self.design, source=test_source))
            counts = source.evaluate_rows(Compilable(subtract_counts, test_counts))
            design = self._create_training_design(source.replace_vectors(counts=counts))
            design = self._downdate_gram(design, test_designs[-1])
            solvers.append(
                LassoPathSolver(design, self.family, self.spec, self.sigma, self.design, lams)
            )
        all_estimates = _estimate_paths(solvers, lams, _FOLD_STOPPING.tol)
        for solver, estimates, test_design in zip(solvers, all_estimates, test_designs):
            path = solver._complete_path(lams, estimates, _FOLD_STOPPING, allow_early_stop=True)
            sums = RowSums.from_source(test_design.get_resident_source())
            is_by_count = self.family.weight_type == "precision" and not self.data.is_profiled
            weight_sum = sums.nobs if is_by_count else sums.weight_sum
            losses = np.full(len(lams), np.inf)
            test_losses = sum_losses(test_design, self.family, path.points)
            losses[np.isin(lams, path.lams)] = test_losses
            yield losses / weight_sum, weight_sum

    def _downdate_gram(self, training_design: Design, test_design: Design) -> Design:
        """Subtract the held-out rows from the Gram matrix of all, instead of summing the others."""
        if not isinstance(self.data, RFactorLoss):
            return training_design
        total = self.design.augmented_gram
        gram = total - test_design.augmented_gram
        r_factor = compute_cholesky(gram)
        if r_factor is None or (r_factor.diagonal() ** 2 < _MIN_PIVOT * total.diagonal()).any():
            return training_design
        return training_design.attach_gram(gram)

    def _create_training_design(self, source: ResidentSource) -> Design:
        """Wrap ``source``, which differs from the design's only in counts, so X is not copied."""
        nobs, weight_sum, y_sum, _, y_values, _ = RowSums.from_source(source)
        if self.family.traits.discrete_bounds and not np.ptp(y_values):
            raise DataError("the response does not vary. Give lam as a number, or add rows.")
        design = self.design.replace_rows(source, nobs=nobs, weight_sum=float(weight_sum))
        mean = float(y_sum / weight_sum)
        return replace(design, response=replace(self.design.response, mean=mean))


def _estimate_paths(
    solvers: list[LassoPathSolver], lams: Array, tol: float
) -> list[PathEstimates | None]:
    """Solve together those paths whose loss allows it. The others get ``None``."""
    densities = {index: solver._create_density(1.0) for index, solver in enumerate(solvers)}
    problems = {
        index: PathProblem(density, solvers[index].start)
        for index, density in densities.items()
        if can_batch_path(density)
    }
    estimates = solve_quadratic_paths([*problems.values()], lams, tol) if problems else []
    estimates_by_index = dict(zip(problems, estimates))
    return [estimates_by_index.get(index) for index in densities]


def sum_losses(design: Design, family: Family, points: Array) -> Array:
    """Sum the rows' loss at each of ``points``. If sigma is profiled, it is the squared error."""
    coefs, auxiliaries = family.create_layout(design.coef_count).split_point(points)
    if family.dispersion_model == "profiled":

        def sum_errors(batch: Array) -> Array:
            return design.reduce(Compilable(_sum_squared_errors, batch))

        if design.is_on_device:
            return map_in_batches(sum_errors, DEVICE_POINT_COUNT, coefs)
        return sum_errors(coefs)
    if design.is_on_device:
        losses = create_data_loss(design, family).compute_losses(points)
    else:
        losses = design.reduce(partial(_sum_losses_sequentially, family, coefs, auxiliaries))
    return np.nan_to_num(losses, nan=np.inf, posinf=np.inf)


def _multiply_in_batches(block: RowBlock, coefs: Array) -> Iterator[Array]:
    size = len(coefs) if block.is_traced else max(CACHE_SIZE // (len(block.y) + 1), 1)
    return (block.multiply_batch(coefs[k : k + size]) for k in range(0, len(coefs), size))


def _sum_squared_errors(coefs: Array, block: RowBlock) -> Array:
    target, weights = block.compute_target(), get_row_weights(block)
    batches = _multiply_in_batches(block, coefs)
    return block.xp.concatenate([(target - etas) ** 2 @ weights for etas in batches])


def _sum_losses_sequentially(
    family: Family, coefs: Array, auxiliaries: Array, block: RowBlock
) -> Array:
    """On the host, the fit's own kernel saves compiling one for a batch of points."""
    offset, etas = block.compute_eta(0 * coefs[0]), _multiply_in_batches(block, coefs)
    derivatives = (
        Likelihood(family, auxiliary).compute_weighted_derivatives(block.rows, offset + eta)
        for auxiliary, eta in zip(auxiliaries, chain.from_iterable(etas))
    )
    return np.array([rows.loss.sum() for rows in derivatives])
