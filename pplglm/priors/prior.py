"""The prior of one fit: its terms, and how it is reported."""

from dataclasses import dataclass, field, replace
from functools import cached_property, singledispatch
from typing import NamedTuple, Self

import numpy as np
from numpyro.distributions import Distribution

from pplglm.core.errors import DataError
from pplglm.core.types import Array, Operand
from pplglm.design.blocks import RowBlock
from pplglm.design.centring import Centring
from pplglm.design.design import Design
from pplglm.families.family import Family
from pplglm.families.kernels import SitePriors
from pplglm.priors.gaussian import GaussianPrior
from pplglm.priors.nonsmooth import NonsmoothPrior
from pplglm.priors.smoothing import Smoothing
from pplglm.priors.term import SmoothPrior

type IndexedDistributions = tuple[tuple[Array, Distribution], ...]
"""NumPyro distributions, each with the indices of its coefficients."""

_ESTIMABILITY_TOLERANCE = 1e-8


class Aliasing(NamedTuple):
    """The columns that ``collinear="drop"`` pinned at zero, and the design's null space."""

    dropped_indices: Array
    zero_indices: Array
    """The columns that are zero in every row, in working coordinates."""
    null_basis: Array
    """The other directions in which the coefficients move no fitted row."""
    column_norms: Array

    def is_inestimable(self, combinations: Operand) -> Array:
        """Return which combinations of the working coefficients the data cannot determine."""
        scales, zeros = 1 / self.column_norms, self.zero_indices
        null_parts = np.abs(np.asarray(combinations @ self.null_basis)).sum(axis=1)
        null_parts += abs(combinations[:, zeros]) @ scales[zeros]
        return np.asarray(null_parts > _ESTIMABILITY_TOLERANCE * (abs(combinations) @ scales))

    def find_inestimable_rows(self, block: RowBlock) -> Array:
        """Return which rows have a predictor that the data cannot determine."""
        is_inestimable = self.is_inestimable(block.to_operand())
        return is_inestimable.reshape(len(block.y), block.centring.predictor_count).any(axis=1)


class PriorSummary(NamedTuple):
    """The prior in the user's terms. No solver reads it."""

    description: str = "flat (maximum likelihood)"
    lam: float | None = None
    sd: float | None = None
    """The slopes' common sd, if they were given one."""
    l1_ratio: float = 0.0
    """The lasso's fraction of ``lam``, or of the penalty that ``sd`` is equivalent to."""
    is_standardized: bool = False
    distributions: IndexedDistributions = ()
    """The user's distributions, if the prior was given as such."""


@dataclass(frozen=True)
class Prior:
    gaussian: GaussianPrior
    summary: PriorSummary = PriorSummary()  # noqa: RUF009 (immutable)
    non_gaussian_terms: tuple[SmoothPrior, ...] = ()
    nonsmooth: NonsmoothPrior | None = None
    sigma: float | Distribution | None = None
    """``None`` (estimated), a number (known), or its prior."""
    is_sigma_scaled: bool = False
    """Whether the Gaussian precisions and the L1 weights are divided by sigma squared."""
    anchor: Array | None = None
    """The predictors' values at which the intercept's prior applies, if not zero."""
    aliasing: Aliasing | None = None
    """If given, the only precisions are any smooths', and those that pin the redundant columns."""
    auxiliary_priors: SitePriors = field(default_factory=dict)
    """By name, for the family's auxiliary parameters other than sigma."""
    smoothing: Smoothing | None = None

    @classmethod
    def create_flat(cls, coef_count: int) -> Self:
        return cls(GaussianPrior.create_flat(coef_count))

    @classmethod
    def from_term(cls, term: SmoothPrior, description: str, design: Design) -> Self:
        gaussian = GaussianPrior.create_flat(design.coef_count)
        return cls(gaussian, PriorSummary(description), (term,))

    @property
    def dropped_indices(self) -> Array:
        return np.empty(0, int) if self.aliasing is None else self.aliasing.dropped_indices

    @property
    def flat_mask(self) -> Array:
        """Which coefficients have no prior."""
        return self.improper_mask & (self.nonsmooth is None or ~self.nonsmooth.is_bounded)

    @property
    def improper_mask(self) -> Array:
        """Which coefficients have no prior, or only bounds."""
        mask = self.gaussian.precision == 0
        for term in self.non_gaussian_terms:
            mask[term.indices] = False
        return mask & (self.nonsmooth is None or self.nonsmooth.l1_weight == 0)

    @cached_property
    def is_flat(self) -> bool:
        return self.is_gaussian and not self.gaussian.precision.any()

    @property
    def is_mle(self) -> bool:
        """Whether the caller gave the coefficients no prior."""
        if self.smoothing is not None:
            return self.smoothing.is_only_prior
        return self.is_flat or self.aliasing is not None

    @property
    def is_unpenalised(self) -> bool:
        """Whether every coefficient that is estimated costs a whole degree of freedom."""
        return self.is_mle and self.smoothing is None

    @property
    def is_gaussian(self) -> bool:
        return not self.non_gaussian_terms and self.nonsmooth is None

    @property
    def is_only_nonsmooth(self) -> bool:
        return not (self.non_gaussian_terms or self.gaussian.precision.any())

    @cached_property
    def may_be_nonconvex(self) -> bool:
        """Whether the Hessian of some term may be indefinite, as that of a heavy tail is."""
        return any(not term.is_bias_reducing for term in self.non_gaussian_terms)

    @cached_property
    def is_bias_reducing(self) -> bool:
        """Whether it only corrects the MLE's score, as Firth's does, and identifies nothing."""
        return any(term.is_bias_reducing for term in self.non_gaussian_terms)

    @property
    def is_mode_independent_of_sigma(self) -> bool:
        """Whether a linear model's best coefficients are the same for every sigma."""
        return self.is_sigma_scaled or self.is_flat

    @property
    def known_sigma(self) -> float | None:
        return self.sigma if isinstance(self.sigma, float) else None

    @property
    def sigma_prior(self) -> Distribution | None:
        return None if isinstance(self.sigma, float) else self.sigma

    @property
    def site_priors(self) -> SitePriors:
        """The distributions that replace those of the family's sites, sigma included."""
        sigma = self.sigma_prior
        return self.auxiliary_priors | ({} if sigma is None else {"sigma": sigma})

    @property
    def sigma_power(self) -> int:
        """The density's normalizer has a factor ``sigma ** -sigma_power``."""
        if not self.is_sigma_scaled:
            return 0
        scaled_count = int(np.count_nonzero(self.gaussian.precision)) - len(self.dropped_indices)
        return scaled_count + self.gaussian.null_space_dimension

    def remove_coef_priors(self) -> Self:
        """Return a prior that is flat in the coefficients, and the same in the other parameters."""
        flat = self.create_flat(len(self.gaussian.precision))
        return replace(flat, sigma=self.sigma, auxiliary_priors=self.auxiliary_priors)

    def remove_aliasing(self) -> Self:
        """Return the prior of a design without the redundant columns, which are left flat."""
        if self.smoothing is None:
            return self.remove_coef_priors()
        precision = self.gaussian.precision.copy()
        precision[self.dropped_indices] = 0
        return replace(self.replace_precision(precision), aliasing=None)

    def replace_precision(self, precision: Array) -> Self:
        return replace(self, gaussian=self.gaussian._replace(precision=precision))

    def scale_loss(self, multiplier: float) -> Self:
        """Multiply the losses of the Gaussian and the nonsmooth terms."""
        gaussian, nonsmooth = self.gaussian, self.nonsmooth
        return replace(
            self,
            gaussian=gaussian._replace(precision=multiplier * gaussian.precision),
            nonsmooth=nonsmooth and nonsmooth._replace(l1_weight=multiplier * nonsmooth.l1_weight),
        )

    def fix_scale(self, sigma: float) -> Self:
        """Return the prior at this ``sigma``, no longer scaling with it."""
        if not self.is_sigma_scaled:
            return self
        return replace(self.scale_loss(sigma**-2), is_sigma_scaled=False)

    def select_coefficients(self, indices: Array) -> Self:
        """``indices`` are sorted, and hold all or none of each non-Gaussian term's."""
        precision, loc, null_space_dimension = self.gaussian
        terms = [
            replace(term, indices=indices.searchsorted(term.indices))
            for term in self.non_gaussian_terms
            if term.indices[0] in indices
        ]
        nonsmooth = self.nonsmooth and NonsmoothPrior(*(part[indices] for part in self.nonsmooth))
        gaussian = GaussianPrior(precision[indices], loc[indices], null_space_dimension)
        return replace(self, gaussian=gaussian, non_gaussian_terms=(*terms,), nonsmooth=nonsmooth)

    def compute_intercept_gradient(self, centring: Centring) -> Array:
        """Return g, where the prior's intercept is ``coef[0] + response_level + g @ coef``."""
        gradient = np.zeros(len(self.gaussian.precision))
        if centring.has_intercept:
            anchor = 0.0 if self.anchor is None else self.anchor
            gradient[1:] = anchor - centring.centre
        return gradient


@singledispatch
def create_prior(spec: object, design: Design, family: Family) -> Prior:
    """Turn the argument ``prior=`` into terms. The module of each kind of ``spec`` registers it."""
    if spec is None:
        return Prior.create_flat(design.coef_count)
    raise DataError(
        "prior must be None, pg.Ridge(lam), pg.Lasso(lam), pg.WeaklyInformative(), pg.Jeffreys(), "
        f"a NumPyro distribution, or a dict from terms to distributions; got {spec!r}."
    )
