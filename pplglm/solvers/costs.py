"""The rough cost of a sparse design's Hessian, for the choice between that and more passes.

The constants are nanoseconds on one core. Only their ratios matter, and they affect only speed.
"""

from pplglm.core.types import Operand
from pplglm.design.design import Design

_PASS_OVERHEAD, _ROW_COST, _ENTRY_COST = 2e5, 15, 2
_DENSE_PRODUCT_COST, _SPARSE_PRODUCT_COST = 1 / 40, 4
"""Of one multiplication in a product of matrices."""


def estimate_hessian_cost(design: Design, size: int) -> float:
    """Return the cost, in passes, of a Gram matrix of dimension ``size`` and its factorization.

    ``size`` is the number of columns; for the Gram matrix of the rows, it is the number of rows.
    """
    X: Operand = design.get_rows_in_memory().X
    dense_count = design.row_count * design.coef_count
    gram_cost = min(
        dense_count * (_DENSE_PRODUCT_COST * size + _ENTRY_COST),
        _SPARSE_PRODUCT_COST * X.nnz**2 * size / dense_count,
    )
    pass_cost = _PASS_OVERHEAD + _ENTRY_COST * X.nnz + _ROW_COST * design.row_count
    gram_cost *= design.centring.predictor_count
    return (gram_cost + _DENSE_PRODUCT_COST * size**3) / pass_cost
