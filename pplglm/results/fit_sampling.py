"""Validate the arguments of ``Fit.sample``, and draw from the regression's posterior."""

from typing import TYPE_CHECKING, Any

from pplglm.core.errors import DataError
from pplglm.inference.inference import Inference
from pplglm.results import new_rows
from pplglm.results.posterior import OutputGroups, is_flag, sample_regression_posterior
from pplglm.sampling.dispatch import check_sampling_options
from pplglm.sampling.target import NUTSSettings

if TYPE_CHECKING:  # slow to import
    from xarray import DataTree


def sample_fit(
    inference: Inference,
    is_robust_requested: bool,
    *,
    draws: int,
    chains: int,
    seed: int,
    method: str,
    log_likelihood: bool,
    predictive: Any,
    prior: bool,
    offset: Any,
    weights: Any,
    nuts: NUTSSettings,
) -> "DataTree":
    options = check_sampling_options(draws, chains, seed, method, nuts)
    inference.estimate.check_not_absorbed("sample()")
    if is_robust_requested:
        raise DataError(
            "sample() draws from the model's posterior, and would ignore this fit's robust "
            "standard errors. Fit again without cov=, cluster= and a survey's keywords, and sample "
            "that."
        )
    if inference.posterior_error_message:
        raise DataError(inference.posterior_error_message)
    new_data = None
    if not is_flag(predictive):
        new_data = new_rows.read_complete_rows(inference.estimate, predictive, offset, weights)
    outputs = OutputGroups.from_arguments(log_likelihood, False if new_data else predictive, prior)
    return sample_regression_posterior(inference.estimate, options, method, outputs, new_data)
