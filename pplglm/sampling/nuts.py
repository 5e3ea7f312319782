"""NumPyro's NUTS, in whitened coordinates."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import count, islice

import jax
import numpy as np
from numpyro.infer.hmc import HMCState, hmc
from tqdm import tqdm

from pplglm.core.devices import is_on_device, use_devices
from pplglm.core.runtime import compile_function, enable_double_precision, is_interactive
from pplglm.core.types import Array
from pplglm.design.threads import map_reduce
from pplglm.sampling.mixing import diagnose_chains, measure_mixing
from pplglm.sampling.target import (
    Draws,
    LossData,
    LossFunction,
    NUTSSettings,
    SamplingOptions,
    Target,
)

type _Segment = dict[str, Array]
"""Consecutive draws and their statistics. Each array's first axes are (chain, draw)."""

type _InitializeChain = Callable[[LossData, Array, jax.Array], HMCState]
type _AdvanceChain = Callable[[LossData, HMCState], tuple[HMCState, _Segment]]

_SEGMENT_LENGTH = 25
"""Draws per call into XLA. Runs of any length then reuse one program, and can be interrupted."""

_MIN_PROGRESS_BAR_COST = 5e8
"""Like the other costs, in the units of ``Target.cost``."""

_STEP_OVERHEAD = 2e4
"""The cost of a leapfrog step, excluding the density."""

_THINNING_FACTORS = 1, 3, 9
"""Chains that have not mixed are extended to these multiples of their length, and thinned."""

_MAX_SATURATED_FRACTION = 0.1
"""If more draws than this reach the maximum tree depth, that is the likely cause of slow mixing."""

_MAX_EXTENDED_COST = 5e10
"""The maximum cost of an extended run: tens of seconds."""


def sample_nuts(target: Target, options: SamplingOptions, modes: Array | None = None) -> Draws:
    """Run chains that start at ``modes`` in round-robin order, or else near the centre."""
    step_cost = target.cost + _STEP_OVERHEAD
    is_long_run = step_cost * options.total_draw_count >= _MIN_PROGRESS_BAR_COST
    has_progress_bar = is_long_run and is_interactive()
    segments: list[_Segment] = []
    with enable_double_precision():
        # The warm-up is discarded, so that a long one needs no memory.
        generator = _generate_segments(target, options, modes)
        warmup_count = _count_segments(options.nuts.warmup)
        warmup = _take_segments(generator, warmup_count, "NUTS warm-up", has_progress_bar)
        step_count = sum(segment["n_steps"].sum() for segment in warmup)
        for thinning in _THINNING_FACTORS:
            length = thinning * options.draws
            pending_count = _count_segments(length) - len(segments)
            segments += _take_segments(generator, pending_count, "NUTS", has_progress_bar)
            history = jax.tree.map(lambda *arrays: np.hstack(arrays), *segments)
            statistics = {name: x[:, :length:thinning] for name, x in history.items()}
            z = statistics.pop("z")
            mixing = measure_mixing(z)
            divergence_count = int(history["diverging"][:, :length].sum())
            cost = step_cost * (step_count + history["n_steps"].sum())
            is_over_budget = 3 * cost > _MAX_EXTENDED_COST
            if divergence_count or is_over_budget or modes is not None or mixing.is_sufficient:
                break
    remedy = _describe_remedy(options.nuts, divergence_count, statistics["n_steps"])
    attributes = {"method": "nuts"} | options.nuts._asdict()
    attributes |= diagnose_chains(z, mixing, divergence_count, modes, remedy)
    return Draws(target.to_points(z.reshape(options.total_draw_count, -1)), attributes, statistics)


def _count_segments(draw_count: int) -> int:
    return -(-draw_count // _SEGMENT_LENGTH)


def _take_segments(
    generator: Iterator[_Segment], segment_count: int, title: str, has_progress_bar: bool
) -> Iterable[_Segment]:
    segments = islice(generator, segment_count)
    if has_progress_bar:
        return tqdm(segments, title, segment_count, unit_scale=_SEGMENT_LENGTH)
    return segments


def _describe_remedy(settings: NUTSSettings, divergence_count: int, step_counts: Array) -> str:
    """Name the settings, and those to change if the chains fail their checks."""
    warmup, target_accept, depth = settings
    saturated_fraction = np.mean(step_counts >= 2**depth - 1)
    remedy = "Take more draws, raise warmup, or use a stronger prior."
    if divergence_count:
        remedy = (
            f"Pass target_accept={1 - (1 - target_accept) / 10:.10g} for shorter steps, which may "
            "need a larger warmup and max_tree_depth; or use a stronger prior. If a prior on an sd "
            "or an auxiliary parameter has a hard bound, as Uniform does, use one with none."
        )
    elif saturated_fraction > _MAX_SATURATED_FRACTION:
        remedy = f"{saturated_fraction:.0%} of the draws reached max_tree_depth: raise it."
    return f"It ran with {warmup=}, {target_accept=} and max_tree_depth={depth}. {remedy}"


def _generate_segments(
    target: Target, options: SamplingOptions, modes: Array | None
) -> Iterator[_Segment]:
    """Yield segments of all the chains indefinitely, starting with the warm-up.

    The chains run in threads. Under ``vmap`` they would share a core, and wait for each other.
    """
    starts = options.create_rng().uniform(-1, 1, (options.chains, target.size))
    starts[~np.isfinite(target.compute_log_density(starts))] = 0
    if modes is not None:
        starts = np.resize(modes, starts.shape)
    potential = target.create_potential()
    initialize_chain, advance_chain = _compile_sampler(potential.func, options.nuts)
    key = jax.random.key(int(options.create_rng(1).integers(2**31)))
    keys = jax.random.split(key, options.chains)
    is_remote = any(map(is_on_device, jax.tree.leaves(potential.args)))
    enter_context = use_devices if is_remote else enable_double_precision
    with enter_context():
        states = [initialize_chain(potential.args, *pair) for pair in zip(starts, keys)]
        initial_states = jax.block_until_ready(states)

    def advance_in_thread(state: HMCState) -> list[tuple[HMCState, _Segment]]:
        with enter_context():
            state, segment = advance_chain(potential.args, state)
            return [(state, jax.device_get(segment))]

    for segment_index in count():
        # Warm-up's trial step sizes can move a chain to another mode, so reset its position.
        if segment_index == _count_segments(options.nuts.warmup) and modes is not None:
            states = [
                initial._replace(i=state.i, adapt_state=state.adapt_state, rng_key=state.rng_key)
                for initial, state in zip(initial_states, states)
            ]
        states, segments = zip(*map_reduce(advance_in_thread, states))
        yield jax.tree.map(lambda *arrays: np.stack(arrays), *segments)


@lru_cache(8)
def _compile_sampler(
    compute_potential: LossFunction, settings: NUTSSettings
) -> tuple[_InitializeChain, _AdvanceChain]:
    """Return functions that take the data, so new data of the same shape needs no compilation."""
    init_kernel, sample_kernel = hmc(
        potential_fn_gen=lambda *data: partial(compute_potential, *data)
    )

    def initialize_chain(data: LossData, z: Array, key: jax.Array) -> HMCState:
        state = init_kernel(
            z,
            settings.warmup,
            target_accept_prob=settings.target_accept,
            max_tree_depth=settings.max_tree_depth,
            trajectory_length=None,
            model_args=data,
            rng_key=key,
        )
        return jax.tree.map(lambda x: x.astype(x.dtype), state)  # weak types would compile twice

    def advance_chain(data: LossData, state: HMCState) -> tuple[HMCState, _Segment]:
        def take_step(state: HMCState, _: None) -> tuple[HMCState, _Segment]:
            state = sample_kernel(state, data)
            outputs = {name: getattr(state, name) for name in ("z", "diverging", "energy")}
            return state, outputs | {"n_steps": state.num_steps}

        return jax.lax.scan(take_step, state, length=_SEGMENT_LENGTH)

    return compile_function(initialize_chain), compile_function(advance_chain)
