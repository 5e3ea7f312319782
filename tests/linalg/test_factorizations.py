"""Every ``Factorization`` against NumPy's dense algebra."""

import numpy as np
import pytest

from pplglm.linalg.arrowhead import ArrowheadMatrix
from pplglm.linalg.block_arrowhead import (
    BlockArrowheadFactorization,
    LevelPairs,
    SparsityPattern,
)
from pplglm.linalg.factorization import DenseFactorization, DiagonalFactorization
from pplglm.solvers.preconditioner import Preconditioner
from pplglm.solvers.quasi_newton import LBFGSHistory


def invert_cholesky(matrix):
    return np.linalg.inv(np.linalg.cholesky(matrix)).T


def create_definite_matrix(rng, size):
    rows = rng.normal(size=(2 * size, size))
    return rows.T @ rows


def create_dense(rng):
    hessian = create_definite_matrix(rng, 5)
    return DenseFactorization(invert_cholesky(hessian)), hessian


def create_diagonal(rng):
    diagonal = rng.uniform(0.1, 10, 5)
    return DiagonalFactorization(diagonal), np.diag(diagonal)


def create_arrowhead(rng):
    block, dense = np.array([1, 2, 4]), np.array([0, 3])
    rows = rng.normal(size=(30, 5))
    rows[:, block] = np.eye(3)[np.arange(30) % 3]
    hessian = rows.T @ rows
    blocks = hessian.diagonal()[block], hessian[np.ix_(block, dense)], hessian[np.ix_(dense, dense)]
    matrix = ArrowheadMatrix(block, *blocks)
    return matrix.create_factorization(invert_cholesky(matrix.compute_schur_complement())), hessian


def create_block_arrowhead(rng):
    """Two crossed factors, of 3 and 2 levels, with a weight for each pair of levels."""
    weights, first, second = rng.uniform(1, 5, (3, 2)), np.arange(3), np.arange(2)
    pairs = [
        LevelPairs(0, 0, first, first),
        LevelPairs(0, 1, first.repeat(2), np.tile(second, 3)),
        LevelPairs(1, 1, second, second),
    ]
    entries = np.concatenate([weights.sum(axis=1), weights.ravel(), weights.sum(axis=0)])
    gram = np.block([[np.diag(weights.sum(1)), weights], [weights.T, np.diag(weights.sum(0))]])
    pattern = SparsityPattern([(3, 1), (2, 1)], pairs)
    return BlockArrowheadFactorization(pattern, entries), np.eye(5) + gram


def create_preconditioner(rng):
    hessian, scale = create_definite_matrix(rng, 5), 0.5
    first = invert_cholesky(hessian[:3, :3])
    coupling = first.T @ hessian[:3, 3:]
    second = invert_cholesky(hessian[3:, 3:] - coupling.T @ coupling)
    return Preconditioner(DenseFactorization(first / scale), scale, second, coupling), hessian


def create_lbfgs(rng):
    """Conjugate steps make BFGS exact on a quadratic."""
    hessian = create_definite_matrix(rng, 5)
    history = LBFGSHistory.create_empty(rng.uniform(0.5, 2, 5))
    for step in invert_cholesky(hessian).T:
        history = history.add_step(step, hessian @ step, hessian @ step)
    return history, hessian


@pytest.mark.parametrize(
    "create_case",
    [
        create_dense,
        create_diagonal,
        create_arrowhead,
        create_block_arrowhead,
        create_preconditioner,
        create_lbfgs,
    ],
)
def test_factorization_matches_dense_algebra(create_case):
    rng = np.random.default_rng(0)
    factorization, hessian = create_case(rng)
    inverse, vector, factor = np.linalg.inv(hessian), rng.normal(size=5), factorization.to_dense()
    tolerances = {"rtol": 1e-9, "atol": 1e-12}
    np.testing.assert_allclose(factor @ factor.T, inverse, **tolerances)
    np.testing.assert_allclose(factorization.solve_system(vector), inverse @ vector, **tolerances)
    whitened = factorization.multiply_factor_transpose(vector)
    np.testing.assert_allclose(whitened, vector @ factor, **tolerances)
    np.testing.assert_allclose(factorization.compute_variances(), inverse.diagonal(), **tolerances)
    np.testing.assert_allclose(factorization.scale_factor(3).to_dense(), 3 * factor, **tolerances)
    assert factorization.compute_logdet() == pytest.approx(np.linalg.slogdet(hessian)[1])
    assert factorization.rank == 5
