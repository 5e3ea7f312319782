"""Compile and evaluate one factor of a formula, such as ``x`` or ``log(x)``."""

import ast
import re
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from hashlib import md5
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues

from pplglm.core.errors import DataError, Error, format_values
from pplglm.core.types import Array
from pplglm.data.columns import Column, Labels, convert_to_labels, is_missing, read_column
from pplglm.data.table import check_same_rows
from pplglm.formulas.resolver import OPERATORS, NameResolver, guard_comparisons
from pplglm.formulas.scope import Scope, capture_scope
from pplglm.formulas.syntax import replace_backticked_names
from pplglm.formulas.transforms import LENIENT_TRANSFORMS, TRANSFORMS, TransformState


class Categorical(NamedTuple):
    labels: Labels
    contrasts: object = None
    """The unvalidated ``contrasts`` argument of ``C()``."""
    spans_intercept: bool = True
    is_explicit: bool = False
    """Whether ``C()`` or ``hashed()`` made the factor categorical."""
    keeps_unused_levels: bool = False
    """Whether a level that occurs in no row also gets a column."""


class Numeric(NamedTuple):
    values: Array
    """An array of shape ``(row_count, column_count)``."""
    column_names: tuple[Hashable, ...] | None = None
    """Set only by a transform that returns a matrix."""
    spans_intercept: bool = False
    """Whether the columns sum to one, as the indicators of a boolean's two levels do."""


Value = Categorical | Numeric


class RowSample(NamedTuple):
    """An expression's input columns and its value, in a subset of the rows."""

    series: dict[str, pd.Series]
    parsed: dict[str, Column]
    value: Column


_DTYPE_PRESERVING_CODE = re.compile(r"^C\(|^(I\()?_0\)?$|fillna\((True|False)\)")


@dataclass
class Expression:
    name: str
    columns: tuple[str, ...]
    code: str | None = None
    """Python source in which column ``k`` is named ``_k``; ``None`` for a plain column."""
    scope: Scope = field(default_factory=Scope)
    keeps_dtypes: bool = False
    """Whether integer and boolean columns keep their dtype, as ``C()``, ``&`` and ``|`` require."""
    imputed_columns: frozenset[str] = frozenset()
    """The columns whose missing values the code handles, as ``x.fillna(0)`` does."""
    state: dict[int, TransformState] = field(default_factory=dict)
    """The fitted state of each call of a stateful transform, such as ``center``."""
    is_lenient: bool = False

    @classmethod
    def from_source(
        cls, source: str, columns: Collection[str], namespace: Mapping[str, object]
    ) -> "Expression":
        code = replace_backticked_names(source, lambda column: f"Q({column!r})")
        return cls.from_tree(source, ast.parse(code, mode="eval"), columns, namespace)

    @classmethod
    def from_tree(
        cls, name: str, tree: ast.AST, columns: Collection[str], namespace: Mapping[str, object]
    ) -> "Expression":
        node_types = {type(node) for node in ast.walk(tree)}
        if ast.BitXor in node_types:
            raise DataError(f"In {name!r}, ^ is Python's exclusive or. Write ** for a power.")
        resolver = NameResolver(tree, columns, namespace)
        tree = resolver.visit(tree)
        if resolver.imputed_columns:
            guard_comparisons(tree)
        code, scope = capture_scope(tree, resolver.scope, resolver.bound_names)
        has_bitwise_operator = bool(node_types & {ast.BitAnd, ast.BitOr})
        keeps_dtypes = has_bitwise_operator or bool(_DTYPE_PRESERVING_CODE.search(code))
        imputed_columns = frozenset(resolver.imputed_columns)
        return cls(name, tuple(resolver.used_columns), code, scope, keeps_dtypes, imputed_columns)

    @property
    def is_categorical_cast(self) -> bool:
        """Whether the code applies ``C()`` or ``hashed()`` directly to its only column."""
        return len(self.columns) == 1 and bool(re.match(r"(C|hashed)\(_0[,)]", self.code or ""))

    def evaluate_rows(
        self,
        series: Mapping[str, pd.Series],
        parsed: Mapping[str, Column],
        index: pd.Index,
        freq_weights: Array | None = None,
    ) -> Value:
        """Evaluate the code on the columns in ``series``; ``parsed`` is their ``parse_columns``."""
        if self.code is None:
            return _convert_to_value(parsed[self.name], self.name)
        namespace: dict[str, object] = {
            f"_{k}": self._prepare_operand(series[name], parsed[name])
            for k, name in enumerate(self.columns)
        }

        def check_alignment(result: object) -> None:
            if isinstance(result, pd.Series | pd.DataFrame):
                check_same_rows(result, self.name, len(index), index)

        def create_categorical(data: object, *args: Any, **options: Any) -> Categorical:
            check_alignment(data)
            return _create_categorical(data, *args, **options, is_lenient=self.is_lenient)

        namespace |= {"C": create_categorical, "hashed": _hash_labels}
        namespace |= {"_states": self.state, "_freq_weights": freq_weights}
        try:
            with np.errstate(all="ignore"):  # callers check the result for non-finite values
                result = eval(self.code, TRANSFORMS | OPERATORS | namespace | self.scope)
                check_alignment(result)
                return _convert_to_value(result, self.name)
        except Error:
            raise
        except Exception as error:
            raise DataError(
                f"The term {self.name!r} could not be evaluated ({type(error).__name__}: {error}). "
                f"Check the term, and the values and types of {format_values(self.columns)}."
            ) from None

    def to_lenient(self) -> "Expression":
        """Return a copy that gives a missing value where a spline or ``levels=`` would raise."""
        return replace(self, scope=Scope(LENIENT_TRANSFORMS | self.scope), is_lenient=True)

    def is_row_wise(
        self, value: Value, series: Mapping[str, pd.Series], parsed: Mapping[str, Column]
    ) -> bool:
        """Test whether a row's value is independent of other rows, unlike ``x - x.mean()``."""
        if self.code is None:
            return True
        output = value.labels if isinstance(value, Categorical) else value.values[:, 0]
        # Test each column's minimum and maximum, where the sentinels that imputation replaces lie.
        columns = (output, *(parsed[name] for name in self.columns))
        arrays = [column.codes if isinstance(column, Labels) else column for column in columns]
        extreme_indices = {i for array in arrays for i in (array.argmin(), array.argmax())}
        return all(
            self.can_reproduce(self.create_sample(value, series, parsed, slice(i, i + 1)))
            for i in extreme_indices
        )

    def create_sample(
        self,
        value: Value,
        series: Mapping[str, pd.Series],
        parsed: Mapping[str, Column],
        row_indices: slice | Array,
    ) -> RowSample:
        return RowSample(
            {name: series[name].iloc[row_indices] for name in self.columns},
            {name: parsed[name][row_indices] for name in self.columns},
            value[0][row_indices],
        )

    def can_reproduce(self, sample: RowSample) -> bool:
        series, parsed, expected = sample
        index = series[self.columns[0]].index if series else pd.RangeIndex(len(expected))
        try:
            return _is_close(self.evaluate_rows(series, parsed, index)[0], expected)
        except DataError:
            return False

    def _prepare_operand(self, series: pd.Series, column: Column) -> pd.Series:
        """Widen numeric dtypes: small integers overflow, and booleans add as logical or."""
        if isinstance(column, Labels):
            # Blank strings count as missing, so the code must receive them as NaN.
            return series.mask(is_missing(column)) if self.imputed_columns else series
        is_nullable = self.imputed_columns and self.keeps_dtypes
        if is_nullable and pd.api.types.infer_dtype(series) == "boolean":
            return series.astype("boolean")
        kind = column.dtype.kind if self.keeps_dtypes else "f"
        dtype = {"f": float, "b": bool}.get(kind, np.int64)
        return pd.Series(column.astype(dtype), series.index, name=series.name, copy=False)


def parse_columns(series: Mapping[str, pd.Series]) -> dict[str, Column]:
    """Convert each of ``series`` to a numeric array or to ``Labels``."""
    return {name: read_column(values, name) for name, values in series.items()}


def count_invalid_rows(value: Value) -> int:
    """Count the rows whose value is missing or infinite."""
    if isinstance(value, Categorical):
        return int(is_missing(value.labels).sum())
    is_finite = np.isfinite(value.values)
    return 0 if is_finite.all() else int((~is_finite.all(axis=1)).sum())


def _create_categorical(
    data: object,
    contrasts: object = None,
    *,
    levels: Collection[Hashable] | None = None,
    spans_intercept: bool = True,
    is_lenient: bool = False,
) -> Categorical:
    """Implement a formula's ``C()``, with formulaic's parameters."""
    labels = convert_to_labels(read_column(data, "C()"))
    if levels is not None:
        level_codes = pd.Index(list(levels), dtype=object).get_indexer(list(labels.levels))
        unlisted_codes = np.flatnonzero(level_codes < 0)
        unlisted_codes = unlisted_codes[np.isin(unlisted_codes, labels.codes)]
        unlisted_levels = {labels.levels[code] for code in unlisted_codes}
        if unlisted_levels and not is_lenient:
            raise DataError(
                f"C() got the value(s) {format_values(unlisted_levels)}, which levels= lacks. List "
                'every level in a fit. For new rows: recode them, or pass unseen="nan" to '
                "predict()."
            )
        labels = Labels(
            np.append(level_codes, -1)[labels.codes],
            tuple(levels),
            is_declared=True,
            is_ordered=True,
        )
    return Categorical(labels, contrasts, spans_intercept, is_explicit=True)


def _hash_labels(
    data: object,
    levels: int,
    contrasts: object = None,
    *,
    hash_func: Callable[[str], int] = lambda text: int(md5(text.encode()).hexdigest(), 16),
    spans_intercept: bool = False,
) -> Categorical:
    """Implement ``hashed()``. Empty buckets have columns too, so that any label is encodable."""
    labels = convert_to_labels(read_column(data, "hashed()"))
    buckets = np.array([*(hash_func(str(label)) % levels for label in labels.levels), -1])
    hashed = Labels(buckets[labels.codes], tuple(range(levels)), is_declared=True)
    return Categorical(
        hashed, contrasts, spans_intercept, is_explicit=True, keeps_unused_levels=True
    )


def _convert_to_value(result: Any, name: str) -> Value:
    """Validate and convert ``result``, which the user's code may have returned as any type."""
    if isinstance(result, Categorical):
        return result
    column_names = None
    spans_intercept = False
    if isinstance(result, FactorValues):
        metadata = result.__formulaic_metadata__
        result = result.__wrapped__
        if metadata.kind.value == "categorical":
            return _create_categorical(result, spans_intercept=metadata.spans_intercept)
        column_names = metadata.column_names
        spans_intercept = metadata.spans_intercept
    if isinstance(result, dict | pd.DataFrame):
        column_names = tuple(result)
        result = np.column_stack([result[key] for key in result])
    if getattr(result, "ndim", 1) == 2:
        column_names = tuple(column_names or range(result.shape[1]))
        return Numeric(np.asarray(result, float), column_names, spans_intercept)
    column = result if isinstance(result, Labels) else read_column(result, name)
    if isinstance(column, Labels):
        return Categorical(column)
    return Numeric(column[:, None], spans_intercept=column.dtype == bool)


def _is_close(actual: Column, expected: Column) -> bool:
    if isinstance(actual, Labels) and isinstance(expected, Labels):
        return list(actual.to_array()) == list(expected.to_array())
    if isinstance(actual, Labels) or isinstance(expected, Labels) or actual.shape != expected.shape:
        return False
    tolerance = 1e-10 * np.abs(expected.astype(float)).max()
    return np.allclose(actual, expected, rtol=0, atol=tolerance)
