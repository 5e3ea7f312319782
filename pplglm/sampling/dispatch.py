"""Validate the sampling options, and select a sampler for a posterior with no exact draws."""

from pplglm.core import checks
from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.sampling.laplace import choose_proposal_df, sample_laplace, sample_metropolis
from pplglm.sampling.nuts import sample_nuts
from pplglm.sampling.target import Draws, NUTSSettings, SamplingOptions, Target

_MAX_TREE_DEPTH = 20
"""A million leapfrog steps for one draw."""


def check_sampling_options(
    draws: object, chains: object, seed: object, method: object, nuts: NUTSSettings
) -> SamplingOptions:
    checks.check_choice("method", method, ("auto", "nuts", "laplace"))
    return SamplingOptions(
        checks.check_integer("draws", draws),
        checks.check_integer("chains", chains),
        checks.check_integer("seed", seed, 0),
        _check_nuts_settings(nuts),
    )


def _check_nuts_settings(nuts: NUTSSettings) -> NUTSSettings:
    if (target_accept := checks.check_positive("target_accept", nuts.target_accept)) >= 1:
        raise DataError(f"target_accept must be below 1, such as 0.99; got {target_accept:g}.")
    if (depth := checks.check_integer("max_tree_depth", nuts.max_tree_depth)) > _MAX_TREE_DEPTH:
        raise DataError(f"max_tree_depth must be at most {_MAX_TREE_DEPTH}; got {depth}.")
    return NUTSSettings(checks.check_integer("warmup", nuts.warmup), target_accept, depth)


def sample_target(
    target: Target, options: SamplingOptions, method: str, modes: Array | None = None
) -> Draws:
    """Run the sampler for ``method``. ``modes`` are those of a multimodal posterior, whitened."""
    if method == "laplace":
        return sample_laplace(target, options)
    if method == "auto" and modes is None and (df := choose_proposal_df(target)):
        return sample_metropolis(target, options, df)
    return sample_nuts(target, options, modes)
