"""Replace a criterion such as ``lam="loo"`` by the value of lam that it chooses."""

from dataclasses import replace
from typing import Any

from pplglm.core.errors import DataError
from pplglm.design.design import Design
from pplglm.families.family import Family
from pplglm.priors.penalised import Lasso, Ridge
from pplglm.priors.prior import Prior
from pplglm.priors.resolve import resolve_prior
from pplglm.selection.lasso import LassoPathSolver
from pplglm.selection.path import create_ridge_path_solver


def uses_folds(spec: Any) -> bool:
    """Whether ``cluster=`` defines cross-validation folds, and not clustered errors."""
    return isinstance(spec, Lasso) and spec.lam == "cv"


def select_prior(spec: Any, sigma: Any, design: Design, family: Family) -> tuple[Prior, str]:
    """Resolve ``prior=`` and ``sigma=``, and return a note of how any lam was chosen."""
    note = ""
    if isinstance(spec, Ridge | Lasso) and isinstance(criterion := spec.lam, str):
        if design.smooths or design.encoder.fixed_factors:
            raise DataError(
                f"With {'smooths' if design.smooths else 'fixed effects'}, lam must be a number; "
                f"got {criterion!r}. Use pg.Ridge(0.1), say."
            )
        flat = resolve_prior(None, sigma, design, family)
        if criterion != "loo" and flat.sigma_prior is not None:
            raise DataError(f"lam={criterion!r} needs sigma= to be None or a number.")
        if isinstance(spec, Lasso):
            lam, note = LassoPathSolver(design, family, spec, flat.known_sigma).choose_lam(
                criterion
            )
        else:
            path = create_ridge_path_solver(design, family, spec, flat.known_sigma)
            lam, note = path.choose_lam(criterion)
        spec = replace(spec, lam=lam)
    return resolve_prior(spec, sigma, design, family), note
