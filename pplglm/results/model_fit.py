"""The result of ``pg.fit_model``."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from pplglm.core.errors import format_values
from pplglm.core.types import Array
from pplglm.objectives.user_model.binding import BoundModel
from pplglm.objectives.user_model.programs import Program
from pplglm.results.model_intervals import (
    ApproximationDiagnosis,
    compute_site_intervals,
    diagnose_approximation,
)
from pplglm.results.model_posterior import create_model_target, sample_model_posterior
from pplglm.results.model_prediction import predict_site_means
from pplglm.results.posterior import OutputGroups
from pplglm.results.report import Report, describe_convergence
from pplglm.sampling.diagnostics import PosteriorDiagnostics
from pplglm.sampling.dispatch import check_sampling_options, sample_target
from pplglm.sampling.target import DEFAULT_NUTS, Draws, NUTSSettings
from pplglm.solvers.model_modes import ModelEstimate
from pplglm.solvers.solver import Convergence

if TYPE_CHECKING:  # slow to import
    from xarray import DataTree


@dataclass(frozen=True, repr=False, eq=False)
class ModelFit:
    """The mode of a NumPyro model, with the normal approximation at that mode."""

    _estimate: ModelEstimate

    @property
    def mode(self) -> dict[str, Array]:
        """The value of each latent site at the mode: the location of the Delta guide."""
        values = self._estimate.values
        return {name: values[name].copy()[()] for name in self._estimate.model.latent_sites}

    @property
    def deterministic(self) -> dict[str, Array]:
        """The value of each deterministic site at the mode."""
        values, latent = self._estimate.values, self._estimate.model.latent_sites
        return {name: value.copy()[()] for name, value in values.items() if name not in latent}

    @property
    def log_density(self) -> float:
        """The log joint density at the mode, on the constrained scale of the sites."""
        return -self._estimate.loss

    @property
    def stderr(self) -> dict[str, Array]:
        """Each site's standard errors, from the Hessian at the mode."""
        stderr, mode = np.linalg.norm(self._covariance_factor, axis=1), self.mode
        parts = np.split(stderr, np.cumsum([np.size(value) for value in mode.values()])[:-1])
        return {name: part.reshape(np.shape(mode[name]))[()] for name, part in zip(mode, parts)}

    @property
    def cov(self) -> pd.DataFrame:
        """The covariance of all elements of the latent sites, labelled as in ``summary()``."""
        factor = self._covariance_factor
        return pd.DataFrame(factor @ factor.T, self._element_names, self._element_names, copy=False)

    @property
    def convergence(self) -> Convergence:
        """``converged``, ``steps``, ``gradient_norm`` and ``losses``."""
        return self._estimate.convergence

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Return a row for each element of the latent sites, with approximate posterior intervals.

        The intervals are NaN where the normal approximation fails; printing the fit says why.
        """
        intervals = compute_site_intervals(self._estimate, level)
        intervals |= {name: np.nan * intervals[name] for name in self._diagnosis.failed_sites}
        lower, upper = np.hstack([bounds.reshape(2, -1) for bounds in intervals.values()])
        columns = {
            "mode": np.hstack([*map(np.ravel, self.mode.values())]),
            "stderr": np.linalg.norm(self._covariance_factor, axis=1),
            "lower": lower,
            "upper": upper,
        }
        return pd.DataFrame(columns, self._element_names)

    def predict(self, *args: Any, **kwargs: Any) -> dict[str, Array]:
        """Return the mean of each observed site at the mode, for ``model(*args, **kwargs)``.

        A categorical site gives its class probabilities. The observed data may be ``None``.
        With no arguments, it uses those of the fit.
        """
        model = self._estimate.model
        new = model.bound_model
        if args or kwargs:
            new = BoundModel(new.original_model, args, kwargs)
        return predict_site_means(model, self._estimate.values, new)

    def sample(
        self,
        draws: int = 1000,
        chains: int = 4,
        seed: int = 0,
        method: str = "auto",
        log_likelihood: bool = False,
        predictive: bool = False,
        prior: bool = False,
        *,
        warmup: int = DEFAULT_NUTS.warmup,
        target_accept: float = DEFAULT_NUTS.target_accept,
        max_tree_depth: int = DEFAULT_NUTS.max_tree_depth,
    ) -> "DataTree":
        """Draw from the posterior, as ``Fit.sample`` does.

        Deterministic sites are included, and plates name their dimensions.
        """
        nuts = NUTSSettings(warmup, target_accept, max_tree_depth)
        options = check_sampling_options(draws, chains, seed, method, nuts)
        outputs = OutputGroups.from_arguments(log_likelihood, predictive, prior)

        def run_sampler() -> Draws:
            modes = None if method == "laplace" else self._diagnostics.modes
            return sample_target(self._diagnostics.target, options, method, modes)

        return sample_model_posterior(self._estimate.model, options, outputs, run_sampler)

    @property
    def _element_names(self) -> list[str]:
        return [
            f"{name}{list(index)}" if index else name
            for name, site in self._estimate.model.latent_sites.items()
            for index in np.ndindex(site.shape)
        ]

    @cached_property
    def _covariance_factor(self) -> Array:
        """The covariance factor of the constrained site values, by the delta method."""
        model = self._estimate.model

        def constrain_point(point: Array) -> jax.Array:
            values = model.trace_site_values(point)
            return jnp.hstack([jnp.ravel(values[name]) for name in model.latent_sites])

        def multiply_jacobian(point: Array, factor: Array) -> jax.Array:
            return jax.vmap(jax.linearize(constrain_point, point)[1], 1, 1)(factor)

        arguments = self._estimate.point, self._estimate.covariance_factor
        return Program[Array](multiply_jacobian, *arguments)(*arguments)

    @cached_property
    def _diagnostics(self) -> PosteriorDiagnostics:
        estimate = self._estimate
        target = create_model_target(estimate.model, estimate.point, estimate.covariance_factor)
        return PosteriorDiagnostics(target, [point for _, point in estimate.other_modes])

    @cached_property
    def _diagnosis(self) -> ApproximationDiagnosis:
        return diagnose_approximation(self._estimate, self._diagnostics)

    def _create_report(self) -> Report:
        estimate = self._estimate
        name = getattr(estimate.model.bound_model.original_model, "__name__", "a NumPyro model")
        failed_sites, reason = self._diagnosis
        notes = []
        if len(failed_sites) < len(estimate.model.latent_sites):
            notes.append("95% approximate posterior intervals (normal, on the unconstrained scale)")
        if failed_sites:
            notes.append(f"No intervals for {format_values(failed_sites)}: {reason}. Use sample().")
        notes.append(f"Log density {self.log_density:.6g}")
        if other_modes := estimate.other_modes:
            loss_difference = max(other_modes[0][0] - estimate.loss, 0)
            notes[-1] += (
                f"; restarts found {len(other_modes)} other mode(s), "
                f"the best {loss_difference:.2f} lower"
            )
        if estimate.has_diverged_start:
            notes.append("The first start found no mode: the density may be higher at a boundary.")
        notes.append(describe_convergence(self.convergence))
        return Report([f"Mode of {name}"], self.summary(), notes)

    def __getstate__(self) -> dict[str, ModelEstimate]:
        return {"_estimate": self._estimate}  # the cached properties hold compiled code

    def __repr__(self) -> str:
        return self._create_report().to_text()

    def _repr_html_(self) -> str:
        return self._create_report().to_html()
