"""Which columns each of a family's linear predictors has."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from pplglm.core.devices import get_namespace
from pplglm.core.types import Array

SOURCE_SEPARATOR = "\0"
"""In an encoder's name for a term of a parameter's formula, it follows that parameter's name."""


@dataclass(frozen=True)
class PredictorLayout:
    """One matrix X has the columns of all the predictors. Their coefficients follow each other."""

    prefixes: tuple[str, ...]
    """Of each predictor's terms, such as ``"sigma~"``. A family's main predictor has none."""
    columns: tuple[Array, ...]
    """Each predictor's sorted indices in ``[1, X]``."""

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        """Equal layouts share compiled passes."""
        return isinstance(other, PredictorLayout) and self._key == other._key

    @cached_property
    def _key(self) -> Hashable:
        return self.prefixes, tuple(tuple(columns.tolist()) for columns in self.columns)

    @cached_property
    def coef_slices(self) -> list[slice]:
        bounds = np.cumsum([0, *map(len, self.columns)]).tolist()
        return [slice(*pair) for pair in pairwise(bounds)]

    @cached_property
    def coef_columns(self) -> Array:
        """Each coefficient's index in ``[1, X]``."""
        return np.concatenate(self.columns)

    @cached_property
    def coef_predictors(self) -> Array:
        return np.arange(len(self.columns)).repeat([*map(len, self.columns)])

    def create_terms(self, column_names: tuple[str, ...]) -> tuple[str, ...]:
        """``column_names`` are those of X."""
        names = "Intercept", *column_names
        pairs = zip(self.prefixes, self.columns)
        return tuple(prefix + names[j] for prefix, columns in pairs for j in columns.tolist())

    def map_term_slices(
        self, term_slices: dict[str, slice], shift: int
    ) -> dict[str, tuple[str, slice]]:
        """Return each predictor's terms: by name, the encoder's name and the coefficients.

        ``term_slices`` are the encoder's. With ``shift`` added, they index ``[1, X]``.
        """
        terms = {}
        for prefix, columns, span in zip(self.prefixes, self.columns, self.coef_slices):
            for name, term_slice in term_slices.items():
                bounds = term_slice.start + shift, term_slice.stop + shift
                start, stop = (span.start + columns.searchsorted(bounds)).tolist()
                if start < stop:
                    terms[prefix + name.rpartition(SOURCE_SEPARATOR)[2]] = name, slice(start, stop)
        return terms

    def select_coefficients(self, indices: Array) -> tuple["PredictorLayout", Array]:
        """Return the layout of ``indices``, and the columns of X that it then indexes."""
        columns, predictors = self.coef_columns[indices], self.coef_predictors[indices]
        used = np.union1d(0, columns)
        selected = (used.searchsorted(columns[predictors == k]) for k in range(len(self.columns)))
        return PredictorLayout(self.prefixes, tuple(selected)), used[1:] - 1


def apply_row_matrices(weights: Array, values: Array) -> Array:
    """Multiply ``values``, whose last axis is eta flattened, by each row's working weights."""
    if weights.ndim == 1:
        return weights * values
    by_row = values.reshape(*values.shape[:-1], *weights.shape[:2])
    return get_namespace(weights).einsum("rkl,...rl->...rk", weights, by_row).reshape(values.shape)


def make_diagonal_positive(weights: Array) -> Array:
    """Return working weights that give a convex model: the absolute diagonals of any matrices."""
    return abs(weights) if weights.ndim == 1 else abs(weights) * np.eye(weights.shape[1])
