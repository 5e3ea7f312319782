"""How the coefficients' Hessian is stored: dense, constant, by a Schur complement, or diagonal."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from pplglm.core.devices import Compilable
from pplglm.core.limits import check_array_size, check_factorization_size
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.categorical_block import CategoricalBlock
from pplglm.design.collinearity import check_independent, is_singular
from pplglm.linalg.arrowhead import ArrowheadMatrix
from pplglm.linalg.cholesky import (
    InverseFactor,
    compute_inverse_factor,
    compute_precise_inverse_factor,
)
from pplglm.linalg.factorization import DenseFactorization, DiagonalFactorization, Factorization
from pplglm.objectives.block_sums import (
    DataDerivatives,
    Gram,
    GramFunction,
    WeightFunction,
    compute_dense_gram,
    get_row_weights,
)
from pplglm.objectives.data_loss import DataLoss
from pplglm.priors.density import PriorLoss
from pplglm.solvers.costs import estimate_hessian_cost

_STEP_OVERHEAD = 2**18
"""A step's fixed cost is that of a pass over this many entries."""

_COLUMNS_PER_GRADIENT = 30
"""A Gram matrix costs as much as one more gradient for every so many dense columns."""

_MAX_CATEGORICAL_COST = 1.5
"""In gradients, with factors stored as codes, however many levels they have."""

_INDEFINITENESS_TOLERANCE = 1e-8


class FactorizedHessian(NamedTuple):
    """The joint Hessian in the coefficients, over the data's ``hessian_scale``."""

    factorization: Factorization
    column_norms: Array
    """The square roots of the diagonal of the data's part."""
    amplification: float
    """The amplification factor of rounding errors in the factorization."""
    is_unmodified: bool = True
    """False if negative curvature was made positive."""
    gradient_scales: Array | float = 1.0
    """How much larger each preconditioned gradient may be under the true Hessian."""


class HessianModel(ABC):
    is_exact: ClassVar[bool] = True
    compute_gram: GramFunction | None = None
    """What a pass accumulates for it, if anything."""

    def __init__(self, data: DataLoss, is_constant: bool = False) -> None:
        self.data, self.design, self.is_constant = data, data.design, is_constant

    @property
    def cost(self) -> float:
        """The cost of an update, in gradients. Beside reading a Dask partition it is negligible."""
        design = self.design
        if self.is_constant or not design.is_in_memory or self.data.is_quadratic:
            return math.inf if self.is_constant else 0.0
        if design.encoder.smooths:  # evaluating their bases is most of any pass
            return 0.0
        if design.is_sparse:
            return estimate_hessian_cost(design, design.coef_count)
        pass_fraction = max(1 - _STEP_OVERHEAD / design.row_count / (design.coef_count or 1), 0)
        cost = design.coef_count / _COLUMNS_PER_GRADIENT * pass_fraction
        cost *= 1 + (self.data.family.predictor_count > 2)  # their gradients have a faster kernel
        return cost if design.largest_factor_indices is None else min(cost, _MAX_CATEGORICAL_COST)

    @abstractmethod
    def factorize_hessian(
        self, point: Array, derivatives: DataDerivatives, prior: PriorLoss, prior_weight: float
    ) -> FactorizedHessian | None:
        """Return ``None`` if it is singular. ``prior_weight`` multiplies the prior's Hessian."""

    @abstractmethod
    def factorize_design(
        self, prior: PriorLoss, coef: Array, prior_weight: float = 1.0
    ) -> Factorization:
        """Use working weights of 1. Dependent columns raise ``CollinearityError``."""


class ExactHessian(HessianModel):
    """Summed by a pass, and factorized in as much precision as its conditioning needs."""

    def factorize_hessian(
        self, point: Array, derivatives: DataDerivatives, prior: PriorLoss, prior_weight: float
    ) -> FactorizedHessian | None:
        coef, concave = point[self.data.layout.all_coef], derivatives.concave_gram
        may_be_indefinite = prior.prior.may_be_nonconvex or concave.ndim > 0
        for is_convex in (False, True) if may_be_indefinite else (False,):
            gram = derivatives.gram
            gram = gram + concave * (1 if is_convex else -1) if may_be_indefinite else gram
            prior_hessian = prior_weight * self._compute_prior_hessian(prior, coef, is_convex)
            hessian = gram + prior_hessian
            if may_be_indefinite and not is_convex and self._is_indefinite(hessian):
                continue
            compute_weights = self.data.create_weight_function(point, is_convex)
            factorization, max_vif = self._factorize(hessian, prior_hessian, compute_weights)
            if not is_singular(self.design, factorization, max_vif, hessian.diagonal()):
                norms = np.sqrt(derivatives.gram.diagonal())
                return FactorizedHessian(factorization, norms, math.sqrt(max_vif), not is_convex)
        return None

    def factorize_design(
        self, prior: PriorLoss, coef: Array, prior_weight: float = 1.0
    ) -> Factorization:
        gram = self._compute_design_gram()
        prior_hessian = prior_weight * self._compute_prior_hessian(prior, coef, is_convex=True)
        hessian = gram + prior_hessian
        factorization, max_vif = self._factorize(
            hessian, prior_hessian, Compilable(get_row_weights)
        )
        check_independent(self.design, factorization, max_vif, hessian.diagonal())
        return factorization

    @abstractmethod
    def _compute_design_gram(self) -> Gram: ...

    @abstractmethod
    def _compute_prior_hessian(self, prior: PriorLoss, coef: Array, is_convex: bool) -> Array: ...

    @abstractmethod
    def _factorize(
        self, hessian: Gram, prior_hessian: Array, compute_weights: WeightFunction
    ) -> tuple[Factorization, float]:
        """Return the factorization and the largest VIF."""

    def _is_indefinite(self, hessian: Gram) -> bool:
        if isinstance(hessian, ArrowheadMatrix):
            if hessian.diagonal_block.min() <= 0:
                return True
            hessian = hessian.compute_schur_complement()
        jitter = _INDEFINITENESS_TOLERANCE * np.diag(abs(hessian.diagonal()))
        return compute_inverse_factor(hessian + jitter).max_vif == math.inf


class DenseHessian(ExactHessian):
    compute_gram: GramFunction | None = staticmethod(compute_dense_gram)

    def _compute_design_gram(self) -> Array:
        return self.design.augmented_gram[:-1, :-1]

    def _compute_prior_hessian(self, prior: PriorLoss, coef: Array, is_convex: bool) -> Array:
        return prior.compute_hessian(coef, is_convex)

    def _factorize(
        self, hessian: Gram, prior_hessian: Array, compute_weights: WeightFunction
    ) -> tuple[Factorization, float]:
        assert isinstance(hessian, np.ndarray)
        factor, max_vif = compute_inverse_factor(hessian)
        if not max_vif <= self.data.max_vif:
            precise = self.data.compute_precise_gram(compute_weights).add(prior_hessian)
            factor, max_vif = compute_precise_inverse_factor(precise)
        return DenseFactorization(factor), max_vif


class ConstantHessian(DenseHessian):
    """For a quadratic loss, where sigma does not change the prior's weight."""

    compute_gram = None

    def __init__(self, data: DataLoss, prior_weight: float, known: InverseFactor | None) -> None:
        """``known`` is the factor for that ``prior_weight``, if the reduction has computed it."""
        super().__init__(data, is_constant=True)
        self.prior_weight, self.known = prior_weight, known

    def factorize_hessian(
        self, point: Array, derivatives: DataDerivatives, prior: PriorLoss, prior_weight: float
    ) -> FactorizedHessian | None:
        gram = derivatives.gram if derivatives.gram.ndim else self._compute_design_gram()
        is_same = prior.prior.is_flat or math.isclose(prior_weight, self.prior_weight)
        if self.known is None or not is_same or self.design.centring.has_large_means:
            derivatives = derivatives._replace(gram=gram)
            return super().factorize_hessian(point, derivatives, prior, prior_weight)
        factorization, norms = DenseFactorization(self.known.factor), np.sqrt(gram.diagonal())
        return FactorizedHessian(factorization, norms, math.sqrt(self.known.max_vif))


def compute_arrowhead_gram(block: RowBlock, weights: Array | None) -> ArrowheadMatrix:
    assert isinstance(block, CategoricalBlock)
    return block.compute_arrowhead_gram(weights)


class SchurHessian(ExactHessian):
    """The largest factor's block is diagonal, so only its Schur complement is factorized."""

    compute_gram = staticmethod(compute_arrowhead_gram)

    def __init__(self, data: DataLoss, is_constant: bool = False) -> None:
        super().__init__(data, is_constant)
        assert self.design.largest_factor_indices is not None
        coef_count = self.design.coef_count
        schur_size = coef_count - len(self.design.largest_factor_indices)
        remedy = "Only one factor may be this large. Absorb them, as in y ~ x | worker + firm."
        check_factorization_size(schur_size, remedy)
        check_array_size("The products of the factors", coef_count, schur_size, remedy)

    def _compute_design_gram(self) -> ArrowheadMatrix:
        gram = self.design.reduce(lambda b: compute_arrowhead_gram(b, b.effective_weights))
        self.design.check_finite(gram.diagonal(), is_sum_of_squares=True)
        return gram

    def _compute_prior_hessian(self, prior: PriorLoss, coef: Array, is_convex: bool) -> Array:
        return prior.prior.gaussian.precision

    def _factorize(
        self, hessian: Gram, prior_hessian: Array, compute_weights: WeightFunction
    ) -> tuple[Factorization, float]:
        assert isinstance(hessian, ArrowheadMatrix)

        def complete_factor(schur: InverseFactor) -> tuple[Factorization, float]:
            factorization = hessian.create_factorization(schur.factor)
            vifs = factorization.compute_variances() * hessian.diagonal()
            return factorization, max(schur.max_vif, vifs.max())

        schur = compute_inverse_factor(hessian.compute_schur_complement())
        factorization, max_vif = complete_factor(schur)
        if max_vif > self.data.max_vif:
            # The complement is the Gram matrix of the other columns about their levels' means.
            basis = np.zeros((len(hessian), len(hessian.dense_indices)))
            basis[hessian.block_indices] = -hessian.level_means
            basis[hessian.dense_indices] = np.eye(basis.shape[1])
            precise = self.data.compute_precise_gram(compute_weights, basis)
            precise = precise.add((basis.T * prior_hessian) @ basis)
            factorization, max_vif = complete_factor(compute_precise_inverse_factor(precise))
        return factorization, max_vif if hessian.diagonal_block.min() > 0 else math.inf


class DiagonalHessian(HessianModel):
    """For columns too costly to factorize. Each needs a normal prior, which bounds its variance."""

    is_exact = False

    def factorize_hessian(
        self, point: Array, derivatives: DataDerivatives, prior: PriorLoss, prior_weight: float
    ) -> FactorizedHessian:
        diagonal = self._mean_squares * abs(derivatives.working_weight_sum)
        diagonal /= derivatives.hessian_scale
        precision = prior_weight * prior.prior.gaussian.precision
        factorization = DiagonalFactorization(diagonal + precision)
        scales = np.sqrt(1 + diagonal / np.where(precision > 0, precision, np.inf))
        return FactorizedHessian(factorization, diagonal**0.5, scales.max(), gradient_scales=scales)

    def factorize_design(
        self, prior: PriorLoss, coef: Array, prior_weight: float = 1.0
    ) -> Factorization:
        precision = prior_weight * prior.prior.gaussian.precision
        return DiagonalFactorization(self._mean_squares * self.design.weight_sum + precision)

    @property
    def _mean_squares(self) -> Array:
        statistics = self.design.column_statistics
        return np.append([1.0] * self.design.slopes.start, statistics.sd**2 + statistics.mean**2)
