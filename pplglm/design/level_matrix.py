"""The dummies of absorbed factors, stored as codes: their products, components and rank."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.linalg import lapack

from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.design.groups import create_level_matrix
from pplglm.linalg.schur_cg import SchurCG

_MAX_EXACT_RANK_SIZE = 2000
"""With three factors or more, and more levels outside the largest, the rank is an upper bound."""

_MAX_MOVED_FRACTION = 0.4
"""With fewer rows away from their level's usual adjacent one, the levels are poorly connected."""


class Components(NamedTuple):
    """A label for each level of two factors. Rows link only the levels that share a label."""

    first: int
    second: int
    first_labels: Array
    second_labels: Array
    component_count: int


@dataclass(frozen=True)
class LevelMatrix:
    """D, which has a column for each level of each factor. A level may have no rows."""

    codes: tuple[Array, ...]
    level_counts: tuple[int, ...]
    """In decreasing order."""

    @cached_property
    def spans(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(np.cumsum([0, *self.level_counts]).tolist())]

    @cached_property
    def is_present(self) -> Array:
        return self.multiply_transpose(None) > 0

    def multiply_vector(self, effects: Array) -> Array:
        product = effects[self.spans[0]].take(self.codes[0])
        for codes, span in zip(self.codes[1:], self.spans[1:]):
            product += effects[span].take(codes)
        return product

    def multiply_transpose(self, values: Array | None) -> Array:
        """``None`` means all ones."""
        pairs = zip(self.codes, self.level_counts)
        return np.concatenate(
            [np.bincount(codes, values, count) for codes, count in pairs], dtype=float
        )

    def select_factors(self, indices: Sequence[int]) -> "LevelMatrix":
        counts = tuple(self.level_counts[k] for k in indices)
        return LevelMatrix(tuple(self.codes[k] for k in indices), counts)

    def to_sparse(self) -> scipy.sparse.csr_array:
        ones = np.ones((len(self.codes[0]), 1))
        return create_level_matrix([(c, ones, n) for c, n in zip(self.codes, self.level_counts)])

    def compute_gram(
        self, weights: Array, previous: SchurCG | None = None, diagonal: Array | None = None
    ) -> SchurCG:
        """Return ``D.T @ diag(weights) @ D``, with any ``diagonal`` in place of its own."""
        diagonal = self.multiply_transpose(weights) if diagonal is None else diagonal
        first_diagonal, other_diagonal = np.split(diagonal, [self.level_counts[0]])

        def create_block(indices: Array, row_count: int) -> scipy.sparse.coo_array:
            values = np.tile(weights, indices.shape[1] // len(weights))
            return scipy.sparse.coo_array(
                (values, tuple(indices)), (row_count, len(other_diagonal))
            )

        border, upper = map(
            create_block, self._gram_indices, map(len, (first_diagonal, other_diagonal))
        )
        blocks = first_diagonal, border, other_diagonal, upper
        precondition = previous.precondition if previous else None
        return SchurCG(*blocks, self._is_poorly_connected, precondition)

    @cached_property
    def components(self) -> list[Components]:
        """For each factor but the first, those with the earlier factor that gives the most."""
        return [
            max((self._label_components(j, k) for j in range(k)), key=lambda c: c.component_count)
            for k in range(1, len(self.codes))
        ]

    @cached_property
    def rank(self) -> int:
        """The number of effects that the rows identify."""
        first_count, other_count = (
            int(m.sum()) for m in np.split(self.is_present, [self.level_counts[0]])
        )
        if len(self.codes) > 2 and sum(self.level_counts[1:]) <= _MAX_EXACT_RANK_SIZE:
            counts = self.multiply_transpose(None)
            gram = self.compute_gram(np.ones(len(self.codes[0])))
            complement = gram.compute_complement(np.arange(sum(self.level_counts[1:])))
            if complement is not None:
                scales = counts[self.level_counts[0] :].clip(1) ** -0.5
                scaled = complement.toarray() * np.outer(scales, scales)
                return first_count + int(scaled.max() > 1e-10 and lapack.dpstrf(scaled, 1e-10)[2])
        return first_count + other_count - sum(c.component_count for c in self.components)

    def regress_vectors(self, vectors: Iterable[Array], row_mask: Array | None = None) -> Array:
        """Return the least-squares effects for each, on all rows or on those of ``row_mask``."""
        weights = np.ones(len(self.codes[0])) if row_mask is None else row_mask.astype(float)
        gram = self.compute_gram(weights)
        sums = (self.multiply_transpose(weights * vector) for vector in vectors)
        return np.array(
            [gram.solve_system(rhs, lambda quadratic_form: 1e-22 * quadratic_form) for rhs in sums]
        )

    def project_to_null_space(self, effects: Array, row_mask: Array | None = None) -> Array:
        """Remove from each row of ``effects`` what the rows, or those of ``row_mask``, identify."""
        return effects - self.regress_vectors(map(self.multiply_vector, effects), row_mask)

    def sample_null_vectors(self, rng: np.random.Generator) -> Array:
        """Return two random effects vectors that are zero in every row."""
        vectors = rng.normal(size=(2, len(self.is_present)))
        if len(self.codes) > 2:
            return self.project_to_null_space(vectors)
        if not self.components:
            return 0 * vectors
        _, _, first_labels, second_labels, _ = self.components[0]
        return np.hstack([vectors[:, first_labels], -vectors[:, second_labels]])

    def normalize_effects(self, effects: Array) -> Array:
        """Shift them so that each component's first level, in each later factor, is zero."""
        effects = effects.copy()
        for first, second, first_labels, second_labels, _ in reversed(self.components):
            shifts, values = np.zeros(len(second_labels)), effects[self.spans[second]]
            labels, indices = np.unique(second_labels, return_index=True)
            shifts[labels] = values[indices]
            effects[self.spans[first]] += shifts[first_labels]
            values -= shifts[second_labels]
        return effects

    @cached_property
    def _gram_indices(self) -> list[Array]:
        """The rows and columns of the entries of ``SchurCG.border``, and of ``SchurCG.upper``."""
        shifts = [0, *(span.start - self.level_counts[0] for span in self.spans[1:])]
        first, *others = (codes.astype(np.int32) + n for codes, n in zip(self.codes, shifts))
        all_pairs = [(first, codes) for codes in others], list(combinations(others, 2))
        return [np.hstack([np.empty((2, 0), np.int32), *pairs]) for pairs in all_pairs]

    @cached_property
    def _is_poorly_connected(self) -> Array:
        """For each level of the later factors: whether the first's levels seldom change it."""
        moved_fractions = [
            (
                self._find_adjacent_levels(0, k).take(self.codes[0][::16]) != self.codes[k][::16]
            ).mean()
            for k in range(1, len(self.codes))
        ]
        return np.repeat(np.less(moved_fractions, _MAX_MOVED_FRACTION), self.level_counts[1:])

    def _find_adjacent_levels(self, first: int, second: int) -> Array:
        """Return, for each level of ``first``, the level of ``second`` in one of its rows."""
        adjacent_levels = np.zeros(self.level_counts[first], np.int32)
        adjacent_levels[self.codes[first]] = self.codes[second]
        return adjacent_levels

    def _label_components(self, first: int, second: int) -> Components:
        from scipy.sparse.csgraph import connected_components  # slow to import

        adjacent_levels, count = (
            self._find_adjacent_levels(first, second),
            self.level_counts[second],
        )
        labels, row_count = np.arange(count, dtype=np.int32), len(self.codes[0])
        for step in (row_count // (8 * count) + 1, 1):  # a sample links most levels sooner
            left = labels.take(adjacent_levels).take(self.codes[first][::step])
            right = labels.take(self.codes[second][::step])
            is_new = left != right
            edges = np.ones(is_new.sum()), (left[is_new], right[is_new])
            graph = scipy.sparse.csr_array(edges, (count, count))
            labels = connected_components(graph, directed=False)[1].take(labels)
        component_count = len(np.unique(labels[self.is_present[self.spans[second]]]))
        return Components(first, second, labels.take(adjacent_levels), labels, component_count)


def create_design_levels(design: Design) -> LevelMatrix:
    membership = design.get_rows_in_memory("Fixed effects").membership
    assert membership is not None
    return LevelMatrix(membership.codes, tuple(f.level_count for f in design.encoder.fixed_factors))
