"""Check that the design identifies the covariances of the random effects."""

from itertools import pairwise

import numpy as np

from pplglm.core.errors import CollinearityError, DataError, format_values
from pplglm.core.types import Array
from pplglm.linalg.cholesky import compute_inverse_factor
from pplglm.marginal.mixed_model import MixedModel
from pplglm.solvers.estimate import Estimate

_MIN_EIGENVALUE = 1e-13
"""A smaller eigenvalue of the equilibrated Gram matrix indicates a linear dependence."""


def create_identified_model(pooled: Estimate, is_reml: bool) -> MixedModel:
    """Fix sigma at zero if the effects' covariance can represent it, as in repeated measures."""
    model = MixedModel(pooled, is_reml)
    _check_level_counts(model)
    if _check_covariance_components(model):
        model = MixedModel(pooled, is_reml, absorbs_sigma=True)
    _check_effects_outside_fixed_span(model)
    return model


def _check_level_counts(model: MixedModel) -> None:
    for grouping in model.groupings if model.auxiliary.is_sigma_free else ():
        if len(grouping.levels) >= model.pooled.design.nobs:
            raise DataError(
                f"{grouping.name!r} has a level for every row ({len(grouping.levels):,} levels), "
                "so its random effects are confounded with the residuals. Remove its term, or "
                "group by a variable with repeated values."
            )


def _check_covariance_components(model: MixedModel) -> bool:
    """Check that the components of the rows' covariance are linearly independent.

    Each variance and covariance contributes one matrix, and so does a free sigma. Return whether
    sigma's component alone is redundant and can be omitted.
    """
    has_sigma, prior = model.auxiliary.is_sigma_free, model.prior_loss.prior
    bases = [grouping.entry_basis for grouping in model.groupings]
    offsets = np.cumsum([0, *map(len, bases)])
    spans = [slice(start, stop) for start, stop in pairwise(offsets)]
    gram = _compute_component_gram(model, spans)
    gram = gram if has_sigma else gram[:-1, :-1]
    scale = np.where(gram.diagonal() > 0, gram.diagonal(), 1.0) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(gram * np.outer(scale, scale))
    if eigenvalues[0] >= _MIN_EIGENVALUE:
        return False

    null_vector = eigenvectors[:, 0]
    dependent_mask = np.abs(null_vector) > 1e-3
    is_sigma_dependent = bool(has_sigma and dependent_mask[-1])
    if is_sigma_dependent and model.is_profiled and eigenvalues[1] >= _MIN_EIGENVALUE:
        if prior.is_sigma_scaled or prior.sigma is not None:
            raise CollinearityError(
                "The random effects' covariance includes the residual variance, so sigma is not "
                "identified and a prior that involves sigma is undefined. Omit sigma=, and either "
                "omit prior= or pass prior=dist.Normal(0, scale)."
            )
        # The covariances that reproduce the residual variance must be positive semidefinite.
        entries = -null_vector * scale / (null_vector[-1] * scale[-1])
        covariances = (np.tensordot(entries[span], basis, 1) for span, basis in zip(spans, bases))
        if all(np.linalg.eigvalsh(covariance)[0] > -1e-6 for covariance in covariances):
            return True
    names = [
        grouping.name
        for grouping, span in zip(model.groupings, spans)
        if dependent_mask[span].any()
    ]
    raise CollinearityError(
        f"The sds and correlations of {format_values(names)} are not identifiable"
        f"{' separately from sigma' * is_sigma_dependent}. Two factors may define the same groups, "
        "a term may vary too little within the groups, or two terms may occur together in no "
        "group. Remove one, or use ||. For an sd in each level of a factor f, write (0 + f || g)."
    )


def _compute_component_gram(model: MixedModel, spans: list[slice]) -> Array:
    """Return the components' Frobenius inner products.

    ``spans`` indexes each grouping's components. The last component is sigma's.
    """
    pattern, weights = model.Z.pattern, model.rows.effective_weights
    has_precisions = model.family.weight_type == "precision"
    has_scale = has_precisions or model.family.traits.sigma_index is not None
    if weights is None or not has_scale:
        weights = np.ones(len(model.rows))
    bases = [grouping.entry_basis for grouping in model.groupings]
    gram = np.zeros((spans[-1].stop + 1,) * 2)
    gram[-1, -1] = model.pooled.design.nobs if has_precisions else weights.sum()
    if (count := model.family.predictor_count) > 1:
        weights = weights[:, None, None] * np.eye(count)
    level_grams = pattern.split_blocks(model.Z.compute_gram(weights))
    for (k, j, *_), blocks in zip(pattern.level_pairs, level_grams):
        fourth_moments = np.tensordot(blocks, blocks, (0, 0))
        traces = np.einsum("xac,abcd,ybd->xy", bases[k], fourth_moments, bases[j], optimize=True)
        gram[spans[k], spans[j]] = traces
        gram[spans[j], spans[k]] = traces.T
        if k == j:
            gram[-1, spans[k]] = gram[spans[k], -1] = np.tensordot(bases[k], blocks.sum(0))
    return gram


def _check_effects_outside_fixed_span(model: MixedModel) -> None:
    """Reject a random term whose columns lie in the span of the unpenalized fixed effects."""
    X, weights, pattern = model.X, model.working_weights, model.Z.pattern
    if min(level_count for level_count, _ in pattern.shapes) > len(X):
        return
    prior = model.prior_loss.compute_derivatives(model.origin, model.pooled.auxiliary)
    hessian = (X * weights) @ X.T + prior.hessian_scale * model.prior_hessian
    inverse_factor = compute_inverse_factor(hessian).factor
    rng = np.random.default_rng(0)
    for k, grouping in enumerate(model.groupings):
        for j, term in enumerate(grouping.terms):
            effects = np.zeros(pattern.size)
            pattern.split_by_factor(effects)[k][:, j] = rng.normal(size=len(grouping.levels))
            eta = model.Z.Z @ effects
            projection = X @ (weights * eta) @ inverse_factor
            if projection @ projection > (1 - 1e-9) * (weights @ eta**2):
                raise CollinearityError(
                    f"The fixed effects already include {term!r} for each level of "
                    f"{grouping.name!r}, so its sd is not identifiable. Remove it from the fixed "
                    "effects or from the random effects."
                )
