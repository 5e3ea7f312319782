"""From a design, a family and a prior to an ``Estimate``: choose a plan, and follow it."""

from typing import Any

from pplglm.core.errors import CollinearityError, DataError
from pplglm.design.design import Design
from pplglm.families.family import Family
from pplglm.priors.prior import Prior
from pplglm.solvers.aliasing import pin_redundant_columns
from pplglm.solvers.estimate import Estimate
from pplglm.solvers.nonsmooth import estimate_nonsmooth
from pplglm.solvers.plan import choose_plan
from pplglm.solvers.smooth import estimate_smooth
from pplglm.solvers.solver import DEFAULT_STOPPING, StoppingRule


def estimate_regression(
    design: Design,
    family: Family,
    prior: Prior,
    stopping: StoppingRule = DEFAULT_STOPPING,
    optimizer: Any = None,
    drops_collinear: bool = False,
    fixes_auxiliary: bool = False,
    start: Estimate | None = None,
) -> Estimate:
    """With ``fixes_auxiliary``, the auxiliary parameters stay at their start.

    ``start`` is an estimate under a similar Gaussian prior.
    """
    plan = choose_plan(design, family, prior, optimizer)
    if plan.is_nonsmooth:
        return estimate_nonsmooth(plan, family, prior, stopping)
    try:
        return estimate_smooth(plan, design, family, prior, stopping, fixes_auxiliary, start)
    except (CollinearityError, DataError) as error:
        # Redundant columns can also make the rows seem too few.
        is_redundant = isinstance(error, CollinearityError) or design.coef_count >= design.nobs
        if not (drops_collinear and prior.is_mle and prior.aliasing is None and is_redundant):
            raise
    prior = pin_redundant_columns(design, family, prior)
    return estimate_regression(design, family, prior, stopping, optimizer, False, fixes_auxiliary)
