"""Encode the values of factors as named design matrix columns."""

import datetime
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import contrasts as formulaic_contrasts

from pplglm.core.errors import DataError, format_values
from pplglm.core.limits import MAX_FORMULA_COLUMNS, check_factorization_size
from pplglm.core.types import Array
from pplglm.data.columns import Labels, convert_to_labels, convert_to_numbers
from pplglm.data.levels import Levels
from pplglm.design.matrices import (
    ColumnGroup,
    ContrastColumns,
    DummyColumns,
    InteractionColumns,
    NumericColumns,
)
from pplglm.design.predictors import SOURCE_SEPARATOR
from pplglm.design.smooths import Smooth
from pplglm.design.splines import SplineBasis
from pplglm.formulas.evaluation import convert_to_column
from pplglm.formulas.expressions import Categorical, Numeric, Value
from pplglm.formulas.knots import create_basis
from pplglm.formulas.syntax import SmoothTerm, Terms, compute_full_rank_blocks


@dataclass(frozen=True)
class NumericCoding:
    factor: str
    names: tuple[str, ...]
    skipped_count: int = 0
    """The number of leading columns that are dropped for full rank."""
    has_both_levels: bool = False
    """Whether a boolean has a column for false before its column for true."""

    def encode_columns(self, value: Value) -> ColumnGroup:
        if isinstance(value, Categorical):
            value = Numeric(convert_to_numbers(value.labels, self.factor))
        if self.has_both_levels:
            return NumericColumns(np.hstack([1 - value.values, value.values]))
        return NumericColumns(value.values[:, self.skipped_count :])


@dataclass(frozen=True)
class CategoricalCoding:
    factor: str
    names: tuple[str, ...]
    levels: dict[Hashable, int]
    """The code of each level."""
    baseline: int | None = None
    """The code of the level that has no dummy column, if any."""
    contrast_matrix: Array | None = None
    """One row for each level, or ``None`` for dummy coding."""

    def encode_levels(self, value: Value) -> Array:
        """Return each row's level code, or -1 if its level is unseen or missing."""
        labels = get_labels(value)
        level_codes = [self.levels.get(level, -1) for level in labels.levels]
        if -1 in level_codes:
            level_codes = [
                code if code >= 0 else self._find_date_code(level)
                for code, level in zip(level_codes, labels.levels)
            ]
        return np.array([*level_codes, -1], np.min_scalar_type(-len(self.levels) - 1))[labels.codes]

    def _find_date_code(self, level: Hashable) -> int:
        """Match a date with a timestamp at midnight: table libraries differ in which they use."""
        if type(level) is datetime.date:
            return self.levels.get(pd.Timestamp(level), -1)
        if isinstance(level, pd.Timestamp) and level == level.normalize() and not level.tz:
            return self.levels.get(level.date(), -1)
        return -1

    def encode_columns(self, value: Value) -> ColumnGroup:
        codes = self.encode_levels(value)
        if codes.min() < 0:
            unseen_levels = set(get_labels(value)[codes < 0].to_array())
            raise DataError(
                f"{self.factor!r} has the level(s) {format_values(unseen_levels)}, not present in "
                f"the fitted data. The fitted levels are {format_values(self.levels)}. "
                'Recode or remove those rows; predict() also takes unseen="nan".'
            )
        if self.contrast_matrix is None:
            return DummyColumns(codes, len(self.names), self.baseline)
        return ContrastColumns(codes, self.contrast_matrix)


Coding = NumericCoding | CategoricalCoding


@dataclass(frozen=True)
class SmoothCoding:
    """A spline basis, times each column of any ``by``."""

    factor: str
    basis: SplineBasis
    margins: tuple[str, ...]
    by: Coding | None

    @classmethod
    def from_term(
        cls,
        name: str,
        term: SmoothTerm,
        values: dict[str, Value],
        levels: dict[str, Levels],
        freq_weights: Array | None,
    ) -> "SmoothCoding":
        margins = tuple(margin.factor for margin in term.margins)
        for factor in term.factors:
            value = values[factor]
            is_matrix = isinstance(value, Numeric) and value.values.shape[1] > 1
            if is_matrix or (isinstance(value, Categorical) and factor in margins):
                raise DataError(
                    f"In {name}, {factor!r} must be one column of numbers. Convert it, as dates "
                    "to days; or, for labels, write g + s(x, by=g) or (1 | g)."
                )
        points = read_points(margins, values)
        basis, by = create_basis(name, term.margins, points), None
        if term.by is not None:
            by = _create_coding(term.by, values[term.by], levels.get(term.by), is_reduced=False)
        is_slope = isinstance(by, NumericCoding) and not by.has_both_levels
        return cls(
            name, basis if is_slope else basis.centre_on_points(points, freq_weights), margins, by
        )

    @property
    def inputs(self) -> list[Coding]:
        return [*(NumericCoding(name, (name,)) for name in self.margins), *filter(None, [self.by])]

    @property
    def smooth_names(self) -> list[str]:
        """One for each column of ``by``, with its level."""
        if self.by is None:
            return [self.factor]
        return [self.factor + name.removeprefix(self.by.factor) for name in self.by.names]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(
            f"{name}[{j + 1}]" for name in self.smooth_names for j in range(self.basis.width)
        )

    def create_smooths(self, term: str, span: slice) -> Iterator[Smooth]:
        indices = np.arange(span.start, span.stop).reshape(-1, self.basis.width)
        by = None if self.by is None else self.by.factor
        for k, name in enumerate(self.smooth_names):
            yield Smooth(name, term, indices[k], self.basis, self.margins, by, k)

    def encode_inputs(self, values: dict[str, Value]) -> ColumnGroup:
        columns = self.basis.create_columns(read_points(self.margins, values))
        if self.by is None:
            return columns
        return InteractionColumns(columns, self.by.encode_columns(values[self.by.factor]))


type Block = list[Coding | SmoothCoding]
"""Its columns are the products of its codings' columns."""


@dataclass(frozen=True)
class ColumnLayout:
    """The design matrix columns of a sequence of terms."""

    has_intercept: bool
    blocks_by_term: dict[tuple[str, ...], list[Block]]

    @classmethod
    def from_terms(
        cls,
        terms: Terms,
        values: dict[str, Value],
        levels: dict[str, Levels],
        smooths: dict[str, SmoothCoding],
    ) -> "ColumnLayout":
        factors = {factor for term in terms for factor in term} - smooths.keys()
        spanning_factors = frozenset(name for name in factors if values[name].spans_intercept)
        term_blocks = compute_full_rank_blocks(terms, spanning_factors)
        blocks_by_term = {
            term: [
                [
                    smooths.get(factor)
                    or _create_coding(factor, values[factor], levels.get(factor), is_reduced)
                    for factor, is_reduced in block
                ]
                for block in filter(None, blocks)
            ]
            for term, blocks in zip(terms, term_blocks)
        }
        layout = cls(any(() in blocks for blocks in term_blocks), blocks_by_term)
        _check_column_count(layout.blocks)
        if "Intercept" in layout.names[1:] and layout.has_intercept:
            raise DataError("A column is named 'Intercept', as the intercept is. Rename it.")
        return layout

    @cached_property
    def blocks(self) -> list[Block]:
        return [block for blocks in self.blocks_by_term.values() for block in blocks]

    @cached_property
    def names(self) -> tuple[str, ...]:
        names = ["Intercept"] * self.has_intercept
        for block in self.blocks:
            names += reduce(_cross_names, (coding.names for coding in block))
        return tuple(names)

    @cached_property
    def term_slices(self) -> dict[tuple[str, ...], slice]:
        term_slices = {}
        start = int(self.has_intercept)
        for term, blocks in self.blocks_by_term.items():
            if column_count := sum(map(_count_columns, blocks)):
                term_slices[term] = slice(start, start + column_count)
                start += column_count
        return term_slices

    @cached_property
    def input_codings(self) -> list[Coding]:
        """The codings of the factors that the columns are computed from."""
        codings = (coding for block in self.blocks for coding in block)
        return [
            c
            for coding in codings
            for c in (coding.inputs if isinstance(coding, SmoothCoding) else [coding])
        ]

    @cached_property
    def smooth_codings(self) -> dict[tuple[str, ...], SmoothCoding]:
        return {
            term: block[0]
            for term, blocks in self.blocks_by_term.items()
            for block in blocks
            if isinstance(block[0], SmoothCoding)
        }

    def encode_blocks(self, values: dict[str, Value]) -> list[ColumnGroup]:
        def encode_columns(coding: Coding | SmoothCoding) -> ColumnGroup:
            if isinstance(coding, SmoothCoding):
                return coding.encode_inputs(values)
            return coding.encode_columns(values[coding.factor])

        return [reduce(InteractionColumns, map(encode_columns, block)) for block in self.blocks]


def merge_layouts(layouts: dict[str, ColumnLayout]) -> tuple[ColumnLayout, dict[str, Array]]:
    """Put the parameters' columns after the main formula's. Also return ``formula_columns``."""
    if len(layouts) == 1:
        return layouts[""], {}
    blocks_by_term, formula_columns, start = {}, {}, 1
    for name, layout in layouts.items():
        for term, blocks in layout.blocks_by_term.items():
            blocks_by_term[(name + SOURCE_SEPARATOR, *term) if name else term] = blocks
        slopes = range(start, start := start + len(layout.names) - layout.has_intercept)
        formula_columns[name] = np.array([*[0] * layout.has_intercept, *slopes], int)
    return ColumnLayout(layouts[""].has_intercept, blocks_by_term), formula_columns


def name_term(term: tuple[str, ...]) -> str:
    return ":".join(term).replace(SOURCE_SEPARATOR + ":", SOURCE_SEPARATOR)


def _cross_names(left: tuple[str, ...], right: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{left_name}:{right_name}" for right_name in right for left_name in left)


def _count_columns(block: Block) -> int:
    return math.prod(len(coding.names) for coding in block)


def _check_column_count(blocks: list[Block]) -> None:
    counts = {
        ":".join(coding.factor for coding in block): _count_columns(block) for block in blocks
    }
    if (column_count := sum(counts.values())) > MAX_FORMULA_COLUMNS:
        widest_term = max(counts, key=counts.__getitem__)
        raise DataError(
            f"The formula makes {column_count:,} columns, {counts[widest_term]:,} of them from "
            f"{widest_term!r}; the limit is {MAX_FORMULA_COLUMNS:,}. Group rare levels, or "
            "absorb it, as in y ~ x | worker + firm."
        )


def read_points(margins: tuple[str, ...], values: dict[str, Value]) -> list[Array]:
    """Return the values of a smooth's variables, in double precision."""
    columns = (convert_to_column(values[name], name) for name in margins)
    return [np.asarray(convert_to_numbers(x, name), float) for x, name in zip(columns, margins)]


def get_labels(value: Value) -> Labels:
    return value.labels if isinstance(value, Categorical) else convert_to_labels(value.values[:, 0])


def _create_coding(factor: str, value: Value, levels: Levels | None, is_reduced: bool) -> Coding:
    """Create the coding of ``factor``. ``is_reduced`` omits the dimension that other terms span."""
    if isinstance(value, Numeric):
        if value.column_names is None:
            if value.spans_intercept and not is_reduced:
                names = [f"{factor}[False]", f"{factor}[True]"]
                return NumericCoding(factor, tuple(names), has_both_levels=True)
            return NumericCoding(factor, (factor,))
        names = [f"{factor}[{name}]" for name in value.column_names]
        return NumericCoding(factor, tuple(names[is_reduced:]), int(is_reduced))
    assert levels is not None
    ordered_levels = (
        value.labels.levels if value.keeps_unused_levels else levels.get_ordered_levels()
    )
    if is_reduced and len(ordered_levels) == 1:
        raise DataError(
            f"{factor!r} has only one level, {format_values(ordered_levels)}, in the rows that are "
            "used, so it has no effect to estimate. Remove it from the formula."
        )
    try:
        return _create_categorical_coding(factor, ordered_levels, value.contrasts, is_reduced)
    except DataError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(
            f"The contrasts of {factor!r} are incompatible with its levels: {error}"
        ) from None


def _create_categorical_coding(
    factor: str, levels: tuple[Hashable, ...], contrasts: Any, is_reduced: bool
) -> CategoricalCoding:
    """Create a coding from ``contrasts``, the unvalidated argument of the user's ``C()``."""
    if contrasts is None:
        contrasts = formulaic_contrasts.TreatmentContrasts()
    elif isinstance(contrasts, type):
        contrasts = contrasts()
    elif not isinstance(contrasts, formulaic_contrasts.Contrasts):
        contrasts = formulaic_contrasts.CustomContrasts(contrasts)
    fields = contrasts.get_coding_column_names(list(levels), is_reduced)
    templates = contrasts.get_factor_format(levels, is_reduced).split("{field}")
    prefix, suffix = (template.format(name=factor) for template in templates)
    names = tuple([f"{prefix}{field}{suffix}" for field in fields])
    level_codes = dict(zip(levels, range(len(levels))))
    if isinstance(contrasts, formulaic_contrasts.TreatmentContrasts):
        baseline = level_codes[(set(levels) - set(fields)).pop()] if is_reduced else None
        return CategoricalCoding(factor, names, level_codes, baseline)
    check_factorization_size(len(levels), f"Use the default contrasts for {factor!r}.")
    matrix = np.asarray(contrasts.get_coding_matrix(list(levels), is_reduced), float)
    return CategoricalCoding(factor, names, level_codes, contrast_matrix=matrix)
