"""Ridge and the lasso: a normal and a Laplace prior, specified by the penalty ``lam``."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pplglm.core import checks
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.families.family import Family
from pplglm.families.weights import get_penalty_count
from pplglm.priors.gaussian import GaussianPrior
from pplglm.priors.nonsmooth import NonsmoothPrior
from pplglm.priors.penalty import compute_laplace_scale, compute_normal_sd
from pplglm.priors.prior import Prior, PriorSummary, create_prior

_PINNED_PRECISION = 1e30


@dataclass(frozen=True)
class Ridge:
    """Minimise the mean loss plus ``lam * ||w||^2``, as the MAP under a Gaussian prior.

    The intercept is never penalised. ``lam`` is a number, or ``"loo"`` or ``"evidence"`` to
    choose it by leave-one-out loss or by marginal likelihood. With ``standardize=True`` the
    penalty is on the slopes of columns scaled to unit sd; results stay in the columns' units.
    ``exclude`` lists terms or coefficients that stay unpenalised.
    """

    lam: float | str
    standardize: bool = False
    exclude: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check_penalty(self, ("loo", "evidence"))


@dataclass(frozen=True)
class Lasso:
    """Minimise the mean loss plus ``lam * sum(abs(w))``, as the MAP under a Laplace prior.

    With ``l1_ratio`` below 1, the rest of lam is ridge's: the elastic net. ``lam="cv"`` chooses it
    by ten-fold cross-validation, whose folds ``seed`` shuffles. ``standardize`` and ``exclude``
    are as for ``Ridge``.
    """

    lam: float | str
    l1_ratio: float = 1.0
    standardize: bool = False
    exclude: Sequence[str] = ()
    seed: int = 0

    def __post_init__(self) -> None:
        _check_penalty(self, ("cv",))
        checks.check_fraction("l1_ratio", self.l1_ratio)
        checks.check_integer("seed", self.seed, minimum=0)


def _check_penalty(spec: Ridge | Lasso, criteria: tuple[str, ...]) -> None:
    object.__setattr__(spec, "exclude", tuple(checks.list_names(spec.exclude)))
    if isinstance(spec.lam, str):
        checks.check_choice("lam, if it is not a number,", spec.lam, criteria)
    else:
        checks.check_magnitude(
            "lam", checks.check_positive("lam", spec.lam, allow_zero=True), 1e290
        )
    checks.check_boolean("standardize", spec.standardize)


@create_prior.register
def create_ridge_prior(spec: Ridge, design: Design, family: Family) -> Prior:
    """Return the Gaussian prior whose mode minimises the mean loss plus ``lam * ||w||^2``."""
    lam, flat = float(spec.lam), GaussianPrior.create_flat(design.coef_count)
    if not lam:
        return Prior(flat, PriorSummary(lam=0.0))
    precision, is_sigma_scaled = np.zeros(design.coef_count), family.dispersion_model == "profiled"
    penalty_count = get_penalty_count(family, design)
    precision[design.slope_mask] = compute_normal_sd(lam, penalty_count, is_sigma_scaled) ** -2
    for name in spec.exclude:
        precision[design.get_term_indices(name)] = 0
    if family.has_first_class and spec.exclude:
        assert design.centring.predictors
        # Only the classes' differences are identified, so fix the first's coefficient at zero.
        columns, is_slope = design.centring.predictors.coef_columns, design.slope_mask
        is_free = is_slope & (np.bincount(columns, precision)[columns] == 0)
        precision[is_free & (design.centring.predictors.coef_predictors == 0)] = _PINNED_PRECISION
    if spec.standardize:
        precision[design.slopes] *= _get_column_scales(design) ** 2
    description = "ridge" + f" on all but {', '.join(spec.exclude)}" * bool(spec.exclude)
    summary = PriorSummary(description, lam, is_standardized=spec.standardize)
    return Prior(flat._replace(precision=precision), summary, is_sigma_scaled=is_sigma_scaled)


@create_prior.register
def create_lasso_prior(spec: Lasso, design: Design, family: Family) -> Prior:
    """Give ``l1_ratio`` of ``lam`` to a Laplace prior, and the rest to a Gaussian one."""
    lam, l1_ratio = float(spec.lam), spec.l1_ratio
    ridge = create_ridge_prior(Ridge(lam, spec.standardize, spec.exclude), design, family)
    if not l1_ratio or ridge.is_flat:
        return ridge
    scale = compute_laplace_scale(lam, get_penalty_count(family, design), ridge.is_sigma_scaled)
    l1_weight = (ridge.gaussian.precision > 0) * l1_ratio / scale
    if spec.standardize:
        l1_weight[design.slopes] *= _get_column_scales(design)
    name = "lasso" if l1_ratio == 1 else f"elastic net (l1_ratio {l1_ratio:g})"
    description = ridge.summary.description.replace("ridge", name, 1)
    return replace(
        ridge.scale_loss(1 - l1_ratio),
        summary=ridge.summary._replace(description=description, l1_ratio=l1_ratio),
        nonsmooth=NonsmoothPrior.create_flat(design.coef_count)._replace(l1_weight=l1_weight),
    )


def _get_column_scales(design: Design) -> Array:
    """Return the columns' sds, with divisor N; 1 for a constant column."""
    sds = design.column_statistics.sd
    return np.where(sds > 0, sds, 1.0)
