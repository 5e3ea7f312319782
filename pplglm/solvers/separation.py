"""Detect separation: a direction in which the likelihood increases forever, so no mode exists.

It requires a discrete response at a boundary of its support: a binary label, or a count of zero.
"""

import operator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress

import numpy as np
import scipy.sparse

from pplglm.core.devices import Compilable, take_maximum
from pplglm.core.errors import ConvergenceError, SeparationError, format_values
from pplglm.core.limits import MAX_FACTORIZATION_SIZE
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.design import Design
from pplglm.families.family import Family
from pplglm.families.likelihood import Likelihood
from pplglm.linalg.factorization import DiagonalFactorization, Factorization
from pplglm.objectives.block_sums import DataDerivatives
from pplglm.priors.prior import Prior
from pplglm.solvers.class_separation import create_margin_design, find_separated_classes
from pplglm.solvers.degeneracy import (
    MAX_VARIANCE_SUM,
    check_no_collapse,
    compute_eta_ranges,
    sum_predictor_variances,
)

type Bounds = tuple[float, float]

_TOLERANCE = 1e-10
"""Smaller relative values are rounding errors."""

_NONZERO_THRESHOLD = 1e-7
"""Smaller entries of a normalized direction, and smaller changes in eta, count as zero."""

_MAX_NEW_CONSTRAINTS = 200
"""The number of constraints that one iteration of constraint generation may add."""

_MAX_DIRECTIONS = 10

_MAX_PRUNED_TERMS = 12
"""The number of terms that are tested for redundancy. An error message lists no more."""

_INFEASIBLE_STATUS = 2
"""The only status of ``linprog`` that proves that there is no solution."""

_MAX_ETA_STEP = 0.1
"""A Newton step that changes a row's eta by less keeps the sign of the row's score."""

_MAX_LOGIT = 20


@dataclass(frozen=True)
class SeparationCheck:
    design: Design
    family: Family
    prior: Prior

    def verify_mode(
        self,
        point: Array,
        newton_decrement: float,
        factorization: Factorization,
        derivatives: DataDerivatives,
    ) -> None:
        """Check that ``point`` is a mode, since the gradient also vanishes under separation.

        It is if a Newton step changes no row's eta by much: the scores after it keep their signs
        and sum to zero, which excludes a separating direction (Stiemke's lemma). A row's eta
        changes by at most its sd times ``newton_decrement``, and its variance is at most the
        reciprocal of its working weight.
        """
        if self.family.predictor_count > 1:
            self.check_predictors_finite(point, factorization, derivatives)
            return
        if not (self._can_separate or self._can_diverge):
            return
        variance_limit = (_MAX_ETA_STEP / max(newton_decrement, 1e-6)) ** 2
        if not self.family.has_unitless_eta:
            variance_limit /= abs(derivatives.working_weight_sum) / self.design.row_count
        min_weight = 1 / variance_limit
        if (derivatives.min_weight or 0) > min_weight:
            return
        if self._compute_max_variance(point, factorization, min_weight) <= variance_limit:
            return
        self.check_not_separated()
        if self._can_diverge:
            raise self._create_divergence_error(factorization)

    def check_predictors_finite(
        self, point: Array, factorization: Factorization, derivatives: DataDerivatives
    ) -> None:
        """With several predictors: at an asymptote, the sum of the variances of one is enormous."""
        design, family, predictors = self.design, self.family, self.design.centring.predictors
        assert predictors
        if isinstance(factorization, DiagonalFactorization):  # every slope has a prior
            return
        sums = sum_predictor_variances(design, factorization)
        count = design.nobs if family.weight_type == "precision" else design.weight_sum
        sums *= count / design.weight_sum
        if not family.has_unitless_eta:
            sums[0] *= abs(derivatives.working_weight_sum) / count
        is_diverging = sums > MAX_VARIANCE_SUM
        if (span := family.signature.site_slices.get(str(family.zero_site))) and is_diverging[span]:
            # A probability of zero is a result, on the boundary.
            maxima = compute_eta_ranges(design, point[: design.coef_count])[1]
            is_diverging[span] = maxima[span] > _MAX_LOGIT
        if is_diverging.any():
            check_no_collapse(family, is_diverging)
            self.check_not_separated()
            raise self._create_divergence_error(
                factorization, is_diverging[predictors.coef_predictors]
            )

    def check_not_separated(self) -> None:
        if self._can_separate and self._separating_terms:
            raise SeparationError(
                f"{self._describe_separation()}, so the likelihood has no maximum and no finite "
                f"estimate exists. Add a prior, as in {self._suggest_priors()}, or remove the "
                "term(s)."
            ) from None

    @cached_property
    def _can_separate(self) -> bool:
        bounds, flat_mask = self.family.traits.discrete_bounds, self.prior.flat_mask
        if bounds is None or self.family.signature.modelled_sites:
            return False
        has_flat_slope = (flat_mask & self.design.slope_mask).any()
        if self.family.class_type:
            return bool(has_flat_slope)
        return bool(has_flat_slope or (flat_mask[0] and self.design.response.mean in bounds))

    @property
    def _can_diverge(self) -> bool:
        """Whether a user's family may have an asymptote that its support does not indicate."""
        return self.family.can_diverge and bool(self.prior.flat_mask.any())

    @cached_property
    def _separating_terms(self) -> list[str]:
        assert self.family.traits.discrete_bounds is not None
        if self.family.class_type:
            design, flat_mask = create_margin_design(self.design, self.family), self.prior.flat_mask
            flat_mask = np.append(flat_mask, np.ones(design.coef_count - len(flat_mask), bool))
            terms = find_separating_terms(design, (0, 1), flat_mask)
            return [t for t in terms if t != "cutpoints" and not t.endswith("~Intercept")]
        arguments = self.design, self.family.traits.discrete_bounds, self.prior.flat_mask
        return _find_separated_levels(*arguments) or find_separating_terms(*arguments)

    def _compute_max_variance(
        self, point: Array, factorization: Factorization, min_weight: float
    ) -> float:
        """Return the largest variance of eta in rows with a working weight below ``min_weight``."""
        coef, auxiliary = self.family.create_layout(self.design.coef_count).split_point(point)
        arguments = Likelihood(self.family, auxiliary), coef, factorization, min_weight
        return self.design.reduce(Compilable(_compute_block_max_variance, *arguments), take_maximum)

    def _create_divergence_error(
        self, factorization: Factorization, is_candidate: Array | bool = True
    ) -> SeparationError:
        design = self.design
        sds = (np.sqrt(factorization.compute_variances()) * is_candidate)[design.slopes]
        scaled_sds = sds * np.where(
            design.slope_mask[design.slopes], design.column_statistics.sd, 1
        )
        terms = np.array(design.terms)[design.slopes][scaled_sds > 1e-3 * scaled_sds.max(initial=0)]
        return SeparationError(
            "The likelihood approaches an asymptote as the coefficient(s) of "
            f"{format_values(terms) or 'Intercept'} grow, so no finite estimate exists. Add a "
            "prior, such as prior=pg.WeaklyInformative(), or remove the term(s)."
        )

    def _describe_separation(self) -> str:
        response, terms = self.design.response.name, format_values(self._separating_terms)
        if self.family.class_type == "nominal":
            classes = format_values(find_separated_classes(self.design, self._separating_terms))
            return f"The class(es) {classes} of {response!r} are separated from others by {terms}"
        if self.family.response_type != "number":
            return (
                f"The classes of {response!r} are separated by {terms}: some rows can be predicted "
                "perfectly"
            )
        return (
            f"{response!r} is at a boundary of its support, such as a count of zero, in all rows "
            f"of a subset that is separated by {terms}"
        )

    def _suggest_priors(self) -> str:
        design, family = self.design, self.family
        weak_prior, jeffreys_prior = "prior=pg.WeaklyInformative()", "prior=pg.Jeffreys()"
        allows_jeffreys = (
            family.traits.is_exponential
            and design.is_in_memory
            and not (
                design.encoder.groupings or design.encoder.smooths or design.encoder.fixed_factors
            )
            and design.coef_count <= MAX_FACTORIZATION_SIZE
        )
        if not allows_jeffreys:
            return weak_prior
        if not family.entry_point:
            return f"{jeffreys_prior} or {weak_prior}"
        title = design.metadata.title
        arguments = f"{title!r}, data" if "~" in title else "X, y"
        return f"{family.entry_point}({arguments}, {jeffreys_prior}) or {weak_prior}"


def _compute_block_max_variance(
    likelihood: Likelihood,
    coef: Array,
    factorization: Factorization,
    min_weight: float,
    block: RowBlock,
) -> float:
    weights = likelihood.compute_block_derivatives(block, coef).working_weights
    has_small_weight = abs(weights) < min_weight
    if not (block.is_traced or has_small_weight.any()):
        return 0.0
    block, has_small_weight = block.select_nonzero(has_small_weight)
    return (block.compute_row_variances(factorization) * has_small_weight).max()


def _find_separated_levels(design: Design, bounds: Bounds, flat_mask: Array) -> list[str]:
    """Return the levels whose rows are all at one boundary: the usual cause, found by counting."""
    if design.largest_factor_indices is None:
        return []

    def sum_columns(block: RowBlock) -> Array:
        A = block.to_operand()
        return np.array([_compute_boundary_signs(block.y, bounds) @ A, abs(A).sum(axis=0)])

    signed_sums, absolute_sums = design.reduce(sum_columns)
    is_separated = np.abs(signed_sums) >= absolute_sums * (1 - _TOLERANCE)
    is_separated &= flat_mask & (absolute_sums > 0)
    is_separated[design.slopes] &= design.centring.centre == 0
    levels = list(compress(design.terms, is_separated))
    if not (design.centring.has_intercept and flat_mask[0]):
        return levels
    for term, span in design.term_slices.items():
        if flat_mask[span].all() and span.stop > span.start + 1:
            # The baseline level's indicator is the intercept minus the factor's dummies.
            baseline = np.eye(1, design.coef_count)[0]
            baseline[span] = -1
            if design.reduce(partial(_is_separating, baseline, bounds), operator.and_).any():
                levels.append(f"the baseline of {term}")
    return levels


def _is_separating(direction: Array, bounds: Bounds, block: RowBlock) -> Array:
    """Return whether ``direction``, and whether its negative, improves each row that it changes."""
    eta = block.multiply_vector(direction)
    signs = (np.sign(eta) * _compute_boundary_signs(block.y, bounds))[np.abs(eta) > _TOLERANCE]
    return np.array([(signs > 0).all(), (signs < 0).all()])


def find_separating_terms(design: Design, bounds: Bounds, flat_mask: Array) -> list[str]:
    """Return the terms of the separating directions, if any, by linear programming.

    Only the terms in ``flat_mask`` can diverge. Each iteration finds the sparsest direction that
    separates rows which the earlier directions did not.
    """
    search = _DirectionSearch(design, bounds, flat_mask)
    is_intercept = np.arange(design.coef_count) < design.slopes.start
    is_involved = np.zeros(design.coef_count, bool)
    for _ in range(_MAX_DIRECTIONS):
        if (direction := search.find_direction(search.scale > 0)) is None:
            break
        # Under complete separation the direction may include redundant terms: remove them.
        is_used = np.abs(direction) > _TOLERANCE
        new_indices = np.flatnonzero(is_used & ~is_involved)
        is_allowed = (search.scale > 0) & (is_involved | is_used | is_intercept)
        for index in new_indices[np.abs(direction[new_indices]).argsort()][:_MAX_PRUNED_TERMS]:
            pruned_mask = is_allowed & (np.arange(design.coef_count) != index)
            if (pruned_direction := search.find_direction(pruned_mask)) is not None:
                direction, is_allowed = pruned_direction, pruned_mask
        search.direction_sum += direction
        is_involved |= np.abs(direction) > _NONZERO_THRESHOLD
    is_involved[is_intercept] &= is_involved.sum() == 1
    return list(compress(design.terms, is_involved))


class _DirectionSearch:
    """Constraint generation for separating directions, in coordinates divided by ``scale``."""

    def __init__(self, design: Design, bounds: Bounds, flat_mask: Array) -> None:
        has_flat_intercept = flat_mask[0] and design.centring.has_intercept
        self.design = design.recentre(design.centring.centre * has_flat_intercept, 0.0)
        self.bounds = bounds
        self.is_dense = design.largest_factor_indices is None
        maxima: Array = self.design.reduce(_compute_column_maxima, np.maximum, dense=self.is_dense)
        self.scale = flat_mask / np.maximum(maxima, 1e-300)
        """Zero for a column that is zero or has a prior."""
        self.scale[self.scale > 1e290] = 0
        self.direction_sum = np.zeros(design.coef_count)
        """The sum of the accepted directions."""
        self.constraints = np.empty((0, design.coef_count))

    def find_direction(self, is_allowed: Array) -> Array | None:
        """Solve under the known constraints, add those that the solution violates, and repeat."""
        # Workers receive these functions, so they must not refer to the design through self.
        sum_rows = partial(_sum_unseparated_rows, self.bounds, self.scale, self.direction_sum)
        gain = self.design.reduce(sum_rows) * is_allowed
        while True:
            constraints = self.constraints * is_allowed
            direction = _find_sparsest_direction(gain, constraints, self.design.slopes.start)
            if direction is None:
                return None
            find_violations = partial(_find_violations, self.bounds, self.scale, direction)
            violations = self.design.reduce(find_violations, _merge_violations, dense=self.is_dense)
            known_rows = {row.tobytes() for row in self.constraints}
            new_rows = [row for row in violations[:, 1:] if row.tobytes() not in known_rows]
            if not new_rows:
                return direction if violations[:, 0].min(initial=0) > -10 * _TOLERANCE else None
            self.constraints = np.vstack([self.constraints, new_rows])


def _sum_unseparated_rows(
    bounds: Bounds, scale: Array, direction_sum: Array, block: RowBlock
) -> Array:
    """Return the signed sum of the rows that ``direction_sum`` does not separate."""
    signs = _compute_boundary_signs(block.y, bounds)
    margins = signs * block.multiply_vector(direction_sum * scale)
    return block.multiply_transpose(signs * (margins < _NONZERO_THRESHOLD)) * scale


def _find_violations(bounds: Bounds, scale: Array, direction: Array, block: RowBlock) -> Array:
    """Return the most violated constraints. Each row has the margin, then the constraint."""
    A, coef = block.to_operand(), scale * direction
    eta = np.asarray(A @ coef)
    signs = _compute_boundary_signs(block.y, bounds)
    signs = np.where(signs, signs, -np.sign(eta))  # an interior row's eta must not change
    margins = signs * eta / np.maximum(abs(A) @ np.abs(coef), 1e-300)
    indices = np.flatnonzero(margins < -_TOLERANCE)
    indices = indices[np.argsort(margins[indices], kind="stable")[:_MAX_NEW_CONSTRAINTS]]
    rows = block.select_rows(indices).to_dense() * scale
    row_maxima = np.abs(rows).max(axis=1, keepdims=True, initial=0)
    return np.column_stack([margins[indices], signs[indices, None] * rows / row_maxima])


def _merge_violations(*tables: Array) -> Array:
    table = np.vstack(tables)
    return table[np.argsort(table[:, 0], kind="stable")[:_MAX_NEW_CONSTRAINTS]]


def _find_sparsest_direction(gain: Array, constraints: Array, first_slope: int) -> Array | None:
    """Minimise the L1 norm of ``b`` subject to ``constraints @ b >= 0`` and ``gain @ b >= 1``.

    Return ``b`` scaled to a largest magnitude of 1, or ``None`` if that is infeasible.
    """
    from scipy.optimize import linprog  # slow to import, and seldom needed

    if np.abs(gain).max() < _TOLERANCE:
        return None
    cost = np.ones(len(gain))
    cost[:first_slope] = 1e-3
    rows = np.vstack([constraints, gain / np.abs(gain).max()])
    upper_bounds = np.append(np.zeros(len(constraints)), -1.0)
    for method in ("highs-ds", "highs-ipm"):
        solution = linprog(
            np.tile(cost, 2),
            A_ub=scipy.sparse.csr_array(np.hstack([-rows, rows])),
            b_ub=upper_bounds,
            method=method,
            options={"primal_feasibility_tolerance": _TOLERANCE},
        )
        if solution.status == _INFEASIBLE_STATUS:
            return None
        if solution.success:
            direction = solution.x[: len(gain)] - solution.x[len(gain) :]
            return direction / np.abs(direction).max()
    raise ConvergenceError(
        "The rows are so nearly separated that rounding error prevents testing whether an estimate "
        "exists. Add a prior, such as prior=pg.WeaklyInformative()."
    )


def _compute_boundary_signs(y: Array, bounds: Bounds) -> Array:
    """Return +1 at the upper bound, -1 at the lower bound, and 0 in the interior."""
    return (y == bounds[1]) - (y == bounds[0]).astype(float)


def _compute_column_maxima(block: RowBlock) -> Array:
    """Return the largest magnitude in each column."""
    maxima = abs(block.to_operand()).max(axis=0)
    return maxima.toarray().ravel() if scipy.sparse.issparse(maxima) else np.asarray(maxima)
