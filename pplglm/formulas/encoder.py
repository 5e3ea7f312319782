"""Encode fitted or new rows with a formula's fitted codings, and answer queries on its terms."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from pplglm.core.errors import DataError, format_values
from pplglm.core.types import Array
from pplglm.data.columns import (
    MAX_EXACT_INTEGER,
    Column,
    Labels,
    convert_to_numbers,
    is_missing,
    read_column,
)
from pplglm.data.observations import RowSelection, select_rows
from pplglm.data.table import Table, create_unknown_name_error
from pplglm.design.categorical_matrix import stack_categorical
from pplglm.design.centring import Centring
from pplglm.design.design import NewRows
from pplglm.design.groups import Grouping, GroupMembership
from pplglm.design.matrices import Matrix
from pplglm.design.predictors import SOURCE_SEPARATOR
from pplglm.design.rows import Rows
from pplglm.design.smooths import Smooth
from pplglm.design.sources import create_block
from pplglm.formulas.coding import (
    Block,
    CategoricalCoding,
    Coding,
    ColumnLayout,
    name_term,
    read_points,
)
from pplglm.formulas.discontinuities import has_discontinuity
from pplglm.formulas.evaluation import (
    PRECOMPUTE_OR_TRANSFORM_REMEDY,
    apply_selection,
    compute_missing_masks,
    convert_to_column,
    evaluate_expressions,
    list_source_columns,
)
from pplglm.formulas.expressions import Expression, Numeric, RowSample, Value, parse_columns
from pplglm.formulas.fixed_factors import FixedFactor
from pplglm.formulas.groups import GroupCoding, sort_group_codings

_MAX_STORED_BASIS_SIZE = 2**22
"""With more elements, each pass evaluates the splines again, so that memory is linear in rows."""

type ColumnDtype = np.dtype | pd.api.extensions.ExtensionDtype


@dataclass
class FormulaEncoder:
    fixed_layout: ColumnLayout
    """The columns that have coefficients."""
    groups: tuple[GroupCoding, ...]
    response: Expression | None
    """``None`` if the response depends on other rows, or its code was not saved."""
    expressions: list[Expression]
    cross_row_factors: list[str]
    """The factors whose value in one row depends on other rows, which rules out prediction."""
    dtypes: dict[str, ColumnDtype]
    """The dtype, in the fitted data, of each column that a factor's code reads."""
    discrete: set[str]
    """The factors whose values are labels or booleans."""
    reference_samples: dict[str, RowSample]
    """Fitted rows for each factor that runs the caller's code, which may read mutable state."""
    formula_columns: dict[str, Array] = field(default_factory=dict)
    fixed_factors: tuple[FixedFactor, ...] = ()
    """Those after the bar, with the most levels first."""

    @property
    def intercept(self) -> bool:
        return self.fixed_layout.has_intercept

    @property
    def terms(self) -> tuple[str, ...]:
        return self.fixed_layout.names

    @property
    def blocks(self) -> list[Block]:
        return self.fixed_layout.blocks

    @cached_property
    def term_slices(self) -> dict[str, slice]:
        return {name_term(term): columns for term, columns in self.fixed_layout.term_slices.items()}

    @property
    def groupings(self) -> tuple[Grouping, ...]:
        return tuple(coding.grouping for coding in self.groups)

    @cached_property
    def smooths(self) -> tuple[Smooth, ...]:
        layout = self.fixed_layout
        return tuple(
            smooth
            for term, coding in layout.smooth_codings.items()
            for smooth in coding.create_smooths(name_term(term), layout.term_slices[term])
        )

    @property
    def columns(self) -> list[str]:
        return list_source_columns(self.expressions)

    @property
    def variables(self) -> list[str]:
        return self._list_coded_columns(self.fixed_layout.input_codings)

    @property
    def grouping_columns(self) -> list[str]:
        """The columns that are used only as grouping factors."""
        coded_columns = self._list_coded_columns(self._codings)
        return [name for name in self.columns if name not in coded_columns]

    @property
    def _codings(self) -> list[Coding]:
        """The codings of the fixed effects and of the random effects."""
        layouts = [self.fixed_layout]
        layouts += [layout for group in self.groups for layout in group.layouts]
        return [coding for layout in layouts for coding in layout.input_codings]

    @cached_property
    def _id_dtypes(self) -> dict[str, ColumnDtype]:
        """The fitted dtype of each column that gives a factor's labels."""
        codings = [coding for coding in self._codings if isinstance(coding, CategoricalCoding)]
        codings += [coding for group in self.groups for coding in group.factor_codings]
        codings += [coding for factor in self.fixed_factors for coding in factor.codings]
        return {
            name: self.dtypes[name] if name in self.dtypes else _infer_dtype(coding.levels)
            for coding in codings
            for name in self._list_coded_columns([coding])
        }

    @cached_property
    def _factors_by_term(self) -> dict[str, frozenset[str]]:
        """Each term's factors, with ``C(x)`` identified with ``x``."""
        source_columns = {
            expression.name: expression.columns[0]
            for expression in self.expressions
            if expression.is_categorical_cast
        }
        return {
            name_term(term): frozenset(source_columns.get(factor, factor) for factor in term)
            for term in self.fixed_layout.term_slices
        }

    @cached_property
    def _numeric_terms(self) -> set[str]:
        terms = self.fixed_layout.term_slices
        return {name_term(term) for term in terms if not self.discrete.issuperset(term)}

    def _list_coded_columns(self, codings: list[Coding]) -> list[str]:
        factors = {coding.factor for coding in codings}
        return list_source_columns(
            expression for expression in self.expressions if expression.name in factors
        )

    def bind_predictors(self, predictors: Sequence[tuple[str, str]]) -> Self:
        if not self.groups or predictors == [("", "")]:
            return self
        groups = [
            replace(
                coding,
                grouping=replace(coding.grouping, name=prefix + coding.grouping.name, predictor=k),
            )
            for k, (prefix, source) in enumerate(predictors)
            for coding in self.groups
            if coding.source == source
        ]
        return replace(self, groups=sort_group_codings(groups))

    def encode_matrix(self, predictors: dict[str, Value], row_count: int) -> Matrix:
        if not row_count:
            return np.empty((0, len(self.terms) - self.intercept))
        X = stack_categorical(self.fixed_layout.encode_blocks(predictors), row_count)
        return X[:] if self.smooths and math.prod(X.shape) <= _MAX_STORED_BASIS_SIZE else X

    def encode_membership(
        self, predictors: dict[str, Value], row_count: int
    ) -> GroupMembership | None:
        if self.fixed_factors and row_count:
            return GroupMembership(
                tuple(f.encode_levels(predictors) for f in self.fixed_factors), ()
            )
        if not (self.groups and row_count):
            return None
        return GroupMembership(
            tuple(group.encode_levels(predictors) for group in self.groups),
            tuple(group.encode_columns(predictors, row_count) for group in self.groups),
        )

    def read_response(self, table: Table) -> Column:
        """Evaluate the response. It is missing in rows where a required column is missing."""
        if self.response is None:
            raise DataError(
                "The response depends on the other rows, or on code that was not saved. Compute it "
                "with the threshold or mean of the fitted data, and pass it as y=."
            )
        series = {name: table[name] for name in self.response.columns}
        parsed = parse_columns(series)
        value = self.response.evaluate_rows(series, parsed, table.index)
        y = convert_to_column(value, self.response.name)
        missing_masks = compute_missing_masks([self.response], parsed)
        is_incomplete = np.logical_or.reduce([*missing_masks.values(), is_missing(y)])
        if isinstance(y, Labels):
            return replace(y, codes=np.where(is_incomplete, -1, y.codes))
        return np.where(is_incomplete, np.nan, y) if is_incomplete.any() else y

    def read_new_rows(self, data: Any, unseen: str = "raise") -> NewRows:
        _check_no_cross_row_factors(self.cross_row_factors)
        self._check_reference_samples()
        table = Table(data)
        series = self._collect_series(table)
        parsed = parse_columns(series)
        missing_masks = compute_missing_masks(self.expressions, parsed)
        if unseen == "nan":
            missing_masks["unseen"] = self._compute_unseen_mask(series, parsed, missing_masks)
        selection = _select_complete_rows(missing_masks)
        index = selection.take_rows(table.index)
        values = {}
        if len(index):
            series, parsed = apply_selection(series, parsed, selection)
            values = evaluate_expressions(self.expressions, series, parsed, index)
            # That x.fillna(x.mean()) depends on other rows is detectable only if x has a NaN.
            cross_row_factors = [
                expression.name
                for expression in self.expressions
                if expression.imputed_columns
                and not expression.is_row_wise(values[expression.name], series, parsed)
            ]
            _check_no_cross_row_factors(cross_row_factors)
        X = self.encode_matrix(values, len(index))
        membership = self.encode_membership(values, len(index))
        for factor, codes in zip(self.fixed_factors, membership.codes if membership else ()):
            if unseen == "raise":
                factor.check_seen(values, codes)
        return NewRows(X, selection.kept_indices, table.index, membership)

    def _check_reference_samples(self) -> None:
        for expression in self.expressions:
            sample = self.reference_samples.get(expression.name)
            if sample is not None and not expression.can_reproduce(sample):
                raise DataError(
                    f"The term {expression.name!r} no longer gives the same values on the fitted "
                    "rows: a variable that it reads has changed. Restore that, or fit again."
                )

    def _collect_series(self, table: Table) -> dict[str, pd.Series]:
        for name in self.grouping_columns if self.groups else ():
            if name not in table:
                error = create_unknown_name_error("column", name, table.names)
                raise DataError(f"{error} Give it a label that is new, or pass groups='zero'.")
        series = {name: table[name] for name in self.columns}
        for name, dtype in self._id_dtypes.items():
            series[name] = _match_id_precision(series[name], name, dtype)
        for name, dtype in self.dtypes.items():
            series[name] = _match_fitted_dtype(series[name], name, dtype)
        return series

    def _compute_unseen_mask(
        self,
        series: dict[str, pd.Series],
        parsed: dict[str, Column],
        missing_masks: dict[str, Array],
    ) -> Array:
        """Mark the rows that have an unseen level, or a value outside a spline's bounds."""
        index = next(iter(series.values())).index if series else pd.RangeIndex(0)
        is_unseen = np.zeros(len(index), bool)
        selection = _select_complete_rows(missing_masks)
        complete_indices = selection.take_rows(np.arange(len(index)))
        series, parsed = apply_selection(series, parsed, selection)
        for expression in self.expressions if len(complete_indices) else []:
            value = expression.to_lenient().evaluate_rows(series, parsed, index[complete_indices])
            if isinstance(value, Numeric) and expression.state:
                is_unseen[complete_indices] |= np.isnan(value.values).any(axis=1)
            for coding in self._codings:
                if isinstance(coding, CategoricalCoding) and coding.factor == expression.name:
                    is_unseen[complete_indices] |= coding.encode_levels(value) < 0
        return is_unseen

    def find_containing_terms(self, term: str) -> list[str]:
        factors_by_term = self._factors_by_term
        source, factors = term.rpartition(SOURCE_SEPARATOR)[0], factors_by_term[term]
        names = (name for name in factors_by_term if factors_by_term[name] > factors)
        return [name for name in names if name.rpartition(SOURCE_SEPARATOR)[0] == source]

    def is_numeric_term(self, term: str) -> bool:
        return term in self._numeric_terms

    def find_terms_of_column(self, column: str) -> list[str]:
        factors = [
            expression.name for expression in self.expressions if expression.columns == (column,)
        ]
        smooths = (s.term for s in self.smooths if {*s.margins, s.by} <= {*factors, None})
        return [name for name in dict.fromkeys([*factors, *smooths]) if name in self.term_slices]

    def read_smooth_inputs(
        self, smooths: Sequence[Smooth], variables: dict[str, pd.Series]
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Yield, for the rows that each smooth applies to: their indices, points and ``by``."""
        names = {name for smooth in smooths for name in (*smooth.margins, smooth.by)}
        expressions = [expression for expression in self.expressions if expression.name in names]
        series = {name: variables[name] for name in list_source_columns(expressions)}
        index = next(iter(variables.values())).index
        values = evaluate_expressions(expressions, series, parse_columns(series), index)
        by_codings = {c.by.factor: c.by for c in self.fixed_layout.smooth_codings.values() if c.by}
        for smooth in smooths:
            multipliers = np.ones(len(index))
            if smooth.by is not None:
                coding = by_codings[smooth.by]
                by = stack_categorical([coding.encode_columns(values[smooth.by])], len(index))
                block = create_block(
                    Rows(by[:], multipliers), Centring(False, np.zeros(by.shape[1]))
                )
                multipliers = block.multiply_vector(np.eye(1, by.shape[1], smooth.by_column)[0])
            indices = np.flatnonzero(multipliers)
            points = np.column_stack([x[indices] for x in read_points(smooth.margins, values)])
            yield indices, points, multipliers[indices]

    def find_dummy_indices(self, column: str, levels: Sequence[Hashable]) -> Array | None:
        """Return the coefficient index of each of ``levels``, with -1 for the baseline.

        Return ``None`` unless ``column`` is used in exactly one term, which is dummy-coded.
        """
        expressions = [
            expression for expression in self.expressions if column in expression.columns
        ]
        if self.groups or self.fixed_factors or len(expressions) != 1:
            return None
        if expressions[0].code is not None and not self.is_cast_to_categorical(column):
            return None
        factor = expressions[0].name
        if any(factor in (*smooth.margins, smooth.by) for smooth in self.smooths):
            return None
        blocks = [block for block in self.blocks if factor in (coding.factor for coding in block)]
        coding = blocks[0][0] if [*map(len, blocks)] == [1] else None
        if not isinstance(coding, CategoricalCoding) or coding.contrast_matrix is not None:
            return None
        if coding.factor not in self.term_slices or not coding.levels.keys() >= set(levels):
            return None
        codes = np.array([coding.levels[level] for level in levels])
        start = self.term_slices[coding.factor].start
        baseline = len(coding.levels) if coding.baseline is None else coding.baseline
        return np.where(codes == baseline, -1, start + codes - (codes > baseline))

    def is_cast_to_categorical(self, column: str) -> bool:
        """Return whether a factor applies ``C()`` or ``hashed()`` directly to ``column``."""
        return any(
            expression.is_categorical_cast and column in expression.columns
            for expression in self.expressions
        )

    def find_discontinuous_factors(self, column: str, data: pd.DataFrame) -> list[str]:
        """Find the factors that are discontinuous in ``column``, over its range in ``data``."""
        return [
            expression.name
            for expression in self.expressions
            if column in expression.columns and expression.code is not None
            if expression.name in self.discrete or has_discontinuity(expression, column, data)
        ]


def _check_no_cross_row_factors(factors: list[str]) -> None:
    if factors:
        raise DataError(
            f"The term(s) {format_values(factors)} depend on the other rows, so their values in "
            f"new data would be inconsistent with the fit. {PRECOMPUTE_OR_TRANSFORM_REMEDY}, which "
            "store their parameters from the fitted data."
        )


def _select_complete_rows(missing_masks: dict[str, Array]) -> RowSelection:
    return select_rows(missing_masks, {}, lambda row_indices: np.zeros(len(row_indices), bool))


def _infer_dtype(levels: Iterable[Hashable]) -> ColumnDtype:
    """Return float32 for floats that it represents exactly."""
    index = pd.Index([*levels], tupleize_cols=False)
    with np.errstate(over="ignore"):
        is_single = index.dtype.kind == "f" and (index.astype(np.float32) == index).all()
    return np.dtype(np.float32) if is_single else index.dtype


def _match_id_precision(series: pd.Series, name: str, dtype: ColumnDtype) -> pd.Series:
    """Round ids as the fit's were. Raise if they are rounded more: they might equal other ids."""
    if dtype.kind == "f" and series.dtype.kind in "iu" and (abs(series) > MAX_EXACT_INTEGER).any():
        return series.astype(float)
    if series.dtype.kind == "f":
        ids = series.dropna().to_numpy()
        is_narrower = dtype.kind != "f" or ids.itemsize < dtype.itemsize
        if is_narrower and (np.spacing(abs(ids)) > 1).any():
            raise DataError(
                f"{name!r} has ids stored as {series.dtype}, which cannot represent them exactly, "
                f"where the fit had {dtype}. Read them again as integers, as with read_csv's "
                'dtype="Int64".'
            )
    return series


def _match_fitted_dtype(series: pd.Series, name: str, dtype: ColumnDtype) -> pd.Series:
    """Convert or validate ``series``: code such as ``grade > "b"`` depends on the dtype."""
    if isinstance(dtype, pd.CategoricalDtype):
        unseen = [level for level in series.dropna().unique() if level not in dtype.categories]
        extended_dtype = pd.CategoricalDtype([*dtype.categories, *unseen], dtype.ordered)
        return series.astype(object).astype(extended_dtype)
    if dtype.kind in "fiub" and not isinstance(series.dtype, pd.CategoricalDtype):
        convert_to_numbers(read_column(series, name), name)  # raises unless the column is numeric
    return series
