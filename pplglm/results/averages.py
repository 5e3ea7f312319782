"""The mean response over the training rows, with some variables set to specified values."""

from collections.abc import Callable, Hashable, Mapping, Sized
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from pplglm.core import checks
from pplglm.core.errors import DataError
from pplglm.core.limits import check_array_size
from pplglm.core.types import Array, Operand
from pplglm.data.columns import convert_to_labels, convert_to_series, is_missing, read_column
from pplglm.data.levels import Levels
from pplglm.data.table import check_same_rows, create_unknown_name_error
from pplglm.design.blocks import RowBlock
from pplglm.design.design import Design
from pplglm.design.sources import MemorySource
from pplglm.families.family import Family
from pplglm.results.population import GROUP_MODES, get_variance_errors, integrate_means
from pplglm.results.training_data import (
    encode_training_rows,
    get_argument_columns,
    read_training_variables,
)
from pplglm.solvers.estimate import Estimate
from pplglm.solvers.group_effects import GroupEffects

type Scenario = dict[str, Hashable]
"""One value for each of some variables: a combination of ``at=``, or a subgroup of ``by=``."""


def get_averaging_weights(family: Family, block: RowBlock) -> Array:
    """Return each row's weight in an average, which excludes precision weights."""
    multipliers = family.split_weights(block.rows)[0]
    return np.ones(len(block.y)) if multipliers is None else multipliers


def check_variable(design: Design, name: str) -> None:
    """Raise ``DataError`` unless ``at=`` can set the variable ``name``."""
    if name in get_argument_columns(design):
        return
    if name not in design.encoder.columns:
        raise create_unknown_name_error("variable", name, design.encoder.variables)
    if name in getattr(design.encoder, "grouping_columns", ()):
        remedy = ' and groups="fitted"; or use predict(interval="mean")' * bool(
            design.encoder.groupings
        )
        raise DataError(
            f"{name!r} is a grouping factor. For the average within each level, pass "
            f"by={name!r}{remedy}."
        )


def create_index(labels: list[Scenario]) -> pd.Index:
    index = pd.MultiIndex.from_frame(pd.DataFrame(labels))
    return index.get_level_values(0) if index.nlevels == 1 else index


def tabulate_by_class(
    design: Design, create_table: Callable[[int | None], pd.DataFrame]
) -> pd.DataFrame:
    """If the response has classes, join their tables, with the class as a last index level."""
    if not design.response.classes:
        return create_table(None)
    tables = {label: create_table(code) for code, label in enumerate(design.response.classes)}
    table = pd.concat(tables, names=[design.response.name])
    order = np.arange(len(table)).reshape(len(tables), -1).T.ravel()
    return table.iloc[order].reorder_levels([*range(1, table.index.nlevels), 0])


class Averages:
    """Averages predictions over the training rows, within each subgroup that ``by`` defines.

    A result has a row for each subgroup, of ``column_count`` entries: the average, its gradient
    in the estimate's point, and then any independent errors that come from the random effects.
    """

    def __init__(
        self,
        estimate: Estimate,
        by: object,
        purpose: str,
        group_mode: str,
        class_code: int | None = None,
    ) -> None:
        checks.check_choice("groups", group_mode, GROUP_MODES)
        is_linear = estimate.family.has_linear_mean and group_mode == "average"
        self.group_mode = "zero" if is_linear or not estimate.groups else group_mode
        self.estimate = estimate
        self.design = estimate.design
        self.likelihood = estimate.likelihood._replace(class_code=class_code)
        self._rows = estimate.get_verified_rows(purpose)
        self._subgroup_codes, self.subgroups = self._find_subgroups(by)
        self._check_gradient_size(self.design.coef_count)
        codes = self._subgroup_codes
        weights = self.design.collect_rows(
            lambda block: get_averaging_weights(estimate.family, block)
        )
        self.normalized_weights = weights / np.bincount(codes, weights)[codes]
        self.column_count = 1 + estimate.layout.size
        if estimate.fixed_effects:
            self.column_count += len(estimate.fixed_effects.values)
            self._check_gradient_size(self.column_count)
        elif estimate.groups and self.group_mode == "fitted":
            self.column_count += len(estimate.groups.spherical_effects)
            self._check_gradient_size(self.column_count)
        elif estimate.groups and self.group_mode == "average":
            self.column_count = 1 + get_variance_errors(estimate.groups).shape[1]

    @cached_property
    def data(self) -> pd.DataFrame:
        """The variables of the training rows, verified to be unchanged since the fit."""
        return read_training_variables(self.estimate, self._rows)

    def create_scenarios(self, at: object) -> list[Scenario]:
        """Validate ``at``, and return the Cartesian product of its values."""
        if at is not None and not isinstance(at, Mapping):
            raise DataError(f'at= takes a dict of values, such as {{"x": [0, 1]}}; got {at!r}.')
        grid = {
            str(name): list(values) if pd.api.types.is_list_like(values) else [values]
            for name, values in (at or {}).items()
        }
        for name, values in grid.items():
            check_variable(self.design, name)
            if not values or any(np.ndim(value) or pd.isna(value) for value in values):
                raise DataError(
                    f"at[{name!r}] must be a nonempty flat list of values, none of them missing."
                )
        return [dict(zip(grid, values)) for values in product(*grid.values())]

    def assign_values(self, data: pd.DataFrame, values: Mapping[str, object]) -> pd.DataFrame:
        """Return ``data`` with the columns in ``values`` replaced. A scalar is broadcast."""
        columns = dict(data)
        for name, value in values.items():
            columns[name] = value
            if isinstance(value, str):  # a categorical is encoded once, not for each row
                column = pd.Categorical.from_codes(np.zeros(len(data), np.int8), [value])
                is_read_by_expression = name in getattr(self.design.encoder, "dtypes", ())
                columns[name] = column.astype(object) if is_read_by_expression else column
        return pd.DataFrame(columns, data.index, copy=False)

    def compute_averages(self, data: pd.DataFrame, divisors: Array | float = 1.0) -> Array:
        """Average the predicted mean of each row of ``data``, divided by ``divisors``."""
        groups = self.estimate.groups
        # The weights and the codes are stored in y and cluster, which are split into blocks.
        weights = self.normalized_weights / divisors
        rows = replace(
            encode_training_rows(self.estimate, data), y=weights, cluster=self._subgroup_codes
        )
        if groups and self.group_mode == "fitted":
            rows = groups.add_to_offset(rows)
        if self.estimate.fixed_effects:
            rows = self.estimate.fixed_effects.add_to_offset(rows)
        sums = MemorySource(rows).reduce(self._sum_block, self.design.centring)
        if groups is None or self.group_mode == "zero":
            return sums
        return self._propagate_random_effect_errors(sums, groups)

    def _sum_block(self, block: RowBlock) -> Array:
        """Return the weighted sums of the mean and of its gradient, for each subgroup.

        Unless ``group_mode`` is zero, the last columns are for the covariances or the effects.
        """
        estimate, subgroup_count = self.estimate, len(self.subgroups)
        groups, likelihood, aliasing = estimate.groups, self.likelihood, estimate.prior.aliasing
        eta, weights, membership = block.compute_eta(estimate.coef), block.y, block.rows.membership

        def sum_subgroups(values: Operand, row_weights: Array) -> Array:
            if subgroup_count == 1:
                return np.asarray(row_weights @ values)[None]
            entries = row_weights, block.rows.cluster, np.arange(len(eta) + 1)
            sums = scipy.sparse.csc_array(entries, (subgroup_count, len(eta))) @ values
            return sums.toarray() if scipy.sparse.issparse(sums) else sums

        effect_sums = np.empty((subgroup_count, 0))
        if groups and membership and self.group_mode == "average":
            mean, slope, auxiliary_gradient, covariance_gradient = integrate_means(
                likelihood, groups, block.rows, eta
            )
            effect_sums = sum_subgroups(covariance_gradient, weights)
        else:
            mean, slope, auxiliary_gradient = likelihood.compute_mean_derivatives(eta, block.rows)
            if groups and membership and self.group_mode == "fitted":
                effect_sums = sum_subgroups(
                    groups.create_matrix(membership.scale_rows(groups.groupings, slope)), weights
                )
        if estimate.fixed_effects and membership:  # their offset marks the inestimable rows
            dummies = estimate.fixed_effects.create_matrix(membership).to_sparse()
            effect_sums = sum_subgroups(dummies, weights * slope)
        elif aliasing is not None:
            mean = np.where(aliasing.find_inestimable_rows(block), np.nan, mean)
        if subgroup_count == 1:  # avoids forming the design matrix
            coef_sums = block.multiply_transpose((weights * slope.T).T)[None]
        else:
            coef_sums = sum_subgroups(block.compute_row_gradients(slope), weights)
        mean_sums = sum_subgroups(mean, weights)
        auxiliary_sums = sum_subgroups(auxiliary_gradient, weights)
        return np.column_stack([mean_sums, coef_sums, auxiliary_sums, effect_sums])

    def _propagate_random_effect_errors(self, sums: Array, groups: GroupEffects) -> Array:
        """Map the last columns of ``sums`` to a gradient in the point, and independent errors."""
        layout = self.estimate.layout
        results, effect_gradient = np.hsplit(sums, [1 + layout.size])
        results = np.pad(results, ((0, 0), (0, self.column_count - results.shape[1])))
        gradient = results[:, 1:]
        if self.group_mode == "average":
            gradient += effect_gradient @ get_variance_errors(groups)
        else:
            gradient[:, layout.all_coef] -= effect_gradient @ groups.coef_sensitivities
            independent_errors = groups.factorization.multiply_factor_transpose(effect_gradient)
            gradient[:, layout.size :] = independent_errors
        return results

    def _check_gradient_size(self, column_count: int) -> None:
        check_array_size("The gradients", len(self.subgroups), column_count, "Use fewer groups.")

    def _find_subgroups(self, by: object) -> tuple[Array, list[Scenario]]:
        """Return each row's subgroup code, and each subgroup's labels."""
        row_count = self.design.row_count
        if isinstance(by, list | tuple) and len(by) < row_count:
            keys = list(by)
        else:
            keys = [] if by is None else [by]
        codes = np.zeros(row_count, np.intp)
        subgroups: list[Scenario] = [{}]
        for key in keys:
            name, values = self._read_subgroup_key(key)
            if name in subgroups[0]:
                name += f" {len(subgroups[0]) + 1}"
            column = convert_to_labels(read_column(values, name))
            if is_missing(column).any():
                raise DataError(f"by={name!r} has missing values. Assign a label to those rows.")
            levels = Levels.from_labels(column).get_ordered_levels()
            level_count = len(levels)
            ranks = pd.Index(levels, object).get_indexer(pd.Index(column.levels, object))
            combined_codes = codes * level_count + ranks[column.codes]
            unique_codes, codes = np.unique(combined_codes, return_inverse=True)
            subgroups = [
                subgroups[code // level_count] | {name: levels[code % level_count]}
                for code in unique_codes
            ]
        return codes, subgroups

    def _read_subgroup_key(self, by: Any) -> tuple[str, Sized]:
        """Return the name of one item of ``by=``, and its value in each training row."""
        design = self.design
        if isinstance(by, str):
            if by not in (*design.encoder.columns, *get_argument_columns(design)):
                error = create_unknown_name_error("variable", by, design.encoder.columns)
                raise DataError(
                    f"{error} For a column that is not in the model, pass by=data[{by!r}]."
                )
            return by, self.data[by]
        name, selection = str(getattr(by, "name", None) or "group"), design.metadata.selection
        if not hasattr(by, "__len__"):
            raise DataError(f"by= takes a variable name, or a value for each row; got {by!r}.")
        if not isinstance(by, pd.Series):
            by = getattr(convert_to_series(by), "array", by)
        if (
            selection
            and selection.kept_indices is not None
            and len(by) == selection.input_row_count
        ):
            indices = selection.kept_indices
            by = by.iloc[indices] if isinstance(by, pd.Series) else np.asarray(by, object)[indices]
        check_same_rows(by, "by", design.row_count, design.metadata.index)
        return name, by
