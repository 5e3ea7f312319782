"""The levels of a categorical column, which can be merged across partitions."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from pplglm.core.devices import get_namespace
from pplglm.data import text
from pplglm.data.columns import Labels


@dataclass(frozen=True)
class Levels:
    observed: frozenset[Hashable]
    declared_order: tuple[Hashable, ...] | None = None
    """The order that the user declared. If ``None``, the levels are sorted."""
    is_ordered: bool = False

    @classmethod
    def from_labels(cls, labels: Labels) -> "Levels":
        observed_codes = np.flatnonzero(get_namespace(labels.codes).bincount(labels.codes))
        observed = frozenset(map(labels.levels.__getitem__, observed_codes.tolist()))
        return cls(observed, labels.levels if labels.is_declared else None, labels.is_ordered)

    def __add__(self, other: "Levels") -> "Levels":
        observed = self.observed | other.observed
        if self.declared_order is None or other.declared_order is None:
            return Levels(observed)
        if self.declared_order == other.declared_order:
            return Levels(observed, self.declared_order, self.is_ordered and other.is_ordered)
        return Levels(observed, text.sort_levels({*self.declared_order, *other.declared_order}))

    def get_ordered_levels(self) -> tuple[Hashable, ...]:
        if self.declared_order is None:
            return text.sort_levels(self.observed)
        return tuple(filter(self.observed.__contains__, self.declared_order))
