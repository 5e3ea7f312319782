"""The fitted effects of absorbed factors, and the projection that took them out of the columns."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from pplglm.core.types import Array
from pplglm.design.centring import Centring
from pplglm.design.design import Design
from pplglm.design.groups import GroupMembership
from pplglm.design.level_matrix import LevelMatrix
from pplglm.design.rows import Rows
from pplglm.design.sources import MemorySource, create_block
from pplglm.design.threads import MIN_THREADED_SIZE, map_reduce
from pplglm.linalg.schur_cg import SchurCG
from pplglm.priors.prior import Aliasing
from pplglm.solvers.preconditioner import Preconditioner

EXACT_TOLERANCE = 1e-9
"""Of a projected column, relative to its norm."""

_MIN_RESOLVED_FRACTION = 1e-8
"""Of a column's sum of squares. A smaller remainder is found to a fraction of this instead."""

_NULL_TOLERANCE = 1e-4
"""Null vectors' entries are about 1, so an unidentified row is below it twice in 1e8 cases."""


@dataclass(frozen=True)
class Absorption:
    """The columns less their weighted regressions on the factors' dummies, D.

    By Frisch, Waugh and Lovell's theorem, those give the slopes' Hessian and scores.
    """

    design: Design
    """With the original columns and offset."""
    matrix: LevelMatrix
    columns: Array
    """A row for each slope."""
    coef_sensitivities: Array
    """How far each effect falls per unit of each slope: a row of the regressions' coefficients."""
    weights: Array
    hessian: SchurCG
    """Of the effects, under ``weights``."""
    auxiliary_sensitivities: Array
    auxiliary_information: Array
    """What the effects take of the auxiliary parameters' Hessian."""
    variance_scale: float = 1.0
    """Multiplies the inverse of ``hessian``."""

    def scale_variances(self, multiplier: float) -> Self:
        return replace(self, variance_scale=self.variance_scale * float(multiplier))

    def project_columns(self, hessian: SchurCG, weights: Array, tolerance: float) -> Self:
        """Project again, under other weights."""
        columns, sensitivities = np.empty_like(self.columns), self.coef_sensitivities.copy()

        def project_column(index: int) -> int:
            weighted = weights * (column := self.columns[index])
            squares = abs(float(weighted @ column))
            effects = hessian.solve_system(
                self.matrix.multiply_transpose(weighted),
                lambda quadratic_form: (
                    tolerance**2 * max(squares - quadratic_form, _MIN_RESOLVED_FRACTION * squares)
                ),
            )
            np.subtract(column, self.matrix.multiply_vector(effects), out=columns[index])
            sensitivities[index] += effects
            return 0

        if columns.size > MIN_THREADED_SIZE:
            map_reduce(project_column, range(len(columns)))
        else:
            sum(map(project_column, range(len(columns))))
        return replace(
            self,
            columns=columns,
            coef_sensitivities=sensitivities,
            weights=weights,
            hessian=hessian,
            variance_scale=1.0,
        )

    def project_auxiliary(self, cross_hessian: Array) -> Self:
        """``cross_hessian`` has each row's, between eta and the auxiliary parameters."""
        if not cross_hessian.size:
            return self
        sums = np.array([self.matrix.multiply_transpose(column) for column in cross_hessian.T])
        floors = EXACT_TOLERANCE**2 * (cross_hessian**2).sum(axis=0) / abs(self.weights).mean()
        sensitivities = np.array([self.solve_system(*pair) for pair in zip(sums, floors)])
        return replace(
            self,
            auxiliary_sensitivities=sensitivities,
            auxiliary_information=sums @ sensitivities.T,
        )

    def solve_system(self, rhs: Array, min_error: float = 0.0) -> Array:
        solution = self.hessian.solve_system(
            rhs, lambda quadratic_form: 1e-14 * quadratic_form + min_error
        )
        return self.variance_scale * solution

    def correct_preconditioner(self, preconditioner: Preconditioner) -> Preconditioner:
        """Widen the auxiliary parameters' errors, which were conditional on the effects."""
        if not self.auxiliary_information.size:
            return preconditioner
        factor = preconditioner.auxiliary_factor
        fractions, directions = np.linalg.eigh(factor.T @ self.auxiliary_information @ factor)
        # The effects take all of a location, such as an ordinal's first cutpoint.
        remainders = np.where(fractions < 1 - 1e-6, 1 - fractions, np.inf)
        return replace(preconditioner, auxiliary_factor=factor @ directions / np.sqrt(remainders))

    def create_design(self, offset: Array) -> Design:
        """Return the design of the slopes alone. ``offset`` includes the effects."""
        design = self.design
        rows = replace(design.get_rows_in_memory(), X=self.columns.T, offset=offset)
        return replace(
            design,
            source=MemorySource(rows),
            centring=Centring(
                False, 0 * design.centring.centre, predictors=design.centring.predictors
            ),
            # An ordinal's first cutpoint already counts the constant.
            totals=design.totals._replace(
                absorbed_count=self.matrix.rank - bool(design.response.classes)
            ),
            largest_factor_indices=None,
        )

    def estimate_leverages(self) -> Array:
        """Return the effects' part: exact for the largest factor, and in sum for the others."""
        matrix, weights = self.matrix, abs(self.weights)
        inverses, first = 1 / matrix.multiply_transpose(weights).clip(1e-300), matrix.spans[0]
        leverages = weights * inverses[matrix.codes[0]]
        inverses[first] = 0
        others = weights * matrix.multiply_vector(inverses) * (1 - leverages)
        other_count = matrix.rank - matrix.is_present[first].sum()
        return leverages + others * other_count / (others.sum() or 1)

    def sample_null_vectors(self, aliasing: Aliasing | None) -> Array:
        """Return two random changes of the slopes and the effects that change no fitted row."""
        rng, slopes = np.random.default_rng(0), np.zeros((2, len(self.columns)))
        if aliasing is not None:
            zero_basis = np.eye(len(self.columns))[:, aliasing.zero_indices]
            basis, statistics = (
                np.hstack([aliasing.null_basis, zero_basis]),
                self.design.column_statistics,
            )
            scales = np.where(statistics.sd > 0, statistics.sd, abs(statistics.mean) + 1)
            slopes = (
                rng.normal(size=(2, basis.shape[1]))
                @ (basis / np.linalg.norm(basis.T * scales, axis=1)).T
            )
        effects = self.matrix.sample_null_vectors(rng) - slopes @ self.coef_sensitivities
        return np.hstack([slopes, effects])


@dataclass(frozen=True)
class FixedEffects:
    level_counts: tuple[int, ...]
    values: Array
    """Of each factor's levels in turn; NaN for a level whose rows were all dropped."""
    absorption: Absorption | None = None
    """A saved fit has none, since it holds rows."""
    aliasing: Aliasing | None = None
    known_null_vectors: Array | None = None

    @cached_property
    def null_vectors(self) -> Array:
        if self.known_null_vectors is not None:
            return self.known_null_vectors
        assert self.absorption is not None
        return self.absorption.sample_null_vectors(self.aliasing)

    def drop_training_data(self) -> "FixedEffects":
        return FixedEffects(self.level_counts, self.values, known_null_vectors=self.null_vectors)

    def create_matrix(self, membership: GroupMembership) -> LevelMatrix:
        """An unseen level is taken for the first."""
        return LevelMatrix(tuple(codes.clip(0) for codes in membership.codes), self.level_counts)

    def add_to_offset(self, rows: Rows) -> Rows:
        """The offset is NaN in a row whose eta the fitted rows do not identify."""
        if rows.membership is None:
            return rows
        matrix, column_count = self.create_matrix(rows.membership), rows.X.shape[1]
        effects = matrix.multiply_vector(self.values)
        for slopes, null_effects in zip(*np.hsplit(self.null_vectors, [column_count])):
            changes = matrix.multiply_vector(null_effects)
            if slopes.any():
                changes += create_block(rows[:], Centring(False, 0 * slopes)).multiply_vector(
                    slopes
                )
            effects[abs(changes) > _NULL_TOLERANCE] = np.nan
        for codes in rows.membership.codes:
            effects[codes < 0] = np.nan
        return replace(rows, offset=effects if rows.offset is None else effects + rows.offset)
