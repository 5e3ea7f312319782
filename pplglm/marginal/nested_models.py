"""Test whether one fit's random effects are a special case of another's."""

import numpy as np

from pplglm.core.types import Array
from pplglm.design.groups import Grouping
from pplglm.solvers.estimate import Estimate

_TOLERANCE = 1e-7


def count_boundary_variances(full: Estimate, reduced: Estimate) -> int | None:
    """Count the variances of ``full`` that are zero in ``reduced``; return ``None`` if not nested.

    They are nested if ``full`` can represent every covariance of the rows that ``reduced`` can,
    regardless of term names. Covariances are compared by their products with two random vectors.
    """
    if not full.groups:
        return None if reduced.groups else 0
    rng, groupings = np.random.default_rng(0), full.groups.groupings
    probes = rng.normal(size=(full.design.row_count, 2))
    predictors = full.design.centring.predictors
    prefixes = np.array(predictors.prefixes if predictors else [""])
    basis = np.transpose(
        [
            _multiply_covariance(full, k, element, probes, prefixes)
            for k, grouping in enumerate(groupings)
            for element in grouping.entry_basis
        ]
    )
    targets = [
        _multiply_covariance(reduced, k, covariance, probes, prefixes)
        for k, grouping in enumerate(reduced.design.encoder.groupings)
        for covariance in _draw_rank_one_covariances(grouping, rng)
    ]
    if full.groups.absorbs_sigma:
        weights = reduced.design.get_rows_in_memory("anova()").weights
        targets.append((probes if weights is None else probes / weights[:, None]).ravel())

    split_indices = np.cumsum([len(grouping.entry_basis) for grouping in groupings])[:-1]
    covariance_sums = [np.zeros(grouping.free_mask.shape) for grouping in groupings]
    for target in targets:
        entries = np.linalg.lstsq(basis, target)[0]
        if np.linalg.norm(basis @ entries - target) > _TOLERANCE * np.linalg.norm(target):
            return None
        parts = np.split(entries, split_indices)
        for total, grouping, part in zip(covariance_sums, groupings, parts):
            covariance = np.tensordot(part / abs(entries).max(), grouping.entry_basis, 1)
            if np.linalg.eigvalsh(covariance)[0] < -_TOLERANCE:
                return None
            total += covariance
    return sum(int((np.linalg.eigvalsh(total) < _TOLERANCE).sum()) for total in covariance_sums)


def _draw_rank_one_covariances(grouping: Grouping, rng: np.random.Generator) -> list[Array]:
    """Draw enough covariances to span each block of correlated effects with probability 1."""
    covariances = []
    for block in grouping.blocks:
        vectors = np.zeros((2 * len(block) - 1, len(grouping.terms)))
        vectors[:, block] = rng.normal(size=(len(vectors), len(block)))
        covariances += [np.outer(vector, vector) for vector in vectors]
    return covariances


def _multiply_covariance(
    estimate: Estimate, k: int, covariance: Array, probes: Array, prefixes: Array
) -> Array:
    """Multiply ``probes`` by the rows' covariance that ``covariance`` of grouping ``k`` implies.

    The result has a part for the predictor of each of ``prefixes``.
    """
    membership = estimate.design.get_rows_in_memory("anova()").membership
    assert membership is not None
    codes, columns, products = membership.codes[k], membership.columns[k], []
    for probe in probes.T:
        level_sums = np.transpose([np.bincount(codes, column * probe) for column in columns.T])
        products.append((columns @ covariance * level_sums[codes]).sum(axis=1))
    predictors = estimate.design.centring.predictors
    prefix = (
        predictors.prefixes[estimate.design.encoder.groupings[k].predictor] if predictors else ""
    )
    return np.outer(prefixes == prefix, np.column_stack(products)).ravel()
