"""The Hessian of several factors' effects, solved without a factorization of its own size.

The largest factor's block is diagonal, and is eliminated. Conjugate gradients solve the Schur
complement. They need few steps if rows link the levels well; otherwise that complement is sparse,
and its factorization preconditions them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from threading import Lock
from typing import NamedTuple

import numpy as np
import scipy.sparse

from pplglm.core.errors import ConvergenceError
from pplglm.core.types import Array
from pplglm.linalg.factorization import DenseFactorization

type ToleranceFunction = Callable[[float], float]
"""From ``rhs @ solution`` so far, to the squared error that is allowed in the Hessian's norm."""

type _Operator = Callable[[Array], Array]

_MAX_REUSE_STEPS, _MAX_JACOBI_STEPS, _MAX_STEPS = 12, 30, 20_000

_SHIFT = 1e-6
"""Of the diagonal. It makes a preconditioner definite, as the effects are not all identified.

A smaller one would amplify the rounding errors in those directions past the tolerances.
"""

_ROUNDING_TOLERANCE = 1e-18

_MAX_PRODUCT_SIZE = 2e8
_MAX_FACTORIZATION_COST = 2e10
"""In multiplications, as bounded by the envelope of the reordered matrix."""


class IndefiniteError(ConvergenceError):
    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "The fixed effects have no unique mode here: some levels' rows are fitted almost "
            "perfectly, or are outliers. Remove the levels that have few rows."
        )


class _State(NamedTuple):
    solution: Array
    residual: Array
    quadratic_form: float
    """``rhs @ solution``, including the eliminated factor's part."""
    is_converged: bool


@dataclass
class SchurCG:
    """The matrix ``[[diag(diagonal), border], [border.T, remainder]]``, which may be singular.

    ``remainder`` is ``diag(other_diagonal) + upper + upper.T``. Sparse blocks have an entry for
    each row of the data, since summing their duplicates takes longer than a solve.
    """

    diagonal: Array
    border: scipy.sparse.coo_array
    other_diagonal: Array
    upper: scipy.sparse.coo_array
    is_poorly_connected: Array
    """For each column of ``border``, whether Jacobi's preconditioner is known to be slow."""
    precondition: _Operator | None = None
    """Of an earlier matrix of this pattern. A slow solve replaces it."""

    def __post_init__(self) -> None:
        self._transposed, self._lower, self._lock = self.border.T, self.upper.T, Lock()
        self._inverse = 1 / np.where(self.diagonal != 0, self.diagonal, np.inf)
        self._scales = np.where(self.other_diagonal > 0, self.other_diagonal, 1.0)

    def __reduce__(self) -> tuple[type["SchurCG"], tuple[object, ...]]:
        blocks = self.diagonal, self.border, self.other_diagonal, self.upper
        return SchurCG, (*blocks, self.is_poorly_connected)

    def solve_system(self, rhs: Array, compute_tolerance: ToleranceFunction) -> Array:
        """Raise ``IndefiniteError`` if the matrix is indefinite."""
        first_rhs, other_rhs = np.split(rhs, [len(self.diagonal)])
        first, others = self._inverse * first_rhs, np.zeros(len(other_rhs))
        residual, quadratic_form = other_rhs - self._transposed @ first, float(first @ first_rhs)
        state = _State(others, residual, quadratic_form, is_converged=not len(others))
        run_cg = partial(_run_cg, self._multiply_complement, compute_tolerance)
        if not state.is_converged and (self.precondition or not self.is_poorly_connected.any()):
            max_steps = _MAX_REUSE_STEPS if self.precondition else _MAX_JACOBI_STEPS
            state = run_cg(self.precondition or (1 / self._scales).__mul__, state, max_steps)
        if not state.is_converged:
            with self._lock:
                self.precondition = self._own_preconditioner
            state = run_cg(self.precondition, state, _MAX_STEPS)
        if not state.is_converged:
            raise ConvergenceError(
                f"The fixed effects did not converge in {_MAX_STEPS:,} steps, as few rows link "
                "their levels. Fit a better connected subset of the rows, or absorb fewer factors."
            )
        first -= self._inverse * (self.border @ state.solution)
        return np.concatenate([first, state.solution])

    def compute_complement(self, indices: Array) -> scipy.sparse.csr_array | None:
        """Return its block at ``indices``, or ``None`` if that would be too large."""
        border = _select_columns(self.border, indices).tocsr()
        if (np.diff(border.indptr) ** 2.0).sum() > _MAX_PRODUCT_SIZE:
            return None
        scaled = scipy.sparse.diags_array(self._inverse) @ border
        upper = _select_columns(_select_columns(self.upper, indices).T, indices).tocsr()
        remainder = upper + upper.T + scipy.sparse.diags_array(self.other_diagonal[indices])
        return remainder - border.T.tocsr() @ scaled

    def _multiply_complement(self, vector: Array) -> Array:
        product = self.other_diagonal * vector + self.upper @ vector + self._lower @ vector
        return product - self._transposed @ (self._inverse * (self.border @ vector))

    @cached_property
    def _own_preconditioner(self) -> _Operator:
        """Invert the poorly connected block, or approximate that. Other levels use a diagonal."""
        from scipy.sparse.linalg import splu  # slow to import

        indices = np.flatnonzero(self.is_poorly_connected | ~self.is_poorly_connected.any())
        inverses = 1 / self._scales
        if (block := self.compute_complement(indices)) is None:
            return inverses.__mul__
        block = block + scipy.sparse.diags_array(_SHIFT * self._scales[indices])
        inverses[indices] = 1 / abs(block.diagonal())
        # Levels that link to many others, as years do, converge quickly and would add much fill.
        is_sparse = np.diff(block.indptr) <= 10 * math.sqrt(len(indices))
        block, indices = block[is_sparse][:, is_sparse], indices[is_sparse]
        if not block.nnz:
            return inverses.__mul__
        if _estimate_factorization_cost(block) < _MAX_FACTORIZATION_COST:
            solve = splu(block.tocsc(), "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True}).solve
        else:  # spend about as long on the block as on a product with all the rows
            degree = min(8 * self.border.nnz // block.nnz, 200)
            # abs() sorts the block in place, so it must precede the threads' solves.
            solve = partial(_apply_chebyshev, block, 1 / abs(block).sum(axis=1), degree)

        def precondition(residual: Array) -> Array:
            result = inverses * residual
            result[indices] = solve(residual[indices])
            return result

        return precondition


@dataclass(frozen=True)
class KrylovFactorization(DenseFactorization):
    """One column, which gives Newton's step for the gradient that it was solved for."""

    @classmethod
    def from_solution(cls, gradient: Array, solution: Array) -> "KrylovFactorization":
        quadratic_form = float(gradient @ solution)
        return cls(
            solution[:, None] / math.sqrt(quadratic_form if quadratic_form > 0 else math.inf)
        )


def _run_cg(
    multiply: _Operator,
    compute_tolerance: ToleranceFunction,
    precondition: _Operator,
    state: _State,
    max_steps: int,
) -> _State:
    solution, residual, quadratic_form, _ = state
    direction = preconditioned = precondition(residual)
    squared_norm = float(residual @ preconditioned)
    if abs(squared_norm) <= 1e-4 * compute_tolerance(quadratic_form):
        return _State(solution, residual, quadratic_form, True)
    for step_count in range(1, max_steps + 1):
        product = multiply(direction)
        if not min(curvature := float(direction @ product), squared_norm) > 0:
            if abs(squared_norm) <= max(
                compute_tolerance(quadratic_form), _ROUNDING_TOLERANCE * quadratic_form
            ):
                return _State(solution, residual, quadratic_form, True)
            raise IndefiniteError
        step_size, previous_norm = squared_norm / curvature, squared_norm
        solution, residual = solution + step_size * direction, residual - step_size * product
        quadratic_form += step_size * squared_norm
        preconditioned = precondition(residual)
        squared_norm = float(residual @ preconditioned)
        # Predict the next decrease. The slower it converges, the more such steps remain.
        if max(step_size, 1) * abs(squared_norm) * step_count <= compute_tolerance(quadratic_form):
            return _State(solution, residual, quadratic_form, True)
        direction = preconditioned + squared_norm / previous_norm * direction
    return _State(solution, residual, quadratic_form, False)


def _apply_chebyshev(
    matrix: scipy.sparse.csr_array, inverses: Array, degree: int, residual: Array
) -> Array:
    """Multiply by a polynomial that approximates the inverse. Unlike CG's, it is linear.

    Scaling the rows by ``inverses`` must leave no eigenvalue above 1.
    """
    lowest = 4 / (degree + 3) ** 2
    centre, radius = (1 + lowest) / 2, (1 - lowest) / 2
    solution = step = inverses * residual / centre
    ratio = radius / centre
    for _ in range(degree):
        residual, previous_ratio = residual - matrix @ step, ratio
        ratio = 1 / (2 * centre / radius - ratio)
        step = ratio * (previous_ratio * step + 2 / radius * inverses * residual)
        solution = solution + step
    return solution


def _select_columns(matrix: scipy.sparse.coo_array, indices: Array) -> scipy.sparse.coo_array:
    new_indices = np.full(matrix.shape[1], -1, np.int32)
    new_indices[indices] = np.arange(len(indices))
    is_kept = (columns := new_indices.take(matrix.col)) >= 0
    entries = matrix.data[is_kept], (matrix.row[is_kept], columns[is_kept])
    return scipy.sparse.coo_array(entries, (matrix.shape[0], len(indices)))


def _estimate_factorization_cost(matrix: scipy.sparse.csr_array) -> float:
    from scipy.sparse.csgraph import reverse_cuthill_mckee  # slow to import

    ranks = np.argsort(reverse_cuthill_mckee(matrix, symmetric_mode=True))
    widths = ranks - np.minimum.reduceat(ranks[matrix.indices], matrix.indptr[:-1])
    return float((widths**2.0).sum())
