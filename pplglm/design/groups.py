"""Grouping factors of random effects, and the level of each row."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import scipy.sparse

from pplglm.core.types import Array
from pplglm.design.matrices import RowIndex


@dataclass(frozen=True)
class Grouping:
    """A grouping factor, with one random effect for each of its levels and terms."""

    name: str
    levels: tuple[Hashable, ...]
    terms: tuple[str, ...]
    block_sizes: tuple[int, ...]
    """The size of each block of adjacent terms whose random effects are correlated."""
    basis: Array
    """``columns @ basis`` is standardized, and ``basis @ effects`` is in the original units."""
    components: tuple[int, ...] = ()
    """Each term's connected component, if some pairs of terms occur together in no level."""
    predictor: int = 0
    """The index of the linear predictor that the effects are added to."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.levels), len(self.terms)

    @property
    def site_name(self) -> str:
        """The name in posterior draws, where a slash would be a path separator."""
        return self.name.replace("/", ".")

    @cached_property
    def block_slices(self) -> list[slice]:
        return [slice(*bounds) for bounds in pairwise(np.cumsum([0, *self.block_sizes]))]

    @cached_property
    def correlated_mask(self) -> Array:
        """The mask of pairs of terms whose covariance is estimated."""
        return self._same_block_mask & ~self.disjoint_mask

    @cached_property
    def disjoint_mask(self) -> Array:
        """The mask of pairs of terms that the formula correlates, but that share no level."""
        components = np.array(self.components or [0] * sum(self.block_sizes))
        return self._same_block_mask & (components[:, None] != components)

    @cached_property
    def blocks(self) -> list[Array]:
        """The indices of each set of terms whose random effects are correlated."""
        return [np.flatnonzero(row) for row in np.unique(self.correlated_mask, axis=0)]

    @cached_property
    def free_mask(self) -> Array:
        """The estimated entries of the lower triangle of the random effects' covariance."""
        return np.tril(self.correlated_mask)

    @cached_property
    def entry_basis(self) -> Array:
        """For each entry in ``free_mask``, the symmetric indicator matrix of that entry."""
        mask = self.free_mask
        indicators = np.eye(mask.size)[mask.ravel()].reshape(-1, *mask.shape)
        return np.maximum(indicators, indicators.mT)

    @property
    def _same_block_mask(self) -> Array:
        block_indices = np.arange(len(self.block_sizes)).repeat(self.block_sizes)
        return block_indices[:, None] == block_indices


@dataclass(frozen=True)
class GroupMembership:
    codes: tuple[Array, ...]
    """For each grouping factor, each row's level code. An unseen level's code is negative."""
    columns: tuple[Array, ...]
    """For each grouping factor, the standardized columns of its terms."""

    def __getitem__(self, rows: RowIndex) -> "GroupMembership":
        codes = tuple(factor_codes[rows] for factor_codes in self.codes)
        return GroupMembership(codes, tuple(z[rows] for z in self.columns))

    def multiply_columns(self, matrices: Sequence[Array]) -> "GroupMembership":
        """Multiply each grouping factor's columns on the right by its matrix."""
        columns = tuple(z @ matrix for z, matrix in zip(self.columns, matrices))
        return GroupMembership(self.codes, columns)

    def scale_rows(self, groupings: Sequence[Grouping], slopes: Array) -> "GroupMembership":
        """Multiply each factor's columns by its predictor's column of ``slopes``."""
        slopes = slopes.reshape(len(slopes), -1)
        columns = (z * slopes[:, g.predictor, None] for z, g in zip(self.columns, groupings))
        return GroupMembership(self.codes, tuple(columns))

    def to_sparse(self, groupings: Sequence[Grouping]) -> scipy.sparse.csr_array:
        """Return Z, with a column for each random effect. An unseen level's entries are zero."""
        factors = [
            (codes.clip(0), z * (codes >= 0)[:, None], len(grouping.levels))
            for codes, z, grouping in zip(self.codes, self.columns, groupings)
        ]
        return create_level_matrix(factors)


def create_level_matrix(factors: Sequence[tuple[Array, Array, int]]) -> scipy.sparse.csr_array:
    """Return the matrix that has each row's values in the columns of that row's level.

    Each item of ``factors`` is ``(codes, values, level_count)``.
    """
    indices, column_count = [], 0
    for codes, values, level_count in factors:
        width = values.shape[1]
        indices.append(column_count + width * codes[:, None] + np.arange(width))
        column_count += level_count * width
    data = np.hstack([values for _, values, _ in factors])
    indptr = np.arange(len(data) + 1) * data.shape[1]
    shape = len(data), column_count
    return scipy.sparse.csr_array((data.ravel(), np.hstack(indices).ravel(), indptr), shape)
