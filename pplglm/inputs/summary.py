"""Summarise the full data (levels, labels and totals), and create the ``Design`` from it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import scipy.sparse

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.data import text
from pplglm.data.issues import (
    UnusableRowsError,
    describe_issues,
    format_message,
    is_mostly_unique,
    is_named_in_formula,
)
from pplglm.data.levels import Levels
from pplglm.data.observations import (
    Observations,
    RowArguments,
    describe_missing,
    stack_family_columns,
)
from pplglm.data.response import Response, ResponseSummary, ResponseType
from pplglm.design.categorical_matrix import CategoricalMatrix
from pplglm.design.centring import Centring
from pplglm.design.design import Design, DesignMetadata, Encoder, RowTotals
from pplglm.design.matrices import Matrix
from pplglm.design.predictors import PredictorLayout
from pplglm.design.row_sums import RowSums
from pplglm.design.rows import Rows
from pplglm.design.sources import RowSource
from pplglm.families.family import Family
from pplglm.families.variants import bind_classes
from pplglm.inputs.predictors import create_predictor_layout, list_predictors

if TYPE_CHECKING:
    from pplglm.formulas.expressions import Categorical

MAX_SAMPLE_ROWS = 128
"""The maximum size of the row sample from which the centre is computed."""

ReaderInput = Any
"""The user's unvalidated data: a table in the formula form, or the pair ``(X, y)``."""


class Reader[Predictors](Protocol):
    """Converts the user's data, or one partition of it, to ``Observations``."""

    def read_observations(
        self, data: ReaderInput, row_arguments: RowArguments, /
    ) -> Observations[Predictors]: ...

    def collect_levels(self, predictors: Predictors, /) -> dict[str, Levels]: ...

    def create_encoder(
        self, levels: dict[str, Levels], sample: Observations[Predictors], /
    ) -> Encoder: ...


class DesignRequest(NamedTuple):
    """The arguments of a call that determine how its data is read."""

    formula: str
    """Empty in the ``(X, y)`` form."""
    family: Family
    event: object
    missing: str
    row_arguments: RowArguments
    parameter_formulas: Mapping[str, str] = {}
    is_penalised: bool = False

    def bind_family(self, response: Response) -> Family:
        return bind_classes(self.family, len(response.classes), self.is_penalised)


@dataclass(frozen=True)
class DataSummary:
    """Statistics of a set of rows, additive across partitions."""

    missing_counts: Counter[str]
    dropped_row_count: int
    row_count: int = 0
    nobs: float = 0
    weight_sum: float = 0
    weighted_offset_sum: float = 0
    levels: dict[str, Levels] = field(default_factory=dict)
    response: ResponseSummary | None = None
    unused_units: tuple[pd.DataFrame, ...] = ()

    @classmethod
    def from_observations[Predictors](
        cls,
        observations: Observations[Predictors],
        reader: Reader[Predictors],
        response_type: ResponseType,
    ) -> "DataSummary":
        selection, y = observations.selection, observations.y
        row_count, unused_units = len(y), tuple(observations.unused_units)
        if not row_count:
            return cls(
                selection.missing_counts, selection.dropped_row_count, unused_units=unused_units
            )
        counts = _get_counts(observations)
        rows = Rows(
            np.empty((0, 0)), np.empty(0), observations.row_arguments.get("weights"), counts
        )
        weights = rows.effective_weights
        offset_sum = 0.0
        if (offset := observations.row_arguments.get("offset")) is not None:
            offset_sum = float((offset if weights is None else offset * weights).sum())
        return cls(
            selection.missing_counts,
            selection.dropped_row_count,
            row_count,
            nobs=row_count if counts is None else float(counts.sum()),
            weight_sum=row_count if weights is None else float(weights.sum()),
            weighted_offset_sum=offset_sum,
            levels=reader.collect_levels(observations.predictors),
            response=ResponseSummary.from_column(y, observations.y_name, weights, response_type),
            unused_units=unused_units,
        )

    def __add__(self, other: "DataSummary") -> "DataSummary":
        common_names = self.levels.keys() & other.levels
        merged_levels = {name: self.levels[name] + other.levels[name] for name in common_names}
        merged_response = self.response and other.response and self.response + other.response
        return DataSummary(
            self.missing_counts + other.missing_counts,
            self.dropped_row_count + other.dropped_row_count,
            self.row_count + other.row_count,
            self.nobs + other.nobs,
            self.weight_sum + other.weight_sum,
            self.weighted_offset_sum + other.weighted_offset_sum,
            self.levels | other.levels | merged_levels,
            merged_response or self.response or other.response,
            self.unused_units + other.unused_units,
        )

    def check_usable[Predictors](
        self, request: DesignRequest, sample: Observations[Predictors] | None
    ) -> None:
        """Raise for label issues, missing values or no rows. Empty data needs no ``sample``."""
        issues = []
        for name, levels in self.levels.items():
            if sample and levels.declared_order is None and not _is_explicit_factor(sample, name):
                # With weights=, each row may be the aggregate of one level.
                has_weights = "weights" in request.row_arguments
                is_aggregated = has_weights and is_named_in_formula(name, request.formula)
                count = self.row_count if "sampling_weights" in request.row_arguments else self.nobs
                is_unique = not is_aggregated and is_mostly_unique(
                    len(levels.observed), count, 0.95
                )
                labels = levels.get_ordered_levels()
                issues.append(text.detect_label_issue(name, labels, is_unique, self.row_count))
        lines = describe_issues(filter(None, issues), request.formula)
        if self.missing_counts and request.missing == "raise" and self.row_count:
            lines.append(describe_missing(self.missing_counts, include_remedy=True))
        elif self.missing_counts and not self.row_count:
            lines.append(self._describe_too_few_rows())
        elif not self.row_count:
            raise DataError(
                "There are no rows to fit: the data is empty, or every row is blank or has a "
                "weight of zero. Check the data and any filter applied to it."
            )
        if lines:
            raise UnusableRowsError(format_message(lines), self.missing_counts)

    def _describe_too_few_rows(self) -> str:
        remaining = f"only {self.row_count:,} complete row(s)" if self.row_count else "no rows"
        return (
            f"There are {remaining} to fit, of {self.row_count + self.dropped_row_count:,}. "
            f"{describe_missing(self.missing_counts)} "
            "Impute them, or remove the columns with the most missing values."
        )

    def create_encoders[Predictors](
        self, reader: Reader[Predictors], sample: Observations[Predictors], request: DesignRequest
    ) -> tuple[Encoder, Response]:
        """Create the encoders of the predictors and the response, which all partitions share."""
        assert self.response is not None
        has_trials, response_type = "weights" in request.row_arguments, request.family.response_type
        response = self.response.create_response(
            sample.y_name, response_type, self.weight_sum, request.event, has_trials
        )
        encoder = reader.create_encoder(self.levels, sample)
        encoder = encoder.bind_predictors(list_predictors(request.bind_family(response), response))
        if not (encoder.terms or encoder.fixed_factors):
            raise DataError(
                "The model has no terms with coefficients. Add a predictor or an intercept."
            )
        # Removing predictors cannot recover a row whose response or row argument is missing.
        unrecoverable_count = max(
            (count for name, count in self.missing_counts.items() if name not in encoder.columns),
            default=0,
        )
        recoverable_count = self.dropped_row_count - unrecoverable_count
        coef_count = len(encoder.terms)
        if (
            recoverable_count > self.nobs
            and self.nobs <= coef_count < self.nobs + recoverable_count
        ):
            raise UnusableRowsError(self._describe_too_few_rows(), self.missing_counts)
        return encoder, response

    def create_design[Predictors](
        self,
        source: RowSource,
        encoder: Encoder,
        response: Response,
        sample: Rows,
        request: DesignRequest,
        observations: Observations[Predictors] | None = None,
    ) -> Design:
        """Create the ``Design``. ``observations`` has all the rows, or is ``None`` with Dask."""
        mean_offset = self.weighted_offset_sum / self.weight_sum
        family, terms = request.bind_family(response), encoder.terms
        eta, has_intercept = family.find_link_value(response.mean), encoder.intercept
        if predictors := create_predictor_layout(encoder, family, response):
            terms = predictors.create_terms(terms[has_intercept:])
            has_intercept = 0 in predictors.columns[0]
        centring = _compute_centring(sample.X, has_intercept, eta - mean_offset, predictors)
        row_count, nobs, weight_sum = self.row_count, self.nobs, self.weight_sum
        if "sampling_weights" in request.row_arguments:  # rescale to mean 1, for scale invariance
            source = source.transform_rows(partial(_scale_counts, row_count / nobs), centring)
            nobs, weight_sum = row_count, weight_sum * row_count / nobs
        nobs = int(nobs) if nobs == int(nobs) else nobs
        title = request.formula or f"{response.name} on {sample.X.shape[1]:,} column(s)"
        metadata = DesignMetadata(
            "; ".join(
                [title, *(f"{name} ~ {rhs}" for name, rhs in request.parameter_formulas.items())]
            ),
            {key: v if isinstance(v, str) else None for key, v in request.row_arguments.items()},
            observations.index if observations else None,
            self.dropped_row_count,
            observations.variables if observations else None,
            observations.selection if observations else None,
            self.unused_units,
        )
        return Design(
            source,
            encoder,
            terms,
            response,
            centring,
            RowTotals(row_count, nobs, weight_sum, mean_offset, eta),
            metadata,
            family.traits.is_quadratic,
            _get_largest_factor_indices(sample.X, centring),
        )


def select_design_rows(design: Design, family: Family, indices: Array) -> Design:
    """Return the design of some rows, with the same encoder."""
    if not len(indices):
        raise DataError("There are no rows to fit: each has a missing value or a weight of zero.")
    source, metadata = design.get_resident_source().select_rows(indices), design.metadata
    sums = RowSums.from_source(source, len(design.response.classes))
    nobs, weight_sum, response = float(sums.nobs), float(sums.weight_sum), design.response
    mean, mean_offset = float(sums.y_sum / weight_sum), float(sums.offset_sum / weight_sum)
    if family.is_binary:  # these rows may have one class, or labels where others have proportions
        summary = ResponseSummary(Levels(frozenset(sums.y_values.tolist())), sums.y_sum, Counter())
        has_trials = "weights" in metadata.keywords
        checked = summary.create_binary_response(response.name, weight_sum, None, has_trials)
        response = response if response.labels else checked
    if response.classes:
        fractions = sums.class_weights / weight_sum
        if not fractions.all():
            label = response.classes[fractions.argmin()]
            raise DataError(
                f"No row of {response.name!r} is {label!r}. Merge that class with another."
            )
        response = replace(response, class_fractions=tuple(fractions))
    eta, has_intercept = family.find_link_value(mean), design.centring.has_intercept
    centring = _compute_centring(
        source.X, has_intercept, eta - mean_offset, design.centring.predictors
    )
    index = None if metadata.index is None else metadata.index[indices]
    variables = metadata.variables and {
        name: x.iloc[indices] for name, x in metadata.variables.items()
    }
    return replace(
        design,
        source=source,
        response=replace(response, mean=mean),
        centring=centring,
        totals=RowTotals(
            len(indices), nobs if nobs % 1 else int(nobs), weight_sum, mean_offset, eta
        ),
        metadata=DesignMetadata(metadata.title, metadata.keywords, index, variables=variables),
        largest_factor_indices=_get_largest_factor_indices(source.X, centring),
    )


def encode_rows[Predictors](
    observations: Observations[Predictors], encoder: Encoder, response: Response
) -> Rows:
    row_count, row_arguments = len(observations.y), observations.row_arguments
    return Rows(
        encoder.encode_matrix(observations.predictors, row_count),
        response.encode_values(observations.y),
        row_arguments.get("weights"),
        _get_counts(observations),
        row_arguments.get("offset"),
        row_arguments.get("cluster"),
        row_arguments.get("second cluster"),
        encoder.encode_membership(observations.predictors, row_count),
        row_arguments.get("strata"),
        stack_family_columns(row_arguments),
    )


def _is_explicit_factor[Predictors](observations: Observations[Predictors], name: str) -> bool:
    """Return whether the formula declares ``name`` categorical, as ``C()`` does."""
    assert isinstance(observations.predictors, dict)  # only the formula form has levels
    factor: Categorical = observations.predictors[name]
    return factor.is_explicit


def _get_counts[Predictors](observations: Observations[Predictors]) -> Array | None:
    return observations.row_arguments.get(
        "freq_weights", observations.row_arguments.get("sampling_weights")
    )


def _scale_counts(factor: float, rows: Rows) -> Rows:
    assert rows.counts is not None
    return replace(rows, counts=factor * rows.counts)


def _get_largest_factor_indices(X: Matrix, centring: Centring) -> Array | None:
    if not isinstance(X, CategoricalMatrix) or centring.predictor_count > 1:
        return None
    column_indices = X.factors[0].columns
    return column_indices[column_indices >= 0] + centring.has_intercept


def _compute_centring(
    X: Matrix,
    has_intercept: bool,
    response_level: float,
    predictors: PredictorLayout | None = None,
) -> Centring:
    """Centre on the mean of a row sample; any point within the range of the data suffices."""
    if predictors and len(predictors.columns) > 1:
        centre = np.zeros(len(predictors.coef_columns) - has_intercept)
        return Centring(
            has_intercept, centre, response_level * has_intercept, predictors=predictors
        )
    if predictors:
        return replace(_compute_centring(X, has_intercept, response_level), predictors=predictors)
    column_count = X.shape[1]
    if isinstance(X, CategoricalMatrix):
        numeric_centring = _compute_centring(X.numeric, has_intercept, response_level)
        centre = np.zeros(column_count)
        centre[X.numeric_indices] = numeric_centring.centre
        return replace(numeric_centring, centre=centre)
    if not has_intercept or scipy.sparse.issparse(X):
        response_level = response_level if has_intercept else 0.0
        return Centring(has_intercept, np.zeros(column_count), response_level)
    with np.errstate(all="ignore"):
        sample_size = min(MAX_SAMPLE_ROWS, 8 + 2**16 // (column_count + 1))
        sample = X[:: X.shape[0] // sample_size + 1].astype(float)
        centre = sample.sum(axis=0) / len(sample)
        deviation = abs(sample - centre).sum(axis=0) / len(sample)
        has_large_means = bool((abs(centre) > 1e3 * deviation).any())
        return Centring(True, centre, response_level, has_large_means=has_large_means)
