"""Parse a formula with formulaic: its terms, and which factors need a baseline level."""

import ast
import re
from collections.abc import Callable
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import pandas as pd
from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import Factor, Term, Token

from pplglm.core.errors import DataError
from pplglm.data.issues import quote_name

_GROUP_SYNTAX_REMEDY = (
    "Write random effects in brackets, each added by itself: y ~ x + (1 + x | g). Write fixed "
    "effects after one bar: y ~ x | g + h."
)
_QUOTED_PATTERN = r"""`[^`]*`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""


Terms = tuple[tuple[str, ...], ...]
"""Each term's factors. The intercept has none."""


class GroupTerm(NamedTuple):
    """``(terms | grouping_factors)``, or the same with ``||`` if ``is_correlated`` is false."""

    terms: Terms
    grouping_factors: tuple[str, ...]
    is_correlated: bool


class MarginOptions(NamedTuple):
    factor: str
    knot_count: int | None
    is_cyclic: bool
    knots: tuple[float, ...] | None


class SmoothTerm(NamedTuple):
    """A call of ``s()`` or ``te()``, whose variables are factors in their own right."""

    margins: tuple[MarginOptions, ...]
    by: str | None

    @property
    def factors(self) -> list[str]:
        return [*(margin.factor for margin in self.margins), *filter(None, [self.by])]


class ParsedFormula(NamedTuple):
    response: str
    terms: Terms
    groups: tuple[GroupTerm, ...]
    is_code: dict[str, bool]
    """For the response and every factor, whether it is Python code rather than a column name."""
    names: tuple[str, ...]
    """The column names on the right-hand side, including those of subtracted terms."""
    smooths: dict[str, SmoothTerm] = {}  # noqa: RUF012 (never modified)
    fixed_terms: Terms = ()
    """Those after the bar, whose effects are absorbed."""

    def merge_formula(self, other: "ParsedFormula") -> "ParsedFormula":
        """Return a formula that reads what both do. They have the same response."""
        terms, groups = self.terms + other.terms, self.groups + other.groups
        is_code, names = self.is_code | other.is_code, self.names + other.names
        smooths, fixed_terms = self.smooths | other.smooths, self.fixed_terms + other.fixed_terms
        return ParsedFormula(self.response, terms, groups, is_code, names, smooths, fixed_terms)

    @property
    def factors(self) -> list[str]:
        """The factors that are encoded as columns of fixed effects or random effects."""
        terms = [*self.terms, *(term for group in self.groups for term in group.terms)]
        names = (name for term in terms for name in term)
        inputs = (self.smooths[name].factors if name in self.smooths else [name] for name in names)
        return list(dict.fromkeys(chain.from_iterable(inputs)))

    @property
    def special_terms(self) -> list[str]:
        """The kinds of term that are more than columns."""
        kinds = {
            "random effects": self.groups,
            "smooths": self.smooths,
            "fixed effects": self.fixed_terms,
        }
        return [kind for kind, terms in kinds.items() if terms]

    @property
    def grouping_factors(self) -> list[str]:
        """The factors to the right of ``|``: in the group terms, or of the fixed effects."""
        terms = *(group.grouping_factors for group in self.groups), *self.fixed_terms
        return list(dict.fromkeys(name for term in terms for name in term))


@lru_cache(128)
def parse_formula(formula: str, dot_columns: tuple[str, ...]) -> ParsedFormula:
    """Parse ``formula``, expanding ``.`` to the ``dot_columns`` that are not grouping factors."""
    lhs, rhs = split_formula(formula)
    rhs, fixed_source = _split_fixed_terms(rhs)
    rhs, group_sources = _split_group_terms(rhs)
    is_code: dict[str, bool] = {}
    names: list[str] = []

    def parse_terms(text: str, dot_columns: tuple[str, ...] = ()) -> Terms:
        tokens = list(tokenize(text))
        _check_no_bare_powers(formula, tokens)
        terms, is_factor_code = _parse_tokens(formula, tokens, dot_columns)
        is_code.update(is_factor_code)
        names.extend(token.token for token in tokens if token.kind is Token.Kind.NAME)
        return terms

    try:
        response, is_response_code = parse_variable(lhs)
        groups = tuple(
            GroupTerm(parse_terms(effects_source), factors, operator == "|")
            for effects_source, operator, factors_source in group_sources
            for factors in parse_terms(f"0 + {factors_source}") or [()]
        )
        if not all(group.grouping_factors for group in groups):
            raise DataError(
                f"In {formula!r}, a column must follow the bar (|). {_GROUP_SYNTAX_REMEDY}"
            )
        fixed_terms = tuple(filter(None, parse_terms(fixed_source))) if fixed_source else ()
        grouping_factors = {name for group in groups for name in group.grouping_factors}
        grouping_factors |= {name for term in fixed_terms for name in term}
        terms = parse_terms(
            rhs, tuple(name for name in dot_columns if name not in grouping_factors)
        )
    except (FormulaicError, SyntaxError) as error:
        raise _create_parse_error(formula, str(error)) from None
    group_terms = [term for group in groups for term in (*group.terms, group.grouping_factors)]
    if (response,) in (*terms, *group_terms, *fixed_terms):
        raise DataError(f"{response!r} is on both sides of the formula. Remove it from the right.")
    is_code = {response: is_response_code} | is_code
    return ParsedFormula(response, terms, groups, is_code, tuple(names), fixed_terms=fixed_terms)


def _split_fixed_terms(rhs: str) -> tuple[str, str]:
    """Split at a bar outside all brackets. After it, fixest's ``a^b`` means ``a:b``."""
    masked = mask_nested(rhs, max_depth=0)
    if masked.count("|") != 1:
        return rhs, ""
    index = masked.index("|")
    fixed = "".join(":" if mask == "^" else c for c, mask in zip(rhs, masked))[index + 1 :]
    if not fixed.strip() or "[" in mask_nested(fixed, max_depth=1):
        raise DataError(
            f"Only factors may follow the bar, as in y ~ x | worker + firm; got {fixed.strip()!r}. "
            "For a slope in each level, write x:C(firm) before the bar."
        )
    return rhs[:index].strip() or "1", fixed


def _split_group_terms(rhs: str) -> tuple[str, list[tuple[str, str, str]]]:
    """Return ``rhs`` without its group terms, and the effects, operator and factors of each."""
    masked = mask_nested(rhs, max_depth=1)
    remainder = ""
    group_sources = []
    end = 0
    for match in re.finditer(r"(?:^|\+)\s*\(([^()|]*)(\|\|?)([^()|]*)\)\s*(?=[-+]|$)", masked):
        remainder += rhs[end : match.start()]
        end = match.end()
        group_sources.append((rhs[slice(*match.span(1))], match[2], rhs[slice(*match.span(3))]))
    remainder += rhs[end:]
    return "1" if group_sources and not remainder.strip() else remainder, group_sources


def split_offsets(formula: str) -> tuple[str, list[str]]:
    """Return the formula without its terms ``offset(code)``, and the code of each."""
    lhs, rhs = split_formula(formula)
    remainder = ""
    offsets = []
    end = 0
    for match in re.finditer(r"(?:^|\+)\s*offset(\(_*\))\s*(?=[-+|]|$)", _mask_arguments(rhs)):
        remainder += rhs[end : match.start()]
        end = match.end()
        offsets.append(rhs[match.start(1) + 1 : match.end(1) - 1].strip())
    remainder += rhs[end:]
    if re.search(r"-\s*offset\(", _mask_arguments(remainder)):
        raise DataError("An offset cannot be subtracted. For - offset(t), write + offset(-t).")
    return (f"{lhs} ~ {remainder.strip() or 1}" if offsets else formula), offsets


def _mask_arguments(text: str) -> str:
    """Replace each character inside the outermost parentheses with an underscore."""
    pairs = zip(mask_nested(text, max_depth=0), mask_nested(text, max_depth=1))
    return "".join(inner if inner in "()" else outer for outer, inner in pairs)


def mask_nested(text: str, max_depth: int) -> str:
    """Replace each character that is quoted, or nested deeper than ``max_depth``, with ``_``."""
    masked = []
    depth = 0
    for character in re.sub(_QUOTED_PATTERN, lambda match: "_" * len(match[0]), text):
        depth += character in "([{"
        masked.append(character if 0 <= depth <= max_depth else "_")
        depth -= character in ")]}"
    return "".join(masked)


def split_formula(formula: str) -> tuple[str, str]:
    """Split ``formula`` at its only ``~`` outside all quotes and brackets."""
    indices = [match.start() for match in re.finditer("~", mask_nested(formula, max_depth=0))]
    if len(indices) != 1 or not formula[: indices[0]].strip():
        raise DataError(
            f"The formula {formula!r} must have one response and one set of terms, as in "
            "'y ~ x + z'. Check its ~ and its brackets."
        )
    return formula[: indices[0]].strip(), formula[indices[0] + 1 :]


def replace_backticked_names(code: str, replacement: Callable[[str], str]) -> str:
    def replace_match(match: re.Match[str]) -> str:
        return replacement(match[0][1:-1]) if match[0][0] == "`" else match[0]

    return re.sub(_QUOTED_PATTERN, replace_match, code)


def parse_variable(text: str) -> tuple[str, bool]:
    """Return the name of a response or an argument, and whether it is code, as arithmetic is."""
    match_name = re.compile(r"[\w.]+|`[^`]*`").fullmatch
    if not match_name(text):
        text = re.sub(r"^\{(.*)\}$", r"\1", text)
        text = re.sub(
            _QUOTED_PATTERN + r"|\^", lambda match: "**" if match[0] == "^" else match[0], text
        )
        text = _normalize_code(text)
    return (text.strip("`"), False) if match_name(text) else (text, True)


def _parse_tokens(
    formula: str, tokens: list[Token], dot_columns: tuple[str, ...]
) -> tuple[Terms, dict[str, bool]]:
    """Return the terms, and whether each factor is code.

    formulaic receives only aliases: it mangles some names, and parses `1` as the intercept.
    """
    aliases: dict[tuple[str, bool], str] = {}

    def assign_alias(name: str, is_code: bool = False) -> str:
        return aliases.setdefault((name, is_code), f"_f{len(aliases)}")

    def format_token(token: Token) -> str:
        if token.kind is Token.Kind.PYTHON:
            return assign_alias(_normalize_code(token.token), True)
        if token.kind is Token.Kind.NAME:
            return assign_alias(token.token)
        return "%in%" if token.token == "in" else token.token

    text = " ".join(map(format_token, tokens))
    context = {"__formulaic_variables_available__": [assign_alias(name) for name in dot_columns]}
    factors_by_alias = {alias: factor for factor, alias in aliases.items()}
    try:
        rhs = Formula(f"response ~ {text}", _context=context).rhs  # type: ignore[attr-defined]
    except FormulaicError as error:
        reason = re.sub(r"\b_f\d+\b", lambda match: factors_by_alias[match[0]][0], str(error))
        raise _create_parse_error(formula, reason) from None
    if isinstance(rhs, tuple):
        raise DataError(
            f"The formula {formula!r} must have one set of terms. {_GROUP_SYNTAX_REMEDY}"
        )
    terms = [[] if str(term) == "1" else [factor.expr for factor in term.factors] for term in rhs]
    if any(alias not in factors_by_alias for term in terms for alias in term):
        raise DataError(f"In {formula!r}, write arithmetic inside I(), as in I(2 * x).")
    is_code = dict(factors_by_alias[alias] for term in terms for alias in term)
    return tuple(tuple(factors_by_alias[alias][0] for alias in term) for term in terms), is_code


def _normalize_code(code: str) -> str:
    """Return ``code`` in canonical form, so that whitespace does not distinguish factors."""
    escaped = replace_backticked_names(code, lambda name: f" _hex_{name.encode().hex()}_ ")
    normalized = ast.unparse(ast.parse(escaped.strip(), mode="eval"))
    return re.sub(
        r"_hex_([0-9a-f]*)_", lambda match: f"`{bytes.fromhex(match[1]).decode()}`", normalized
    )


def _create_parse_error(formula: str, reason: str) -> DataError:
    reason = reason.splitlines()[0]
    remedy = "Put backticks around names with spaces or symbols, `my column`, and I() around code."
    remedy = _GROUP_SYNTAX_REMEDY if "`|`" in reason else remedy
    if re.search(r"\bas\.factor\(", formula):
        remedy = "Write C(x) for as.factor(x)."
    elif reason.startswith("Numeric literals"):  # formulaic suggests a syntax that is unsupported
        reason = "it has a number as a term."
        remedy = "Write arithmetic inside I(): I(2 * x)."
    return DataError(f"The formula {formula!r} could not be parsed: {reason} {remedy}")


@lru_cache(128)
def compute_full_rank_blocks(
    terms: Terms, spanning_factors: frozenset[str]
) -> list[list[tuple[tuple[str, bool], ...]]]:
    """Return each term's column blocks, as pairs of a factor and whether it drops its baseline.

    ``spanning_factors`` are those whose columns sum to one. Which of them drop a column depends
    only on the formula, so formulaic is run on a placeholder table of two rows.
    """
    if not spanning_factors:
        return [[tuple((name, False) for name in term)] for term in terms]
    names = list(dict.fromkeys(name for term in terms for name in term))
    aliases = {name: f"f{k}" for k, name in enumerate(names)}
    placeholder_table = pd.DataFrame(
        {
            aliases[name]: pd.Categorical(["a", "b"]) if name in spanning_factors else [0.0, 1.0]
            for name in names
        }
    )
    intercept = [Factor("1", eval_method="literal")]
    aliased_terms = [
        Term([Factor(aliases[name], eval_method="lookup") for name in term] or intercept)
        for term in terms
    ]
    matrix = Formula(aliased_terms, _ordering="none").get_model_matrix(placeholder_table)
    return [
        [
            tuple((names[int(scoped.factor.expr[1:])], scoped.reduced) for scoped in block.factors)
            for block in term.scoped_terms
        ]
        for term in matrix.model_spec.structure
    ]


def _check_no_bare_powers(formula: str, tokens: list[Token]) -> None:
    """Raise for ``x**2`` outside ``I()``: it crosses x with itself, which silently gives x."""
    for index, operator in enumerate(tokens):
        if operator.token not in ("**", "^"):
            continue
        base = _find_last_operand(tokens[:index])
        names = {
            token.token for token in base if token.kind in (Token.Kind.NAME, Token.Kind.PYTHON)
        }
        symbols = {token.token for token in base}
        if "." not in symbols and (len(names) == 1 or "+" not in symbols):
            text = "".join(
                quote_name(token.token) if token.kind is Token.Kind.NAME else token.token
                for token in base
            )
            exponent = "".join(token.token for token in tokens[index + 1 : index + 2]) or "2"
            raise DataError(
                f"In {formula!r}, {text}{operator.token}... crosses terms and is not a "
                f"power. Write a power inside I() with **, as in I({text}**{exponent})."
            )


def _find_last_operand(tokens: list[Token]) -> list[Token]:
    """Return the last token or, if that is ``)``, the parenthesized group that it closes."""
    depth = 0
    for start in reversed(range(len(tokens))):
        depth += (tokens[start].token == ")") - (tokens[start].token == "(")
        if not depth:
            return tokens[start:]
    return tokens
