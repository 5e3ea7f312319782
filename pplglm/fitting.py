"""The stages of one regression, from its ``Design`` to its ``Fit``."""

from functools import partial
from typing import NamedTuple

from pplglm.core.errors import DataError
from pplglm.design.design import Design
from pplglm.families.family import Family
from pplglm.inference.choice import CovarianceRequest
from pplglm.inputs.predictors import bind_family
from pplglm.inputs.uninformative_rows import drop_uninformative_rows
from pplglm.marginal.fitting import MarginalOptions, estimate_mixed_model
from pplglm.priors.prior import Prior
from pplglm.results.fit import Fit
from pplglm.selection.criteria import select_prior, uses_folds
from pplglm.selection.smoothness import estimate_with_smooths
from pplglm.solvers.absorption import estimate_with_fixed_effects
from pplglm.solvers.estimate import Estimate
from pplglm.solvers.regression import estimate_regression
from pplglm.solvers.solver import DEFAULT_STOPPING, StoppingRule


class FitOptions(NamedTuple):
    """The caller's arguments that do not describe the data."""

    prior: object
    sigma: object
    cov: str | None
    drops_collinear: bool
    stopping: StoppingRule = DEFAULT_STOPPING
    optimizer: object = None
    marginal: MarginalOptions = MarginalOptions(False, None)

    def create_covariance_request(self, design: Design, family: Family) -> CovarianceRequest:
        """Raise unless the errors that the caller asked for suit the data and the prior."""
        is_clustered = "cluster" in design.metadata.keywords and not uses_folds(self.prior)
        request = CovarianceRequest(self.cov, is_clustered, design.is_survey)
        request.check_compatible(design, family, self.prior, self.sigma)
        return request


def fit_design(design: Design, family: Family, options: FitOptions) -> Fit:
    if options.optimizer is not None and (design.encoder.smooths or design.encoder.fixed_factors):
        raise DataError("Smooths and fixed effects require the default optimizer. Omit optimizer=.")
    with design.hold_resources():
        family = bind_family(family, design)
        if design.encoder.fixed_factors:
            design = drop_uninformative_rows(design, family)
        request = options.create_covariance_request(design, family)
        design = request.prepare_design(design)
        prior, note = select_prior(options.prior, options.sigma, design, family)
        with request.extend_prior_remedies():
            if design.encoder.smooths:
                estimate = _estimate_with_smooths(design, family, prior, options, request)
            else:
                estimate = _estimate_under_prior(design, family, options, prior)
        inference = request.create_inference(estimate)
    return Fit(inference, note, _is_robust_requested=request.is_robust)


def _estimate_under_prior(
    design: Design, family: Family, options: FitOptions, prior: Prior, start: Estimate | None = None
) -> Estimate:
    problem = design, family, prior, options.stopping, options.optimizer, options.drops_collinear
    if design.encoder.fixed_factors:
        return estimate_with_fixed_effects(
            design, family, prior, options.stopping, options.drops_collinear
        )
    if design.encoder.groupings:
        return estimate_mixed_model(*problem, options.marginal)
    return estimate_regression(*problem, start=start)


def _estimate_with_smooths(
    design: Design, family: Family, prior: Prior, options: FitOptions, request: CovarianceRequest
) -> Estimate:
    estimate_under = partial(_estimate_under_prior, design, family, options)
    dispersion = request.choose_dispersion(design, family)
    return estimate_with_smooths(
        design, family, prior, estimate_under, options.stopping.tol, dispersion
    )
