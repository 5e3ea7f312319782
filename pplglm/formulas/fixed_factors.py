"""Encode the factors after a formula's bar as each row's level code."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pplglm.core.errors import DataError, format_values
from pplglm.core.types import Array
from pplglm.data.columns import Labels, check_ids_not_rounded
from pplglm.formulas.coding import CategoricalCoding, get_labels
from pplglm.formulas.expressions import Categorical, Value
from pplglm.formulas.groups import compute_keys, create_factor_coding, create_level_names


@dataclass(frozen=True)
class FixedFactor:
    """One factor, or an interaction of several, whose levels' effects are absorbed."""

    codings: tuple[CategoricalCoding, ...]
    keys: Array | None
    """Of an interaction: the sorted flat indices of the combinations that occur."""

    @classmethod
    def from_term(cls, term: tuple[str, ...], values: dict[str, Value]) -> "FixedFactor":
        codings = tuple(create_factor_coding(factor, values[factor]) for factor in term)
        if len(codings) == 1:
            return cls(codings, None)
        return cls(codings, np.sort(pd.unique(compute_keys(codings, values))))

    @property
    def name(self) -> str:
        return ":".join(coding.factor for coding in self.codings)

    @property
    def level_count(self) -> int:
        return len(self.codings[0].levels if self.keys is None else self.keys)

    @property
    def levels(self) -> tuple[Hashable, ...]:
        return create_level_names(self.codings, np.empty(0) if self.keys is None else self.keys)

    def encode_levels(self, values: dict[str, Value]) -> Array:
        """Return each row's level code, or -1 if its level is unseen."""
        labels = get_labels(values[self.codings[0].factor])
        if self.keys is None and labels.levels == tuple(self.codings[0].levels):
            return labels.codes.astype(np.intp)  # saves a lookup of each level
        keys = compute_keys(self.codings, values)
        return keys if self.keys is None else pd.Index(self.keys).get_indexer(keys)

    def check_seen(self, values: dict[str, Value], codes: Array) -> None:
        if len(indices := np.flatnonzero(codes < 0)):
            labels = (get_labels(values[c.factor])[indices].to_array() for c in self.codings)
            levels = {cell if len(cell) > 1 else cell[0] for cell in zip(*labels)}
            raise DataError(
                f"{self.name!r} has the level(s) {format_values(levels)}, not present in the "
                'fitted data. Recode or remove those rows; predict() also takes unseen="nan".'
            )


def convert_to_sorted_labels(value: Value, name: str) -> Value:
    """Read numbers as labels once, in their order: there may be millions."""
    if isinstance(value, Categorical):
        return value
    if value.values.shape[1] > 1:
        raise DataError(f"After the bar, {name!r} must be one column. Move it before the bar.")
    codes, levels = pd.factorize(value.values[:, 0], sort=True)
    check_ids_not_rounded(levels)
    return Categorical(Labels(codes, tuple(levels.tolist()), is_declared=True))
