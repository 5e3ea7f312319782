"""Format an error message that lists all the data issues of a table."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from keyword import iskeyword

from pplglm.core.errors import DataError
from pplglm.data.text import DATES, IDENTIFIERS, NUMERIC_TEXT, SPELLING_VARIANTS, DataIssue

_MAX_EXEMPT_LEVELS = 8
"""A column with at most this many levels is never treated as an identifier."""

_MAX_LISTED_COLUMNS = 30


class UnusableRowsError(DataError):
    """Issues detected in the complete rows. An inspection of all rows can detect more."""

    def __init__(self, message: str, incomplete_columns: Collection[str] = ()) -> None:
        super().__init__(message)
        self.incomplete_columns = incomplete_columns


def is_mostly_unique(level_count: int, row_count: float, min_fraction: float) -> bool:
    return level_count > max(_MAX_EXEMPT_LEVELS, min_fraction * row_count)


def is_named_in_formula(name: str, formula: str) -> bool:
    """Return whether ``formula`` names the column explicitly, rather than through ``.``."""
    return bool(re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", formula))


def describe_issues(issues: Iterable[DataIssue], formula: str) -> list[str]:
    """Return one line for each kind of issue, listing the affected columns."""
    groups = defaultdict(list)
    for issue in issues:
        groups[issue.kind, issue.remedy].append(issue)
    lines = []
    for (kind, remedy), group in groups.items():
        names = [issue.name for issue in group]
        listed = group[:_MAX_LISTED_COLUMNS]
        details = ", ".join(f"{issue.name!r} ({issue.evidence})" for issue in listed)
        if omitted_count := len(group) - len(listed):
            details += f" and {omitted_count:,} more"
        line = f"{kind}: {details}. {remedy or describe_column_removal(names, formula)}."
        name, is_explicit = quote_term(names[0]), is_named_in_formula(names[0], formula)
        can_be_categorical = kind in (NUMERIC_TEXT, DATES, SPELLING_VARIANTS)
        if formula and (can_be_categorical or (kind == IDENTIFIERS and is_explicit)):
            replacement = f"C({name})" if is_explicit else f"- {name} + C({name})"
            line += f' If the values are categories, write "{replacement}".'
        lines.append(line)
    return lines


def format_message(lines: list[str]) -> str:
    return "\n- ".join([f"The data has {len(lines)} issues:", *lines]) if lines[1:] else lines[0]


def describe_column_removal(names: list[str], formula: str) -> str:
    """Return the instruction for removing the columns ``names`` from the model."""
    if not formula:
        return f"Use X.drop(columns={names})"
    suffix = " ".join(f"- {quote_term(name)}" for name in names)
    instruction = f'End the formula with "{suffix}"'
    if any(is_named_in_formula(name, formula) for name in names) and re.search("[*:/(]", formula):
        instruction += ", and remove them from other terms"
    return instruction


def quote_term(name: str) -> str:
    """Quote a column name for a formula. Return a call such as ``I(x)`` unchanged."""
    return name if re.fullmatch(r"[\w.]+\(.*\)", name) else quote_name(name)


def quote_name(name: str) -> str:
    return name if name.isidentifier() and not iskeyword(name) else f"`{name}`"
