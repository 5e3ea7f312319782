"""The identity plus a block-sparse matrix, with a block for each pair of levels that share a row.

The first factor's part is block diagonal, and is eliminated. Its Schur complement is dense only
within each connected component of the levels, so nested factors give many small matrices. The
components are packed into bins of equal size, which are factorized as one stack.
"""

import math
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.linalg import lapack

from pplglm.core.errors import DataError
from pplglm.core.limits import MAX_FACTORIZATION_SIZE, check_array_size
from pplglm.core.types import Array, Operand
from pplglm.linalg.factorization import Factorization

_MIN_LAPACK_SIZE = 32
"""From this dimension on, LAPACK is called directly for each matrix of a stack."""

_MAX_SPARSE_DENSITY = 0.1
"""Above this fraction of stored entries, BLAS is faster than a sparse product."""

_CHUNK_SIZE = 2**18
"""The number of elements in one temporary dense product."""


class LevelPairs(NamedTuple):
    """The level pairs of two factors that share a row. Within one factor, they are the diagonal."""

    first: int
    """The index of the factor of the blocks' rows."""
    second: int
    """The index of the factor of the blocks' columns."""
    left: Array
    """Each pair's level of factor ``first``."""
    right: Array
    """Each pair's level of factor ``second``."""


class SparsityPattern:
    """The indices of the stored entries, which form one vector ordered by level pair.

    That vector has the first factor's diagonal blocks, then the ``border`` between the first factor
    and the others, then the ``trailing`` submatrix of the other factors.
    """

    def __init__(self, shapes: list[tuple[int, int]], level_pairs: list[LevelPairs]) -> None:
        """Take each factor's level and term counts, and ``level_pairs`` in the entries' order."""
        self.shapes, self.level_pairs = shapes, level_pairs
        self._factor_offsets = np.cumsum([0, *map(math.prod, shapes)])
        self.size = int(self._factor_offsets[-1])
        self.first_factor_size = int(self._factor_offsets[1])
        entry_indices = [self._compute_entry_indices(pairs) for pairs in level_pairs]
        self._entry_offsets = np.cumsum([0, *(rows.size for rows, _ in entry_indices)])
        rows = np.concatenate([indices.ravel() for indices, _ in entry_indices])
        columns = np.concatenate([indices.ravel() for _, indices in entry_indices])
        self.bin_count, self.bin_size, self.bin_indices = self._pack_components()

        self.border = slice(self._entry_offsets[1], self._entry_offsets[len(shapes)])
        self.border_order = np.argsort(rows[self.border], kind="stable")
        self._border_rows = rows[self.border][self.border_order]
        self._border_columns = self._get_bin_indices(columns[self.border][self.border_order])

        self.trailing = slice(self.border.stop, None)
        left = self._get_bin_indices(rows[self.trailing])
        right = self._get_bin_indices(columns[self.trailing])
        # The flat indices of the trailing entries, and of their transposes, in the stack of bins.
        self.schur_indices = left * self.bin_size + right % self.bin_size
        self.schur_transpose_indices = right * self.bin_size + left % self.bin_size

    def split_blocks(self, entries: Array) -> list[Array]:
        """Return views of ``entries``: for each pair of factors, the stack of its blocks."""
        return [
            entries[start:stop].reshape(-1, self.shapes[p.first][1], self.shapes[p.second][1])
            for p, (start, stop) in zip(self.level_pairs, pairwise(self._entry_offsets))
        ]

    def split_by_factor(self, vectors: Array) -> list[Array]:
        """Split the last axis of ``vectors`` by factor, and reshape it to (levels, terms)."""
        return [
            vectors[..., start:stop].reshape(*vectors.shape[:-1], *shape)
            for shape, (start, stop) in zip(self.shapes, pairwise(self._factor_offsets))
        ]

    def create_border_matrix(self, entries: Array) -> scipy.sparse.csr_array:
        """Return the border with these ``entries``, and a column for each index in the bins."""
        csr_arrays = entries[self.border_order], self._border_columns, self._border_indptr
        shape = self.first_factor_size, self.bin_count * self.bin_size
        return scipy.sparse.csr_array(csr_arrays, shape)

    @cached_property
    def first_factor_bins(self) -> Array:
        """The bin to which each effect of the first factor is connected."""
        return self._border_columns[self._border_indptr[:-1]] // self.bin_size

    @cached_property
    def _border_indptr(self) -> Array:
        return self._border_rows.searchsorted(np.arange(self.first_factor_size + 1))

    def _get_bin_indices(self, effect_indices: Array) -> Array:
        return self.bin_indices[effect_indices - self.first_factor_size]

    def _compute_entry_indices(self, pairs: LevelPairs) -> list[Array]:
        """Return the row and column indices of the entries in the blocks of ``pairs``."""
        rows = self._compute_effect_indices(pairs.first, pairs.left)
        columns = self._compute_effect_indices(pairs.second, pairs.right)
        return [*np.broadcast_arrays(rows[:, :, None], columns[:, None, :])]

    def _compute_effect_indices(self, factor_index: int, levels: Array) -> Array:
        offset, term_count = self._factor_offsets[factor_index], self.shapes[factor_index][1]
        return offset + term_count * levels[:, None] + np.arange(term_count)

    def _label_components(self) -> Array:
        """Return the connected component of each effect outside the first factor."""
        from scipy.sparse.csgraph import connected_components  # slow to import

        level_counts, term_counts = np.transpose(self.shapes)
        offsets = np.append(0, level_counts.cumsum())
        edges = np.hstack(
            [[offsets[p.first] + p.left, offsets[p.second] + p.right] for p in self.level_pairs]
        )
        graph = scipy.sparse.coo_array((np.ones(edges.shape[1]), edges), (offsets[-1],) * 2)
        level_components = connected_components(graph, directed=False)[1]
        return level_components.repeat(term_counts.repeat(level_counts))[self.first_factor_size :]

    def _pack_components(self) -> tuple[int, int, Array]:
        """Pack the components into bins the size of the largest, by the next-fit algorithm.

        Return the bin count, the bin size, and each effect's index in the concatenated bins.
        """
        if len(self.shapes) == 1:
            return 0, 1, np.empty(0, int)
        components = self._label_components()
        sizes = np.bincount(components)
        if (bin_size := int(sizes.max())) > MAX_FACTORIZATION_SIZE:
            raise DataError(
                f"The model has {bin_size:,} crossed random effects outside the largest grouping "
                f"factor; the limit is {MAX_FACTORIZATION_SIZE:,}. Merge the rare levels of the "
                "smaller grouping factors, or remove one of those factors."
            )
        starts, end = np.empty_like(sizes), 0
        for k, size in enumerate(sizes.tolist()):
            starts[k] = end if end % bin_size + size <= bin_size else end + -end % bin_size
            end = int(starts[k]) + size
        bin_count = -(-end // bin_size)
        remedy = "Remove a grouping factor."
        check_array_size("The random effects' Hessian", bin_count * bin_size, bin_size, remedy)
        order = np.argsort(components, kind="stable")
        padding = starts - (sizes.cumsum() - sizes)
        bin_indices = np.empty_like(components)
        bin_indices[order] = np.arange(len(components)) + padding[components[order]]
        return bin_count, bin_size, bin_indices


class BlockArrowheadFactorization(Factorization):
    """Factorizes the identity plus ``entries``. Raises ``LinAlgError`` unless positive definite."""

    def __init__(self, pattern: SparsityPattern, entries: Array) -> None:
        self.pattern, self.entries, self.is_refined = pattern, entries, False
        diagonal_blocks, *borders = pattern.split_blocks(entries)[: len(pattern.shapes)]
        identity = np.eye(diagonal_blocks.shape[1])
        self.diagonal_factor, self._logdet = _compute_inverse_factors(diagonal_blocks + identity)
        self.diagonal_inverse = _multiply_by_transposes(self.diagonal_factor)
        if not borders:
            return
        # The multipliers of the block elimination are inv(diagonal) @ border.
        self._multiplier_blocks = [
            _multiply_stacks(self.diagonal_inverse[pairs.left], border)
            for pairs, border in zip(pattern.level_pairs[1:], borders)
        ]
        multiplier_entries = np.concatenate([blocks.ravel() for blocks in self._multiplier_blocks])
        self._multipliers = pattern.create_border_matrix(multiplier_entries)
        self._multipliers_transpose = self._multipliers.T
        self.schur_factor, logdet = _compute_inverse_factors(self._compute_schur_complement())
        self._logdet += logdet

    def _compute_schur_complement(self) -> Array:
        """Return the Schur complement of the first factor's blocks, as a matrix for each bin."""
        pattern, entries = self.pattern, self.entries
        negated_border = pattern.create_border_matrix(-entries[pattern.border])
        schur = _multiply_within_bins(negated_border, self._multipliers, pattern)
        flat_schur = schur.reshape(-1)
        values = flat_schur[pattern.schur_indices] + entries[pattern.trailing]
        flat_schur[pattern.schur_indices] = flat_schur[pattern.schur_transpose_indices] = values
        np.einsum("bii->bi", schur)[...] += 1
        return schur

    def refine_schur_factor(self, gram: Array) -> None:
        """Refine ``schur_factor`` F from ``gram``, an accurate ``F.T @ (schur - identity) @ F``."""
        factor = self.schur_factor
        correction, logdet = _compute_inverse_factors(gram + factor.mT @ factor)
        self.schur_factor, self.is_refined = factor @ correction, True
        self._logdet += logdet

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of L, which also has a column for each padding index in the bins."""
        pattern = self.pattern
        return pattern.size, pattern.first_factor_size + pattern.bin_count * pattern.bin_size

    def compute_logdet(self) -> float:
        return self._logdet

    def multiply_factor(self, z: Array) -> Array:
        pattern = self.pattern
        leading = _multiply_block_diagonal(self.diagonal_factor, z[: pattern.first_factor_size])
        if not pattern.bin_count:
            return leading
        trailing = _multiply_block_diagonal(self.schur_factor, z[pattern.first_factor_size :])
        leading = leading - self._multipliers @ trailing
        return np.concatenate([leading, trailing[pattern.bin_indices]])

    def multiply_factor_transpose(self, values: Array) -> Array:
        leading_size = self.pattern.first_factor_size
        leading, trailing = values.T[:leading_size], values.T[leading_size:]
        z = _multiply_block_diagonal(self.diagonal_factor.mT, leading)
        if not self.pattern.bin_count:
            return z.T
        reduced = -(self._multipliers_transpose @ leading)
        reduced[self.pattern.bin_indices] += trailing
        return np.concatenate([z, _multiply_block_diagonal(self.schur_factor.mT, reduced)]).T

    @cached_property
    def schur_inverse(self) -> Array:
        return _multiply_by_transposes(self.schur_factor)

    @cached_property
    def inverse_entries(self) -> Array:
        """The entries of the inverse at the indices of the sparsity pattern."""
        pattern, entries = self.pattern, np.empty_like(self.entries)
        diagonal_blocks, *borders = pattern.split_blocks(entries)[: len(pattern.shapes)]
        diagonal_blocks[...] = self.diagonal_inverse
        if not borders:
            return entries
        entries[pattern.trailing] = self.schur_inverse.reshape(-1)[pattern.schur_indices]
        border_entries = -self._compute_masked_product(self._multipliers)
        entries[pattern.border][pattern.border_order] = border_entries
        border_pairs = pattern.level_pairs[1:]
        for pairs, border, multipliers in zip(border_pairs, borders, self._multiplier_blocks):
            updates = _multiply_stacks(border, multipliers.mT).reshape(len(multipliers), -1).T
            level_sums = np.transpose([np.bincount(pairs.left, update) for update in updates])
            diagonal_blocks -= level_sums.reshape(diagonal_blocks.shape)
        return entries

    def compute_combination_variances(self, rows: scipy.sparse.csr_array) -> Array:
        """Return the diagonal of ``rows @ inv(H) @ rows.T``, for ``rows`` of any sparsity."""
        pattern, level_count = self.pattern, len(self.diagonal_factor)
        leading = rows[:, : pattern.first_factor_size]
        bsr_arrays = self.diagonal_factor, np.arange(level_count), np.arange(level_count + 1)
        variances = ((leading @ scipy.sparse.bsr_array(bsr_arrays).tocsr()) ** 2).sum(axis=1)
        if not pattern.bin_count:
            return variances
        identity = scipy.sparse.eye_array(self._multipliers.shape[1], format="csr")
        trailing = rows[:, pattern.first_factor_size :] @ identity[pattern.bin_indices]
        reduced = (trailing - leading @ self._multipliers).tocoo()
        # Split a row that has entries in several bins into one row for each bin.
        keys = reduced.row.astype(np.int64) * pattern.bin_count + reduced.col // pattern.bin_size
        unique_keys, split_row_indices = np.unique(keys, return_inverse=True)
        shape = len(unique_keys), reduced.shape[1]
        split_rows = scipy.sparse.csr_array((reduced.data, (split_row_indices, reduced.col)), shape)
        row_indices = (unique_keys // pattern.bin_count).repeat(np.diff(split_rows.indptr))
        products = split_rows.data * self._compute_masked_product(split_rows)
        return variances + np.bincount(row_indices, products, len(variances))

    def _compute_masked_product(self, rows: scipy.sparse.csr_array) -> Array:
        """Return ``rows @ schur_inverse`` at the entries of ``rows``. Each row is in one bin."""
        bin_size, row_count = self.pattern.bin_size, rows.shape[0]
        inverse = self.schur_inverse.reshape(-1, bin_size)
        chunk_row_count = _CHUNK_SIZE // bin_size + 1
        products = [np.empty(0)]
        for start in range(0, row_count, chunk_row_count):
            chunk = rows[start : start + chunk_row_count] if chunk_row_count < row_count else rows
            row_indices = np.arange(chunk.shape[0]).repeat(np.diff(chunk.indptr))
            product = _choose_format(chunk) @ inverse
            products.append(product[row_indices, chunk.indices % bin_size])
        return np.concatenate(products)


def _multiply_within_bins(
    left: scipy.sparse.csr_array, right: scipy.sparse.csr_array, pattern: SparsityPattern
) -> Array:
    """Return ``left.T @ right``, which is block diagonal, as a matrix for each bin."""
    bin_size = pattern.bin_size
    csr_arrays = right.data, right.indices % bin_size, right.indptr
    compact_right = scipy.sparse.csr_array(csr_arrays, (right.shape[0], bin_size))
    product = _choose_format(left).T @ _choose_format(compact_right)
    product = product.toarray(order="C") if scipy.sparse.issparse(product) else product
    return np.ascontiguousarray(product).reshape(pattern.bin_count, bin_size, bin_size)


def _choose_format(matrix: scipy.sparse.csr_array) -> Operand:
    """Return ``matrix`` as a dense array if that is faster to multiply by."""
    is_dense = matrix.nnz > _MAX_SPARSE_DENSITY * matrix.shape[0] * matrix.shape[1]
    return matrix.toarray() if is_dense else matrix


def _compute_inverse_factors(stack: Array) -> tuple[Array, float]:
    """Return upper triangular factors of the inverses, and the sum of the log determinants.

    ``stack`` may be overwritten.
    """
    factors: Array
    if stack.shape[1] == 1 and stack.min() > 0:
        factors = stack**-0.5
    elif stack.shape[1] < _MIN_LAPACK_SIZE:
        factors = np.linalg.inv(np.linalg.cholesky(stack)).mT
    else:
        factors = stack
        for matrix in stack:  # the transpose is in Fortran order, so LAPACK makes no copy
            if lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)[1]:
                raise np.linalg.LinAlgError
            lapack.dtrtri(matrix.T, lower=True, overwrite_c=True)
    return factors, -2 * float(np.log(np.einsum("bii->bi", factors)).sum())


def _multiply_by_transposes(factors: Array) -> Array:
    """Return ``factors @ factors.mT``, for a stack of upper triangular matrices."""
    if factors.shape[1] < _MIN_LAPACK_SIZE:
        return _multiply_stacks(factors, factors.mT)
    upper = np.array([lapack.dlauum(factor.T, lower=True)[0].T for factor in factors])
    np.einsum("bii->bi", upper)[...] /= 2
    return upper + upper.mT


def _multiply_stacks(left: Array, right: Array) -> Array:
    """Return ``left @ right``, by broadcasting if the inner dimension is 1."""
    return left * right if left.shape[-1] == 1 else left @ right


def _multiply_block_diagonal(blocks: Array, columns: Array) -> Array:
    """Return ``block_diag(*blocks) @ columns``."""
    return _multiply_stacks(blocks, columns.reshape(*blocks.shape[:2], -1)).reshape(columns.shape)
