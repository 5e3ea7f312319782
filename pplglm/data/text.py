"""Classify a column's text labels as numbers, dates, identifiers or categories."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from numbers import Real
from typing import Any, NamedTuple
from unicodedata import normalize

from pplglm.core.errors import format_values

_NUMERAL = re.compile(r"\s*[-+\u2212]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_NUMBER = re.compile(r"[-+\u2212(]?\s*[$€£]?\s*[.,]?\d[\d.,' \u00a0]*([eE][-+]?\d+)?\s*[%$€£)]?")
_DATE = re.compile(r"(\d{1,4}([-/. ])(\d\d?|[A-Za-z]{3,9})\2\d{1,4}|\d{4}-\d\d|\d\d?:\d\d)\b")
_PLACEHOLDER = re.compile(r"\W*|#?n\W?a\W?|nan|null|missing", re.IGNORECASE)
_IGNORED_CHARACTERS = re.compile(r"[\x00\u00ad\u200b-\u200f\ufeff]|\.\s*$")
_RANGE = re.compile(
    r"(?:[<>≤≥]=?|under|over|less than|more than) ?{n}"
    r"|{n} ?(?:\+|(?:or|and) (?:more|less|fewer|over|under|older))"
    r"|{n} ?(?:[-\u2013]|to) ?{n}".format(n=r"\$?\d[\d.,]*k?"),
    re.IGNORECASE,
)
_MAX_QUANTITY_LEVELS = 30
"""The maximum number of labels such as "10 mg" or "10-19" that are accepted as categories."""
_MAX_NUMERAL_LEVELS = 12

NUMERIC_TEXT = "Numbers stored as text"
DATES = "Columns of dates or times"
IDENTIFIERS = "An identifier, with a value for nearly every row"
SPELLING_VARIANTS = "Labels that differ only in case, spaces or encoding"

_COERCION_REMEDY = (
    'pd.to_numeric(column, errors="coerce"); in a fit, missing="drop" then drops the NaNs'
)


class DataIssue(NamedTuple):
    kind: str
    name: str
    evidence: str
    remedy: str = ""
    """Empty if the remedy is to remove the column."""


def sort_levels(levels: Collection[Hashable], casefold: bool = False) -> tuple[Hashable, ...]:
    """Sort numbers and numeric strings by value, followed by the other ``levels``."""
    numbers = {x: value for x in levels if (value := _parse_number(x, "$€£%")) is not None}
    # The levels are arbitrary user values, which may or may not support comparison.
    nonnumeric: list[Any] = [level for level in levels if level not in numbers]
    try:
        nonnumeric.sort()
    except TypeError:  # mixed types
        nonnumeric.sort(key=str)
    if all(isinstance(level, str) for level in nonnumeric):  # NFC composes combining accents
        nonnumeric.sort(key=lambda level: normalize("NFC", level.casefold() if casefold else level))
    return (*sorted(numbers, key=lambda level: (numbers[level], str(level))), *nonnumeric)


def is_nonnumeric_text(level: object) -> bool:
    return isinstance(level, str) and not _NUMBER.match(level.strip())


def detect_label_issue(
    name: str, levels: Collection[Hashable], is_mostly_unique: bool, row_count: float
) -> DataIssue | None:
    """Return an issue if ``levels`` were probably not intended as categories."""
    date_remedy = "Convert them to numbers, such as days elapsed (pd.to_datetime parses text)"
    if any(hasattr(level, "isoformat") for level in levels):
        return DataIssue(DATES, name, f"such as {min(map(str, levels))}", date_remedy)
    texts = [text for level in levels if not _PLACEHOLDER.fullmatch(text := str(level).strip())]
    # A unit is the suffix after the number. A few labels such as "10 mg" may be categories.
    units = Counter(text[match.end() :] for text in texts if (match := _NUMBER.match(text)))
    has_many_levels = len(texts) > _MAX_QUANTITY_LEVELS
    is_numeric = 2 * (units.total() if has_many_levels else units[""]) > len(texts)
    if is_numeric and 2 * sum(bool(_DATE.match(text)) for text in texts) > len(texts):
        return DataIssue(DATES, name, f"such as {min(texts)!r}", date_remedy)
    if is_mostly_unique and (not is_numeric or _is_identifier_format(texts, units)):
        return DataIssue(IDENTIFIERS, name, f"it would make {len(levels) - 1:,} columns")
    if is_numeric and not _is_numeric_factor(levels, texts, row_count):
        return create_numeric_text_issue(name, levels)
    if variants := find_spelling_variants(levels):
        return DataIssue(SPELLING_VARIANTS, name, format_values(variants), "Use one spelling")
    return None


def _is_numeric_factor(levels: Collection[Hashable], texts: list[str], row_count: float) -> bool:
    """Return whether the levels are a few repeated numerals or ranges such as "3+" or "10-19".

    A formatted number or a missing-value placeholder indicates a numeric column that failed to
    parse.
    """
    numbers = [text for text in texts if _NUMBER.match(text) and not _RANGE.fullmatch(text)]
    has_ranges = any(map(_RANGE.fullmatch, texts)) and all(map(str.isdecimal, numbers))
    max_levels = _MAX_QUANTITY_LEVELS if has_ranges else _MAX_NUMERAL_LEVELS
    if len(numbers) > max_levels or not all(map(_NUMERAL.fullmatch, numbers)):
        return False
    if not has_ranges and "None" in texts and not all(map(str.isdecimal, numbers)):
        return False  # str(None), although "None" among counts may mean zero
    return (has_ranges or len(texts) == len(levels)) and 2 * len(numbers) <= row_count


def create_numeric_text_issue(name: str, levels: Collection[Hashable]) -> DataIssue:
    """Report a level that fails to parse, preferring one such as "1,5" that coercion would lose."""
    unparsed = [x for x in levels if _parse_number(x) is None or "\u2212" in str(x)]
    formatted = [level for level in unparsed if _NUMBER.match(str(level).strip())]
    candidates = formatted or unparsed or levels
    example = max(candidates, key=lambda x: str(x) != str(x).strip(), default=None)
    first_step = "give read_csv decimal= or thousands=, or remove symbols with .str.replace"
    remedy = (
        f"First {first_step}. Then use {_COERCION_REMEDY}"
        if formatted
        else f"Use {_COERCION_REMEDY}"
    )
    return DataIssue(NUMERIC_TEXT, name, f"contains {example!r}", remedy)


def find_spelling_variants(levels: Iterable[Hashable]) -> tuple[Hashable, ...]:
    """Return two labels that differ only in case, spaces or encoding, or an empty tuple."""
    first_spellings: dict[str | float, Hashable] = {}
    for level in levels:
        first_spelling = first_spellings.setdefault(key := normalize_label(level), level)
        if key != "" and first_spelling is not level:
            return first_spelling, level
    return ()


def normalize_label(level: object) -> str | float:
    """Return a canonical form that is equal for all spelling variants of ``level``."""
    text = " ".join(_IGNORED_CHARACTERS.sub("", normalize("NFKC", str(level))).casefold().split())
    text = text.replace("t00:00:00", "")
    text = re.sub(r"(?<=\d{4}-\d\d-\d\d)(t| 00:00:00$)", " ", text).strip()
    if text.isdecimal() and len(text) < 100:  # a float would merge long ids
        return int(text)
    number = _parse_number(text)
    return text if number is None else float(number)


def suggest_csv_options(names: Collection[str]) -> str:
    """Suggest ``read_csv`` options if the column ``names`` indicate a misparsed file."""
    for separator in ";\t|,":
        if len(names) == 1 and any(separator in name for name in names):
            return f" The columns seem not to have been split: give read_csv sep={separator!r}."
    is_title = len(names) == 1 and any(" " in name for name in names)
    if is_title or any(re.fullmatch(r"Unnamed: [1-9]\d*", name) for name in names):
        return " If the names are in a later row of the file, give read_csv header= or skiprows=."
    return ""


def _parse_number(level: object, symbols: str = "") -> float | Real | None:
    if isinstance(level, str) and _NUMERAL.fullmatch(stripped := level.strip().strip(symbols)):
        return float(stripped.replace("\u2212", "-"))
    return level if isinstance(level, Real) else None


def _is_identifier_format(texts: list[str], units: Counter[str]) -> bool:
    """Return whether ``texts`` have a fixed digit count or mixed suffixes, unlike measurements."""
    is_fixed_width = all(text.isdigit() and len(text) == len(texts[0]) for text in texts)
    return is_fixed_width or len(texts) - max(units.values()) > max(10, len(texts) / 10)
