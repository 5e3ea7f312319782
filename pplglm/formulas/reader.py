"""Read the observations of a ``(formula, data)`` call, and create their encoder.

formulaic parses the formula and supplies its transforms, contrasts and names. This package builds
the columns one block at a time, so that no design matrix is stored and every value is validated.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.data.columns import Column, Labels
from pplglm.data.issues import is_named_in_formula
from pplglm.data.levels import Levels
from pplglm.data.observations import (
    Observations,
    RowSelection,
    collect_unused_units,
    get_source_columns,
    read_row_arguments,
    select_row_arguments,
    select_rows,
    select_settable_arguments,
)
from pplglm.data.table import Table, check_same_rows
from pplglm.data.totals import check_no_total_row
from pplglm.formulas.coding import ColumnLayout, SmoothCoding, merge_layouts
from pplglm.formulas.encoder import FormulaEncoder
from pplglm.formulas.evaluation import (
    PRECOMPUTE_OR_TRANSFORM_REMEDY,
    PRECOMPUTE_REMEDY,
    apply_selection,
    compute_missing_masks,
    convert_to_column,
    evaluate_expressions,
    list_source_columns,
)
from pplglm.formulas.expressions import Categorical, Expression, RowSample, Value, parse_columns
from pplglm.formulas.fixed_factors import FixedFactor, convert_to_sorted_labels
from pplglm.formulas.groups import create_group_codings
from pplglm.formulas.smooth_syntax import parse_smooths
from pplglm.formulas.syntax import ParsedFormula, parse_formula, split_formula

_MAX_REFERENCE_ROWS = 500

type _Vector = np.ndarray | pd.Series | pd.Categorical | list[object]


@dataclass
class FormulaReader:
    syntax: ParsedFormula
    expressions: dict[str, Expression]
    caller_vectors: dict[str, _Vector]
    """The vectors in the caller's namespace that the formula uses as columns."""
    is_partitioned: bool
    """Whether the data is read by partition, in which case no factor may depend on other rows."""
    formulas: dict[str, ParsedFormula]
    """The main one under ``""``, and each parameter's. ``syntax`` has the terms of them all."""
    cross_row_factors: set[str] = field(default_factory=set)
    """The factors whose value in one row was detected to depend on other rows."""

    @classmethod
    def from_formula(
        cls,
        formula: str,
        table: Table,
        namespace: Mapping[str, object],
        row_arguments: Mapping[str, object],
        is_partitioned: bool,
        parameter_formulas: Mapping[str, str],
    ) -> "FormulaReader":
        """Parse ``formula``, resolving its names in ``table`` and then in ``namespace``."""
        lhs, all_text = split_formula(formula)[0], " ".join([formula, *parameter_formulas.values()])
        vectors = {} if is_partitioned else _find_caller_vectors(namespace, all_text, table)
        columns = {*table.names, *vectors}

        def create_expression(syntax: ParsedFormula, name: str) -> Expression:
            if syntax.is_code[name]:
                return Expression.from_source(name, columns, namespace)
            return Expression(name, (name,))

        dot_columns: tuple[str, ...] = ()
        if "." in all_text:  # it excludes the columns that the row arguments and the response read
            syntax = parse_formula(f"{lhs} ~ 1", ())
            excluded = set(create_expression(syntax, syntax.response).columns)
            for argument in row_arguments.values():
                excluded.update(get_source_columns(argument))
            dot_columns = tuple(name for name in table.names if name not in excluded)
        texts = {"": formula} | {name: f"{lhs} ~ {rhs}" for name, rhs in parameter_formulas.items()}
        formulas = {
            name: parse_smooths(parse_formula(text, dot_columns), namespace)
            for name, text in texts.items()
        }
        syntax = reduce(ParsedFormula.merge_formula, formulas.values())
        if (kind := syntax.special_terms) and is_partitioned:
            raise DataError(
                f"{kind[0].capitalize()} require in-memory data; got Dask data. Call .compute() on "
                "the columns that the formula uses, and fit the result."
            )
        expressions = {name: create_expression(syntax, name) for name in syntax.is_code}
        used_columns = list_source_columns(expressions.values())
        table.check_columns(name for name in (*used_columns, *syntax.names) if name not in vectors)
        used_vectors = {name: vector for name, vector in vectors.items() if name in used_columns}
        return cls(syntax, expressions, used_vectors, is_partitioned, formulas)

    def add_intercept(self) -> "FormulaReader":
        main = self.formulas[""]
        terms = tuple(dict.fromkeys([(), *main.terms]))
        return replace(self, formulas=self.formulas | {"": main._replace(terms=terms)})

    @property
    def columns(self) -> list[str]:
        return list_source_columns(self.expressions.values())

    def read_observations(
        self, data: Any, row_arguments: Mapping[str, object]
    ) -> Observations[dict[str, Value]]:
        """Select the usable rows of ``data``, and evaluate every factor on them."""
        table = data if isinstance(data, Table) else Table(data)
        series = self._collect_series(table)
        arguments = read_row_arguments(row_arguments, table, len(table.index), table.labelled_index)
        parsed = parse_columns(series)
        missing_masks = compute_missing_masks(self.expressions.values(), parsed)
        selection = select_rows(missing_masks, arguments, table.compute_blank_mask)
        _check_numeric_totals(table, parsed, arguments, selection)
        index = selection.take_rows(table.index)
        y_name = self.syntax.response
        unused_units = collect_unused_units(arguments, selection)
        if not len(index):
            return Observations({}, np.empty(0), y_name, {}, index, selection, None, unused_units)
        series, parsed = apply_selection(series, parsed, selection)
        selected_arguments = select_row_arguments(arguments, selection)
        freq_weights = selected_arguments.get("freq_weights")
        expressions = self.expressions.values()
        values = evaluate_expressions(expressions, series, parsed, index, freq_weights)
        self._record_cross_row_factors(values, series, parsed, freq_weights)
        for name in {*chain(*self.syntax.fixed_terms)} - {*self.syntax.factors}:
            values[name] = convert_to_sorted_labels(values[name], name)
        # Marginal averages can set the columns that the offset and the family read, too.
        row_indices = slice(None) if selection.kept_indices is None else selection.kept_indices
        for argument in select_settable_arguments(row_arguments).values():
            series |= {name: table[name].iloc[row_indices] for name in get_source_columns(argument)}
        y = convert_to_column(values[y_name], y_name)
        return Observations(
            values, y, y_name, selected_arguments, index, selection, series, unused_units
        )

    def _collect_series(self, table: Table) -> dict[str, pd.Series]:
        series = {name: table[name] for name in self.columns if name not in self.caller_vectors}
        for name, vector in self.caller_vectors.items():
            check_same_rows(vector, name, len(table.index), table.labelled_index)
            dtype = object if isinstance(vector, list) else None  # floats would round long ids
            series[name] = pd.Series(vector, dtype=dtype).set_axis(table.index)
        return series

    def _record_cross_row_factors(
        self,
        values: dict[str, Value],
        series: dict[str, pd.Series],
        parsed: dict[str, Column],
        freq_weights: Array | None,
    ) -> None:
        """Record the factors that depend on other rows. Raise if that makes their values wrong."""
        for factor, expression in self.expressions.items():
            if not expression.is_row_wise(values[factor], series, parsed):
                self.cross_row_factors.add(factor)
                is_weighted = freq_weights is not None and (freq_weights != 1).any()
                if is_weighted and expression.columns and not self.is_partitioned:
                    raise DataError(
                        f"The term {factor!r} depends on the other rows, and would ignore their "
                        f"freq_weights. {PRECOMPUTE_OR_TRANSFORM_REMEDY}."
                    )
            if self.is_partitioned and (expression.state or factor in self.cross_row_factors):
                raise DataError(
                    f"The term {factor!r} depends on the whole dataset, but Dask partitions are "
                    f"evaluated separately. {PRECOMPUTE_REMEDY}, with Dask."
                )

    def collect_levels(self, predictors: dict[str, Value]) -> dict[str, Levels]:
        """Collect the levels of each categorical factor that has design matrix columns."""
        factors = self.syntax.factors
        return {
            name: Levels.from_labels(value.labels)
            for name, value in predictors.items()
            if name in factors and isinstance(value, Categorical)
        }

    def create_encoder(
        self, levels: dict[str, Levels], sample: Observations[dict[str, Value]]
    ) -> FormulaEncoder:
        """Create the encoder from the ``levels`` of all rows and the values in ``sample``."""
        values = sample.predictors
        syntax = self.syntax
        factors = {
            name: self.expressions[name] for name in syntax.factors + syntax.grouping_factors
        }
        counts = sample.row_arguments.get("freq_weights")
        smooths = {
            name: SmoothCoding.from_term(name, term, values, levels, counts)
            for name, term in syntax.smooths.items()
        }
        create_layout = partial(
            ColumnLayout.from_terms, values=values, levels=levels, smooths=smooths
        )
        freq_weights = np.broadcast_to(1.0, len(sample.y)) if counts is None else counts
        assert sample.variables is not None
        code_columns = list_source_columns(
            expression for expression in factors.values() if expression.code is not None
        )
        discrete_factors = {
            name
            for name in factors
            if isinstance(value := values[name], Categorical) or value.values.dtype == bool
        }
        reference_samples = {
            name: _create_reference_sample(expression, values[name], sample.variables)
            for name, expression in factors.items()
            if not all(isinstance(value, np.ufunc | Number) for value in expression.scope.values())
        }
        is_response_row_wise = syntax.response not in self.cross_row_factors
        layouts = {name: create_layout(formula.terms) for name, formula in self.formulas.items()}
        if syntax.fixed_terms:  # they span the intercept
            layouts[""] = replace(layouts[""], has_intercept=False)
        fixed_layout, formula_columns = merge_layouts(layouts)
        fixed_factors = (FixedFactor.from_term(term, values) for term in syntax.fixed_terms)
        return FormulaEncoder(
            fixed_layout=fixed_layout,
            groups=tuple(
                replace(coding, source=name)
                for name, formula in self.formulas.items()
                for coding in create_group_codings(
                    formula.groups, values, create_layout, freq_weights
                )
            ),
            formula_columns=formula_columns,
            fixed_factors=tuple(sorted(fixed_factors, key=lambda factor: -factor.level_count)),
            response=self.expressions[syntax.response] if is_response_row_wise else None,
            expressions=list(factors.values()),
            cross_row_factors=sorted(self.cross_row_factors & set(factors)),
            dtypes={name: sample.variables[name].dtype for name in code_columns},
            discrete=discrete_factors,
            reference_samples=reference_samples,
        )


def _find_caller_vectors(
    namespace: Mapping[str, object], formula: str, table: Table
) -> dict[str, _Vector]:
    """Find the variables that ``formula`` names and that have one value per row of ``table``."""
    return {
        name: vector
        for name in namespace
        if name in formula and is_named_in_formula(name, formula) and name not in table
        if isinstance(vector := namespace[name], np.ndarray | pd.Series | pd.Categorical | list)
        and getattr(vector, "shape", None) in (None, table.index.shape)
        and len(vector) == len(table.index)
    }


def _check_numeric_totals(
    table: Table, parsed: dict[str, Column], arguments: dict[str, Column], selection: RowSelection
) -> None:
    """Raise if a row holds the totals of the numeric columns and weights."""
    weights = [arguments[key] for key in arguments.keys() & {"weights", "freq_weights"}]
    numeric = [
        column
        for column in (*parsed.values(), *weights)
        if not isinstance(column, Labels) and column.dtype != bool
    ]
    if numeric:
        check_no_total_row(
            numeric[0], lambda: numeric, table, table.labelled_index, selection.kept_indices
        )


def _create_reference_sample(
    expression: Expression, value: Value, series: dict[str, pd.Series]
) -> RowSample:
    """Copy evenly spaced rows, against which to verify ``expression`` before each prediction."""
    parsed = parse_columns({name: series[name] for name in expression.columns})
    row_indices = slice(None, None, len(value[0]) // _MAX_REFERENCE_ROWS + 1)
    return deepcopy(expression.create_sample(value, series, parsed, row_indices))
