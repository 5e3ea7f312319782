"""Test whether each linear predictor of one design is a special case of another design's."""

from dataclasses import replace

import numpy as np

from pplglm.core.limits import check_array_size
from pplglm.core.types import Array
from pplglm.design.centring import Centring
from pplglm.design.design import Design
from pplglm.design.level_matrix import create_design_levels
from pplglm.design.sources import create_block

_TOLERANCE = 1e-6


def are_predictors_nested(reduced: Design, full: Design) -> bool:
    """Regress a random value of each predictor on the columns of ``full``, whose rows are the same.

    A parameter with no formula in ``reduced`` is a constant.
    """
    reduced_matrices, rng = _collect_matrices(reduced), np.random.default_rng(0)
    rows = [design.get_rows_in_memory("anova()") for design in (reduced, full)]
    reduced_offset, full_offset = (0 if part.offset is None else part.offset for part in rows)
    for index, (prefix, columns) in enumerate(_collect_matrices(full).items()):
        reduced_columns = reduced_matrices.get(prefix, np.ones((full.row_count, 1)))
        target = reduced_columns @ rng.normal(size=(reduced_columns.shape[1],))
        target = target + (index == 0) * (reduced_offset - full_offset)
        residuals = target - columns @ np.linalg.lstsq(columns, target)[0]
        if abs(residuals).max() > _TOLERANCE * abs(target).max():
            return False
    return True


def _collect_matrices(design: Design) -> dict[str, Array]:
    """Return each predictor's columns, scaled to at most 1, by its prefix."""
    rows, predictors = design.get_rows_in_memory("anova()"), design.centring.predictors
    check_array_size("The design matrix", len(rows), rows.X.shape[1], "Use fit.test().")
    A = np.asarray(
        create_block(
            replace(rows, X=rows.X[:]), Centring(True, np.zeros(rows.X.shape[1]))
        ).to_dense()
    )
    A = A / abs(A).max(axis=0).clip(1e-300)
    if predictors is None:
        return {"": A[:, int(not design.centring.has_intercept) :]}
    matrices = {
        prefix: A[:, columns] for prefix, columns in zip(predictors.prefixes, predictors.columns)
    }
    if design.response.classes and "" in matrices:  # an ordinal's first cutpoint shifts eta
        matrices[""] = np.hstack([matrices.get("cutpoints[0]~", A[:, :1]), matrices[""]])
    return matrices


def are_absorbed_designs_nested(reduced: Design, full: Design) -> bool:
    """Regress a random linear predictor of ``reduced`` on the columns and factors of ``full``."""
    rng, rows = np.random.default_rng(0), [d.get_rows_in_memory("anova()") for d in (reduced, full)]
    reduced_columns, columns = (_collect_matrices(d)[""] for d in (reduced, full))
    target = reduced_columns @ rng.normal(size=(reduced_columns.shape[1],))
    if reduced.encoder.fixed_factors:
        matrix = create_design_levels(reduced)
        target += matrix.multiply_vector(rng.normal(size=len(matrix.is_present)))
    for sign, part in zip((1, -1), rows):
        target += 0 if part.offset is None else sign * part.offset
    vectors = np.vstack([target, columns.T])
    if full.encoder.fixed_factors:
        matrix = create_design_levels(full)
        vectors -= [*map(matrix.multiply_vector, matrix.regress_vectors(vectors))]
    residuals = vectors[0] - np.linalg.lstsq(vectors[1:].T, vectors[0])[0] @ vectors[1:]
    return bool(abs(residuals).max() <= _TOLERANCE * abs(target).max())
