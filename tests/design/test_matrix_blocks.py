"""Every kind of row block against the same products of a dense matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from pplglm.design.categorical_matrix import stack_categorical
from pplglm.design.centring import Centring
from pplglm.design.matrices import DummyColumns, NumericColumns
from pplglm.design.rows import Rows
from pplglm.design.sources import create_block
from pplglm.linalg.factorization import DenseFactorization, DiagonalFactorization

CODES = np.arange(40) % 8
NUMERIC = np.random.default_rng(0).normal(3, 1, (40, 2))
X = np.hstack([NUMERIC, np.eye(8)[CODES][:, 1:]])
CENTRE = np.array([3.0, 2.5, *[0.0] * 7])

MATRICES = {
    "DenseBlock": lambda: X,
    "SparseBlock": lambda: scipy.sparse.csr_array(X),
    "DeviceBlock": lambda: jnp.asarray(X),
    "CategoricalBlock": lambda: stack_categorical(
        [NumericColumns(NUMERIC), DummyColumns(CODES, 7, 0)], 40
    ),
}


@pytest.mark.parametrize("kind", MATRICES)
def test_block_products_match_dense_products(kind):
    rng, A = np.random.default_rng(1), np.hstack([np.ones((40, 1)), X - CENTRE])
    coef, weights, factor = rng.normal(size=10), rng.uniform(1, 2, 40), rng.normal(size=(10, 10))
    with jax.enable_x64(True):
        block = create_block(Rows(MATRICES[kind](), np.zeros(40)), Centring(True, CENTRE))
        pairs = [
            (block.to_dense(), A),
            (block.multiply_vector(coef), A @ coef),
            (block.multiply_transpose(weights), A.T @ weights),
            (block.compute_gram(weights), (A.T * weights) @ A),
            (block.compute_gram_diagonal(weights), weights @ A**2),
            (block.compute_row_variances(DenseFactorization(factor)), ((A @ factor) ** 2).sum(1)),
            (block.compute_row_variances(DiagonalFactorization(coef**2)), A**2 @ coef**-2),
        ]
    assert type(block).__name__ == kind
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-10)
