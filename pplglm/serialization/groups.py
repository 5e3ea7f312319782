"""Serialize a fit's random effects."""

import numpy as np

from pplglm.core.types import Array
from pplglm.design.groups import Grouping
from pplglm.linalg.block_arrowhead import BlockArrowheadFactorization, LevelPairs, SparsityPattern
from pplglm.priors.random_effects import RandomEffectsPrior
from pplglm.serialization.values import Json, read_numbers, write_numbers
from pplglm.solvers.group_effects import GroupEffects, MarginalLikelihood, VarianceUncertainty


def write_groups(groups: GroupEffects) -> Json:
    return {
        "reml": bool(groups.marginal.is_reml),
        "log_likelihood": groups.marginal.log_likelihood,
        "prior_scale": groups.prior.hyperprior_scale,
        "roots": [*map(write_numbers, groups.covariance_factors)],
        "standard_effects": write_numbers(groups.spherical_effects),
        "responses": write_numbers(groups.coef_sensitivities.T),
        "information": _write_hessian(groups.factorization),
        "covariance_slopes": _write_optional_array(groups.uncertainty.cov_derivatives),
        "absorbs_sigma": groups.absorbs_sigma,
        "covariance_bias": _write_optional_array(groups.uncertainty.cov_bias),
        "variance_errors": _write_optional_array(groups.uncertainty.variance_errors),
    }


def read_groups(serialized: Json, groupings: tuple[Grouping, ...]) -> GroupEffects:
    factorization = _read_hessian(serialized["information"], groupings)
    effect_count = factorization.pattern.size
    uncertainty = VarianceUncertainty(
        cov_derivatives=_read_optional_array(serialized["covariance_slopes"]),
        cov_bias=_read_optional_array(serialized["covariance_bias"]),
        variance_errors=_read_optional_array(serialized["variance_errors"]),
    )
    return GroupEffects(
        prior=RandomEffectsPrior(groupings, serialized["prior_scale"]),
        covariance_factors=tuple(map(read_numbers, serialized["roots"])),
        spherical_effects=read_numbers(serialized["standard_effects"], effect_count),
        factorization=factorization,
        coef_sensitivities=read_numbers(serialized["responses"], -1, effect_count).T,
        marginal=MarginalLikelihood(serialized["log_likelihood"], serialized["reml"]),
        uncertainty=uncertainty,
        absorbs_sigma=serialized["absorbs_sigma"],
    )


def _write_hessian(factorization: BlockArrowheadFactorization) -> Json:
    """Serialize the blocks of each pair of groupings. Diagonal blocks need no level indices."""
    pattern = factorization.pattern
    return [
        {
            "groups": [first, second],
            "levels": None if first == second else [first_levels.tolist(), second_levels.tolist()],
            "blocks": write_numbers(blocks.ravel()),
        }
        for (first, second, first_levels, second_levels), blocks in zip(
            pattern.level_pairs, pattern.split_blocks(factorization.entries)
        )
    ]


def _read_hessian(serialized: Json, groupings: tuple[Grouping, ...]) -> BlockArrowheadFactorization:
    shapes = [grouping.shape for grouping in groupings]
    level_pairs = []
    for pair in serialized:
        first, second = pair["groups"]
        level_indices = pair["levels"] or [range(shapes[first][0])] * 2
        first_levels, second_levels = np.array(level_indices, np.intp)
        level_pairs.append(LevelPairs(first, second, first_levels, second_levels))
    entries = np.concatenate([read_numbers(pair["blocks"]) for pair in serialized])
    return BlockArrowheadFactorization(SparsityPattern(shapes, level_pairs), entries)


def _write_optional_array(values: Array | None) -> Json:
    return None if values is None else write_numbers(values)


def _read_optional_array(serialized: Json) -> Array | None:
    return serialized and read_numbers(serialized)
