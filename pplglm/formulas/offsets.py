"""Parse and evaluate an offset that is computed from columns, such as ``"np.log(exposure)"``."""

import re
from collections.abc import Mapping
from typing import Self

import numpy as np

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.data.columns import is_missing
from pplglm.data.observations import ComputedColumn
from pplglm.data.table import Table
from pplglm.formulas.expressions import Expression, Numeric, parse_columns
from pplglm.formulas.syntax import split_offsets


class ComputedOffset(ComputedColumn):
    expression: Expression

    @classmethod
    def from_expression(cls, expression: Expression) -> Self:
        offset = cls(expression.name)
        offset.expression = expression
        offset.columns = expression.columns
        return offset

    def evaluate_column(self, table: Table) -> Array:
        series = {name: table[name] for name in self.columns}
        parsed = parse_columns(series)
        value = self.expression.evaluate_rows(series, parsed, table.index)
        if not self.columns:
            raise DataError(f"The offset {self!r} is a constant. Make it a column, or remove it.")
        if not isinstance(value, Numeric) or value.values.shape != (len(table.index), 1):
            raise DataError(f"The offset {self!r} must give one number for each row. Correct it.")
        offset = value.values[:, 0].astype(float)
        required_columns = parsed.keys() - self.expression.imputed_columns
        missing_masks = [is_missing(parsed[name]) for name in required_columns]
        is_complete = ~np.logical_or.reduce([np.zeros(len(offset), bool), *missing_masks])
        if nan_count := np.isnan(offset[is_complete]).sum():
            raise DataError(
                f"The offset {self!r} is undefined in {nan_count:,} row(s). Correct or remove them."
            )
        row_indices = np.flatnonzero(is_complete & np.isfinite(offset))
        sample = self.expression.create_sample(value, series, parsed, row_indices)
        finite_value = Numeric(value.values[row_indices])
        if self.expression.state or (
            len(row_indices)
            and not self.expression.is_row_wise(finite_value, sample.series, sample.parsed)
        ):
            raise DataError(
                f"The offset {self!r} depends on the other rows, so its values in new data would "
                "be inconsistent with the fit. Compute it as a column first."
            )
        return np.where(is_complete, offset, np.nan)


def parse_offset(text: str, table: Table, namespace: Mapping[str, object]) -> str:
    """Return ``text`` unchanged if it is a column name, or a ``ComputedOffset`` if it is code."""
    if text in table or re.fullmatch(r"[\w .]*", text):
        return text
    try:
        expression = Expression.from_source(text.strip(), table.names, namespace)
    except SyntaxError:
        return text  # the column lookup then reports the unknown name
    table.check_columns(expression.columns)
    return ComputedOffset.from_expression(expression)


def merge_offsets(formula: str, offset: object, table: Table) -> tuple[str, object]:
    """Return ``formula`` without its ``offset()`` terms, and their sum with ``offset``."""
    formula, terms = split_offsets(formula)
    if not terms:
        return formula, offset
    if isinstance(offset, str):
        terms.append(f"`{offset}`" if offset in table else offset)
    elif offset is not None:
        raise DataError(
            "The formula has offset(), and offset= is an array. Make that array a column, and give "
            "its name."
        )
    if len(terms) == 1 and terms[0].strip("`") in table:
        return formula, terms[0].strip("`")
    if len(terms) == 1:
        return formula, terms[0]
    return formula, " + ".join(f"({term})" for term in terms)
