"""Convergence diagnostics for Markov chains, with a warning if they fail."""

import inspect
import warnings
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from pplglm.core.types import Array

_MAX_R_HAT = 1.01
_MIN_TAIL_ESS = 400
"""The conventional limits. Below this size, a 5% tail probability has a relative error over 20%."""


class Mixing(NamedTuple):
    r_hat: float
    """The maximum, rank-normalised and folded."""
    tail_ess: float
    """The minimum."""
    draw_count: int

    @property
    def is_sufficient(self) -> bool:
        """A short run needs an effective sample size of only a tenth of its draws."""
        min_ess = min(_MIN_TAIL_ESS, self.draw_count / 10)
        return self.r_hat <= _MAX_R_HAT and self.tail_ess >= min_ess


def diagnose_chains(
    z: Array, mixing: Mixing, divergence_count: int, modes: Array | None, remedy: str
) -> dict[str, float]:
    """Return the draws' attributes. If a check fails, warn and set ``approximate``."""
    r_hat, tail_ess, _ = mixing
    message = ""
    if modes is not None and not all(_has_visited_all_modes(chain, modes) for chain in z):
        message = (
            f"The posterior has at least {len(modes)} modes, and chains from dispersed starts "
            "disagree: the fraction of draws near a mode is not its probability. Inspect each "
            "chain separately, or use priors that identify one mode."
        )
    elif divergence_count or not mixing.is_sufficient:
        message = (
            f"NUTS had {divergence_count} divergence(s), a maximum R-hat of {r_hat:.3f} and a "
            f"minimum tail effective sample size of {tail_ess:.0f}: the draws may not represent "
            f"the posterior. {remedy}"
        )
    if message:
        warn_caller(message)
    return {
        "approximate": int(bool(message)),
        "divergences": divergence_count,
        "max_r_hat": r_hat,
        "min_ess_tail": tail_ess,
    }


def warn_caller(message: str) -> None:
    """Attribute a warning to the user's call, whatever the stack depth of the sampler."""
    modules = [frame.f_globals.get("__name__", "") for frame, *_ in inspect.stack(0)]
    warnings.warn(message, stacklevel=1 + sum(name.startswith("pplglm.") for name in modules))


def _has_visited_all_modes(chain: Array, modes: Array) -> bool:
    return len(set(cdist(chain, modes).argmin(1))) == len(modes)


@np.errstate(all="ignore")  # constant chains give NaN
def measure_mixing(z: Array) -> Mixing:
    """``z`` has the shape (chain, draw, parameter)."""
    from arviz_stats.base import array_stats  # slow to import

    draw_count = z[..., 0].size
    if len(z) == 1:  # R-hat needs two chains
        half = z.shape[1] // 2
        z = np.concatenate([z[:, :half], z[:, z.shape[1] - half :]])
    if z.shape[1] < 4:
        return Mixing(np.inf, 0.0, draw_count)
    r_hat = array_stats.rhat(z, chain_axis=0, draw_axis=1)
    tail_ess = array_stats.ess(z, chain_axis=0, draw_axis=1, method="tail", prob=(0.05, 0.95))
    return Mixing(float(np.max(r_hat)), float(np.min(tail_ess)), draw_count)
