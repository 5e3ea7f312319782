"""Smooths as a Gaussian prior term, whose hyperparameters are the strengths of their penalties."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import block_diag

from pplglm.core.types import Array
from pplglm.design.smooths import Smooth


@dataclass(frozen=True)
class SmoothingPrior:
    """A coefficient's precision is a sum of strengths times penalties: one for each margin."""

    indices: Array
    """Of the penalised coefficients. The others, such as a straight line's, keep their prior."""
    penalties: Array
    """A row for each hyperparameter, and a column for each of ``indices``."""

    @classmethod
    def from_smooths(cls, smooths: tuple[Smooth, ...]) -> Self:
        penalties = block_diag(*(smooth.basis.penalties for smooth in smooths))
        is_penalised = penalties.any(axis=0)
        indices = np.concatenate([smooth.indices for smooth in smooths])
        return cls(indices[is_penalised], penalties[:, is_penalised])

    def compute_precision(self, hyperparameters: Array) -> Array:
        return hyperparameters @ self.penalties


class FittedSmooth(NamedTuple):
    """What is reported of a smooth, once its strengths are chosen."""

    lams: Array
    """One for each margin; infinite where the smooth is as simple along it as it can be."""
    edf: float
    test_df: float
    """It exceeds ``edf``, since it allows for the bias that shrinkage causes (Wood, 2013)."""
    test_combinations: Array
    """The ``ceil(test_df)`` least shrunk of the uncorrelated combinations of its coefficients."""
    lam_factor: Array
    """A factor of what the uncertainty of ``lams`` adds to the covariance of its coefficients."""


class Smoothing(NamedTuple):
    """How smooths affect a prior whose Gaussian term already has their precisions."""

    is_only_prior: bool
    """Whether the other coefficients are flat. The fit is then reported as an MLE is."""
    redundant_indices: tuple[int, ...] = ()
    """Of the smooths' unpenalised columns that other terms span. They are fixed at zero."""
    fits: tuple[FittedSmooth, ...] = ()
    """One for each of the design's smooths."""
    dispersion: float = 1.0
    """What divided the log-likelihood when the strengths were chosen, if it is not a true one."""
