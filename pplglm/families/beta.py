"""The beta family, with a logit link: a fraction strictly between 0 and 1."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from scipy.special import logit

from pplglm.families.family import FLAT_POSITIVE, Family
from pplglm.families.links import PROBABILITY_LINKS


class MeanBeta(dist.Beta):
    """Keeps the sum of the shapes, so that a constant one costs nothing for each row."""

    pytree_data_fields = ("concentration",)

    def __init__(self, logits: jax.Array, concentration: jax.Array) -> None:
        self.concentration = concentration
        super().__init__(*(concentration * jax.nn.sigmoid(x) for x in (logits, -logits)))

    def log_prob(self, value: jax.Array) -> jax.Array:
        a, b = self.concentration1, self.concentration0
        normalizer = gammaln(a) + gammaln(b) - gammaln(self.concentration)
        return (a - 1) * jnp.log(value) + (b - 1) * jnp.log1p(-value) - normalizer


def beta(eta: jax.Array) -> dist.Distribution:
    return MeanBeta(eta, numpyro.sample("concentration", FLAT_POSITIVE))


FAMILY = Family(
    "beta",
    beta,
    link_function=logit,
    links=PROBABILITY_LINKS,
    has_exact_link=False,
    support_remedy='It excludes exactly 0 and 1. For such fractions, use family="logistic" with '
    'weights=np.ones(len(y)) and cov="HC1"; or remove those rows.',
)
