"""Choose the covariance that a call asks for, or that its family and weights need."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import numpy as np

from pplglm.core import checks
from pplglm.core.devices import Compilable
from pplglm.core.errors import DataError, Error
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.design.rows import Rows
from pplglm.families.family import Family
from pplglm.inference.dispersion import adjust_for_dispersion
from pplglm.inference.inference import Inference
from pplglm.inference.sandwich import (
    add_smoothing_bias,
    compute_clustered_covariance,
    compute_robust_covariance,
)
from pplglm.inference.survey import compute_survey_covariance
from pplglm.priors.penalised import Lasso
from pplglm.solvers.estimate import Estimate

_KINDS = (None, "model", "quasi", "HC0", "HC1", "HC2", "HC3")


class PseudoLikelihood(StrEnum):
    """Why a likelihood does not describe the data, so that the default errors are robust."""

    FRACTIONAL_COUNTS = "the response, times any weights, is not a count"
    FRACTIONAL_TRIALS = "the weights are not whole numbers of trials"
    LIKELIHOOD_WEIGHTS = "the weights only multiply the log-likelihood"


@dataclass(frozen=True)
class CovarianceRequest:
    kind: str | None
    """The argument ``cov=``."""
    is_clustered: bool
    is_survey: bool

    @property
    def is_robust(self) -> bool:
        """Whether the caller asked for anything but the model's covariance."""
        return self.is_clustered or self.is_survey or self.kind not in (None, "model")

    def check_compatible(self, design: Design, family: Family, prior: Any, sigma: Any) -> None:
        """``prior`` and ``sigma`` are the caller's arguments."""
        # A prior on other auxiliary parameters leaves the coefficients' tests as they are.
        auxiliary_names = {*family.traits.auxiliary_names} - {"sigma"}
        is_flat = prior is None or (isinstance(prior, Mapping) and prior.keys() <= auxiliary_names)
        kind, has_prior = self.kind, not is_flat or sigma is not None
        checks.check_choice("cov", kind, _KINDS)
        if self.is_survey:
            has_second_cluster = "second cluster" in design.metadata.keywords
            has_prior = has_prior or prior is not None
            if has_prior or design.encoder.groupings or kind or has_second_cluster:
                raise DataError(
                    "A survey's errors come from its design: sampling_weights=, strata= and one "
                    "cluster= column. Omit cov=, prior=, sigma=, random effects and a second "
                    "cluster."
                )
            return
        if design.encoder.groupings:
            self._check_random_effects(design, family, has_prior)
        if design.encoder.fixed_factors and kind in ("HC2", "HC3"):
            raise DataError(
                f'cov="{kind}" needs leverages, which fixed effects do not give. Use "HC1".'
            )
        if self.is_clustered and kind in ("HC2", "HC3", "quasi"):
            raise DataError(f'cov="{kind}" has no clustered form. Omit cov=, or use "HC0".')
        if kind == "quasi" and family.traits.auxiliary_names and family.dispersion_model == "none":
            raise DataError(
                f'cov="quasi" is for a family with a fixed dispersion, and the {family.name} '
                'family estimates its own. Omit cov=, or use "HC1".'
            )
        if kind in ("HC2", "HC3") and family.predictor_count > 1:
            raise DataError(
                f'cov="{kind}" needs one leverage for each row, which several linear '
                'predictors do not give. Use "HC1".'
            )
        if kind == "quasi" and (family.signature.censored_sides or not family.is_single_index):
            raise DataError(
                'cov="quasi" needs Pearson residuals, which classes, censoring and parameters= '
                'do not give. Use "HC1".'
            )
        if has_prior and self.is_robust:
            raise DataError(
                "Robust and clustered standard errors are for the MLE, and do not describe a "
                "posterior. Omit prior= and sigma=, or omit cov= and cluster=."
            )
        if not (kind or self.is_robust or isinstance(prior, Lasso)):
            _check_weights_are_unambiguous(design)

    def prepare_design(self, design: Design) -> Design:
        """A sandwich keeps a large factor sparse only if the fit eliminates that factor."""
        if self.is_robust and design.largest_factor_indices is not None:
            return replace(design, uses_gram=False)
        return design

    @contextmanager
    def extend_prior_remedies(self) -> Iterator[None]:
        """Robust errors exclude a prior, so a remedy that adds one must also remove them."""
        try:
            yield
        except Error as error:
            if self.is_robust and re.search(r"\bprior\b(?!['])", str(error)):
                error.args = (f"{error} With prior= or sigma=, omit cov= and cluster=.",)
            raise

    def choose_dispersion(self, design: Design, family: Family) -> float | None:
        """Return what divides a pseudo-likelihood so that it can weigh a prior; else 1.

        ``None`` means that it must be estimated.
        """
        reason = None if self.kind == "model" else find_pseudo_likelihood(design, family)
        is_quasi = self.kind == "quasi" and not (
            family.traits.auxiliary_names or design.response.labels
        )
        if is_quasi or reason is PseudoLikelihood.FRACTIONAL_COUNTS:
            return None
        return design.weight_sum / design.nobs if reason else 1.0

    def create_inference(self, estimate: Estimate) -> Inference:
        inference = self._create_inference(estimate)
        if not (estimate.prior.smoothing and inference.robust_covariance):
            return inference
        robust = add_smoothing_bias(inference.robust_covariance, estimate)
        return replace(inference, robust_covariance=robust)

    def _create_inference(self, estimate: Estimate) -> Inference:
        kind = self.kind
        if self.is_survey:
            return Inference(estimate, compute_survey_covariance(estimate))
        if self.is_clustered:
            return Inference(estimate, compute_clustered_covariance(estimate, kind))
        if kind == "model" or estimate.groups:
            return Inference(estimate)
        if kind not in (None, "quasi"):
            return Inference(estimate, compute_robust_covariance(estimate, kind))
        reason = None if kind else find_pseudo_likelihood(estimate.design, estimate.family)
        posterior_error = ""
        if reason is PseudoLikelihood.FRACTIONAL_COUNTS:
            posterior_error = (
                f"Since {reason}, Poisson's is a pseudo-likelihood, and gives no posterior. Give "
                'the exposures as weights=, or pass cov="model" to take the likelihood as it is.'
            )
        if not estimate.prior.is_mle:
            return Inference(estimate, posterior_error_message=posterior_error)
        if reason:
            robust = compute_robust_covariance(estimate, "HC1", f", since {reason}")
            return Inference(estimate, robust, posterior_error_message=posterior_error)
        return Inference(
            estimate, known_model_covariance=adjust_for_dispersion(estimate, kind == "quasi")
        )

    def _check_random_effects(self, design: Design, family: Family, has_prior: bool) -> None:
        if self.is_robust:
            raise DataError(
                "Random effects have no robust or clustered errors: they model the dependence "
                "instead. Omit cov= and cluster=, or the random effects."
            )
        reason = None if self.kind else find_pseudo_likelihood(design, family)
        if reason and (not has_prior or reason is PseudoLikelihood.FRACTIONAL_COUNTS):
            raise DataError(
                f"This needs robust errors, since {reason}, and random effects do not have "
                'them. Pass cov="model" to take the likelihood as it is.'
            )


def _check_weights_are_unambiguous(design: Design) -> None:
    if design.response.labels is None or "weights" not in design.metadata.keywords:
        return
    if not _has_fractional_weights(design) and design.weight_sum != design.nobs:
        survey = "" if design.encoder.groupings else " or as sampling_weights="
        raise DataError(
            f"{design.response.name!r} has two labels and whole weights, which may be counts of "
            "identical rows or a survey's weights; their standard errors differ widely. Pass them "
            f'as freq_weights={survey}. For numbers of trials, add cov="model".'
        )


def find_pseudo_likelihood(design: Design, family: Family) -> PseudoLikelihood | None:
    has_weights = "weights" in design.metadata.keywords
    match family.weight_type:
        case "exposure" if design.sum_rows(Compilable(_count_fractional_events)):
            return PseudoLikelihood.FRACTIONAL_COUNTS
        case "likelihood" if has_weights and design.sum_rows(Compilable(_count_nonunit_weights)):
            return PseudoLikelihood.LIKELIHOOD_WEIGHTS
        # A label with a weight such as 2.7 has no count of trials, but an inverse probability.
        case "trials" if has_weights and design.response.labels and _has_fractional_weights(design):
            return PseudoLikelihood.FRACTIONAL_TRIALS
    return None


def _has_fractional_weights(design: Design) -> bool:
    return bool(design.sum_rows(Compilable(_count_fractional_weights)))


def _count_fractional_events(rows: Rows) -> np.integer:
    return _count_fractions(rows.y if rows.weights is None else rows.y * rows.weights)


def _count_fractional_weights(rows: Rows) -> np.integer:
    return _count_fractions(rows.weights_or_ones)


def _count_nonunit_weights(rows: Rows) -> np.integer:
    return (rows.weights_or_ones != 1).sum()


def _count_fractions(values: Array) -> np.integer:
    """The tolerance allows for rates that were stored in single precision."""
    return (abs(values - values.round()) > 1e-6 * values.clip(max=1e5)).sum()
