"""The results of ``pg.ridge_path`` and ``pg.lasso_path``."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pplglm.core.types import Array
from pplglm.families.weights import get_penalty_count
from pplglm.priors.penalty import compute_prior_sd
from pplglm.results import plots
from pplglm.selection.lasso import LassoPathSolver, LassoPoints, sum_losses
from pplglm.solvers.estimate import create_modified_data_error

if TYPE_CHECKING:  # slow to import
    from matplotlib.axes import Axes

_MIN_RESIDUAL_DF = 1e-3
"""With fewer residual degrees of freedom, the estimate of sigma is NaN."""


class _Path:
    table: pd.DataFrame

    def __repr__(self) -> str:
        return self.table.to_string(float_format="{:.5g}".format)

    def _repr_html_(self) -> str:
        return self.table.to_html(float_format="{:.5g}".format, border=0)


@dataclass(frozen=True, repr=False, eq=False)
class RidgePath(_Path):
    """Ridge fits over a grid of lam.

    ``coef`` has a row for each lam. ``table`` has the columns ``lam``, ``prior_sd``, ``edf``,
    ``loo`` (the mean leave-one-out loss) and ``log_evidence``.
    """

    coef: pd.DataFrame
    table: pd.DataFrame

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the slopes against lam and the prior's sd, and return the axes."""
        return plots.path(self, ax)


class LassoPath(_Path):
    """Lasso fits over a grid of lam. ``coef`` has a row for each lam."""

    def __init__(self, _solver: LassoPathSolver, _solutions: LassoPoints) -> None:
        self._solver = _solver
        self._solutions = _solutions
        design = _solver.design
        coef = design.centring.to_user_coefficients(self._get_working_coef())
        lams = pd.Index(_solutions.lams, name="lam")
        self.coef = pd.DataFrame(coef, lams, design.terms, copy=False)
        # Recomputed later to detect in-place changes to the data.
        self._reference_loss = self._compute_losses(_solutions.points[-1:])

    @cached_property
    def table(self) -> pd.DataFrame:
        """``lam``, ``prior_sd``, ``nonzero`` slopes, and the mean held-out loss ``cv`` with its
        ``cv_stderr``. The folds are fitted on first access; Dask data has no folds.
        """
        design, lams = self._solver.design, self._solutions.lams
        current_loss = self._compute_losses(self._solutions.points[-1:])
        if not np.allclose(current_loss, self._reference_loss, rtol=1e-9, atol=0):
            raise create_modified_data_error()
        columns = {
            "lam": lams,
            "prior_sd": self._compute_prior_sds(),
            "nonzero": np.count_nonzero(self._get_working_coef()[:, design.slopes], axis=1),
        }
        if design.is_in_memory:
            with design.hold_resources():
                columns["cv"], columns["cv_stderr"] = self._solver.cross_validate(lams)
        return pd.DataFrame(columns)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the slopes against lam and the prior's sd, and return the axes."""
        return plots.path(self, ax)

    def _get_working_coef(self) -> Array:
        return self._solutions.points[:, : self._solver.design.coef_count]

    def _compute_prior_sds(self) -> Array | float:
        """Return the sd of the Laplace prior equivalent to each lam, or NaN for an elastic net."""
        solver, design = self._solver, self._solver.design
        if solver.spec.l1_ratio != 1:
            return np.nan
        lams, points, edf = self._solutions
        sigma = None
        if solver.data.is_profiled:
            residual_df = design.nobs - edf
            residual_df = np.where(residual_df > _MIN_RESIDUAL_DF, residual_df, np.nan)
            sigma = np.sqrt(self._compute_losses(points) / residual_df)
        return compute_prior_sd(lams, 1, get_penalty_count(solver.family, design), sigma)

    def _compute_losses(self, points: Array) -> Array:
        return sum_losses(self._solver.design, self._solver.family, points)

    def __getstate__(self) -> dict[str, pd.DataFrame]:
        return {"coef": self.coef, "table": self.table}  # excludes the rows
