"""A family at given auxiliary parameters, evaluated row by row on NumPy arrays."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self

import jax
import numpy as np
from scipy.special import expit

from pplglm.core.devices import get_namespace
from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.design import Design
from pplglm.design.rows import Rows
from pplglm.families.chunks import map_in_chunks
from pplglm.families.family import Family, RowDerivatives

type _Kernel = Callable[..., tuple[jax.Array, ...]]


class Likelihood(NamedTuple):
    family: Family
    auxiliary: Array
    class_code: int | None = None
    """For a response of classes: the one whose probability stands for the mean."""

    def remove_dispersion(self) -> Self:
        """Set a parameter that only scales the deviance to 1, which is 0 unconstrained."""
        return self._replace(auxiliary=self.auxiliary * (self.family.dispersion_model == "none"))

    def compute_derivatives(
        self, eta: Array, y: Array, inputs: Array | None = None
    ) -> RowDerivatives:
        return self.family.compute_derivatives(eta, self.auxiliary, y, inputs)

    def compute_weighted_derivatives(self, rows: Rows, eta: Array) -> RowDerivatives:
        """Apply the rows' weights and counts."""
        multipliers, inputs = self.family.split_weights(rows)
        derivatives = self.family.compute_derivatives(eta, self.auxiliary, rows.y, inputs)
        if multipliers is None:
            return derivatives
        return RowDerivatives(*[(part.T * multipliers).T for part in derivatives])

    def compute_weighted_gradients(self, rows: Rows, eta: Array) -> list[Array]:
        """For several predictors: the loss, the gradient, and the first one's working weight."""
        multipliers, inputs = self.family.split_weights(rows)
        kernel = self.family.kernels.compute_gradients
        parts = map_in_chunks(kernel, self.auxiliary, eta, rows.y, inputs)
        return parts if multipliers is None else [(part.T * multipliers).T for part in parts]

    def compute_block_derivatives(self, block: RowBlock, coef: Array) -> RowDerivatives:
        return self.compute_weighted_derivatives(block.rows, block.compute_eta(coef))

    def compute_observation_derivatives(self, rows: Rows, eta: Array) -> RowDerivatives:
        """Differentiate one observation of each row: with its weight, and without its count."""
        return self.compute_weighted_derivatives(replace(rows, counts=None), eta)

    def compute_flat_derivatives(self, rows: Rows, eta: Array) -> RowDerivatives:
        """Like ``compute_weighted_derivatives``, with each row's predictors along the first axis.

        Only the working weights keep their matrices: see ``apply_row_matrices``.
        """
        if self.family.predictor_count == 1:
            return self.compute_weighted_derivatives(rows, eta)
        derivatives = self.compute_weighted_derivatives(rows, eta.reshape(len(rows), -1))
        cross_hessian = derivatives.cross_hessian.reshape(len(eta), len(self.auxiliary))
        return derivatives._replace(
            gradient=derivatives.gradient.ravel(), cross_hessian=cross_hessian
        )

    def differentiate_weight_sum(self, rows: Rows, eta: Array, factors: Array) -> list[Array]:
        """Differentiate the sum of ``factors`` times the weighted working weights.

        Return the gradients in the flat ``eta``, and in the auxiliary parameters.
        """
        multipliers, inputs = self.family.split_weights(rows)
        kernel = self.family.kernels.compute_weight_derivatives
        eta = eta.reshape(len(rows), *self.family.signature.eta_shape)
        eta_part, auxiliary_part = map_in_chunks(kernel, self.auxiliary, eta, rows.y, inputs)
        factors = factors if multipliers is None else (factors.T * multipliers).T
        eta_gradient = (
            factors * eta_part
            if eta.ndim == 1
            else np.einsum("rkl,rklm->rm", factors, eta_part).ravel()
        )
        return [
            eta_gradient,
            factors.ravel() @ auxiliary_part.reshape(factors.size, len(self.auxiliary)),
        ]

    def compute_mean(self, eta: Array, rows: Rows | None = None) -> Array:
        """Axes of ``eta`` between the rows and the predictors repeat each of ``rows``."""
        if self.class_code is None:
            return self._apply_mean_kernel(self.family.kernels.compute_mean, eta, rows)[0]
        kernel = self.family.kernels.compute_losses
        return np.exp(-self._apply_kernel(kernel, eta, rows, self.class_code)[0])

    def compute_site_values(self, name: str, eta: Array) -> Array:
        """Return each row's value of a parameter that has a formula."""
        values = map_in_chunks(self.family.kernels.compute_modelled_sites, self.auxiliary, eta)
        return dict(zip(self.family.signature.site_slices, values))[name]

    def compute_variance(self, eta: Array, rows: Rows | None = None) -> Array:
        """Return each row's variance times its weight."""
        variances = self._apply_kernel(self.family.kernels.compute_variance, eta, rows)[0]
        if rows is not None and self.family.mean_reads_weights:
            return variances * rows.weights_or_ones
        return variances

    def compute_mean_derivatives(self, eta: Array, rows: Rows | None = None) -> list[Array]:
        """Return the mean, its derivative in eta, and its gradient in the auxiliary parameters."""
        if self.class_code is None:
            return self._apply_mean_kernel(self.family.kernels.compute_mean_derivatives, eta, rows)
        kernels = self.family.kernels
        uses_gradient_kernel = self.family.predictor_count > 1 and not len(self.auxiliary)
        kernel = kernels.compute_gradients if uses_gradient_kernel else kernels.compute_derivatives
        loss, gradient, _, *rest = self._apply_kernel(kernel, eta, rows, self.class_code)
        auxiliary_gradient = rest[0] if rest else np.empty((*loss.shape, 0))
        probability = np.exp(-loss)
        return [
            probability,
            *(-(part.T * probability.T).T for part in (gradient, auxiliary_gradient)),
        ]

    def compute_response_residuals(self, block: RowBlock, coef: Array) -> Array:
        if self.family.traits.is_quadratic:  # without the response's level, which would cost digits
            return block.compute_target() - block.multiply_vector(coef)
        return block.y - self.compute_mean(block.compute_eta(coef), block.rows)

    def compute_row_sds(self, rows: Rows, eta: Array) -> Array:
        """Return the divisors that turn response residuals into Pearson residuals."""
        variances = self.compute_variance(eta, rows).clip(1e-300) / rows.weights_or_ones
        return get_namespace(eta).sqrt(variances)

    def compute_pearson_residuals(self, rows: Rows, eta: Array) -> Array:
        return (rows.y - self.compute_mean(eta, rows)) / self.compute_row_sds(rows, eta)

    def has_logit_link(self) -> bool:
        """Whether the response is a proportion or a count of trials, with eta its log odds."""
        if self.family.class_type:
            return self.family.link == "logit"
        low, high = self.family.traits.discrete_bounds or (0, 1)
        if low != 0 or not math.isfinite(high):
            return False
        eta = np.linspace(-6, 6, 13)
        means = self.compute_mean(self.family.signature.expand_eta(eta))
        return np.allclose(means, high * expit(eta), rtol=1e-9, atol=0)

    def compute_typical_weight(self, design: Design) -> float:
        """Return the working weight of a row at the response's mean."""
        eta = self.family.signature.expand_eta(np.array([design.totals.typical_eta]))
        mean = np.array([design.response.mean])
        mean = mean.round() if self.family.class_type else mean
        is_precision = self.family.weight_type == "precision"
        weights = np.array([design.weight_sum / design.nobs]) if is_precision else None
        derivatives = self.compute_weighted_derivatives(Rows(np.empty((1, 0)), mean, weights), eta)
        return abs(derivatives.working_weights.item(0))

    def compute_max_weight(self) -> float:
        """Return an upper bound on the working weight, over all eta and y."""
        if not (self.family.is_binary or self.family.dispersion_model == "profiled"):
            raise DataError("This family's loss has no fixed smoothness constant. Give step_size=.")
        eta = np.linspace(-30, 30, 61)
        derivatives = (self.compute_derivatives(eta, np.full(61, y)) for y in (0.0, 1.0))
        return max(np.nanmax(each.working_weights) for each in derivatives)

    def _apply_mean_kernel(self, kernel: _Kernel, eta: Array, rows: Rows | None) -> list[Array]:
        if self.family.class_type:
            raise DataError(
                f"This needs a mean, and the response of the {self.family.name} family is a class. "
                "Use predict() for the probability of each class."
            )
        results = self._apply_kernel(kernel, eta, rows)
        may_lack_mean = not (self.family.is_builtin or self.family.signature.column_names)
        if (
            may_lack_mean
            and isinstance(eta, np.ndarray)
            and eta.size
            and math.isnan(results[0].flat[0])
            and np.isfinite(eta[0]).all()
        ):
            raise DataError(
                f"The {self.family.name} family's distribution has no mean. Use fit.coef, or "
                'predict(scale="link").'
            )
        return results

    def _apply_kernel(
        self, kernel: _Kernel, eta: Array, rows: Rows | None, y: float | None = None
    ) -> list[Array]:
        eta_shape = self.family.signature.eta_shape
        shape = eta.shape[: eta.ndim - len(eta_shape)]
        eta, columns = (
            eta.reshape(-1, *eta_shape),
            None if rows is None else self.family.get_mean_inputs(rows),
        )
        columns = None if columns is None else columns.repeat(math.prod(shape[1:]), axis=0)
        values = None if y is None else np.full(len(eta), float(y))
        results = map_in_chunks(kernel, self.auxiliary, eta, values, columns)
        return [result.reshape(shape + result.shape[1:]) for result in results]
