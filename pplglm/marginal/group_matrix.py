"""The design matrix of the random effects, and the products that their Hessian needs."""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np
import pandas as pd
import scipy.sparse

from pplglm.core.limits import check_array_size
from pplglm.core.types import Array
from pplglm.design.blocks import MatrixBlock
from pplglm.design.groups import Grouping, GroupMembership, create_level_matrix
from pplglm.linalg.block_arrowhead import LevelPairs, SparsityPattern
from pplglm.priors.random_effects import PrincipalAxes


class GroupMatrix:
    """``Z``, which has a column for each level and term of each grouping."""

    def __init__(
        self, groupings: Sequence[Grouping], membership: GroupMembership, predictor_count: int
    ) -> None:
        """With several predictors, Z has a row for each row and predictor."""
        shapes, columns = [grouping.shape for grouping in groupings], membership.columns
        row_count = len(membership.codes[0])
        term_count = sum(count for _, count in shapes)
        check_array_size(
            "The random terms' products", 2 * row_count, term_count**2, "Use fewer random terms."
        )
        level_pairs, product_blocks, weight_indices = [], [], []
        for first, second in combinations_with_replacement(range(len(shapes)), 2):
            codes, level_count = membership.codes[first], shapes[second][0]
            left = right = np.arange(level_count)
            if first != second:
                row_keys = codes * level_count + membership.codes[second]
                codes, pair_keys = pd.factorize(row_keys, sort=True)
                left, right = np.divmod(pair_keys, level_count)
            products = columns[first][:, :, None] * columns[second][:, None, :]
            level_pairs.append(LevelPairs(first, second, left, right))
            product_blocks.append((codes, products.reshape(row_count, -1), len(left)))
            weight_index = (
                groupings[first].predictor * predictor_count + groupings[second].predictor
            )
            weight_indices += [weight_index] * products[0].size
        self.pattern = SparsityPattern(shapes, level_pairs)
        predictors = [grouping.predictor for grouping in groupings for _ in grouping.terms]
        self.Z = _split_rows(membership.to_sparse(groupings), predictors, predictor_count)
        self.weight_shape = (row_count, *[predictor_count] * 2 * (predictor_count > 1))
        row_products = create_level_matrix(product_blocks)
        self.row_products = _split_rows(row_products, weight_indices, predictor_count**2)
        """Each row's outer product, with a column for each entry of ``pattern``."""
        self.first_effect_indices = membership.codes[0] * shapes[0][1]
        self.Z_transposed = self.Z.T
        self._row_products_transposed = self.row_products.T

    def compute_gram(self, weights: Array) -> Array:
        """Return the entries of ``Z.T @ diag(weights) @ Z``."""
        return self._row_products_transposed @ weights.ravel()

    def scale_columns(self, axes: Sequence[PrincipalAxes]) -> "SphericalEffectsMatrix":
        return SphericalEffectsMatrix(self, axes)


class SphericalEffectsMatrix(MatrixBlock):
    """The design matrix of the spherical effects u, where a level's effects are ``factor @ u``."""

    def __init__(self, matrix: GroupMatrix, axes: Sequence[PrincipalAxes]) -> None:
        self.matrix, self.pattern, self.axes = matrix, matrix.pattern, axes
        self.factors = [grouping_axes.factor for grouping_axes in axes]
        self._kronecker_factors = [
            np.kron(self.factors[pairs.first], self.factors[pairs.second])
            for pairs in self.pattern.level_pairs
        ]

    def multiply_vector(self, coef: Array) -> Array:
        return self.matrix.Z @ self._transform_levels(coef, [factor.T for factor in self.factors])

    def multiply_transpose(self, values: Array) -> Array:
        return self._transform_levels(self.matrix.Z_transposed @ values, self.factors)

    def rotate_effects(self, spherical_effects: Array, source: "SphericalEffectsMatrix") -> Array:
        """Convert ``spherical_effects`` from the principal axes of ``source`` to this matrix's."""
        rotations = [old.directions.T @ new.directions for old, new in zip(source.axes, self.axes)]
        return self._transform_levels(spherical_effects, rotations)

    def compute_gram(self, weights: Array) -> Array:
        return self._transform_blocks(self.matrix.compute_gram(weights), self._kronecker_factors)

    def compute_row_variances(self, entries: Array) -> Array:
        """Return the variance of each row's effect, given the spherical effects' covariance.

        With several predictors it is a matrix, of which only the symmetric part is meaningful.
        """
        # ``entries`` stores each off-diagonal block once.
        transforms = [
            (1 + (pairs.first != pairs.second)) * factor.T
            for pairs, factor in zip(self.pattern.level_pairs, self._kronecker_factors)
        ]
        variances = self.matrix.row_products @ self._transform_blocks(entries, transforms)
        return variances.reshape(self.matrix.weight_shape)

    def _transform_levels(self, vector: Array, matrices: Sequence[Array]) -> Array:
        return _multiply_stacks(self.pattern.split_by_factor(vector), matrices)

    def _transform_blocks(self, entries: Array, matrices: Sequence[Array]) -> Array:
        return _multiply_stacks(self.pattern.split_blocks(entries), matrices)


def _multiply_stacks(stacks: Sequence[Array], matrices: Sequence[Array]) -> Array:
    """Multiply each stack's flattened items by its matrix, and concatenate the products."""
    products = [
        np.dot(stack.reshape(len(stack), -1), matrix) for stack, matrix in zip(stacks, matrices)
    ]
    return np.concatenate([product.ravel() for product in products])


def _split_rows(
    matrix: scipy.sparse.csr_array, targets: list[int], count: int
) -> scipy.sparse.csr_array:
    """Turn each row into ``count`` rows, and move its k-th stored entry to row ``targets[k]``."""
    if count == 1:
        return matrix
    row_indices = (count * np.arange(matrix.shape[0])[:, None] + targets).ravel()
    shape = count * matrix.shape[0], matrix.shape[1]
    return scipy.sparse.csr_array((matrix.data, (row_indices, matrix.indices)), shape)
