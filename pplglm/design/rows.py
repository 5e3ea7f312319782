"""Encoded observations: the predictors, the response and the other values of each row."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from pplglm.core.devices import get_namespace
from pplglm.core.types import Array
from pplglm.design.groups import GroupMembership
from pplglm.design.matrices import Matrix, RowIndex


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """Encoded observations. ``X`` has no intercept column; absent vectors are ``None``."""

    X: Matrix
    y: Array
    weights: Array | None = None
    counts: Array | None = None
    offset: Array | None = None
    cluster: Array | None = None
    second_cluster: Array | None = None
    membership: GroupMembership | None = None
    strata: Array | None = None
    columns: Array | None = None
    """What the family reads: any code of censoring, and then those of ``columns=``."""

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: RowIndex) -> "Rows":
        return self.select_with_matrix(self.X[index], index)

    def select_with_matrix(self, X: Matrix, index: RowIndex) -> "Rows":
        """Return the rows at ``index``, with ``X`` as their already selected predictors."""

        def select_vector(vector: Array | None) -> Array | None:
            return None if vector is None else vector[index]

        return Rows(
            X,
            self.y[index],
            weights=select_vector(self.weights),
            counts=select_vector(self.counts),
            offset=select_vector(self.offset),
            cluster=select_vector(self.cluster),
            second_cluster=select_vector(self.second_cluster),
            membership=self.membership and self.membership[index],
            strata=select_vector(self.strata),
            columns=select_vector(self.columns),
        )

    @property
    def weights_or_ones(self) -> Array:
        return get_namespace(self.y).ones(len(self)) if self.weights is None else self.weights

    @property
    def effective_weights(self) -> Array | None:
        """Each row's multiplier in the loss: its weight times its count."""
        if self.weights is None or self.counts is None:
            return self.counts if self.weights is None else self.weights
        return self.weights * self.counts

    def drop_predictors(self) -> "Rows":
        """Return what the likelihood reads."""
        X = np.empty((len(self), 0))
        return Rows(X, self.y, self.weights, self.counts, columns=self.columns)


def concatenate_rows(parts: Sequence[Rows]) -> Rows:
    """Join rows whose predictors were dropped."""

    def join_field(name: str) -> Array | None:
        vectors = [getattr(part, name) for part in parts]
        return None if vectors[0] is None else np.concatenate(vectors)

    y = np.concatenate([part.y for part in parts])
    weights, counts, columns = map(join_field, ("weights", "counts", "columns"))
    return Rows(np.empty((len(y), 0)), y, weights, counts, columns=columns)
