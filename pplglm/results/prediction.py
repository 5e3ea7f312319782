"""Predictions for new rows, in memory or lazily for Dask data."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from scipy.special import expit, logit

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.data.observations import (
    RowArguments,
    check_no_infinite_columns,
    read_row_arguments,
    stack_family_columns,
)
from pplglm.data.table import Table, is_table
from pplglm.design.blocks import RowBlock
from pplglm.design.centring import Centring
from pplglm.design.design import Encoder
from pplglm.design.groups import GroupMembership
from pplglm.design.rows import Rows
from pplglm.design.sources import MemorySource, create_block
from pplglm.families.family import get_first_predictor
from pplglm.families.likelihood import Likelihood
from pplglm.inference.covariance import Covariance
from pplglm.inference.satterthwaite import compute_satterthwaite_df
from pplglm.linalg.cholesky import EPS, sum_row_squares
from pplglm.priors.prior import Aliasing
from pplglm.results.intervals import compute_critical_value
from pplglm.results.population import get_variance_errors, integrate_means
from pplglm.solvers.estimate import Estimate
from pplglm.solvers.fixed_effects import FixedEffects
from pplglm.solvers.group_effects import GroupEffects

if TYPE_CHECKING:  # Dask and formulaic are slow to import
    import dask.array as da
    import dask.dataframe as dd

    from pplglm.formulas.encoder import FormulaEncoder

type Predictions = pd.Series | pd.DataFrame
type DaskData = dd.DataFrame | dd.Series | da.Array

_MAX_DF = 1e9


class NewData(NamedTuple):
    rows: Rows
    complete_indices: Array | None
    """The indices of ``rows`` in the input, or ``None`` if no incomplete row was dropped."""
    row_index: pd.Index
    """The index of the input, including the dropped rows."""

    def restore_dropped_rows(self, values: Array) -> Array:
        """Return ``values`` with a row of NaN inserted for each dropped row."""
        if self.complete_indices is None:
            return values
        expanded = np.full((len(self.row_index), values.shape[1]), np.nan)
        expanded[self.complete_indices] = values
        return expanded


@dataclass(frozen=True)
class Interval:
    covariance: Covariance
    level: float
    df: float | None
    is_for_observation: bool
    residual_variance: float
    """Sigma squared for an observation of a linear fit; otherwise 0."""


class _Slopes(NamedTuple):
    """The derivatives of each row's prediction, in the units of its interval."""

    eta: Array
    auxiliary: Array | None = None
    covariances: Array | None = None
    """Of a population mean, in the random effects' covariances."""


class _EtaError(NamedTuple):
    """The components of the error in each row's eta, in a model with random effects."""

    coef_gradient: Array
    auxiliary_gradient: Array | None
    group_variance: Array
    """From the effects of new levels or, for a population mean, from the estimated variances."""
    conditional_variance: Array | float = 0.0
    """From the fitted effects, given the coefficients."""


@dataclass(frozen=True)
class Predictor:
    """The state that prediction needs. It holds no rows, so it is cheap to send to workers."""

    encoder: Encoder
    centring: Centring
    likelihood: Likelihood
    coef: Array
    interval: Interval | None
    aliasing: Aliasing | None
    groups: GroupEffects | None
    fixed_effects: FixedEffects | None = None
    is_link: bool = False
    unseen: str = "raise"
    group_mode: str = "fitted"
    classes: tuple[Hashable, ...] = ()
    parameter: str | None = None
    """A site that has a formula, to predict instead of the mean."""
    pivots: tuple[int, ...] = (0,)
    """The predictors that the link scale gives. On any scale, an interval moves the first."""

    @classmethod
    def from_estimate(cls, estimate: Estimate, interval: Interval | None = None) -> Self:
        return cls(
            encoder=estimate.design.encoder,
            centring=estimate.design.centring,
            likelihood=estimate.likelihood,
            coef=estimate.coef,
            interval=interval,
            aliasing=None if estimate.fixed_effects else estimate.prior.aliasing,
            fixed_effects=estimate.fixed_effects and estimate.fixed_effects.drop_training_data(),
            groups=estimate.groups,
            classes=estimate.design.response.classes,
        )

    def __call__(self, new: object, row_arguments: RowArguments) -> Predictions:
        new_data = self.read_new_data(new, row_arguments)
        rows = new_data.rows
        if self.groups and self.group_mode == "fitted":
            rows = self.groups.add_to_offset(rows)
        return self.label_predictions(
            new_data.restore_dropped_rows(self.predict_rows(rows)), new_data.row_index
        )

    def read_new_data(self, new: object, row_arguments: RowArguments) -> NewData:
        """Encode ``new``, with the offset and the weights in ``row_arguments``."""
        new = self.convert_to_table(new)
        X, complete_indices, index, membership = self.encoder.read_new_rows(
            self._fill_grouping_columns(new), self.unseen
        )
        table = Table(new) if row_arguments and is_table(new) else None
        columns = read_numeric_arguments(row_arguments, table, len(index))
        if complete_indices is not None:
            columns = {keyword: column[complete_indices] for keyword, column in columns.items()}
        weights, offset = columns.get("weights"), columns.get("offset")
        rows = Rows(
            X,
            np.zeros(X.shape[0]),
            weights,
            offset=offset,
            membership=membership,
            columns=stack_family_columns(columns),
        )
        rows = self.fixed_effects.add_to_offset(rows) if self.fixed_effects else rows
        return NewData(rows, complete_indices, index)

    def convert_to_table(self, new: object) -> object:
        """Convert a Series to one row, unless it can only be the fit's single column."""
        if not isinstance(new, pd.Series):
            return new
        columns = self.encoder.columns
        if len(columns) == 1 and columns[0] not in new.index:
            return new.to_frame(columns[0] if new.name is None else new.name)
        return new.to_frame().T

    def predict_rows(self, rows: Rows) -> Array:
        """Return a column for each quantity; with an interval, then the lower and upper bounds."""
        blocks = MemorySource(rows).reduce(
            lambda block: [self._mask_inestimable_rows(block, self._predict_block(block))],
            self.centring,
            dense=self.interval is not None,
        )
        return np.concatenate(blocks)

    def label_predictions(self, values: Array, index: pd.Index | None) -> Predictions:
        """Wrap one column in a Series, and several in a DataFrame."""
        name = "link" if self.is_link else self.parameter or "mean"
        columns = pd.Index([name] if self.interval is None else [name, "lower", "upper"])
        if len(labels := list(self._split_quantities())) > 1:
            is_nested = self.interval is not None
            columns = (
                pd.MultiIndex.from_product([columns, labels]) if is_nested else pd.Index(labels)
            )
        if len(columns) == 1:
            return pd.Series(values[:, 0], index, name=name, copy=False)
        return pd.DataFrame(values, index, columns, copy=False)

    def create_empty_result(self) -> Predictions:
        column_count = len(self._split_quantities()) * (1 if self.interval is None else 3)
        return self.label_predictions(np.empty((0, column_count)), None)

    def _split_quantities(self) -> dict[Hashable, Self]:
        """Return a predictor for each class or linear predictor, by its label."""
        if self.is_link and len(self.pivots) > 1:
            assert self.centring.predictors
            prefixes = self.centring.predictors.prefixes
            return {prefixes[k].removesuffix("~"): replace(self, pivots=(k,)) for k in self.pivots}
        if self.is_link or self.parameter or not self.classes:
            return {None: self}
        return {
            label: replace(self, likelihood=self.likelihood._replace(class_code=code))
            for code, label in enumerate(self.classes)
        }

    @property
    def _is_averaged(self) -> bool:
        """Whether the mean over the random effects differs from the mean at effects of zero."""
        is_linear = self.is_link or self.likelihood.family.has_linear_mean
        return self.groups is not None and self.group_mode == "average" and not is_linear

    def _fill_grouping_columns(self, new: object) -> object:
        """Set the grouping columns to a placeholder, unless the fitted effects are used."""
        if self.groups is None or self.group_mode == "fitted":
            return new
        table = Table(new)
        grouping_columns = cast("FormulaEncoder", self.encoder).grouping_columns
        columns = {
            name: table[name].array for name in self.encoder.columns if name not in grouping_columns
        }
        return pd.DataFrame(columns | dict.fromkeys(grouping_columns, 0), table.index)

    def _mask_inestimable_rows(self, block: RowBlock, values: Array) -> Array:
        if self.aliasing is None:
            return values
        return np.where(self.aliasing.find_inestimable_rows(block)[:, None], np.nan, values)

    def _transform_eta(self, eta: Array, rows: Rows) -> Array:
        """Map ``eta`` to the requested scale."""
        if self.is_link:
            return eta if eta.ndim == 1 else eta[:, self.pivots[0]]
        if self.parameter:
            return self.likelihood.compute_site_values(self.parameter, eta)
        if self.groups and rows.membership and self._is_averaged:
            return integrate_means(self.likelihood, self.groups, rows, eta).mean
        return self.likelihood.compute_mean(eta, rows)

    def _predict_block(self, block: RowBlock) -> Array:
        eta = block.compute_eta(self.coef)
        if not np.isfinite(eta).all():
            names = np.array(self.encoder.terms[self.encoder.intercept :], object)
            shared = create_block(block.rows, Centring(False, np.zeros(len(names))))
            check_no_infinite_columns(names[shared.count_nonfinite()[1] > 0])
        parts = [part._predict_quantity(block, eta) for part in self._split_quantities().values()]
        return (
            parts[0]
            if len(parts) == 1
            else np.stack(parts, -1).reshape(len(eta), parts[0].shape[1] * len(parts))
        )

    def _predict_quantity(self, block: RowBlock, eta: Array) -> Array:
        rows, interval, family = block.rows, self.interval, self.likelihood.family
        mean = self._transform_eta(eta, rows)
        if interval is None:
            return mean[:, None]
        if interval.is_for_observation and family.dispersion_model != "profiled":
            return np.column_stack([mean, self._compute_observation_bounds(interval, block, eta)])
        sd, df = self._compute_eta_sd(interval, block, eta)
        margin = compute_critical_value(interval.level, df) * sd
        if self.likelihood.class_code is not None:
            return np.column_stack([mean, *expit(logit(mean) + np.outer([-1, 1], margin))])
        if family.zero_site and not (self.is_link or self.parameter):
            return np.column_stack([mean, *mean * np.exp(np.outer([-1, 1], margin))])
        margin = margin if eta.ndim == 1 else np.outer(margin, self._create_pivot_mask())
        candidates = [mean, *(self._transform_eta(x, rows) for x in (eta - margin, eta + margin))]
        return np.column_stack([mean, np.min(candidates, axis=0), np.max(candidates, axis=0)])

    def _compute_observation_bounds(self, interval: Interval, block: RowBlock, eta: Array) -> Array:
        from pplglm.results.observation_intervals import compute_observation_bounds

        family, auxiliary = self.likelihood.family, interval.covariance.adjusted_auxiliary
        parts = [self]
        if family.zero_site or eta.ndim > 1:  # each predictor has its own error
            parts = [
                replace(self, is_link=True, pivots=(k,)) for k in range(family.predictor_count)
            ]
        sds, dfs = zip(*(part._compute_eta_sd(interval, block, eta) for part in parts))
        likelihood = self.likelihood if auxiliary is None else Likelihood(family, auxiliary)
        return compute_observation_bounds(likelihood, block.rows, eta, sds, dfs[0], interval.level)

    def _create_pivot_mask(self) -> Array:
        return np.eye(self.centring.predictor_count)[self.pivots[0]]

    def _compute_eta_sd(
        self, interval: Interval, block: RowBlock, eta: Array
    ) -> tuple[Array, Array | float | None]:
        """Return the sd of each row's eta, and its degrees of freedom.

        Errors that affect the prediction by another path are converted to equivalent changes in
        eta: in its pivot, if there are several. For a class, they are changes in its log odds;
        with excess zeros, in the log of the mean.
        """
        covariance, rows, groups = interval.covariance, block.rows, self.groups
        is_population_mean = self._is_averaged and not interval.is_for_observation
        slopes = self._compute_equivalent_slopes(covariance, rows, eta, is_population_mean)
        within_variance: Array | float = interval.residual_variance
        if interval.residual_variance and rows.weights is not None:
            within_variance = interval.residual_variance / rows.weights
        if groups is None and slopes is None:
            return np.sqrt(covariance.compute_row_variances(block) + within_variance), interval.df
        slopes = slopes or _Slopes(np.ones(len(eta)))
        coef_gradient = block.compute_row_gradients(slopes.eta)
        if groups is None or rows.membership is None:
            variance = covariance.compute_combination_variances(coef_gradient, slopes.auxiliary)
            return np.sqrt(variance + within_variance), interval.df

        coef_gradient = (
            coef_gradient.toarray() if issparse(coef_gradient) else np.asarray(coef_gradient)
        )
        error = _EtaError(coef_gradient, slopes.auxiliary, np.zeros(len(eta)))
        membership = rows.membership.scale_rows(groups.groupings, slopes.eta)
        error = self._add_random_effect_errors(error, interval, groups, membership, slopes)
        within_variance = within_variance + error.conditional_variance
        between_variance = error.group_variance + covariance.compute_combination_variances(
            error.coef_gradient, error.auxiliary_gradient
        )
        sd = np.sqrt(between_variance + within_variance)
        if groups.uncertainty.cov_derivatives is None:
            return sd, interval.df
        other_variances = error.group_variance * is_population_mean
        between_df = compute_satterthwaite_df(
            covariance, groups, error.coef_gradient, other_variances, is_population_mean
        )
        return sd, _compute_welch_df(between_variance, between_df, within_variance, interval.df)

    def _compute_equivalent_slopes(
        self, covariance: Covariance, rows: Rows, eta: Array, is_population_mean: bool
    ) -> _Slopes | None:
        """Return ``None`` if the prediction depends on one linear predictor, and nothing else."""
        likelihood, is_scalar = self.likelihood, self.likelihood.family.is_single_index
        if self.is_link or self.parameter:
            mask = np.broadcast_to(self._create_pivot_mask(), eta.shape)
            return None if eta.ndim == 1 else _Slopes(mask)
        if self.groups and rows.membership and is_population_mean:
            mean, *derivatives = integrate_means(likelihood, self.groups, rows, eta)
        elif is_scalar and not covariance.auxiliary_factor.any():
            return None
        else:
            mean, *derivatives = likelihood.compute_mean_derivatives(eta, rows)
            if is_scalar and not derivatives[1].any():
                return None
        scale = get_first_predictor(derivatives[0])
        if likelihood.class_code is not None:
            scale = np.maximum(mean * (1 - mean), EPS * mean + 1e-300)
        elif likelihood.family.zero_site:  # a hurdle's mean may hardly depend on eta
            scale = mean
        return _Slopes(*[(part.T / scale).T for part in derivatives])

    def _add_random_effect_errors(
        self,
        error: _EtaError,
        interval: Interval,
        groups: GroupEffects,
        membership: GroupMembership,
        slopes: _Slopes,
    ) -> _EtaError:
        if self.group_mode == "fitted":
            sensitivities, conditional_variance, new_level_variance = groups.compute_uncertainty(
                membership
            )
            has_fitted_level = not new_level_variance.all()
            if interval.is_for_observation and groups.absorbs_sigma and has_fitted_level:
                raise DataError(
                    'interval="observation" is undefined for a fitted level, because the random '
                    'effects include the residual variance. For a new level, pass groups="average".'
                )
            return error._replace(
                coef_gradient=error.coef_gradient - sensitivities,
                group_variance=new_level_variance,
                conditional_variance=conditional_variance,
            )
        if interval.is_for_observation:
            return error._replace(group_variance=groups.compute_variances(membership))
        if slopes.covariances is None:
            return error
        indirect_errors = slopes.covariances @ get_variance_errors(groups)
        layout = self.likelihood.family.create_layout(len(self.coef))
        indirect_coef, indirect_auxiliary = layout.split_point(indirect_errors)
        return _EtaError(
            error.coef_gradient + indirect_coef,
            np.add(np.asarray(slopes.auxiliary), indirect_auxiliary),
            sum_row_squares(indirect_errors[:, layout.size :]),
        )


@dataclass(frozen=True)
class Classifier:
    """Predicts the label with the lower expected cost."""

    predictor: Predictor
    labels: tuple[Hashable, ...]
    threshold: float
    """For two labels. Of several classes, the likeliest is chosen."""

    def __call__(self, new: object, row_arguments: RowArguments) -> pd.Series:
        return self.choose_labels(self.predictor(new, row_arguments))

    def choose_labels(self, probability: Predictions) -> pd.Series:
        values = probability.to_numpy()
        codes = values.argmax(axis=1) if values.ndim > 1 else (values > self.threshold).astype(int)
        labels = pd.Series(self.labels).take(codes).set_axis(probability.index).rename("label")
        is_missing = np.isnan(get_first_predictor(values))
        return labels.where(~is_missing) if is_missing.any() else labels


def map_dask_partitions(
    predict: Callable[[object, RowArguments], Predictions],
    empty_result: Predictions,
    new: Any,
    row_arguments: RowArguments,
) -> DaskData:
    """Map ``predict`` over the partitions of ``new``. ``empty_result`` is Dask's ``meta``."""
    import dask.dataframe as dd

    for keyword, value in row_arguments.items():
        if not (isinstance(value, str) or np.isscalar(value)):
            raise DataError(
                f"For Dask data, {keyword}= must be a column name or a number; "
                f"got {type(value).__name__}."
            )
    if isinstance(new, dd.DataFrame | dd.Series):
        return new.map_partitions(
            lambda partition: predict(partition, row_arguments),
            meta=empty_result,
            enforce_metadata=False,
        )
    new = (new[:, None] if new.ndim == 1 else new).rechunk({1: -1})
    shape = (
        {"drop_axis": 1}
        if empty_result.ndim == 1
        else {"chunks": (new.chunks[0], empty_result.shape[1:])}
    )
    meta = empty_result.to_numpy()
    return new.map_blocks(
        lambda X: predict(X, row_arguments).to_numpy(), meta=meta, dtype=meta.dtype, **shape
    )


def read_numeric_arguments(
    row_arguments: RowArguments, table: Table | None, row_count: int
) -> dict[str, Array]:
    """Read offsets and weights, each of which is a number, an array or a column name."""
    broadcast_arguments = {
        keyword: np.full(row_count, value) if _is_number(value) else value
        for keyword, value in row_arguments.items()
    }
    index = None if table is None else table.labelled_index
    columns = read_row_arguments(broadcast_arguments, table, row_count, index)
    return {keyword: np.asarray(column) for keyword, column in columns.items()}


def _is_number(value: object) -> bool:
    return np.isscalar(value) and not isinstance(value, str)


def _compute_welch_df(
    first_variance: Array, first_df: Array, second_variance: Array | float, second_df: float | None
) -> Array:
    """Return the Welch-Satterthwaite degrees of freedom of the sum of two estimated variances."""
    denominator = first_variance**2 / first_df + second_variance**2 / (second_df or np.inf)
    return np.fmax((first_variance + second_variance) ** 2 / denominator, 1).clip(max=_MAX_DF)
