"""Tables and report lines for a fit's fixed effects."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from pplglm.core.types import Array
from pplglm.design.design import AbsorbedFactor
from pplglm.solvers.estimate import Estimate


def create_fixed_effect_tables(estimate: Estimate) -> dict[str, pd.Series]:
    return {
        factor.name: pd.Series(
            values, pd.Index(factor.levels, name=factor.name, tupleize_cols=False), name="effect"
        ).dropna()
        for factor, values in _split_effects(estimate)
    }


def describe_fixed_effects(estimate: Estimate) -> list[str]:
    if estimate.absorption is None:
        return []
    parts, metadata = [], estimate.design.metadata
    for factor, values in _split_effects(estimate):
        dropped_count = int(np.isnan(values).sum())
        dropped = f", {dropped_count:,} dropped" * bool(dropped_count)
        parts.append(f"{factor.name} ({len(values) - dropped_count:,} levels{dropped})")
    counts = [components.component_count for components in estimate.absorption.matrix.components]
    if len(counts) == 1 and counts[0] > 1:
        parts[-1] += f", in {counts[0]:,} connected components"
    lines = [f"Fixed effects: {', '.join(parts)}"]
    reasons = {
        "singletons": metadata.singleton_count,
        "perfectly predicted": metadata.separated_count,
    }
    if dropped := ", ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count):
        lines.append(f"Rows dropped: {dropped}")
    return lines


def _split_effects(estimate: Estimate) -> Iterable[tuple[AbsorbedFactor, Array]]:
    if (effects := estimate.fixed_effects) is None:
        return []
    parts = np.split(effects.values, np.cumsum(effects.level_counts))
    return zip(estimate.design.encoder.fixed_factors, parts)
