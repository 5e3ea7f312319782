"""Find all the issues of an in-memory table. This full scan runs only after a ``DataError``."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pplglm.core.errors import DataError, format_values
from pplglm.core.types import Array
from pplglm.data import text
from pplglm.data.columns import Column, Labels, is_missing, read_column
from pplglm.data.issues import (
    UnusableRowsError,
    describe_column_removal,
    describe_issues,
    format_message,
    is_mostly_unique,
    is_named_in_formula,
)
from pplglm.data.observations import WEIGHT_KEYWORDS, describe_missing, read_row_arguments
from pplglm.data.response import ResponseSummary
from pplglm.data.table import Table, check_same_rows
from pplglm.data.text import DataIssue
from pplglm.inputs.arrays import ArrayReader, get_response_name
from pplglm.inputs.summary import DesignRequest, Reader, ReaderInput

_ID_NAME = re.compile(r"(?i:(.*[\W_])?id|pid|rownames|unnamed: 0)|.*[a-z]I[dD]")


class _ModelColumns(NamedTuple):
    values: dict[str, Any]
    """The unvalidated values of each column to inspect, by name."""
    response_name: str
    untransformed_names: Collection[str]
    """The columns that the model uses without a transformation."""
    has_intercept: bool


def describe_all_issues[Predictors](
    error: DataError, reader: Reader[Predictors], data: ReaderInput, request: DesignRequest
) -> str:
    """Return the message of ``error``, extended with the other issues of the table."""
    table = data if request.formula else data[0]
    if not isinstance(table, Table):
        return str(error)
    if isinstance(reader, ArrayReader):
        model = _collect_array_columns(reader, table, data[1])
    else:
        incomplete_columns = (
            error.incomplete_columns if isinstance(error, UnusableRowsError) else ()
        )
        model = _collect_formula_columns(reader, table, incomplete_columns)
    row_count, response_name = len(table.index), model.response_name
    columns = {name: read_column(values, name) for name, values in model.values.items()}
    for name, column in columns.items():
        check_same_rows(column, name, row_count, None)
    argument_columns = read_row_arguments(request.row_arguments, table, row_count, None)
    row_mask = ~table.compute_blank_mask(np.arange(row_count))
    if not request.formula:
        row_mask |= ~is_missing(columns[response_name])
    for keyword in argument_columns.keys() & set(WEIGHT_KEYWORDS):
        row_mask &= argument_columns[keyword] != 0
    columns = {name: column[row_mask] for name, column in (columns | argument_columns).items()}
    if not row_mask.any() or not columns:
        return str(error)

    predictors = [name for name in model.untransformed_names if name != response_name]
    drops_missing = request.missing == "drop"
    inspector = _Inspector(columns, predictors, request.formula, drops_missing, model.has_intercept)
    lines = inspector.describe_columns()
    if response_name in columns:
        lines = _describe_response_issues(columns[response_name], response_name, request) + lines
    # The message of an error about one column begins with the column's quoted name.
    match = re.match(r"(?:The term )?('.*?' )", str(error))
    is_reported = isinstance(error, UnusableRowsError) or (match and match[1] in "".join(lines))
    if not (lines and is_reported) and str(error) not in lines:
        lines.insert(0, str(error))
    # An empty unnamed column results from a trailing separator, not from a misplaced header.
    nonempty = {name for name, column in columns.items() if not is_missing(column).all()}
    names = [name for name in table.names if name in nonempty or not name.startswith("Unnamed")]
    return format_message(lines) + text.suggest_csv_options(names)


def _collect_array_columns(reader: ArrayReader, table: Table, y: object) -> _ModelColumns:
    response_name = get_response_name(y)
    if response_name in reader.columns:
        response_name += " (the response)"
    values = {name: table[name] for name in reader.columns} | {response_name: y}
    return _ModelColumns(values, response_name, reader.columns, reader.intercept)


def _collect_formula_columns(
    reader: object, table: Table, incomplete_columns: Collection[str]
) -> _ModelColumns:
    from pplglm.formulas.reader import FormulaReader  # formulaic is slow to import

    assert isinstance(reader, FormulaReader)
    syntax = reader.syntax
    untransformed_names = [name for name in reader.columns if name in reader.expressions]
    values = {
        name: table[name] if name in table else reader.caller_vectors[name]
        for name in reader.columns
        if name in untransformed_names or name in incomplete_columns
    }
    grouping_names = set(syntax.grouping_factors) - set(syntax.factors)
    untransformed_names = [name for name in untransformed_names if name not in grouping_names]
    return _ModelColumns(values, syntax.response, untransformed_names, () in syntax.terms)


def _describe_response_issues(y: Column, name: str, request: DesignRequest) -> list[str]:
    y = y[~is_missing(y)]
    if not len(y):
        return []
    try:
        response_type, has_trials = request.family.response_type, "weights" in request.row_arguments
        summary = ResponseSummary.from_column(y, name, None, response_type)
        summary.create_response(name, response_type, len(y), request.event, has_trials)
    except DataError as error:
        return [str(error)]
    return []


@dataclass(frozen=True)
class _Inspector:
    """Includes the incomplete rows, because removing a column can make them complete."""

    columns: Mapping[str, Column]
    """Every column that the fit reads, excluding blank and zero-weight rows."""
    predictors: Collection[str]
    """The names of the columns that are untransformed predictors."""
    formula: str
    drops_missing: bool
    has_intercept: bool

    def describe_columns(self) -> list[str]:
        """Return one line for each kind of issue in the columns."""
        missing_masks = {name: is_missing(column) for name, column in self.columns.items()}
        detected = (self._detect_issue(name, missing_masks[name]) for name in self.predictors)
        issues = [issue for issue in detected if issue]
        identifiers = {issue.name for issue in issues if issue.kind == text.IDENTIFIERS}
        missing_counts = +Counter(
            {
                name: int(mask.sum())
                for name, mask in missing_masks.items()
                if name not in identifiers
            }
        )
        # Remove the predictors with the most missing values until enough rows are complete.
        is_complete = is_kept = _compute_complete_mask(missing_masks, missing_counts)
        required_names = missing_counts.keys() - self.predictors
        min_row_count = _compute_complete_mask(missing_masks, required_names).sum() / 2
        removed: list[str] = []
        for name, _ in missing_counts.most_common():
            if name in self.predictors and is_kept.sum() < min_row_count:
                removed.append(name)
                is_kept = _compute_complete_mask(missing_masks, missing_counts.keys() - removed)
        issues = [issue for issue in issues if issue.name not in removed]
        reported = {*removed, *(issue.name for issue in issues)}
        for name in self.predictors if self.has_intercept else ():
            if name not in reported and (issue := self._detect_constant_column(name, is_kept)):
                issues.append(issue)

        lines = describe_issues(issues, self.formula)
        missing_summary = (
            f"Of {len(is_kept):,} rows, {is_complete.sum():,} are complete. "
            f"{describe_missing(missing_counts)} Impute them"
        )
        if any(map(missing_counts.get, self.predictors)):
            missing_summary += ", or remove the columns with the most missing values"
        if removed:
            remedy = describe_column_removal(removed, self.formula)
            lines.append(
                f'{missing_summary}. {remedy}; then missing="drop" keeps {is_kept.sum():,}.'
            )
        elif missing_counts and is_kept.any() and not self.drops_missing:
            lines.append(describe_missing(missing_counts, include_remedy=True))
        elif is_kept.mean() < 0.5:
            lines.append(f"{missing_summary}.")
        return lines

    def _detect_issue(self, name: str, missing_mask: Array) -> DataIssue | None:
        column = self.columns[name]
        row_count = (~missing_mask).sum()
        is_explicit = is_named_in_formula(name, self.formula)
        if not isinstance(column, Labels):
            if infinite_count := np.isinf(column).sum():
                remedy = "Correct or remove them"
                return DataIssue("There are infinite values", name, f"{infinite_count:,}", remedy)
            is_id = _ID_NAME.fullmatch(name) and not is_explicit
            if is_id and is_mostly_unique(len(np.unique(column[~missing_mask])), row_count, 0.95):
                return DataIssue(text.IDENTIFIERS, name, "a serial number")
            return None
        if column.is_numeric:
            return None
        level_count = len(np.unique(column.codes[~missing_mask]))
        is_unique = is_mostly_unique(level_count, row_count, 0.95 if is_explicit else 0.6)
        issue = None
        if not column.is_declared:
            issue = text.detect_label_issue(name, column.levels, is_unique, row_count)
        if issue or self.formula:
            return issue
        evidence = format_values(column.levels, 2)
        remedy = "Use a formula, which creates dummy variables for categories"
        return DataIssue("X must be numeric, but has labels", name, evidence, remedy)

    def _detect_constant_column(self, name: str, row_mask: Array) -> DataIssue | None:
        column = self.columns[name][row_mask]
        values = column.to_array() if isinstance(column, Labels) else column
        if len(values) > 1 and (values == values[0]).all():
            evidence = format_values(values[:1])
            return DataIssue("Only one level or value in the usable rows", name, evidence)
        return None


def _compute_complete_mask(missing_masks: Mapping[str, Array], names: Iterable[str]) -> Array:
    """Return a mask of the rows that have no missing value in the columns ``names``."""
    is_complete = np.ones_like(next(iter(missing_masks.values())))
    for name in names:
        is_complete &= ~missing_masks[name]
    return is_complete
