"""The Bernoulli distribution, with derivatives that are accurate in both tails."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro.distributions import constraints


class Bernoulli(dist.BernoulliLogits):
    """The base class has a wrong gradient at a logit of exactly 0, where a solver may start."""

    def log_prob(self, value: jax.Array) -> jax.Array:
        """Return the log-likelihood of one trial. ``value`` may be a proportion of events."""
        mode = jnp.where(self.logits >= 0, 1.0, 0.0)
        odds_against = jnp.exp((1 - 2 * mode) * self.logits)
        return (value - mode) * self.logits - jnp.log1p(odds_against)

    @property
    def mean(self) -> jax.Array:
        return jnp.exp(self.log_prob(jnp.ones(())))

    @property
    def variance(self) -> jax.Array:
        return self.mean * jnp.exp(self.log_prob(jnp.zeros(())))


class TrialProportions(dist.Distribution):
    """The proportion of events among ``trials``. ``log_prob`` is that of a single trial."""

    support = constraints.unit_interval
    pytree_data_fields = ("trial", "trials")

    def __init__(self, trial: dist.Distribution, trials: ArrayLike) -> None:
        self.trial = trial
        self.trials = trials
        super().__init__(trial.batch_shape, validate_args=False)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        trials = jnp.maximum(jnp.round(self.trials), 1).astype(int)
        return dist.Binomial(trials, self.trial.mean).sample(key, sample_shape) / trials

    def log_prob(self, value: ArrayLike) -> ArrayLike:
        return self.trial.log_prob(value)
