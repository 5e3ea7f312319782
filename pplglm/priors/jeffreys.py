"""Jeffreys' prior: the square root of the determinant of the Fisher information."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from pplglm.core.errors import DataError
from pplglm.core.runtime import enable_double_precision
from pplglm.core.types import Array
from pplglm.design.collinearity import factorize_gram
from pplglm.design.design import Design
from pplglm.design.padded_rows import PaddedRows
from pplglm.families.family import Family
from pplglm.families.kernels import Kernels
from pplglm.priors.prior import Prior, create_prior
from pplglm.priors.term import SmoothPrior


@dataclass(frozen=True)
class Jeffreys:
    """Jeffreys' prior, for logistic, probit and Poisson fits. Its mode is always finite.

    For logistic and Poisson it is Firth's estimate.
    """


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class JeffreysPrior(SmoothPrior):
    """Its other fields are set by ``bind_design``, since they hold a copy of the rows."""

    rows: PaddedRows | None = None
    """With X whitened, so that the determinant keeps its digits."""
    to_whitened: Array | None = None
    gram_logdet: float | Array = 0.0
    kernels: Kernels | None = field(default=None, metadata={"static": True})

    is_bias_reducing: ClassVar[bool] = True

    def bind_design(self, design: Design, family: Family) -> "JeffreysPrior":
        factorization = factorize_gram(design)
        design = design.recentre(design.centring.centre, 0.0)  # the prior's coordinates
        rows = PaddedRows.from_design(design, "Jeffreys()", family.split_weights)
        with enable_double_precision():
            rows = jax.device_put(rows._replace(X=rows.X @ factorization.factor))
        to_whitened, logdet = np.linalg.inv(factorization.factor), factorization.compute_logdet()
        return JeffreysPrior(self.indices, rows, to_whitened, logdet, family.kernels)

    def compute_loss(self, coef: Array, hyperparameters: Array) -> jax.Array:
        assert self.rows and self.kernels and self.to_whitened is not None
        X, multipliers = jnp.asarray(self.rows.X), self.rows.multipliers
        eta = X @ (self.to_whitened @ coef) + self.rows.offset
        weights = multipliers * self.kernels.compute_fisher_weights(jnp.zeros(0), eta)
        factor = jnp.linalg.cholesky((X.T * weights) @ X)
        return -jnp.log(factor.diagonal()).sum() - self.gram_logdet / 2


@create_prior.register
def create_jeffreys_prior(spec: Jeffreys, design: Design, family: Family) -> Prior:
    if not family.traits.is_exponential or family.signature.column_names:
        raise DataError(
            f"Jeffreys() requires a binary or Poisson response, not the {family.name} "
            "family. For a linear model it is the flat prior: omit prior=. Otherwise use "
            "pg.WeaklyInformative()."
        )
    term = JeffreysPrior(np.arange(design.coef_count))
    prior = Prior.from_term(term, "Jeffreys (Firth's estimate)", design)
    return replace(prior, anchor=design.centring.centre)
