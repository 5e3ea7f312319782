"""Encode a group term such as ``(1 + x | g)`` as each row's level code and effect columns."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag

from pplglm.core.errors import CollinearityError, DataError, format_values
from pplglm.core.limits import MAX_GROUP_TERMS
from pplglm.core.types import Array
from pplglm.data import text
from pplglm.data.issues import quote_term
from pplglm.data.levels import Levels
from pplglm.design.groups import Grouping
from pplglm.design.matrices import NumericColumns, stack_columns
from pplglm.formulas.coding import CategoricalCoding, ColumnLayout, get_labels
from pplglm.formulas.expressions import Categorical, Value
from pplglm.formulas.syntax import GroupTerm, Terms


@dataclass(frozen=True)
class GroupCoding:
    grouping: Grouping
    factor_codings: tuple[CategoricalCoding, ...]
    """One coding for each factor of the grouping: two for ``(1 | a:b)``."""
    keys: Array
    """The sorted flat indices of the level combinations that occur in the fitted data."""
    layouts: tuple[ColumnLayout, ...]
    """One layout for each group term that has this grouping."""
    source: str = ""
    """The parameter in whose formula it is, if not the main one."""

    def encode_levels(self, values: dict[str, Value]) -> Array:
        """Return each row's level code. Unseen levels get the distinct codes -1, -2 and so on."""
        codes = keys = compute_keys(self.factor_codings, values)
        if len(self.factor_codings) > 1:
            codes = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
            codes[self.keys[codes] != keys] = -1
        if len(unseen_indices := np.flatnonzero(codes < 0)):
            label_codes = [
                get_labels(values[coding.factor]).codes[unseen_indices]
                for coding in self.factor_codings
            ]
            unseen_codes = np.unique(label_codes, axis=1, return_inverse=True)[1].ravel()
            codes[unseen_indices] = -1 - unseen_codes
        return codes

    def encode_columns(self, values: dict[str, Value], row_count: int) -> Array:
        """Return the effect columns in the grouping's standardized basis."""
        return _encode_raw_columns(self.layouts, values, row_count) @ self.grouping.basis


def create_group_codings(
    group_terms: tuple[GroupTerm, ...],
    values: dict[str, Value],
    create_layout: Callable[[Terms], ColumnLayout],
    freq_weights: Array,
) -> tuple[GroupCoding, ...]:
    """Create one coding for each grouping, in descending order of the number of effects."""
    terms_by_grouping: dict[frozenset[str], list[GroupTerm]] = {}
    for term in group_terms:
        terms_by_grouping.setdefault(frozenset(term.grouping_factors), []).append(term)
    codings = [
        _create_group_coding(terms, values, create_layout, freq_weights)
        for terms in terms_by_grouping.values()
    ]
    return sort_group_codings(codings)


def sort_group_codings(codings: list[GroupCoding]) -> tuple[GroupCoding, ...]:
    return tuple(sorted(codings, key=lambda coding: -np.prod(coding.grouping.shape)))


def create_level_names(codings: tuple[CategoricalCoding, ...], keys: Array) -> tuple[Hashable, ...]:
    """Return a single factor's levels, or a name such as ``"a:b"`` for each of ``keys``."""
    if len(codings) == 1:
        return tuple(codings[0].levels)
    factor_codes = np.unravel_index(keys, [len(coding.levels) for coding in codings])
    names = (
        np.array([*map(str, coding.levels)], object)[codes]
        for coding, codes in zip(codings, factor_codes)
    )
    return tuple(map(":".join, zip(*names)))


def _create_group_coding(
    group_terms: list[GroupTerm],
    values: dict[str, Value],
    create_layout: Callable[[Terms], ColumnLayout],
    freq_weights: Array,
) -> GroupCoding:
    factors = group_terms[0].grouping_factors
    name = ":".join(factors)
    layouts = tuple(create_layout(term.terms) for term in group_terms)
    factor_codings = tuple(create_factor_coding(factor, values[factor]) for factor in factors)
    if len(factor_codings) > 1:
        keys = np.unique(compute_keys(factor_codings, values))
    else:
        keys = np.arange(len(factor_codings[0].levels))
    if len(keys) == 1:
        raise DataError(
            f"The group {name!r} has only one level in the rows that are used, so its "
            "between-group variance cannot be estimated. Remove its term from the formula."
        )
    terms = tuple(term for layout in layouts for term in layout.names)
    if not 0 < len(terms) <= MAX_GROUP_TERMS or len(set(terms)) < len(terms):
        raise DataError(
            f"The group {name!r} must have 1 to {MAX_GROUP_TERMS} different terms; it has "
            f"{format_values(terms) or 'none'}. An intercept is implied unless you write "
            "(0 + x | g). For a factor f of many levels, write (1 | g:f)."
        )
    block_sizes: list[int] = []
    for term, layout in zip(group_terms, layouts):
        block_sizes += [len(layout.names)] if term.is_correlated else [1] * len(layout.names)
    level_names = create_level_names(factor_codings, keys)
    grouping = Grouping(name, level_names, terms, tuple(block_sizes), np.empty(0))
    columns = _encode_raw_columns(layouts, values, len(freq_weights))
    coding = GroupCoding(grouping, factor_codings, keys, layouts)
    basis = _compute_basis(grouping, columns, freq_weights)
    components = _find_components(grouping, columns, coding.encode_levels(values))
    return replace(coding, grouping=replace(grouping, basis=basis, components=components))


def _find_components(grouping: Grouping, columns: Array, codes: Array) -> tuple[int, ...]:
    """Label each term with the first index in its connected component; ``()`` if there is one.

    Two terms are adjacent if both have a nonzero value in the same level.
    """
    if max(grouping.block_sizes) == 1 or columns.all(axis=0).any():
        return ()
    incidence = np.array([np.bincount(codes, column != 0) > 0 for column in columns.T], float)
    is_connected = np.linalg.matrix_power((incidence @ incidence.T > 0) * 1.0, len(incidence)) > 0
    return () if is_connected.all() else tuple(is_connected.argmax(axis=1).tolist())


def create_factor_coding(factor: str, value: Value) -> CategoricalCoding:
    labels = get_labels(value)
    is_complete = labels.is_declared and np.bincount(labels.codes, None, len(labels.levels)).all()
    levels = labels.levels if is_complete else Levels.from_labels(labels).get_ordered_levels()
    is_explicit = isinstance(value, Categorical) and value.is_explicit
    is_plain_text = not (labels.is_declared or labels.is_numeric or is_explicit)
    if is_plain_text and (variants := text.find_spelling_variants(levels)):
        raise DataError(
            f"{factor!r} has labels that differ only in case, spaces or encoding: "
            f"{format_values(variants)}. Spell them one way; or, if they are different groups, "
            f"write C({quote_term(factor)})."
        )
    return CategoricalCoding(factor, (), dict(zip(levels, range(len(levels)))))


def compute_keys(codings: tuple[CategoricalCoding, ...], values: dict[str, Value]) -> Array:
    """Return the flat index of each row's level combination, or -1 if a level is unseen."""
    codes = np.array([coding.encode_levels(values[coding.factor]) for coding in codings], np.intp)
    for coding, factor_codes in zip(codings, codes):
        if factor_codes.min() < 0:
            unseen_labels = get_labels(values[coding.factor])[factor_codes < 0]
            _check_no_spelling_variants(coding, set(unseen_labels.to_array()))
    if len(codings) == 1:
        return codes[0]
    keys = np.ravel_multi_index(tuple(codes.clip(0)), [len(coding.levels) for coding in codings])
    return np.where((codes < 0).any(axis=0), -1, keys)


def _check_no_spelling_variants(coding: CategoricalCoding, unseen_labels: set[Hashable]) -> None:
    """Raise for a variant spelling of a fitted level, which would be treated as a new group."""
    normalized_levels = {text.normalize_label(level): level for level in coding.levels}
    for label in unseen_labels if len(normalized_levels) == len(coding.levels) else ():
        if (normalized := text.normalize_label(label)) in normalized_levels:
            raise DataError(
                f"{coding.factor!r} has the label {label!r}, where the fit had "
                f"{normalized_levels[normalized]!r}. Give it the same type and spelling."
            )


def _encode_raw_columns(
    layouts: tuple[ColumnLayout, ...], values: dict[str, Value], row_count: int
) -> Array:
    ones = NumericColumns(np.ones((row_count, 1)))
    blocks = [
        block
        for layout in layouts
        for block in [ones] * layout.has_intercept + layout.encode_blocks(values)
    ]
    return stack_columns(blocks, row_count)[:]


def _compute_basis(grouping: Grouping, columns: Array, freq_weights: Array) -> Array:
    """Return the basis that scales each column, and centres those in an intercept's block."""
    bases = []
    for block_slice, block_size in zip(grouping.block_slices, grouping.block_sizes):
        block = columns[:, block_slice]
        basis = np.eye(block_size)
        if grouping.terms[block_slice.start] == "Intercept":
            basis[0, 1:] = -np.average(block[:, 1:], 0, freq_weights)
        rms = np.sqrt(freq_weights @ (block @ basis) ** 2 / freq_weights.sum())
        if (is_constant := rms <= 1e-13 * abs(block).max(axis=0)).any():
            term = grouping.terms[block_slice.start + is_constant.argmax()]
            raise CollinearityError(
                f"{term!r} does not vary, so it can have no effect by {grouping.name!r}. Remove it."
            )
        bases.append(basis / rms)
    return block_diag(*bases)
