"""What a family's function is given for each row: linear predictors, and columns of the data."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.primitives import Message

from pplglm.core.types import Array
from pplglm.families.censoring import Censored

type FamilyFunction = Callable[..., dist.Distribution]


class Signature(NamedTuple):
    """With several predictors, ``eta`` has a column for each: the function's own, then the sites'.

    A row's ``inputs`` are any shift of ``weighted_site``, and then its ``Rows.columns``.
    """

    eta_size: int = 1
    """The number of predictors that the function takes as its argument."""
    modelled_sites: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The name and the unconstrained shape of each site that has a formula."""
    positive_sites: tuple[str, ...] = ()
    """Those of ``modelled_sites`` whose predictor is a log."""
    weighted_site: str | None = None
    """The site that precision weights scale."""
    censored_sides: tuple[str, ...] = ()
    column_names: tuple[str, ...] = ()

    @property
    def predictor_count(self) -> int:
        return self.eta_size + sum(math.prod(shape) for _, shape in self.modelled_sites)

    @property
    def eta_shape(self) -> tuple[int, ...]:
        """Of one row."""
        return (count,) if (count := self.predictor_count) > 1 else ()

    @property
    def site_slices(self) -> dict[str, slice]:
        """The columns of ``eta`` that belong to each modelled site."""
        slices, start = {}, self.eta_size
        for name, shape in self.modelled_sites:
            slices[name] = slice(start, start := start + math.prod(shape))
        return slices

    @property
    def default_columns(self) -> Array:
        """For a probe that has no data: no censoring, and a value that suits a scale or a count."""
        return np.array([0.0] * bool(self.censored_sides) + [1.0] * len(self.column_names))

    def expand_eta(self, eta: Array) -> Array:
        """Return all the predictors for a probe: ``eta`` as the first, and zeros as the rest."""
        return eta[..., None] * np.eye(1, self.predictor_count)[0] if self.eta_shape else eta

    def split_inputs(
        self, inputs: jax.Array | None, row_count: int
    ) -> tuple[jax.Array | None, jax.Array]:
        """Return the shift, if there is one, and the columns."""
        column_count = len(self.default_columns)
        if inputs is None or inputs.ndim == 1:
            return inputs, jnp.broadcast_to(self.default_columns, (row_count, column_count))
        shift = inputs[:, 0] if inputs.shape[1] > column_count else None
        return shift, inputs[:, -column_count:]

    def call_function(
        self,
        function: FamilyFunction,
        eta: jax.Array,
        inputs: jax.Array | None = None,
        values: dict[str, jax.Array] | None = None,
    ) -> dist.Distribution:
        """Hide the modelled sites from outer handlers, and record their values in ``values``."""
        if self == Signature(weighted_site=self.weighted_site):
            return function(eta)
        shift, columns = self.split_inputs(inputs, len(eta))
        shapes, values = dict(self.modelled_sites), {} if values is None else values

        def substitute_site(message: Message) -> jax.Array | None:
            if (name := message["name"]) not in shapes:
                return None
            unconstrained = eta[:, self.site_slices[name]].reshape(len(eta), *shapes[name])
            if shift is not None and name == self.weighted_site:
                unconstrained += shift
            values[name] = _constrain_value(message["fn"].support, unconstrained)
            return values[name]

        own_eta = eta
        if shapes:
            own_eta = eta[:, : self.eta_size] if self.eta_size > 1 else eta[:, 0]
        keywords = dict(zip(self.column_names, columns.T[bool(self.censored_sides) :]))
        with (
            handlers.block(hide_fn=lambda message: message.get("name") in shapes),
            handlers.substitute(substitute_fn=substitute_site),
        ):
            distribution = function(own_eta, **keywords)
        if not (self.censored_sides and isinstance(distribution, dist.Distribution)):
            return distribution
        return Censored(distribution, columns[:, 0], self.censored_sides)


def _constrain_value(support: constraints.Constraint, unconstrained: jax.Array) -> jax.Array:
    """NumPyro's sigmoid is clipped, so a far row would lose its gradient and stop counting."""
    if support is constraints.unit_interval:
        return jax.nn.sigmoid(unconstrained)
    return jnp.asarray(biject_to(support)(unconstrained))
