"""The base class of ridge path solvers: the grid of lam, and the search for the best lam."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pplglm.core.devices import Compilable, take_minimum
from pplglm.core.errors import DataError
from pplglm.core.limits import check_factorization_size
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.design import Design
from pplglm.families.family import Family
from pplglm.families.weights import sum_log_constants
from pplglm.priors.penalised import Ridge, create_ridge_prior
from pplglm.selection.spectrum import compute_spectrum
from pplglm.solvers.plan import should_use_row_space
from pplglm.solvers.row_space import RowSpace, reduce_to_row_space

GRID_SIZE = 50

GRID_MARGIN = 1e3
"""With lam outside the spectrum by this factor, shrinkage is negligible or nearly complete."""


class RidgePoints(NamedTuple):
    """The first axis of each array indexes lam."""

    coef: Array
    prior_sd: Array
    edf: Array
    loo: Array
    log_evidence: Array


class RidgePathSolver(ABC):
    """Fits ridge at many values of lam. A wide design is first reduced to its row space."""

    def __init__(self, design: Design, family: Family, spec: Ridge, sigma: float | None) -> None:
        _check_can_select_lam(design)
        self.family, self.sigma, self.full_design = family, sigma, design
        self.unit_prior = create_ridge_prior(replace(spec, lam=1.0), design, family)
        self.row_space: RowSpace | None = None
        if should_use_row_space(design, self.unit_prior):
            self.row_space = reduce_to_row_space(design, self.unit_prior)
            self.full_design, design = self.row_space.design, self.row_space.reduced_design
            self.unit_prior = self.row_space.reduce_prior(self.unit_prior)
        check_factorization_size(design.coef_count, "Choose lam on held-out data instead.")
        _check_freq_weights(design)
        self.design = design
        self.log_constant = sum_log_constants(family, design)
        self.spectrum = compute_spectrum(design, family, self.unit_prior)

    @abstractmethod
    def solve_path(self, lams: Array) -> RidgePoints:
        """Fit each of ``lams``. The coefficients are in the working coordinates of ``design``."""

    def create_grid(self) -> Array:
        """Return increasing lams, from a nearly unpenalised fit to nearly the null model."""
        eigenvalues = self.spectrum.singular_values**2
        return np.geomspace(eigenvalues[-1] / GRID_MARGIN, eigenvalues[0] * GRID_MARGIN, GRID_SIZE)

    def to_user(self, coef: Array) -> Array:
        if self.row_space is not None:
            coef = self.row_space.expand_coefficients(coef.T).T
        return self.full_design.centring.to_user_coefficients(coef)

    def choose_lam(self, criterion: str) -> tuple[float, str]:
        """Return the best lam by ``criterion``, and a note of how it was chosen."""
        from scipy.optimize import minimize_scalar  # slow to import

        def compute_losses(lams: Array) -> Array:
            points = self.solve_path(lams)
            return points.loo if criterion == "loo" else -points.log_evidence

        note = "chosen by " + ("leave-one-out loss" if criterion == "loo" else "evidence")
        grid = self.create_grid()
        best_index = int(np.argmin(compute_losses(grid)))
        if best_index == 0:
            return float(grid[0]), f"{note}; at the lower edge of the range: nearly unpenalised"
        if best_index == len(grid) - 1:
            return float(grid[-1]), f"{note}; at the upper edge of the range: nearly null"
        result = minimize_scalar(
            lambda log_lam: compute_losses(np.exp([log_lam]))[0],
            bounds=np.log(grid[[best_index - 1, best_index + 1]]),
            options={"xatol": 1e-4},
        )
        return math.exp(result.x), note


def _check_can_select_lam(design: Design) -> None:
    if design.encoder.groupings:
        raise DataError("With random effects, lam must be a number. Pass one, as in pg.Ridge(0.1).")
    slope_count = design.coef_count - design.slopes.start
    if not slope_count or design.row_count < 3:
        raise DataError(
            "Choosing lam needs at least one predictor and three rows; got "
            f"{slope_count} predictor(s) and {design.row_count} row(s)."
        )


def _check_freq_weights(design: Design) -> None:
    if "freq_weights" not in design.metadata.keywords:
        return
    if (min_count := design.reduce(Compilable(_find_min_count), take_minimum)) < 1:
        raise DataError(
            "Choosing lam leaves one observation out, so it needs freq_weights of 1 or more; the "
            f"minimum is {min_count:g}. For other weights, use weights=."
        )


def _find_min_count(block: RowBlock) -> float:
    counts = block.xp.asarray(block.rows.counts)
    return counts.min(where=counts > 0, initial=np.inf)
