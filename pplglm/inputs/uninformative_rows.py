"""Drop the rows that fixed effects fit exactly, which say nothing about the slopes."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import scipy.sparse

from pplglm.core.errors import DataError, SeparationError
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.design.level_matrix import LevelMatrix, create_design_levels
from pplglm.design.rows import Rows
from pplglm.families.family import Family
from pplglm.inputs.summary import select_design_rows


def compute_boundary_signs(rows: Rows, family: Family) -> Array:
    """Return 1 where the likelihood rises for ever with eta, -1 where it falls, and else 0."""
    low, high = family.traits.discrete_bounds or (
        0 if family.traits.is_nonnegative else np.nan,
        np.nan,
    )
    signs = (rows.y == high).view(np.int8) - (rows.y == low).view(np.int8)
    if family.signature.censored_sides:
        codes = np.asarray(rows.columns)[:, 0].astype(np.int8)
        return np.where(codes != 0, codes, signs)
    return signs


def drop_uninformative_rows(design: Design, family: Family) -> Design:
    """Drop singletons and perfectly predicted rows, until there are none."""
    rows, matrix = design.get_rows_in_memory("Fixed effects"), create_design_levels(design)
    if family.zero_site and not family.is_mixture:
        _check_hurdle_levels(design, matrix)
        return design
    signs = compute_boundary_signs(rows, family)
    is_single = np.True_ if rows.counts is None or design.is_survey else rows.counts <= 1
    is_kept, singleton_count = np.ones(len(rows), bool), 0
    while is_kept.any():
        indices = slice(None) if is_kept.all() else np.flatnonzero(is_kept)
        kept = replace(matrix, codes=tuple(codes[indices] for codes in matrix.codes))
        counts = kept.multiply_transpose(None)
        is_dropped = np.zeros(len(kept.codes[0]), bool)
        if (counts == 1).any():
            is_dropped = (
                kept.multiply_vector(counts == 1) & np.broadcast_to(is_single, len(rows))[indices]
            )
            singleton_count += int(is_dropped.sum())
        if signs.any():
            is_dropped |= kept.multiply_vector(
                abs(kept.multiply_transpose(signs[indices])) == counts
            )
            for pair in combinations(range(len(kept.codes)), 2) if not is_dropped.any() else ():
                is_dropped |= _find_separated_rows(kept.select_factors(pair), signs[indices])
        if not is_dropped.any():
            break
        is_kept[indices] = ~is_dropped
    return design if is_kept.all() else keep_rows(design, family, is_kept, singleton_count)


def keep_rows(design: Design, family: Family, is_kept: Array, singleton_count: int = 0) -> Design:
    """Count the rows that are not singletons as separated."""
    indices, metadata = np.flatnonzero(is_kept), design.metadata
    if not len(indices):
        raise DataError(
            "The fixed effects fit every row exactly: each level has one row, or a response that "
            "is always at a bound, as zero counts are. Absorb factors with fewer levels."
        )
    selection = metadata.selection
    if selection is not None:
        input_count = selection.input_row_count or len(is_kept)
        kept_indices = selection.take_rows(np.arange(input_count))[indices]
        selection = selection._replace(kept_indices=kept_indices, input_row_count=input_count)
    subset = select_design_rows(design, family, indices)
    metadata = replace(
        metadata,
        index=subset.metadata.index,
        variables=subset.metadata.variables,
        selection=selection,
        singleton_count=metadata.singleton_count + singleton_count,
        separated_count=metadata.separated_count + len(is_kept) - len(indices) - singleton_count,
    )
    totals = subset.totals._replace(nobs=len(indices)) if design.is_survey else subset.totals
    return replace(subset, metadata=metadata, totals=totals)


def _find_separated_rows(matrix: LevelMatrix, signs: Array) -> Array:
    """Find those that two factors' effects can fit perfectly, with no other row fitted worse.

    A row orders its two levels' shifts, or equates them. Only a cycle of rows prevents a shift.
    """
    from scipy.sparse.csgraph import connected_components  # slow to import

    first, second = (codes.astype(np.int32) for codes in matrix.codes)
    second += matrix.level_counts[0]
    sources = np.concatenate([first[signs >= 0], second[signs <= 0]])
    targets = np.concatenate([second[signs >= 0], first[signs <= 0]])
    shape = (sum(matrix.level_counts),) * 2
    graph = scipy.sparse.csr_array((np.ones(len(sources)), (sources, targets)), shape)
    labels = connected_components(graph, connection="strong")[1]
    return labels.take(first) != labels.take(second)


def _check_hurdle_levels(design: Design, matrix: LevelMatrix) -> None:
    """Such rows cannot be dropped, since they inform the probability of a zero."""
    has_large_count = matrix.multiply_transpose(design.get_rows_in_memory().y > 1) > 0
    for factor, span in zip(design.encoder.fixed_factors, matrix.spans):
        if count := np.count_nonzero((matrix.is_present & ~has_large_count)[span]):
            raise SeparationError(
                f"{count:,} level(s) of {factor.name!r} have no count above 1, so a hurdle gives "
                "them no finite effect. Remove their rows, or use a zero-inflated family."
            )
