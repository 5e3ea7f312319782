"""The data of many regressions: one for each group of rows, or for each column of Y."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.sparse

from pplglm.core.devices import Compilable, get_namespace, is_on_device, use_devices
from pplglm.core.errors import DataError
from pplglm.core.limits import check_array_size
from pplglm.core.types import Array
from pplglm.data.columns import convert_to_labels, read_column
from pplglm.data.levels import Levels
from pplglm.data.table import Table, is_table
from pplglm.design.batch import RowBatch
from pplglm.design.design import Design
from pplglm.design.device_matrix import DeviceMatrix
from pplglm.families import FAMILIES
from pplglm.families.family import Family
from pplglm.inputs.arrays import convert_predictors
from pplglm.inputs.build import build_design, is_dask
from pplglm.inputs.predictors import bind_family
from pplglm.inputs.summary import select_design_rows

_BATCH_SIZE = 2**18
"""The entries of a batch's design matrices, which then stay in a core's cache."""

_MAX_PROBLEM_SIZE = 2**20
_MAX_COLUMN_COUNT = 100
"""With more entries or columns than these, Python's overhead no longer dominates a single fit."""

_MAX_SHARED_SIZE = 2**25
_MIN_SHARED_BATCH_COUNT = 8
"""A shared design matrix may be larger. Each product with it serves at least this many columns."""

_MAX_PADDING_RATIO = 1.25

_DEVICE_BATCH_SIZE, _DEVICE_PADDING_RATIO = 2**25, 2
"""On a device each shape of batch is compiled, so there are few."""


@dataclass(frozen=True)
class Problems(ABC):
    keys: pd.Index
    design: Design
    """Of all the rows. It has each problem's terms."""
    family: Family

    shares_predictors: ClassVar[bool] = False
    """Whether every problem has all the rows of ``design``, whose response is a placeholder."""

    @property
    def batch_size(self) -> int:
        return _DEVICE_BATCH_SIZE if self.design.is_on_device else _BATCH_SIZE

    @abstractmethod
    def create_design(self, index: int) -> Design:
        """Return one problem's data, as a single fit takes it."""

    @abstractmethod
    def split_into_batches(self) -> Iterator[Array]:
        """Yield the indices of each batch of problems. Some problems may be in none."""

    @abstractmethod
    def create_batch(self, indices: Array) -> RowBatch: ...


@dataclass(frozen=True)
class GroupProblems(Problems):
    order: Array
    """The rows' indices, sorted by group."""
    bounds: Array
    """The start of each group in ``order``, and then the end of the last."""

    @classmethod
    def from_arguments(
        cls,
        formula_or_X: Any,
        data_or_y: Any,
        by: Any,
        namespace: Mapping[str, object],
        family: Family,
        keywords: Mapping[str, Any],
    ) -> Self:
        _check_in_memory(formula_or_X, data_or_y)
        table = data_or_y if isinstance(formula_or_X, str) else formula_or_X
        items = _split_by(by, table)
        arguments = {f"by[{k}]" if len(items) > 1 else "by": item for k, item in enumerate(items)}
        design = build_design(
            formula_or_X,
            data_or_y,
            namespace,
            family=family,
            allowed_terms=("smooths", "fixed effects"),
            **keywords,
            **arguments,
        )
        metadata = design.metadata
        assert metadata.selection is not None
        keys, codes = _encode_keys(items, table)
        codes = metadata.selection.take_rows(codes)
        order = np.argsort(codes, kind="stable")
        other_keywords = {k: v for k, v in metadata.keywords.items() if k not in arguments}
        return cls(
            keys,
            replace(design, metadata=replace(metadata, keywords=other_keywords)),
            bind_family(family, design),
            order,
            np.append(0, np.bincount(codes, minlength=len(keys)).cumsum()),
        )

    def create_design(self, index: int) -> Design:
        row_indices = self.order[self.bounds[index] : self.bounds[index + 1]]
        return select_design_rows(self.design, self.family, row_indices)

    def split_into_batches(self) -> Iterator[Array]:
        """Put groups of similar size together, so that padding is cheap."""
        column_count, sizes = self.design.coef_count, np.diff(self.bounds)
        indices = np.argsort(sizes, kind="stable")
        indices = indices[((sizes > 0) & (sizes * column_count <= _MAX_PROBLEM_SIZE))[indices]]
        start, sorted_sizes = 0, sizes[indices]
        padding_ratio = _DEVICE_PADDING_RATIO if self.design.is_on_device else _MAX_PADDING_RATIO
        while start < len(indices) and column_count <= _MAX_COLUMN_COUNT:
            max_size = padding_ratio * sorted_sizes[start] + 4
            count = max(int(self.batch_size / (column_count * max(max_size, column_count))), 1)
            stop = min(start + count, int(sorted_sizes.searchsorted(int(max_size), "right")))
            yield indices[start:stop]
            start = stop

    def create_batch(self, indices: Array) -> RowBatch:
        starts, stops = self.bounds[indices, None], self.bounds[indices + 1, None]
        positions = starts + np.arange((stops - starts).max())
        is_present = positions < stops
        row_indices = self.order[np.where(is_present, positions, starts)].ravel()
        design, source = self.design, self.design.get_resident_source().select_rows(row_indices)
        batch = RowBatch.from_source(source, design.centring.has_intercept, is_present)
        if (
            self.family.is_binary
            and "weights" in design.metadata.keywords
            and not design.response.labels
        ):
            return batch._replace(y=batch.evaluate_rows(Compilable(_mask_labelled_groups)))
        return batch


@dataclass(frozen=True)
class ColumnProblems(Problems):
    X: Any
    responses: pd.DataFrame | DeviceMatrix
    is_labelled: bool
    """Whether the index of ``responses`` is the user's, which must then match that of X."""
    keywords: Mapping[str, Any]

    shares_predictors: ClassVar[bool] = True

    @classmethod
    def from_arguments(cls, X: Any, Y: Any, family: Family, keywords: Mapping[str, Any]) -> Self:
        _check_in_memory(X, Y)
        responses = _read_responses(None if isinstance(X, str) else Y, X)
        keys = (
            responses.columns
            if isinstance(responses, pd.DataFrame)
            else pd.RangeIndex(responses.shape[1])
        )
        if keys.empty or not keys.is_unique:
            raise DataError(
                "Y must have at least one column, and unique names. Rename its columns."
            )
        is_labelled = isinstance(Y, pd.DataFrame)
        y = _get_response(responses, 0, is_labelled)
        shared_keywords: dict[str, Any] = {**keywords, "event": None}
        if family.class_type or family.origin:  # its terms or its arguments are its own
            design = build_design(X, y, {}, family=family, **keywords)
            family = bind_family(family, design)
        else:
            # Each response is validated in its own fit, so this design takes any finite numbers.
            design = build_design(
                X, _replace_nonfinite(y), {}, family=FAMILIES["linear"], **shared_keywords
            )
        return cls(keys, design, family, X, responses, is_labelled, keywords)

    def create_design(self, index: int) -> Design:
        y = _get_response(self.responses, index, self.is_labelled)
        return build_design(self.X, y, {}, family=self.family, **self.keywords)

    def split_into_batches(self) -> Iterator[Array]:
        """Leave to single fits the responses whose labels or weights need interpretation."""
        design, is_quadratic = self.design, self.family.traits.is_quadratic
        size = design.row_count * design.coef_count
        if is_quadratic:
            can_batch = design.coef_count < design.row_count and size <= _MAX_SHARED_SIZE
            count = max(self.batch_size // design.row_count, _MIN_SHARED_BATCH_COUNT)
        else:
            can_batch = design.coef_count <= _MAX_COLUMN_COUNT and size <= _MAX_PROBLEM_SIZE
            can_batch &= "weights" not in design.metadata.keywords
            count = max(self.batch_size // size, 1)
        if can_batch and self.keywords["event"] is None:
            indices = np.arange(len(self.keys))
            if isinstance(self.responses, pd.DataFrame):
                dtypes = self.responses.dtypes
                indices = indices[[isinstance(t, np.dtype) and t.kind in "fiub" for t in dtypes]]
            yield from (indices[start : start + count] for start in range(0, len(indices), count))

    def create_batch(self, indices: Array) -> RowBatch:
        selection = self.design.metadata.selection
        assert selection is not None
        bounds = self.family.traits.discrete_bounds
        if isinstance(self.responses, DeviceMatrix):
            select = Compilable(_select_responses, indices, selection.kept_indices, bounds=bounds)
            return self._shared_batch._replace(y=select.call_on_device(self.responses.array))
        Y = self.responses.iloc[:, indices].to_numpy(float)
        y = _select_responses(slice(None), selection.kept_indices, Y, bounds=bounds)
        return self._shared_batch._replace(y=np.ascontiguousarray(y))

    @cached_property
    def _shared_batch(self) -> RowBatch:
        source = self.design.get_resident_source()
        is_present = np.ones((1, self.design.row_count), bool)
        return RowBatch.from_source(source, self.design.centring.has_intercept, is_present)


def _mask_labelled_groups(batch: RowBatch) -> Array:
    """Weights mean something else beside labels. A y of NaN leaves such a group to a single fit."""
    has_labels = (batch.y % 1 == 0).all(axis=1, keepdims=True)
    return get_namespace(batch.y).where(has_labels, np.nan, batch.y)


def _select_responses(
    columns: Array | slice, rows: Array | None, Y: Array, *, bounds: tuple[float, float] | None
) -> Array:
    """Return a row for each problem. A value that is not a count within ``bounds`` becomes NaN,
    which leaves its problem to a single fit.
    """
    y = (Y[:, columns] if rows is None else Y[:, columns][rows]).T.astype(float, copy=False)
    if bounds is None:
        return y
    return get_namespace(y).where((y % 1 == 0) & (bounds[0] <= y) & (y <= bounds[1]), y, np.nan)


def _get_response(responses: pd.DataFrame | DeviceMatrix, index: int, is_labelled: bool) -> Any:
    if isinstance(responses, DeviceMatrix):
        with use_devices():
            return responses.array.take(np.asarray(index), axis=1)
    return responses.iloc[:, index] if is_labelled else responses.iloc[:, index].array


def _replace_nonfinite(y: Any) -> Any:
    if isinstance(y, jax.Array):
        with use_devices():
            return jnp.where(jnp.isfinite(y), y, 0)
    numbers = pd.to_numeric(pd.Series(y), errors="coerce").astype(float)
    numbers = numbers.where(np.isfinite(numbers), 0.0)
    return numbers if isinstance(y, pd.Series) else numbers.to_numpy()


def _split_by(by: Any, table: object) -> list[Any]:
    """Return each key's column or name. A list of strings is of labels, unless it names columns."""
    if isinstance(by, pd.DataFrame):
        return [column for _, column in by.items()]
    if not (isinstance(by, list | tuple) and by):
        return [by]
    is_name = isinstance(by[0], str) and is_table(table) and by[0] in Table(table)
    return list(by) if is_name or isinstance(by[0], pd.Series | np.ndarray) else [by]


def _encode_keys(items: list[Any], table: object) -> tuple[pd.Index, Array]:
    """Return the sorted keys, and each input row's index in them. Dropped rows have keys too."""
    columns = (Table(table)[item] if isinstance(item, str) else item for item in items)
    all_labels = [convert_to_labels(read_column(column, "by")) for column in columns]
    has_key = np.all([labels.codes >= 0 for labels in all_labels], axis=0)
    levels, level_codes = [], []
    for labels in (labels[has_key] for labels in all_labels):
        ordered = pd.Index(Levels.from_labels(labels).get_ordered_levels(), tupleize_cols=False)
        ranks = ordered.get_indexer(pd.Index(labels.levels, tupleize_cols=False))
        levels.append(ordered)
        level_codes.append(ranks[labels.codes])
    names = [item if isinstance(item, str) else getattr(item, "name", None) for item in items]
    codes = np.full(len(has_key), -1)
    if len(items) == 1:
        codes[has_key] = level_codes[0]
        return levels[0].rename(names[0]), codes
    codes[has_key], keys = pd.MultiIndex(levels, level_codes).factorize(sort=True)
    return keys.set_names(names), codes


def _read_responses(Y: Any, X: object) -> pd.DataFrame | DeviceMatrix:
    if is_on_device(Y) and Y.ndim == 2 and Y.size and Y.dtype.kind in "fiub":
        predictors = convert_predictors(X)
        if isinstance(predictors, DeviceMatrix) and len(Y) == predictors.row_count:
            return replace(predictors, array=predictors.align_vector(Y))
    if isinstance(Y, pd.DataFrame):
        return Y
    if is_table(Y):
        table = Table(Y)
        return pd.DataFrame({name: table[name].array for name in table.names})
    if scipy.sparse.issparse(Y) and Y.ndim == 2:
        check_array_size(
            "A dense copy of Y", Y.shape[0], Y.shape[1], "Fit fewer columns at a time."
        )
        return pd.DataFrame(Y.toarray(), copy=False)
    with suppress(ValueError):  # rows of unequal length
        if np.ndim(Y) == 2:  # pandas reads a masked entry as missing
            return pd.DataFrame(Y if np.ma.isMaskedArray(Y) else np.asarray(Y), copy=False)
    raise DataError(
        "fit_many() requires by=, or (X, Y) with a column of Y for each fit. For a single fit, use "
        "pg.glm."
    )


def _check_in_memory(*arguments: object) -> None:
    if any(map(is_dask, arguments)):
        raise DataError("fit_many() requires data in memory; got Dask data. Call .compute() on it.")
