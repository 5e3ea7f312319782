"""Find perfect prediction that takes three factors, or factors and slopes, together.

A direction separates if it moves some rows towards their bounds, and no row away. It leaves the
rows that have a sizeable score unchanged, so a small linear program over the others finds it.
"""

import numpy as np
import scipy.sparse

from pplglm.core.errors import SeparationError, format_values
from pplglm.core.types import Array
from pplglm.linalg.cholesky import sum_row_squares
from pplglm.solvers.fixed_effects import EXACT_TOLERANCE, Absorption

_BATCH_SIZE, _MAX_BATCH_COUNT = 4, 10
"""Of random directions. If there are more, the direction in which the fit diverges serves."""

_NULL_TOLERANCE = 1e-6


def find_jointly_separated_rows(
    absorption: Absorption, effects: Array, is_flat: Array, signs: Array
) -> Array:
    """Return the rows that the factors alone separate. Raise if slopes without a prior take part.

    ``signs`` is nonzero in the rows that may be separated: see ``compute_boundary_signs``.
    """
    is_candidate = signs != 0
    slope_directions, slope_shifts = _find_slope_directions(absorption, is_flat, is_candidate)
    is_separated, signs = np.zeros(len(signs), bool), signs[is_candidate]
    if len(absorption.matrix.codes) <= 2 and not len(slope_shifts):  # those rows are already gone
        return is_separated
    effect_shifts = _sample_effect_shifts(absorption, effects, is_candidate)
    is_separated[is_candidate] = _solve_program(effect_shifts * signs)[1]
    if is_separated.any() or not len(slope_shifts):
        return is_separated
    solution, is_moved = _solve_program(np.vstack([slope_shifts, effect_shifts]) * signs)
    if is_moved.any():
        design, sizes = absorption.design, abs(slope_directions @ solution[: len(slope_shifts)])
        terms = np.array(design.terms, object)[is_flat][sizes > 1e-4 * sizes.max()]
        raise SeparationError(
            f"With the fixed effects, {format_values(terms)} can predict {design.response.name!r} "
            "perfectly in some rows, so no finite estimate exists. Add "
            "prior=pg.WeaklyInformative(), or remove the term(s)."
        ) from None
    return is_separated


def _find_slope_directions(
    absorption: Absorption, is_flat: Array, is_candidate: Array
) -> tuple[Array, Array]:
    """Return those that the factors absorb in the other rows, and their candidates' shifts."""
    weights = 1.0 - is_candidate
    hessian = absorption.matrix.compute_gram(weights)
    columns = absorption.project_columns(hessian, weights, EXACT_TOLERANCE).columns[is_flat]
    columns /= np.sqrt(sum_row_squares(absorption.columns[is_flat]))[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(columns * weights @ columns.T)
    directions = eigenvectors[:, eigenvalues < _NULL_TOLERANCE**2]
    shifts = directions.T @ columns[:, is_candidate]
    scales = abs(shifts).max(axis=1)
    return directions / scales, shifts / scales[:, None]


def _sample_effect_shifts(absorption: Absorption, effects: Array, is_candidate: Array) -> Array:
    """Return shifts of the candidates that change no other row, until they span all such shifts."""
    matrix, rng = absorption.matrix, np.random.default_rng(0)
    vectors, shifts = [effects / (abs(effects).max() or 1)], np.empty((0, is_candidate.sum()))
    for _ in range(_MAX_BATCH_COUNT):
        batch = np.vstack([*vectors, rng.normal(size=(_BATCH_SIZE, len(effects)))])
        batch = matrix.project_to_null_space(batch, ~is_candidate)
        vectors = []
        shifts = np.vstack([shifts, [matrix.multiply_vector(v)[is_candidate] for v in batch]])
        _, singular_values, basis = np.linalg.svd(shifts, full_matrices=False)
        if len(basis := basis[singular_values > 100 * _NULL_TOLERANCE]) < len(shifts):
            break
    return basis


def _solve_program(shifts: Array) -> tuple[Array, Array]:
    """Combine ``shifts`` so that no column is negative. Return that, and which are positive."""
    from scipy.optimize import linprog  # slow to import

    norms, size = np.linalg.norm(shifts, axis=0), len(shifts)
    if not (is_moved := norms > _NULL_TOLERANCE).any():
        return np.zeros(size), is_moved
    rows = (shifts[:, is_moved] / norms[is_moved]).T.round(9)
    rows, inverse = np.unique(rows, axis=0, return_inverse=True)
    constraints = scipy.sparse.hstack([-rows, scipy.sparse.eye_array(len(rows))])
    costs = np.repeat([0, -1], [size, len(rows)])
    bounds = np.repeat([[-1e3, 1e3], [0, 1]], [size, len(rows)], axis=0)
    solution = linprog(costs, constraints, np.full(len(rows), 1e-5), bounds=bounds).x
    is_moved[is_moved] = solution[size:][inverse] > 0.5
    return solution[:size], is_moved
