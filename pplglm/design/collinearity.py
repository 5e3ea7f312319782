"""Detect linearly dependent columns, and report them by the names of the user's terms."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from pplglm.core.errors import CollinearityError, format_values
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.linalg.cholesky import (
    MAX_PLAIN_VIF,
    SINGULAR_VIF,
    compute_inverse_factor,
    compute_precise_inverse_factor,
    sum_row_squares,
)
from pplglm.linalg.factorization import DenseFactorization, Factorization

_MAX_LISTED_DUMMIES = 3
"""If more of a term's columns are dependent, the error names the term instead."""

_MAX_LISTED_CELLS = 5

_CONSTANT_COLUMN_VIF = 1e27
"""The uncentred VIF at which a column varies by less than about 100 ulps of its mean."""

_MIN_DEPENDENT_VIF = 1e13
"""A column is reported as dependent only if its VIF exceeds this."""

_MIN_DEPENDENT_VIF_RATIO = 1e-9
"""A column is reported as dependent only if its VIF exceeds this fraction of the largest."""


class _Coding(Protocol):
    """The columns that encode one factor of a formula term."""

    @property
    def factor(self) -> str: ...

    @property
    def names(self) -> Sequence[str]: ...


class _Expression(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def columns(self) -> Sequence[str]: ...


@runtime_checkable
class _FormulaEncoder(Protocol):
    """What the error message reads from ``formulas.encoder``, which this layer cannot import."""

    @property
    def blocks(self) -> Sequence[Sequence[_Coding]]: ...

    @property
    def expressions(self) -> Sequence[_Expression]: ...

    @property
    def discrete(self) -> Collection[str]: ...


def factorize_gram(design: Design) -> DenseFactorization:
    """Factorize ``A.T @ diag(weights) @ A``. Dependent columns raise ``CollinearityError``."""
    gram = design.augmented_gram[:-1, :-1]
    factor, max_vif = compute_inverse_factor(gram)
    if max_vif > MAX_PLAIN_VIF:
        precise = design.compute_precise_gram(has_target=False)
        factor, max_vif = compute_precise_inverse_factor(precise)
    check_independent(design, DenseFactorization(factor), max_vif, gram.diagonal())
    return DenseFactorization(factor)


def is_singular(
    design: Design, factorization: Factorization, max_vif: float, gram_diagonal: Array
) -> bool:
    """Return whether the Gram matrix of ``factorization`` is numerically singular."""
    if not max_vif < SINGULAR_VIF:
        return True
    if not (design.centring.has_large_means or max_vif > _MIN_DEPENDENT_VIF):
        return False
    squares = _compute_uncentred_squares(design, gram_diagonal)
    return bool(squares @ factorization.compute_variances() > _CONSTANT_COLUMN_VIF)


def check_independent(
    design: Design, factorization: Factorization, max_vif: float, gram_diagonal: Array
) -> None:
    """Raise ``CollinearityError`` if the Gram matrix of ``factorization`` is singular."""
    if not is_singular(design, factorization, max_vif, gram_diagonal):
        return
    squares = _compute_uncentred_squares(design, gram_diagonal)
    dense_factor, diagonal = factorization.split_factor()
    variances = sum_row_squares(design.centring.to_user_direction(dense_factor.T).T) + diagonal
    dependent_mask = squares <= 0
    for vifs in (variances * gram_diagonal, variances * squares):
        threshold = max(_MIN_DEPENDENT_VIF_RATIO * vifs[design.slopes].max(), _MIN_DEPENDENT_VIF)
        dependent_mask |= vifs > threshold
    is_zero = not squares[dependent_mask].any() or dependent_mask.sum() == 1
    raise _create_collinearity_error(design, dependent_mask, is_zero)


def _compute_uncentred_squares(design: Design, gram_diagonal: Array) -> Array:
    """Return each column's weighted sum of squares about zero instead of the centre."""
    squares = gram_diagonal.copy()
    if design.centring.has_intercept:
        squares[1:] += gram_diagonal[0] * design.centring.centre**2
    return squares


def _create_collinearity_error(
    design: Design, dependent_mask: Array, is_zero: bool
) -> CollinearityError:
    """Describe the columns in ``dependent_mask``, which are all zero if ``is_zero``."""
    names, empty_cells = _describe_dependent_columns(design, dependent_mask)
    cause = "are zero in every row" if is_zero else "are linearly dependent"
    remedy = (
        empty_cells or "Remove the redundant terms, or merge levels that select the same rows. "
    )
    dropped_count = design.metadata.dropped_row_count
    if dropped_count > design.row_count:
        total_count = dropped_count + design.row_count
        remedy += f'Note that missing="drop" removed {dropped_count:,} of {total_count:,} rows. '
    return CollinearityError(
        f"The term(s) {format_values(names, 30)} {cause}, so their coefficients are not "
        f"identifiable. {remedy}Or give these terms a prior, as with prior=pg.Ridge(0.01). "
        'In a fit with no prior, collinear="drop" removes the redundant columns.'
    )


def _describe_dependent_columns(design: Design, dependent_mask: Array) -> tuple[list[str], str]:
    """Return the names to report, and a description of their interactions' empty cells."""
    encoder, column_names = design.encoder, np.array(design.terms, object)
    has_all_columns = design.terms == encoder.terms
    if not (has_all_columns and isinstance(encoder, _FormulaEncoder)):
        return list(column_names[dependent_mask]), ""
    widths = [math.prod(len(coding.names) for coding in block) for block in encoder.blocks]
    start = design.coef_count - sum(widths)
    names, empty_cells = list(column_names[:start][dependent_mask[:start]]), ""
    for block, width in zip(encoder.blocks, widths):
        span = slice(start, start := start + width)
        if dependent_names := list(column_names[span][dependent_mask[span]]):
            term = ":".join(coding.factor for coding in block)
            names += [term] if len(dependent_names) > _MAX_LISTED_DUMMIES else dependent_names
            empty_cells += _describe_empty_cells(design, encoder, block, term)
    return names, empty_cells


def _describe_empty_cells(
    design: Design, encoder: _FormulaEncoder, block: Sequence[_Coding], term: str
) -> str:
    """Describe the level combinations of the interaction ``term`` that occur in no row."""
    codings = [coding for coding in block if coding.factor in encoder.discrete]
    if design.metadata.variables is None or len(codings) < 2:
        return ""
    source_columns = {expression.name: expression.columns for expression in encoder.expressions}
    values = {
        name: design.metadata.variables[name].tolist()
        for coding in codings
        for name in source_columns[coding.factor]
    }
    # A boolean factor has a numeric coding, with no ``levels``.
    levels = [list(getattr(coding, "levels", (False, True))) for coding in codings]
    if list(map(set, values.values())) != list(map(set, levels)):
        return ""  # the levels come from an expression, so they are not the columns' values
    observed_cells = set(zip(*values.values()))
    empty_cells = (cell for cell in itertools.product(*levels) if cell not in observed_cells)
    descriptions = [
        " and ".join(f"{name} = {level!r}" for name, level in zip(values, cell))
        for cell in itertools.islice(empty_cells, _MAX_LISTED_CELLS)
    ]
    if unlisted_count := math.prod(map(len, levels)) - len(observed_cells) - len(descriptions):
        descriptions.append(f"{unlisted_count:,} more combinations")
    remedy = f"Merge levels to fill each empty cell, or remove the interaction {term}."
    return f"No row has {'; nor '.join(descriptions)}. {remedy} " if descriptions else ""
