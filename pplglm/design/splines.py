"""Cubic regression splines, in a basis that makes their roughness penalty diagonal.

Each function is a combination of B-splines, of which only four are nonzero in a row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple, Self

import numpy as np

from pplglm.core.types import Array
from pplglm.design.blocks import CACHE_SIZE
from pplglm.design.matrices import ColumnGroup, InteractionColumns, RowIndex
from pplglm.design.threads import map_reduce

_ORDER = 4


class BSplineRows(NamedTuple):
    first_indices: Array
    """Of each row's first nonzero B-spline."""
    values: Array
    """A row for that one, and for each of the next three."""

    def combine_rows(self, rows: RowIndex, coefficients: Array, out: Array | None = None) -> Array:
        """Return the combinations in the columns of ``coefficients``, with a row for each."""
        count = len(first_indices := self.first_indices[rows])
        dense = np.zeros((len(coefficients), count))  # BLAS outruns a sparse product
        positions = first_indices.astype(np.intp) * count + np.arange(count)
        for k, values in enumerate(self.values):
            dense.ravel()[k * count :][positions] = values[rows]
        return np.matmul(coefficients.T, dense, out=out)


@dataclass(frozen=True)
class Spline:
    """Functions of one variable. The first is constant; unless they are cyclic, the next is linear.

    Each of the others has a roughness of 1: the integral of its squared second derivative, with the
    knots' range as the unit of x. A combination's roughness is the sum of its parts'.
    """

    knots: Array
    is_cyclic: bool
    coefficients: Array
    """A row for each B-spline, and a column for each function."""

    @classmethod
    def from_knots(cls, knots: Array, is_cyclic: bool) -> Self:
        derivatives, positions = _differentiate_b_splines(knots), _normalize_knots(knots)
        ends = derivatives[1:3, 0] - derivatives[1:3, -1] if is_cyclic else derivatives[2, [0, -1]]
        count = len(knots) - is_cyclic
        indicators = np.eye(count + 1, count)[[*np.arange(len(knots)) % count, count, count]]
        cardinal = np.linalg.solve(np.vstack([derivatives[0], ends]), indicators)
        # A second derivative is linear between knots, so its mean and its change give the integral.
        curvatures, widths = derivatives[2] @ cardinal, np.diff(positions)[:, None]
        means, changes = (curvatures[1:] + curvatures[:-1]) / 2, np.diff(curvatures, axis=0)
        root = np.vstack([means * widths**0.5, changes * (widths / 12) ** 0.5])
        line = (positions - positions.mean()) / positions.std()
        unpenalised = np.column_stack([np.ones(count), *[line] * (not is_cyclic)])
        complement = np.linalg.qr(unpenalised, "complete")[0][:, 2 - is_cyclic :]
        _, singular_values, directions = np.linalg.svd(root @ complement, full_matrices=False)
        penalised = (complement @ directions.T / singular_values)[:, ::-1]
        spline = cls(knots, is_cyclic, cardinal @ np.hstack([unpenalised, penalised]))
        vars(spline)["_derivatives"] = derivatives  # fills the cached property
        return spline

    @property
    def size(self) -> int:
        return self.coefficients.shape[1]

    @property
    def penalised_mask(self) -> Array:
        return np.arange(self.size) >= 2 - self.is_cyclic

    @cached_property
    def mean_squares(self) -> Array:
        """Of each function, over the distinct knots."""
        return ((self._derivatives[0, : self.size] @ self.coefficients) ** 2).mean(axis=0)

    def evaluate_b_splines(self, x: Array) -> BSplineRows:
        """Beyond the knots they repeat if cyclic, and are otherwise continued linearly."""
        knots, period, (first_indices, pieces) = self.knots, np.ptp(self.knots), self._pieces
        x = knots[0] + (x - knots[0]) % period if self.is_cyclic else x
        counts = np.zeros(len(x), first_indices.dtype)
        for knot in knots:  # for few knots, much faster than a binary search
            counts += x >= knot
        indices = counts.astype(np.intp)
        distances = (x - np.append(knots[0], knots).take(indices)) / period
        values = pieces[-1].take(indices, axis=1)
        for coefficients in pieces[-2::-1]:
            values *= distances
            values += coefficients.take(indices, axis=1)
        return BSplineRows(first_indices.take(indices), values)

    @cached_property
    def _derivatives(self) -> Array:
        return _differentiate_b_splines(self.knots)

    @cached_property
    def _pieces(self) -> tuple[Array, Array]:
        """Each piece's first B-spline; and their coefficients by power, B-spline and piece."""
        origins = np.arange(-1, len(self.knots)).clip(0)
        first_indices = origins.clip(max=len(self.knots) - 2)
        pieces = self._derivatives[:, origins, first_indices + np.arange(_ORDER)[:, None]]
        pieces[2:, :, [0, -1]] = 0
        factorials = np.array([1, 1, 2, 6])[:, None, None]
        return first_indices.astype(np.min_scalar_type(len(origins))), pieces / factorials


@dataclass(frozen=True)
class SplineBasis:
    """Every product of one function of each margin. The last margin varies fastest."""

    margins: tuple[Spline, ...]
    means: Array | None = None
    """If given, the constant is omitted, and these are subtracted from the other products."""

    @property
    def width(self) -> int:
        return math.prod(margin.size for margin in self.margins) - (self.means is not None)

    @cached_property
    def penalties(self) -> Array:
        """For each margin, each product's roughness along it, averaged over the others' knots."""
        penalties = [
            reduce(
                np.kron, [m.penalised_mask if m is margin else m.mean_squares for m in self.margins]
            )
            for margin in self.margins
        ]
        return np.array(penalties, float)[:, -self.width :]

    def create_columns(self, points: Sequence[Array]) -> "SplineColumns":
        """``points`` has the values of each margin's variable."""
        return SplineColumns(self, tuple(map(Spline.evaluate_b_splines, self.margins, points)))

    def centre_on_points(self, points: Sequence[Array], counts: Array | None) -> Self:
        """Return the basis whose functions sum to zero over the points, given their ``counts``."""
        columns, row_count = self.create_columns(points), len(points[0])
        weights, step = (
            np.ones(row_count) if counts is None else counts,
            CACHE_SIZE // self.width + 1,
        )
        spans = [slice(start, start + step) for start in range(0, row_count, step)]
        sums = map_reduce(lambda span: columns.compute_products(span) @ weights[span], spans)
        return type(self)(self.margins, sums[1:] / weights.sum())


@dataclass(frozen=True)
class SplineColumns:
    """A ``ColumnGroup`` that stores five numbers for each row and margin, whatever its width."""

    basis: SplineBasis
    margins: tuple[BSplineRows, ...]

    @property
    def width(self) -> int:
        return self.basis.width

    def write_rows(self, rows: RowIndex, out: Array) -> None:
        means = np.zeros(self.width) if self.basis.means is None else self.basis.means
        if len(self.margins) > 1:
            np.subtract(self.compute_products(rows)[-self.width :], means[:, None], out=out.T)
        else:  # B-splines sum to 1, so the means can be subtracted from their coefficients
            coefficients = self.basis.margins[0].coefficients[:, -self.width :] - means
            self.margins[0].combine_rows(rows, coefficients, out.T)

    def compute_products(self, rows: RowIndex) -> Array:
        """Return a row for each product, the constant included."""
        pairs = zip(self.margins, self.basis.margins)
        factors = (margin.combine_rows(rows, spline.coefficients) for margin, spline in pairs)
        return reduce(lambda a, b: (a[:, None] * b).reshape(len(a) * len(b), -1), factors)


def is_spline(group: ColumnGroup) -> bool:
    return isinstance(group.left if isinstance(group, InteractionColumns) else group, SplineColumns)


def _normalize_knots(knots: Array) -> Array:
    return (knots - knots[0]) / (knots[-1] - knots[0])


def _differentiate_b_splines(knots: Array) -> Array:
    """Return their derivatives at the knots, from the right: by order, knot and B-spline."""
    from scipy.interpolate import BSpline  # slow to import

    positions = _normalize_knots(knots)
    knot_vector = np.concatenate([np.zeros(_ORDER - 1), positions, np.ones(_ORDER - 1)])
    splines = BSpline.construct_fast(knot_vector, np.eye(len(knots) + 2), _ORDER - 1)
    return np.array([splines(positions, order) for order in range(_ORDER)])
