"""The encoded data of a regression, and the passes over it that all later stages use."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, Self, TypedDict, Unpack

import numpy as np
import pandas as pd
import scipy.sparse

from pplglm.core.devices import Compilable, get_namespace
from pplglm.core.errors import DataError
from pplglm.core.limits import MAX_FACTORIZATION_SIZE, check_array_size, check_factorization_size
from pplglm.core.types import Array
from pplglm.data.observations import (
    RowSelection,
    check_no_infinite_columns,
    check_no_missing_values,
)
from pplglm.data.response import Response
from pplglm.data.table import create_unknown_name_error
from pplglm.design.blocks import RowBlock
from pplglm.design.centring import Centring
from pplglm.design.device_matrix import DeviceMatrix
from pplglm.design.groups import Grouping, GroupMembership
from pplglm.design.matrices import Matrix
from pplglm.design.predictors import SOURCE_SEPARATOR
from pplglm.design.rows import Rows
from pplglm.design.smooths import Smooth
from pplglm.design.sources import (
    EmptySource,
    ResidentSource,
    RowSource,
    create_block,
    create_no_rows_error,
)
from pplglm.design.threads import add_summaries, limit_blas_threads
from pplglm.linalg import compensated
from pplglm.linalg.cholesky import compute_r_factor
from pplglm.linalg.compensated import DoubleDouble

_MAX_STATISTICS_GRAM_SIZE = 2000
"""With more coefficients, ``column_statistics`` runs a pass instead of reading the Gram matrix."""

_MIN_SUMMARY_MAGNITUDE = 1e-280
_MAX_SUMMARY_MAGNITUDE = 1e280

_COMPUTE_REMEDY = "Call .compute() on the data, or on a sample of it, and fit that."


class NewRows(NamedTuple):
    X: Matrix
    complete_indices: Array | None
    """The input index of each row of ``X``, if rows with missing values were dropped."""
    index: pd.Index
    membership: GroupMembership | None = None


class AbsorbedFactor(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def level_count(self) -> int: ...

    @property
    def levels(self) -> tuple[Hashable, ...]: ...


class Encoder[Predictors](Protocol):
    """Encodes the user's predictors as columns, identically for fitting and for prediction."""

    @property
    def intercept(self) -> bool: ...

    @property
    def terms(self) -> tuple[str, ...]: ...

    @property
    def columns(self) -> Sequence[str]:
        """The names of the input columns that the encoder reads."""
        ...

    @property
    def variables(self) -> Sequence[str]:
        """The subset of ``columns`` that has fixed effects."""
        ...

    @property
    def groupings(self) -> tuple[Grouping, ...]: ...

    @property
    def smooths(self) -> tuple[Smooth, ...]: ...

    @property
    def fixed_factors(self) -> Sequence[AbsorbedFactor]: ...

    @property
    def term_slices(self) -> dict[str, slice]:
        """The coefficient indices of each formula term, or of each column of an array."""
        ...

    @property
    def formula_columns(self) -> Mapping[str, Array]:
        """For each name in ``parameters=``, the indices in ``[1, X]`` of its formula's columns.

        The key ``""`` is for the main formula. It is empty if there is no other.
        """
        ...

    def bind_predictors(self, predictors: Sequence[tuple[str, str]]) -> Self:
        """Give random effects to each predictor: a pair of a prefix and a formula's key."""
        ...

    def encode_matrix(self, predictors: Predictors, row_count: int) -> Matrix: ...

    def encode_membership(
        self, predictors: Predictors, row_count: int
    ) -> GroupMembership | None: ...

    def find_containing_terms(self, term: str) -> list[str]:
        """Return the interactions that contain ``term``."""
        ...

    def is_numeric_term(self, term: str) -> bool:
        """Return whether ``term`` contains a variable that is not a factor."""
        ...

    def find_terms_of_column(self, column: str) -> list[str]:
        """Return the terms that depend only on ``column``."""
        ...

    def read_new_rows(self, data: Any, unseen: str = "raise") -> NewRows: ...


class ColumnStatistics(NamedTuple):
    """Weighted means (in working coordinates) and sds (divisor N) of the columns and target."""

    mean: Array
    sd: Array
    target_mean: float
    target_sd: float


class TestedTerm(NamedTuple):
    name: str
    indices: Array
    interaction_indices: Array
    """Of the coefficients of the interactions that contain it."""
    is_numeric: bool


class RowTotals(NamedTuple):
    row_count: int
    nobs: float
    """The number of observations: ``row_count``, or the sum of ``freq_weights``."""
    weight_sum: float
    """The N of the mean loss: the sum of the weights of all observations."""
    mean_offset: float = math.nan
    typical_eta: float = math.nan
    """The linear predictor that corresponds to the response's mean."""
    absorbed_count: int = 0
    """The number of fixed effects that have been projected out of the columns."""


class _RowTotalsChanges(TypedDict, total=False):
    row_count: int
    nobs: float
    weight_sum: float


@dataclass(frozen=True)
class DesignMetadata:
    """How the rows relate to the caller's arguments. No solver needs it."""

    title: str
    keywords: dict[str, str | None]
    """The row arguments passed (``weights``, ``offset`` etc.), with the column name of each."""
    index: pd.Index | None = None
    dropped_row_count: int = 0
    variables: dict[str, pd.Series] | None = None
    """The columns that a formula reads."""
    selection: RowSelection | None = None
    unused_units: tuple[pd.DataFrame, ...] = ()
    """The strata and clusters of a survey's dropped rows."""
    singleton_count: int = 0
    separated_count: int = 0
    """These two count the rows that were dropped because fixed effects fit them exactly."""


@dataclass(frozen=True)
class Design:
    source: RowSource
    encoder: Encoder
    terms: tuple[str, ...]
    response: Response
    centring: Centring
    totals: RowTotals
    metadata: DesignMetadata
    uses_gram: bool = False
    """Whether the fit will compute ``augmented_gram``, so that other sums can be read from it."""
    largest_factor_indices: Array | None = None
    """The coefficient indices of the largest factor, if any factor is stored as codes."""

    @property
    def row_count(self) -> int:
        return self.totals.row_count

    @property
    def nobs(self) -> float:
        return self.totals.nobs

    @property
    def free_nobs(self) -> float:
        """``nobs``, less a degree of freedom for each absorbed effect."""
        return self.totals.nobs - self.totals.absorbed_count

    @property
    def weight_sum(self) -> float:
        return self.totals.weight_sum

    @property
    def is_survey(self) -> bool:
        return "sampling_weights" in self.metadata.keywords or "strata" in self.metadata.keywords

    @property
    def coef_count(self) -> int:
        return len(self.terms)

    @property
    def slopes(self) -> slice:
        return slice(int(self.centring.has_intercept), None)

    @property
    def slope_mask(self) -> Array:
        """Unlike ``slopes``, it also leaves out the intercepts of any further predictors."""
        if predictors := self.centring.predictors:
            return predictors.coef_columns > 0
        return np.arange(self.coef_count) >= self.slopes.start

    @cached_property
    def term_slices(self) -> dict[str, slice]:
        """The coefficient indices of each term of each predictor."""
        if not self.centring.predictors:
            return self.encoder.term_slices
        return {name: span for name, (_, span) in self._predictor_terms.items()}

    @cached_property
    def _predictor_terms(self) -> dict[str, tuple[str, slice]]:
        encoder, predictors = self.encoder, self.centring.predictors
        assert predictors
        return predictors.map_term_slices(encoder.term_slices, not encoder.intercept)

    @property
    def smooths(self) -> tuple[Smooth, ...]:
        """Those of every predictor."""
        encoder = self.encoder
        if not self.centring.predictors:
            return encoder.smooths
        return tuple(
            smooth.move_to_term(
                name,
                name.removesuffix(source.rpartition(SOURCE_SEPARATOR)[2]),
                span.start - encoder.term_slices[source].start,
            )
            for name, (source, span) in self._predictor_terms.items()
            for smooth in encoder.smooths
            if smooth.term == source
        )

    @property
    def basis_names(self) -> list[str]:
        """Of the smooths' coefficients, which tables omit: one means little by itself."""
        return [self.terms[index] for smooth in self.smooths for index in smooth.indices]

    def iterate_tested_terms(self) -> Iterator[TestedTerm]:
        """A multinomial's term has the coefficients of all the classes."""
        encoder = self.encoder
        terms = {name: (name, span) for name, span in encoder.term_slices.items()}
        terms = self._predictor_terms if self.centring.predictors else terms
        groups: dict[str, dict[str, list[slice]]] = {}
        for name, (source, span) in terms.items():
            prefix = name.removesuffix(unprefixed := source.rpartition(SOURCE_SEPARATOR)[2])
            is_shared = self.response.classes and unprefixed == source
            groups.setdefault("" if is_shared else prefix, {}).setdefault(source, []).append(span)
        for prefix, spans in groups.items():
            for source in spans:
                others = (s for name in encoder.find_containing_terms(source) for s in spans[name])
                name = prefix + source.rpartition(SOURCE_SEPARATOR)[2]
                is_numeric = encoder.is_numeric_term(source)
                yield TestedTerm(name, np.r_[*spans[source]], np.r_[slice(0), *others], is_numeric)

    @property
    def rows(self) -> Rows | None:
        """All the rows, or ``None`` unless they are in memory. A device's vectors are copied."""
        return self.source.rows if isinstance(self.source, ResidentSource) else None

    @property
    def X(self) -> Matrix | None:
        """The predictors, or ``None`` unless they are in memory."""
        return self.source.X if isinstance(self.source, ResidentSource) else None

    @property
    def is_in_memory(self) -> bool:
        return self.X is not None

    @property
    def is_on_device(self) -> bool:
        return isinstance(self.X, DeviceMatrix)

    @property
    def is_sparse(self) -> bool:
        return scipy.sparse.issparse(self.X)

    def find_term_indices(self, name: str) -> Array | None:
        """Return the coefficient indices of the term, coefficient or input column ``name``."""
        slices = self.term_slices
        if name in slices:
            terms = [name]
        elif name in self.terms:
            return np.array([self.terms.index(name)])
        else:
            terms = [term for term in slices if term.replace(" ", "") == name.replace(" ", "")]
            sources = {name, *self.encoder.find_terms_of_column(name)}
            if self.centring.predictors and not terms:  # in every class
                terms = [t for t, (source, _) in self._predictor_terms.items() if source in sources]
            terms = terms or self.encoder.find_terms_of_column(name)
        return np.r_[tuple(slices[term] for term in terms)] if terms else None

    def get_term_indices(self, name: str) -> Array:
        """Return ``find_term_indices(name)``, or raise if there is no such term."""
        if (indices := self.find_term_indices(name)) is None:
            valid_names = dict.fromkeys([*self.term_slices, *self.terms])
            raise create_unknown_name_error("term", name, valid_names)
        return indices

    def to_frame(self, X: Matrix) -> pd.DataFrame:
        """Return the uncentred design matrix of ``X``, with the term names as its columns."""
        remedy = "Ask for fewer rows at a time."
        check_array_size("The design matrix", X.shape[0], self.coef_count, remedy)
        predictors = self.centring.predictors
        no_centring = Centring(
            self.centring.has_intercept or bool(predictors), np.zeros(X.shape[1])
        )
        matrix = create_block(Rows(X[:], np.empty(X.shape[0])), no_centring).to_dense()
        matrix = matrix[:, predictors.coef_columns] if predictors else matrix
        return pd.DataFrame(matrix, columns=list(self.terms), copy=False)

    def check_has_rows(self, operation: str) -> None:
        if isinstance(self.source, EmptySource):
            raise create_no_rows_error(operation)

    def get_resident_source(
        self, operation: str = "This", remedy: str = _COMPUTE_REMEDY
    ) -> ResidentSource:
        """Raise unless the rows are in memory. ``operation`` names the caller in the message."""
        self.check_has_rows(operation)
        if not isinstance(self.source, ResidentSource):
            raise DataError(
                f"{operation} needs the rows in memory, but the data is a Dask collection. {remedy}"
            )
        return self.source

    def get_rows_in_memory(self, operation: str = "This", remedy: str = _COMPUTE_REMEDY) -> Rows:
        return self.get_resident_source(operation, remedy).rows

    def reduce[Summary](
        self,
        summarize: Callable[[RowBlock], Summary],
        combine: Callable[[Summary, Summary], Summary] = add_summaries,
        dense: bool = False,
    ) -> Summary:
        """Run one pass over the rows. See ``RowSource.reduce``."""
        return self.source.reduce(summarize, self.centring, combine, dense)

    def sum_rows[Summary](self, summarize: Callable[[Rows], Summary]) -> Summary:
        """Sum a summary that does not read ``X``, so that rows in memory need no blocks."""
        if isinstance(self.source, ResidentSource):
            return self.source.sum_rows(summarize)
        return self.reduce(lambda block: summarize(block.rows))

    @contextmanager
    def hold_resources(self) -> Iterator[None]:
        """Limit BLAS threads during a fit, and release the cached partitions after it."""
        try:
            with limit_blas_threads(self.row_count, self.coef_count):
                yield
        finally:
            self.source.release_cache()

    def create_block(self, rows: Rows) -> RowBlock:
        return create_block(rows, self.centring)

    def collect_rows(
        self, compute_values: Callable[[RowBlock], Array], dense: bool = False
    ) -> Array:
        """Concatenate the per-row values that ``compute_values`` returns for each block."""
        return np.concatenate(self.reduce(lambda block: [compute_values(block)], dense=dense))

    def replace_rows(self, source: RowSource, **changes: Unpack[_RowTotalsChanges]) -> "Design":
        """Return the design on other rows, with ``changes`` applied to its ``totals``."""
        return replace(self, source=source, totals=self.totals._replace(**changes))

    def recentre(self, centre: Array, response_level: float) -> "Design":
        centring = replace(self.centring, centre=centre, response_level=response_level)
        return replace(self, centring=centring)

    def centre_on_means(self) -> "Design":
        if self.centring.predictor_count > 1:  # one intercept cannot absorb all their means
            return self
        statistics = self.column_statistics
        design = self.recentre(self.centring.centre + statistics.mean, self.centring.response_level)
        # Filling the cached property saves a pass.
        vars(design)["column_statistics"] = statistics._replace(mean=np.zeros_like(statistics.mean))
        return design

    @cached_property
    def augmented_gram(self) -> Array:
        """The weighted Gram matrix of the design matrix with the target as a last column."""
        gram = self.reduce(Compilable(_compute_augmented_gram))
        self.check_finite(gram.diagonal(), is_sum_of_squares=True)
        return gram

    def attach_gram(self, gram: Array) -> "Design":
        """Return a copy whose ``augmented_gram`` is known. ``replace`` does not pass it on."""
        design = replace(self)
        vars(design)["augmented_gram"] = gram
        return design

    def compute_r_factor(self) -> Array:
        """Factorize ``augmented_gram`` by QR: slower than Cholesky, but stable at any condition."""
        check_factorization_size(self.coef_count, "Use fewer columns.")
        r_factor = self.reduce(Compilable(_compute_block_r_factor), _merge_r_factors, dense=True)
        self.check_finite(r_factor)
        return np.pad(r_factor, ((0, self.coef_count + 1 - len(r_factor)), (0, 0)))

    def compute_precise_gram(self, has_target: bool) -> DoubleDouble:
        """Return ``augmented_gram`` in double-double precision, with or without the target."""
        summarize = Compilable(_compute_precise_gram, has_target=has_target)
        return self.reduce(summarize, DoubleDouble.add, dense=True)

    @cached_property
    def column_statistics(self) -> ColumnStatistics:
        if self.centring.predictor_count > 1:
            return self._gather_predictor_statistics()
        is_gram_cheap = self.coef_count <= min(self.row_count, _MAX_STATISTICS_GRAM_SIZE)
        is_gram_cheap = is_gram_cheap and not self.is_sparse  # a prior may make it unnecessary
        if self.centring.has_intercept and self.uses_gram and is_gram_cheap:
            sums, squares = self.augmented_gram[0], self.augmented_gram.diagonal()
        else:
            sums, squares = self._sum_moments()
            self.check_finite(squares, is_sum_of_squares=True)
        mean, mean_square = sums / self.weight_sum, squares / self.weight_sum
        variance = mean_square - mean**2
        centre = np.append([0.0] * self.slopes.start, self.centring.centre)
        user_mean = np.append(centre, self.centring.response_level) + mean
        if (variance < 1e-6 * mean_square)[self.slopes].any():
            # The subtraction cancelled, so sum the squares again about the means.
            centred = self.recentre(user_mean[:-1][self.slopes], user_mean[-1])
            variance = centred._sum_moments()[1] / self.weight_sum
        sd = np.sqrt(np.where(variance > 1e-26 * user_mean**2, variance, 0))
        return ColumnStatistics(mean[:-1][self.slopes], sd[:-1][self.slopes], mean[-1], sd[-1])

    def _gather_predictor_statistics(self) -> ColumnStatistics:
        """Compute them once for each column of X, which the predictors may share."""
        assert self.centring.predictors
        columns = self.centring.predictors.coef_columns
        X = self.X
        column_count = (
            X.shape[1] if X is not None else self.reduce(lambda b: b.rows.X.shape[1], max)
        )
        names = np.full(1 + column_count, "", object)
        names[columns] = self.terms
        centring = Centring(True, np.zeros(column_count), self.centring.response_level)
        source = self.source.transform_rows(_keep_first_offset, self.centring)
        shared = replace(self, source=source, terms=tuple(names), centring=centring)
        mean, sd, *target = shared.column_statistics
        indices = columns[self.slopes]
        return ColumnStatistics(np.append(1, mean)[indices], np.append(0, sd)[indices], *target)

    def _sum_moments(self) -> tuple[Array, Array]:
        """Return the weighted sums, and sums of squares, of the columns and the target."""
        is_dense = not self.is_sparse and self.largest_factor_indices is None
        return self.reduce(Compilable(_sum_block_moments), dense=is_dense)

    def spans_constant(self) -> bool:
        """Return whether the columns span the constant vector, as all a factor's dummies do."""
        for span in self.encoder.term_slices.values():
            coef = np.zeros(self.coef_count)
            coef[span] = 1
            if coef.sum() > 1 and self.reduce(partial(_count_nonunit_rows, coef)) == 0:
                return True
        if self.coef_count > min(self.row_count, MAX_FACTORIZATION_SIZE):
            return self.coef_count > self.row_count
        return self._compute_constant_rss() < 1e-18 * self.weight_sum

    def _compute_constant_rss(self) -> float:
        """Return the residual sum of squares of the constant vector, regressed on the columns."""
        column_norms = np.sqrt(self.augmented_gram.diagonal()[:-1]).clip(1e-150)
        scaled_gram = self.augmented_gram[:-1, :-1] / np.outer(column_norms, column_norms)
        inverse = np.linalg.pinv(scaled_gram, 1e-15, hermitian=True)
        scaled_coef = np.zeros(self.coef_count)
        for _ in range(3):  # iterative refinement
            summarize = Compilable(_summarize_constant_residuals, scaled_coef / column_norms)
            scores, rss = self.reduce(summarize)
            scaled_coef += inverse @ (scores / column_norms)
        return rss

    def check_finite(self, summary: Array, is_sum_of_squares: bool = False) -> None:
        """Raise if ``summary`` is out of range. Only sums of squares are checked for underflow.

        Large arrays are not scanned in advance, because a nonfinite value propagates to the
        first summary.
        """
        has_underflow = (
            is_sum_of_squares
            and summary.min(initial=math.inf) < _MIN_SUMMARY_MAGNITUDE
            and summary[summary < _MIN_SUMMARY_MAGNITUDE].any()
        )
        if abs(summary).max(initial=0) < _MAX_SUMMARY_MAGNITUDE and not has_underflow:
            return
        names = np.array(self.terms[self.slopes], object)
        missing_counts, infinite_counts = self.reduce(Compilable(_count_nonfinite))
        has_missing = missing_counts > 0
        check_no_missing_values(dict(zip(names[has_missing], missing_counts[has_missing])))
        check_no_infinite_columns(names[infinite_counts > 0])
        raise DataError(
            "The data has values that are too large or too small to square in double precision. "
            "Rescale the columns to lie between 1e-100 and 1e100."
        )


def _keep_first_offset(rows: Rows) -> Rows:
    offset = rows.offset
    return rows if offset is None or offset.ndim == 1 else replace(rows, offset=offset[:, 0])


def _compute_augmented_gram(block: RowBlock) -> Array:
    return block.compute_gram(block.effective_weights, block.compute_target())


def _compute_precise_gram(block: RowBlock, *, has_target: bool) -> DoubleDouble:
    target = block.compute_target() if has_target else None
    return compensated.compute_gram(block.to_dense(block.effective_weights, target))


def _compute_block_r_factor(block: RowBlock) -> Array:
    """Pad it to a square, since a compiled loop needs summaries of one shape."""
    r_factor = compute_r_factor(block.to_dense(block.effective_weights, block.compute_target()))
    missing_count = (r_factor.shape[1] - len(r_factor)) * block.is_traced
    return block.xp.pad(r_factor, ((0, missing_count), (0, 0)))


def _merge_r_factors(upper: Array, lower: Array) -> Array:
    return compute_r_factor(get_namespace(upper).vstack([upper, lower]))


def _count_nonfinite(block: RowBlock) -> Array:
    return block.count_nonfinite()


def _count_nonunit_rows(coef: Array, block: RowBlock) -> int:
    return int((block.multiply_vector(coef) != 1).sum())


def _summarize_constant_residuals(coef: Array, block: RowBlock) -> tuple[Array, float]:
    """Return ``A.T @ W @ r`` and ``r @ W @ r``, for the residuals ``r = 1 - A @ coef``."""
    residuals = 1 - block.multiply_vector(coef)
    weighted_residuals = block.apply_weights(residuals)
    return block.multiply_transpose(weighted_residuals), weighted_residuals @ residuals


def _sum_block_moments(block: RowBlock) -> tuple[Array, Array]:
    weights, target = block.apply_weights(block.xp.ones(len(block.y))), block.compute_target()
    sums = block.xp.append(block.multiply_transpose(weights), weights @ target)
    return sums, block.xp.append(block.compute_gram_diagonal(weights), weights @ target**2)
