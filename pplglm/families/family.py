"""A family: a NumPyro function, and the few traits that cannot be derived from it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, Self

import cloudpickle
import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from pplglm.core.devices import get_namespace
from pplglm.core.layout import ParameterLayout
from pplglm.core.snapshot import create_snapshot
from pplglm.core.types import Array
from pplglm.data.response import ResponseType
from pplglm.design.rows import Rows
from pplglm.families.arguments import Variant
from pplglm.families.chunks import map_in_chunks
from pplglm.families.kernels import Kernels, get_kernels
from pplglm.families.signature import FamilyFunction, Signature
from pplglm.families.sites import FamilyTraits

type WeightType = Literal["precision", "trials", "exposure", "likelihood"]
type DispersionModel = Literal["none", "scale", "profiled"]

FLAT_POSITIVE = dist.ImproperUniform(constraints.positive, (), ())

_ETA_GRID = np.sinh(np.linspace(-3.7, 3.7, 1000) ** 3)
"""Dense near zero, and reaching 1e21."""

_MAX_LINK_VALUE = 200.0
"""Replaces an infinite logit or log."""

_BISECTION_COUNT = 60
"""Enough to find any eta up to sinh(50) = 1e21 to full precision."""


class RowDerivatives(NamedTuple):
    """Each row's loss, which is its negative log-likelihood, and the derivatives of that loss.

    With several predictors, each derivative in eta adds an axis for them, after that of the rows.
    """

    loss: Array
    gradient: Array
    """The first derivative in eta."""
    working_weights: Array
    """The second derivative in eta."""
    auxiliary_gradient: Array
    cross_hessian: Array
    """The mixed derivatives in eta and the auxiliary parameters."""
    auxiliary_hessian: Array


@dataclass(frozen=True)
class Family:
    """A likelihood. Other packages read its traits, and never test its name or its class."""

    name: str
    function: FamilyFunction
    link_function: Callable[..., Array] | None = None
    """Maps a mean to eta. Without it, that eta is found by bisection on the gradient."""
    links: tuple[str, ...] = ()
    """The names that ``link=`` may take. ``function`` is written for the first."""
    has_exact_link: bool = True
    """Whether a response y is likeliest at ``link_function(y)``. If not, that is only a start."""
    precision_power: float = 0.0
    """A row's first auxiliary parameter is multiplied by this power of its weight: -0.5 for an sd.

    That must divide the row's variance by the weight, and leave its mean unchanged.
    """
    mean_reads_weights: bool = False
    """Whether that holds only on the log scale, so that the moments are given the weights."""
    has_exposures: bool = False
    """Whether a weight is an exposure, and the response a count per unit of it."""
    has_dispersion: bool = False
    """Whether it is an exponential dispersion family, with the one auxiliary parameter as scale.

    Unless the loss is quadratic, that parameter is the inverse of the dispersion, as Gamma's is.
    """
    boundary_remedy: str = "Give it a prior that keeps it from there, or use a simpler family."
    """For the error when an auxiliary parameter has no finite estimate."""
    max_auxiliary: Mapping[str, float] = field(default_factory=dict, compare=False)
    """By site, an unconstrained magnitude past which the density is inaccurate: its boundary."""
    boundary_families: tuple[str, ...] = ()
    """Those that this one becomes at the boundary of an auxiliary parameter's range."""
    create_sampling_priors: Callable[[], dict[str, dist.Distribution]] = dict
    """For flat sites whose posterior would be improper."""
    is_builtin: bool = True
    """Whether it is registered, so that a saved fit can refer to it by name."""
    entry_point: str = ""
    """The public function that fits this family alone, for examples in error messages."""
    is_regular: bool = True
    """Whether the loss is known to level off only at the ends of the response's support."""
    adjusts_auxiliary: bool = True
    """Whether the errors allow for the bias that many coefficients cause in those parameters."""
    class_type: Literal["nominal", "ordinal"] | None = None
    """If the response is a class. The function then takes ``class_count``, and y is a code."""
    zero_site: str | None = None
    """A probability whose estimate may be zero, on the boundary."""
    is_mixture: bool = False
    """Whether ``zero_site`` weights two components, so that there may be several modes."""
    support_remedy: str = "Correct or remove those rows, or use another family."

    # ``families.variants`` sets these fields.
    signature: Signature = Signature()  # noqa: RUF009 (immutable)
    chosen_link: str | None = None
    origin: "tuple[Family, Variant] | None" = None
    """The plain family, and how this one differs from it."""

    @classmethod
    def from_function(cls, function: FamilyFunction) -> Self:
        """Copy ``function``, so that later changes to its variables cannot affect the fit."""
        name = getattr(function, "__name__", "<lambda>").replace("<lambda>", "custom")
        return cls(name, create_snapshot(function), is_builtin=False, is_regular=False)

    @cached_property
    def kernels(self) -> Kernels:
        return get_kernels(self.function, self.signature, self.is_builtin)

    @property
    def link(self) -> str | None:
        return self.chosen_link or next(iter(self.links), None)

    @property
    def predictor_count(self) -> int:
        return self.signature.predictor_count

    @property
    def has_first_class(self) -> bool:
        """Whether a multinomial's first class has a predictor too, as under a penalty."""
        return self.origin is not None and self.origin[1].has_first_class

    @property
    def has_unitless_eta(self) -> bool:
        """Otherwise the first predictor may have the units of y."""
        return bool(self.traits.discrete_bounds) or self.link not in (None, "identity", "inverse")

    @property
    def has_unitless_sigma(self) -> bool:
        """As a lognormal's is, whose function is written for the log of y."""
        return self.links[:1] == ("log",)

    @cached_property
    def zero_index(self) -> int | None:
        """Of ``zero_site`` among the auxiliary parameters, unless it has a formula."""
        names = self.traits.auxiliary_names
        return names.index(self.zero_site) if self.zero_site in names else None

    @property
    def is_single_index(self) -> bool:
        """Whether one linear predictor gives one mean, which residuals and leverages need."""
        return self.predictor_count == 1 and not self.class_type

    @property
    def has_linear_mean(self) -> bool:
        """Whether the mean is the first predictor, whatever any others are."""
        return self.has_identity_link and (self.predictor_count == 1 or self.is_builtin)

    @cached_property
    def mean_reads_columns(self) -> bool:
        return self.kernels.does_mean_read_columns()

    @property
    def is_mean_function_of_eta(self) -> bool:
        """Whether a row's mean depends on one number, and on nothing else in the row."""
        return self.is_single_index and not (self.signature.column_names or self.mean_reads_weights)

    def get_mean_inputs(self, rows: Rows) -> Array | None:
        is_shifted = rows.weights is not None and self.mean_reads_weights
        return self.split_weights(rows)[1] if is_shifted else rows.columns

    def replace_signature(self, **changes: Any) -> Self:
        return replace(self, signature=self.signature._replace(**changes))

    @cached_property
    def traits(self) -> FamilyTraits:
        return self.kernels.traits

    @property
    def is_binary(self) -> bool:
        """Whether the response is one of two labels, or a proportion of trials."""
        return self.traits.is_binary and not self.class_type

    @property
    def response_type(self) -> ResponseType:
        return self.class_type or ("binary" if self.is_binary else "number")

    @property
    def weight_type(self) -> WeightType:
        """What ``weights=`` means. A likelihood weight only multiplies a row's log-likelihood."""
        if self.precision_power:
            return "precision"
        if self.has_exposures:
            return "exposure"
        return "trials" if self.is_binary else "likelihood"

    @cached_property
    def dispersion_model(self) -> DispersionModel:
        """How the noise level enters inference.

        ``"scale"``: residuals and deviances leave it out, as in R. ``"profiled"``: it also has a
        closed form given the coefficients, so t and F tests are exact and ridge's prior scales
        with it. ``"none"``: any auxiliary parameter is treated like a coefficient.
        """
        if not self.has_dispersion:
            return "none"
        return "profiled" if self.traits.is_quadratic else "scale"

    @property
    def can_diverge(self) -> bool:
        """Whether the loss may have an asymptote that the response's support does not indicate."""
        return not (self.is_regular or self.traits.is_quadratic)

    @cached_property
    def is_log_concave(self) -> bool:
        """Whether the loss is convex in eta. A discrete response has no outliers, and counts so."""
        if self.traits.discrete_bounds or self.traits.is_quadratic or self.predictor_count > 1:
            return True
        weights = self._differentiate_on_grid(0.5).working_weights
        return not (weights[abs(_ETA_GRID) < 100] < -1e-6).any()

    @cached_property
    def has_fixed_working_weights(self) -> bool:
        """Whether the working weights do not depend on y, as under a canonical link."""
        eta, auxiliary = np.array([0.3, 0.7]), np.zeros(len(self.traits.auxiliary_names))
        at_zero, at_one = (
            self.compute_derivatives(eta, auxiliary, np.full(2, y)) for y in (0.0, 1.0)
        )
        return np.allclose(at_zero.working_weights, at_one.working_weights, rtol=1e-9, atol=0)

    @cached_property
    def has_linear_working_weights(self) -> bool:
        """Whether the working weights are linear in y, as in an exponential family."""
        if self.predictor_count > 1 or self.class_type or self.signature.censored_sides:
            return False
        eta, auxiliary = np.array([0.3, 0.7]), np.zeros(len(self.traits.auxiliary_names))
        low, middle, high = (
            self.compute_derivatives(eta, auxiliary, np.full(2, y)).working_weights
            for y in (0.5, 0.75, 1.0)
        )
        return np.allclose(low + high, 2 * middle, rtol=1e-9, atol=0)

    @cached_property
    def has_identity_link(self) -> bool:
        """Whether eta has the response's units. Otherwise it has none, as a logit or a log."""
        return not self.is_binary and all(
            math.isclose(self.find_link_value(y), y) for y in (1.0, 2.0)
        )

    def create_layout(self, coef_count: int, hyperparameter_count: int = 0) -> ParameterLayout:
        return _create_layout(coef_count, len(self.traits.auxiliary_names), hyperparameter_count)

    def compute_derivatives(
        self, eta: Array, auxiliary: Array, y: Array, inputs: Array | None = None
    ) -> RowDerivatives:
        """Differentiate ``-function(eta).log_prob(y)``. ``split_weights`` gives ``inputs``."""
        parts = map_in_chunks(self.kernels.compute_derivatives, auxiliary, eta, y, inputs)
        if not len(auxiliary):
            parts += [np.empty((len(y), 0)), np.empty((*eta.shape, 0)), np.empty((len(y), 0, 0))]
        return RowDerivatives(*parts)

    def split_weights(self, rows: Rows) -> tuple[Array | None, Array | None]:
        """Return each row's multiplier of the loss, and its inputs as ``Signature`` describes."""
        if not self.precision_power or rows.weights is None:
            return rows.effective_weights, rows.columns
        xp = get_namespace(rows.weights)
        shift = self.precision_power * xp.log(rows.weights)
        return rows.counts, shift if rows.columns is None else xp.column_stack(
            [shift, rows.columns]
        )

    def find_link_value(self, mean: float) -> float:
        """Return the eta at which a response equal to ``mean`` is likeliest; 0 if there is none."""
        if self.class_type or mean in (self.traits.discrete_bounds or ()):  # see SeparationCheck
            return 0.0
        if self.link_function is None:
            gradient = get_first_predictor(self._differentiate_on_grid(mean).gradient)
            minima = _ETA_GRID[np.flatnonzero((gradient[:-1] < 0) & (gradient[1:] > 0))]
            if not len(minima):
                return 0.0
            auxiliary = np.zeros(len(self.traits.auxiliary_names))
            return self.find_best_eta(auxiliary, np.array([mean]), min(minima, key=abs)).item()
        with np.errstate(all="ignore"):  # the first pass reports a response outside the support
            eta = float(self.link_function(mean))
        return eta if math.isfinite(eta) else 0.0

    def find_best_eta(
        self, auxiliary: Array, y: Array, finite_eta: float, inputs: Array | None = None
    ) -> Array:
        """Return the eta at which each y is likeliest. The gradient is finite at ``finite_eta``."""
        if self.link_function and self.has_exact_link and not self.signature.censored_sides:
            with np.errstate(all="ignore"):
                eta = self.link_function(y)
            return np.nan_to_num(eta, posinf=_MAX_LINK_VALUE, neginf=-_MAX_LINK_VALUE)
        values, indices = np.unique(y, return_inverse=True) if inputs is None else (y, slice(None))
        midpoints, step_size = np.full(len(values), np.arcsinh(finite_eta)), 50.0
        for _ in range(_BISECTION_COUNT):
            eta = self.signature.expand_eta(np.sinh(midpoints))
            derivatives = self.compute_derivatives(eta, auxiliary, values, inputs)
            gradient = get_first_predictor(derivatives.gradient)
            has_overflowed = ~(np.abs(gradient) > 0) | np.isinf(gradient)
            step_size /= 2
            signs = np.where(has_overflowed, np.arcsinh(finite_eta) - midpoints, -gradient)
            midpoints += step_size * np.sign(signs)
        return np.sinh(midpoints)[indices]

    def _differentiate_on_grid(self, y: float) -> RowDerivatives:
        auxiliary = np.zeros(len(self.traits.auxiliary_names))
        eta = self.signature.expand_eta(_ETA_GRID)
        return self.compute_derivatives(eta, auxiliary, np.full(len(eta), y))

    def __reduce__(self) -> tuple[Callable[[bytes, bytes], "Family"], tuple[bytes, bytes]]:
        pickled = cloudpickle.dumps([getattr(self, each.name) for each in fields(self)])
        return _unpickle_family, (pickled, self.kernels.fingerprint)


@dataclass(frozen=True)
class _FamilyConstant:
    """A family in a compiled pass. Each fit copies its function, so the kernels identify it."""

    kernels: Kernels
    name: str
    family: Family = field(compare=False)


jax.tree_util.register_pytree_node(
    Family,
    lambda family: ((), _FamilyConstant(family.kernels, family.name, family)),
    lambda constant, _: constant.family,
)


def get_first_predictor(values: Array) -> Array:
    """``values`` has the shape of eta."""
    return values[:, 0] if values.ndim > 1 else values


_create_layout = lru_cache(64)(ParameterLayout.from_counts)  # a small fit would notice the cost


@lru_cache(16)  # a Dask worker receives the family with each task
def _unpickle_family(pickled: bytes, fingerprint: bytes) -> Family:
    """``fingerprint`` is in the cache key for the modules, which a pickle holds by name alone."""
    return Family(*cloudpickle.loads(pickled))
