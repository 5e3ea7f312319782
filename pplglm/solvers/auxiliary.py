"""The auxiliary parameters in a descent: where they start, and how far a step may move them."""

import math
import sys
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from pplglm.core.errors import CollinearityError, ConvergenceError, format_values
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.families.family import Family
from pplglm.families.links import LINKS
from pplglm.families.weights import compute_mean_shift, get_penalty_count
from pplglm.linalg.cholesky import compute_inverse_factor
from pplglm.priors.distributions import get_positive_bounds
from pplglm.priors.prior import Prior
from pplglm.solvers.preconditioner import Preconditioner

_MAX_STEP = 2.0
"""On a log or logit scale, a quadratic model says little about points further away."""

_FLATNESS_TOLERANCE = 1e-3
"""With a smaller Hessian and gradient, the mode is no likelier than the range's boundary."""

_MIN_EIGENVALUE = 1e-9
"""Of the Schur complement, scaled to the Hessian's diagonal. Below it, they are not identified."""

_MAX_FRACTION_TO_BOUND = 0.9

_BOUNDARY_ZERO_COUNT = 1e-6
"""A zero probability that gives fewer zeros than this, in all the rows, is on its boundary."""


class AuxiliaryDerivatives(NamedTuple):
    values: Array
    gradient: Array
    hessian: Array
    cross_hessian: Array
    """With the parameters before them in a point; a scalar if it was not computed."""


class AuxiliaryParameters(NamedTuple):
    family: Family
    free_indices: list[int]
    known_sigma: float | None
    bounds: dict[int, tuple[float, float]]
    """By index, the range that its prior allows a positive parameter."""
    flatness_tolerance: float
    origin: Array
    """The start, unless it is sigma's."""
    boundary_logit: float

    @classmethod
    def from_prior(cls, design: Design, family: Family, prior: Prior) -> Self:
        known_index = family.traits.sigma_index if prior.known_sigma else None
        free_indices = [j for j in range(len(family.traits.auxiliary_names)) if j != known_index]
        bounds = {
            family.traits.auxiliary_names.index(name): get_positive_bounds(site_prior)
            for name, site_prior in prior.site_priors.items()
            if family.traits.site_bounds[name] == (0, math.inf)
        }
        tolerance = _FLATNESS_TOLERANCE * min(
            get_penalty_count(family, design) / design.row_count, 1
        )
        origin, logit = _create_origin(design, family), get_boundary_logit(design)
        return cls(family, free_indices, prior.known_sigma, bounds, tolerance, origin, logit)

    @property
    def is_sigma_free(self) -> bool:
        return self.family.traits.sigma_index in self.free_indices

    def create_start(self, residual_sd: float) -> Array:
        """Return ``origin``, but sigma at ``residual_sd``; each slightly inside its bounds."""
        traits = self.family.traits
        values = self.origin.copy()
        if traits.sigma_index is not None:
            values[traits.sigma_index] = math.log(self.known_sigma or residual_sd or 1.0)
        for j, (low, high) in self.bounds.items():
            value = max(math.exp(values[j]), low + (min(high, 2 * low) - low) / 100)
            values[j] = math.log(min(value, low + 0.99 * (high - low)))
        return values

    def extend_preconditioner(
        self,
        preconditioner: Preconditioner,
        gradient: Array,
        derivatives: AuxiliaryDerivatives,
        max_joint_decrement: float,
    ) -> tuple[Preconditioner, bool]:
        """Add the auxiliary block, and return whether the result is then the joint Hessian's.

        ``gradient`` is the whole point's. Beyond ``max_joint_decrement``, the blocks step apart.
        """
        j = self.family.zero_index
        is_low = j in self.free_indices and derivatives.values[j] < self.boundary_logit
        if is_low and derivatives.gradient[j] >= 0:  # an active constraint
            others = self._replace(free_indices=[k for k in self.free_indices if k != j])
            return others.extend_preconditioner(
                preconditioner, gradient, derivatives, max_joint_decrement
            )
        self._check_interior(derivatives)
        separate = replace(preconditioner, auxiliary_factor=self._factorize_diagonal(derivatives))
        has_cross_hessian = np.ndim(derivatives.cross_hessian) > 0
        if not self.free_indices or (len(self.free_indices) == 1 and not has_cross_hessian):
            return separate, not self.free_indices
        if max_joint_decrement < math.inf:
            decrement = np.linalg.norm(separate.multiply_factor_transpose(gradient))
            if decrement > max_joint_decrement:
                return separate, False
        if has_cross_hessian:
            coupling = preconditioner.multiply_factor_transpose(derivatives.cross_hessian.T).T
            preconditioner = replace(preconditioner, coupling=coupling)
        joint = self._factorize_jointly(preconditioner, gradient, derivatives)
        return joint or separate, joint is not None and has_cross_hessian

    def _factorize_jointly(
        self, preconditioner: Preconditioner, gradient: Array, derivatives: AuxiliaryDerivatives
    ) -> Preconditioner | None:
        """Return ``None`` if the Hessian is not definite, or Newton's step is too long to trust."""
        values, auxiliary_gradient, hessian, _ = derivatives
        coupling, free = preconditioner.coupling, self.free_indices
        schur = (hessian if coupling is None else hessian - coupling.T @ coupling)[free][:, free]
        norms = np.abs(hessian.diagonal()[free]) ** 0.5
        min_eigenvalue = np.linalg.eigvalsh(np.nan_to_num(schur / np.outer(norms, norms)))[0]
        if min_eigenvalue < _MIN_EIGENVALUE:
            is_singular = min_eigenvalue > -_MIN_EIGENVALUE and norms.all()
            if is_singular and np.abs(auxiliary_gradient[free] / norms).max() < _FLATNESS_TOLERANCE:
                names = format_values(dict.fromkeys(self.family.traits.auxiliary_names))
                raise CollinearityError(
                    f"The data cannot tell the family's {names} apart "
                    "from each other or from the coefficients. Remove one of them, such as "
                    "the intercept ('y ~ 0 + x'), or give it a prior."
                    if self.family.class_type != "ordinal"
                    else "The cutpoints absorb a predictor. Remove any constant column, and one "
                    "of any set of dummies that sum to 1. Centre a column that varies little "
                    "beside its mean, as in center(x)."
                )
            return None
        factor = np.eye(len(values))[:, free] @ compute_inverse_factor(schur).factor
        preconditioner = replace(preconditioner, auxiliary_factor=factor)
        step = preconditioner.solve_system(gradient)[-len(values) :]
        is_short = all(abs(step[j]) <= self._get_max_step(j, values[j], step[j]) for j in free)
        return preconditioner if is_short else None

    def _factorize_diagonal(self, derivatives: AuxiliaryDerivatives) -> Array:
        """Return a factor under which each parameter takes a safe step by itself."""
        values, gradient, hessian, _ = derivatives
        factor = np.zeros((len(values), len(self.free_indices)))
        for column, j in enumerate(self.free_indices):
            value, slope, curvature = values[j], gradient[j], hessian[j, j]
            is_sigma = j == self.family.traits.sigma_index
            max_step = self._get_max_step(j, value, slope)
            max_step = min(max_step, math.inf if curvature > 0 else _MAX_STEP)
            if is_sigma and curvature > 0 and (ratio := 2 * slope / curvature) > -1:
                # Exact where the loss is a * log(sigma) + b / sigma^2, however far its minimum.
                curvature *= ratio / math.log1p(ratio) if ratio else 1.0
                max_step = self._get_step_to_bound(j, value, slope)
            if j == self.family.zero_index and value < self.boundary_logit:
                curvature, max_step = 0.0, -math.log(_BOUNDARY_ZERO_COUNT)  # leave it in one step
            curvature = max(abs(curvature), abs(slope) / max_step, sys.float_info.min)
            factor[j, column] = curvature**-0.5
        return factor

    def _check_interior(self, derivatives: AuxiliaryDerivatives) -> None:
        """The gradient also vanishes towards a boundary, as if at a mode."""
        traits, (values, gradient, hessian, _) = self.family.traits, derivatives
        for j in self.free_indices:
            if self._get_step_to_bound(j, values[j], gradient[j]) < 1e-9:
                low, high = self.bounds[j]
                raise ConvergenceError(
                    f"The prior of {traits.auxiliary_names[j]} allows only {low:g} to {high:g}, "
                    "and the mode seems to lie on that boundary. Widen the prior, or use one with "
                    "no bounds."
                )
            is_flat = max(hessian[j, j], abs(gradient[j])) < self.flatness_tolerance
            may_be_zero = j == self.family.zero_index and values[j] < 0
            is_asymptote = traits.is_constrained[j] and hessian[j, j] > 0 and is_flat
            exceeds_limit = abs(values[j]) > self.family.max_auxiliary.get(
                traits.auxiliary_names[j], np.inf
            )
            if exceeds_limit or (is_asymptote and not may_be_zero):
                raise ConvergenceError(
                    f"The family's {traits.auxiliary_names[j]!r} has no estimate: it tends to the "
                    f"boundary of its range. {self.family.boundary_remedy}"
                )

    def _get_max_step(self, j: int, value: float, slope: float) -> float:
        if not self.family.traits.is_constrained[j]:
            return math.inf
        return min(_MAX_STEP, self._get_step_to_bound(j, value, slope))

    def _get_step_to_bound(self, j: int, log_value: float, slope: float) -> float:
        bound = self.bounds[j][int(slope < 0)] if j in self.bounds else 0
        return _MAX_FRACTION_TO_BOUND * abs(math.log(bound) - log_value) if bound else math.inf


def get_boundary_logit(design: Design) -> float:
    return math.log(_BOUNDARY_ZERO_COUNT / max(design.weight_sum, design.row_count))


def _create_origin(design: Design, family: Family) -> Array:
    """Start where the scale of precision weights is immaterial, and at the classes' frequencies."""
    names = family.traits.auxiliary_names
    origin = np.zeros(len(names))
    if family.class_type == "ordinal" and names:
        return compute_marginal_cutpoints(design, family)
    if names and (family.signature.weighted_site or names[0]) == names[0]:
        origin[0] -= compute_mean_shift(family, design)
    return origin


def compute_marginal_cutpoints(design: Design, family: Family) -> Array:
    """Return those that give the classes' frequencies: the first, and the logs of the gaps."""
    cumulative = np.cumsum(design.response.class_fractions)[:-1]
    cutpoints = LINKS[str(family.link)].function(cumulative)
    return np.append(cutpoints[0] + design.totals.mean_offset, np.log(np.diff(cutpoints)))
