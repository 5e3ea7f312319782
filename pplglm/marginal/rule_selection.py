"""Find the marginal mode, with the smallest quadrature rule that is accurate enough."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from pplglm.core.errors import ConvergenceError, DataError
from pplglm.core.types import Array
from pplglm.marginal.mixed_model import MixedModel
from pplglm.marginal.objective import MarginalDetails, MarginalObjective, compute_covariance_factors
from pplglm.marginal.quadrature_marginal import QuadratureMarginal
from pplglm.solvers.descent import minimize_objective
from pplglm.solvers.group_effects import Integration
from pplglm.solvers.multistart import MultiStart
from pplglm.solvers.objective import Evaluation
from pplglm.solvers.solver import SolverResult, StoppingRule

type _MarginalResult = SolverResult[MarginalDetails]

_TARGET_ERROR, _MAX_ERROR, _MAX_CROSSED_ERROR = 0.02, 0.1, 0.5
"""A rule's error is how far the next finer rule would move the estimates, in standard errors."""

_POINT_COUNTS = {
    1: (1, 4, 7, 11, 17, 25, 41, 71, 121),
    2: (1, 4, 7, 11, 17, 25, 41),
    3: (1, 3, 5, 7, 9, 13, 17),
}
"""The candidate rules for each dimension of the integral: the number of effects in a row."""

_HIGH_DIMENSION_POINT_COUNTS = 1, 3, 5, 7, 9, 11

_MAX_POINT_COUNT = 200
_MAX_NODES, _MAX_GROUP_NODES = 5e8, 3e7
"""Limits on rows times nodes: in total, to bound the time, and per group, to bound the memory."""

_COARSE_STOPPING = StoppingRule(50, 5e-3)
_RESTART_SD_FACTOR = 10

_MAX_WARM_START_DECREMENT = 3
"""Above this Newton decrement, a coarser rule's mode may be spurious."""

_REMEDY = (
    "For the posterior, which needs no such approximation, fit with quadrature=1 and call "
    "sample(). quadrature=1 alone gives Laplace's estimates, as lme4 does."
)


def find_marginal_mode(
    model: MixedModel, stopping: StoppingRule, point_count: int | None
) -> tuple[_MarginalResult, Integration]:
    """Use ``point_count`` points per dimension, or select the count if it is ``None``."""
    if model.is_quadratic or point_count == 1:  # for a quadratic loss, Laplace's method is exact
        point_count = 1
    elif point_count is None:
        return _select_rule(model, stopping)
    else:
        _check_point_count(model, point_count)
    result = _search_modes(MarginalObjective(model, stopping.tol, point_count), stopping)
    return result, Integration(point_count, is_fixed=True)


def _check_point_count(model: MixedModel, point_count: int) -> None:
    if model.has_crossed_factors:
        raise DataError(
            f"quadrature={point_count} requires one grouping factor or nested factors, but these "
            "are crossed. Omit quadrature=, or pass quadrature=1."
        )
    if not _is_within_node_limit(model, point_count):
        raise DataError(
            f"quadrature={point_count} exceeds the node limit for {len(model.rows):,} rows with "
            f"{model.chains[0].dimension} random effect(s) each. Use fewer points, or omit "
            "quadrature=."
        )


def _is_within_node_limit(model: MixedModel, point_count: int) -> bool:
    return point_count <= _MAX_POINT_COUNT and all(
        point_count**chain.dimension
        <= min(_MAX_NODES / len(model.rows), _MAX_GROUP_NODES / chain.max_group_size)
        for chain in model.chains
    )


class _RuleComparison(NamedTuple):
    """Two quadrature rules at one point. Their gradients' difference measures the first's error."""

    evaluation: Evaluation[MarginalDetails]
    finer: QuadratureMarginal

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation[MarginalDetails], finer_count: int) -> Self:
        marginal = evaluation.details.marginal
        shifts = marginal.mode_shifts if isinstance(marginal, QuadratureMarginal) else []
        tol = (_TARGET_ERROR if shifts else _MAX_CROSSED_ERROR) / 4
        finer = QuadratureMarginal(
            marginal.model,
            marginal.point,
            marginal.effects_objective,
            marginal.mode,
            finer_count,
            tol,
            shifts,
        )
        return cls(evaluation, finer)

    def update_to_mode(self, mode: Evaluation[MarginalDetails]) -> Self:
        """Compare at the converged ``mode``, reusing ``finer`` unless it is a different mode."""
        if abs(mode.loss - self.evaluation.loss) > _COARSE_STOPPING.tol:
            return self.from_evaluation(mode, self.finer.point_count)
        # The exact Hessian may give different standard errors.
        evaluation = self.evaluation._replace(preconditioner=mode.preconditioner)
        return self._replace(evaluation=evaluation)

    def estimate_error(self) -> float:
        difference = self.finer.gradient - self.evaluation.details.marginal.gradient
        return float(np.nan_to_num(self._compute_step_norm(difference), nan=np.inf))

    def create_integration(self, point_count: int) -> Integration:
        """Describe the accepted rule, which has ``point_count`` points."""
        has_interaction = self.finer.model.has_crossed_factors and point_count > 1
        error = self._check_interaction_error() if has_interaction else self.estimate_error()
        loss_change = self.finer.data_loss - self.evaluation.details.marginal.data_loss
        return Integration(point_count, error, float(loss_change))

    def _check_interaction_error(self) -> float:
        """Return the error from adding crossed chains' corrections: about the second largest."""
        norms = sorted(
            self._compute_step_norm(correction.gradient) for correction in self.finer.corrections
        )
        if norms[-2] > _MAX_CROSSED_ERROR:
            raise DataError(
                f"The error of Laplace's method is about {math.hypot(*norms):.2g} standard errors, "
                f"and quadrature cannot correct two crossed factors jointly. {_REMEDY}"
            )
        return max(norms[-2], _TARGET_ERROR)

    def _compute_step_norm(self, gradient: Array) -> float:
        """Return the length of the Newton step for ``gradient``, in standard errors."""
        preconditioner = self.evaluation.preconditioner
        return float(np.linalg.norm(preconditioner.multiply_factor_transpose(gradient)))


def _select_rule(model: MixedModel, stopping: StoppingRule) -> tuple[_MarginalResult, Integration]:
    """Try the rules in order of size. Converge only with one that passes at its coarse mode."""
    point_counts, is_truncated = _list_point_counts(model)
    start, laplace_failure = None, None
    for point_count, finer_count in pairwise(point_counts):
        objective = MarginalObjective(model, stopping.tol, point_count)
        target_error, max_error = _get_error_limits(
            model, point_count, has_fallback=finer_count < point_counts[-1]
        )
        try:
            coarse = _minimize_coarsely(objective, start, stopping)
            start = coarse.point
            comparison = _RuleComparison.from_evaluation(coarse.evaluation, finer_count)
            if comparison.estimate_error() > target_error:
                continue
            result = _finish_minimization(objective, coarse, stopping)
            comparison = comparison.update_to_mode(result.evaluation)
            is_accurate = comparison.estimate_error() <= max_error
        except ConvergenceError as error:
            if stopping.max_steps:
                raise
            start = None
            if point_count == 1:  # then _REMEDY would fail too
                laplace_failure = error
            continue
        if is_accurate:
            return result, comparison.create_integration(point_count)
        laplace_failure = None
    if is_truncated and (not model.has_crossed_factors or len(point_counts) == 1):
        return _fit_unverified_rule(model, point_counts[-1], start, stopping)
    raise laplace_failure or ConvergenceError(
        f"Quadrature on up to {point_counts[-1]} points does not integrate out the random effects "
        f"to within {_MAX_ERROR} standard errors: their sds are large or weakly identified for "
        f"the number of rows per group. {_REMEDY}"
    )


def _list_point_counts(model: MixedModel) -> tuple[list[int], bool]:
    """Return the candidate point counts, and whether the node limit excluded any."""
    candidates = _POINT_COUNTS.get(model.max_chain_dimension, _HIGH_DIMENSION_POINT_COUNTS)
    feasible = [count for count in candidates if count == 1 or _is_within_node_limit(model, count)]
    return feasible, len(feasible) < len(candidates)


def _get_error_limits(
    model: MixedModel, point_count: int, has_fallback: bool
) -> tuple[float, float]:
    """Return a rule's maximum errors at its coarse mode and at its converged mode.

    ``has_fallback`` is whether a larger rule remains to be tried.
    """
    max_error = _MAX_CROSSED_ERROR if model.has_crossed_factors and point_count == 1 else _MAX_ERROR
    # Slowly converging rules need a margin, which is cheap in low dimensions.
    has_margin = point_count > 1 and model.max_chain_dimension <= 2 and has_fallback
    return (_TARGET_ERROR if has_margin else 0.8 * max_error), max_error


def _fit_unverified_rule(
    model: MixedModel, point_count: int, start: Array | None, stopping: StoppingRule
) -> tuple[_MarginalResult, Integration]:
    """Fit with a rule whose error is unknown, since every finer rule exceeds the node limit."""
    objective = MarginalObjective(model, stopping.tol, point_count)
    coarse = _minimize_coarsely(objective, start, stopping)
    result = _finish_minimization(objective, coarse, stopping)
    return result, Integration(point_count, math.nan, is_fixed=point_count == 1)


def _minimize_coarsely(
    objective: MarginalObjective, warm_start: Array | None, stopping: StoppingRule
) -> _MarginalResult:
    """Start at a coarser rule's mode, unless it is spurious and the default start is better."""
    max_steps = _COARSE_STOPPING.max_steps if objective.point_count > 1 else None
    objective = replace(objective, tol=_COARSE_STOPPING.tol, is_coarse=True)
    start = None if warm_start is None else objective.evaluate_point(warm_start)
    if start is None or not start.newton_decrement < _MAX_WARM_START_DECREMENT:
        default = objective.evaluate_point(_create_start(objective.model))
        start = start if start and start.loss < default.loss else default
    coarse_stopping = _COARSE_STOPPING._replace(max_steps=stopping.max_steps or max_steps)
    return minimize_objective(objective, start, coarse_stopping).check_status()


def _finish_minimization(
    objective: MarginalObjective, coarse: _MarginalResult, stopping: StoppingRule
) -> _MarginalResult:
    start = objective.evaluate_point(coarse.point, coarse.evaluation)
    result = minimize_objective(objective, start, stopping).check_status()
    return _search_modes(objective, stopping, result.prepend_losses(coarse.convergence.losses))


def _search_modes(
    objective: MarginalObjective, stopping: StoppingRule, first_mode: _MarginalResult | None = None
) -> _MarginalResult:
    """Restart at large sds after a boundary mode, which with few groups may be only local."""

    def find_mode(start: Array) -> _MarginalResult:
        return minimize_objective(objective, objective.evaluate_point(start), stopping)

    first_mode = first_mode or find_mode(_create_start(objective.model)).check_status()
    search = MultiStart.from_mode(first_mode, find_mode, 0.0)
    factors = compute_covariance_factors(first_mode.evaluation)
    if not all(factor.any(axis=0).all() for factor in factors):
        search.try_starts([_create_start(objective.model, _RESTART_SD_FACTOR)])
    return search.modes[0]


def _create_start(model: MixedModel, sd_factor: float = 1) -> Array:
    """Split a quarter of one observation's variance equally among the random terms.

    Under a link other than the identity, eta has no units, and the total is at least 0.25.
    """
    term_count = sum(len(grouping.terms) for grouping in model.groupings)
    scale = max(model.observation_sd, not model.family.has_identity_link)
    sd = sd_factor / 2 / math.sqrt(term_count)
    factors = [sd * (1 if g.predictor else scale) * np.eye(len(g.terms)) for g in model.groupings]
    auxiliary = model.auxiliary.create_start(0) if model.absorbs_sigma else model.pooled.auxiliary
    return model.join_point(np.zeros(len(model.X)), factors, auxiliary)
