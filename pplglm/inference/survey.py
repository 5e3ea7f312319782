"""The covariance under a stratified design whose units are sampled with replacement."""

from dataclasses import replace

import numpy as np
import pandas as pd

from pplglm.core.errors import DataError, format_values
from pplglm.core.types import Array
from pplglm.design.design import Design
from pplglm.design.rows import Rows
from pplglm.inference.covariance import Covariance
from pplglm.inference.dispersion import substitute_expected_information
from pplglm.inference.sandwich import hash_label_pairs, sum_cluster_scores, sum_row_scores
from pplglm.solvers.estimate import Estimate


def compute_survey_covariance(estimate: Estimate) -> Covariance:
    """Sum the units' squared scores about their stratum's mean, as R's ``svyglm`` does."""
    design, is_clustered = estimate.design, "cluster" in estimate.design.metadata.keywords
    used_counts, unit_counts = _count_units(design, is_clustered)
    if len(singleton_strata := unit_counts.index[unit_counts < 2]):
        if "strata" not in design.metadata.keywords:
            raise DataError(
                "cluster has only one label. A survey needs at least two sampling units."
            )
        raise DataError(
            f"{len(singleton_strata):,} of the strata have a single sampling unit, so their "
            f"variance is undefined: {format_values(singleton_strata)}. "
            "Merge each with a similar stratum."
        )

    def get_unit_counts(rows: Rows) -> Array:
        return unit_counts.to_numpy()[unit_counts.index.get_indexer(_get_strata(rows))]

    def compute_unit_scales(rows: Rows) -> Array:
        return (1 - 1 / get_unit_counts(rows)) ** -0.5

    estimate = substitute_expected_information(estimate)
    if is_clustered:
        covariance = sum_cluster_scores(estimate, _compute_unit_labels, compute_unit_scales)
    else:
        covariance = sum_row_scores(estimate, lambda block, _: compute_unit_scales(block.rows))
    unit_count, stratum_count = int(used_counts.sum()), len(used_counts)
    label = f"survey design, {unit_count:,} sampling units"
    if "strata" in design.metadata.keywords:
        label += f" in {stratum_count:,} strata"
        stratum_mean_covariance = sum_cluster_scores(
            estimate,
            _get_strata,
            lambda rows: (get_unit_counts(rows) - 1) ** -0.5,
            keeps_zero_variances=True,
        )
        covariance = replace(covariance, signed_terms=((-1, stratum_mean_covariance),))
    coef_count = round(design.free_nobs - estimate.residual_df) + bool(estimate.fixed_effects)
    df = max(unit_count - stratum_count + 1 - coef_count, 1)
    return replace(covariance, label=label, df=float(df))


def _get_strata(rows: Rows) -> Array:
    return np.zeros(len(rows), int) if rows.strata is None else rows.strata


def _compute_unit_labels(rows: Rows) -> Array:
    """Combine the stratum and cluster labels, since different strata may reuse a cluster label."""
    return hash_label_pairs(_get_strata(rows), np.asarray(rows.cluster))


def _count_units(design: Design, is_clustered: bool) -> tuple[pd.Series, pd.Series]:
    """Count each stratum's sampling units: those with a row in the fit, and the total."""

    def tabulate_units(strata: Array, clusters: Array | None) -> pd.DataFrame:
        if is_clustered:
            units = pd.DataFrame({"stratum": strata, "cluster": clusters})
            return units.drop_duplicates().assign(count=1)
        return pd.Series(strata, name="stratum").value_counts(sort=False).reset_index()

    def sum_by_stratum(tables: list[pd.DataFrame]) -> pd.Series:
        units = pd.concat([table for table in tables if len(table)])
        units = units.drop_duplicates() if is_clustered else units
        return units.groupby("stratum", sort=False)["count"].sum()

    used_tables = design.sum_rows(lambda rows: [tabulate_units(_get_strata(rows), rows.cluster)])
    unused_tables = [
        tabulate_units(units.get("strata", np.zeros(len(units), int)), units.get("cluster"))
        for units in design.metadata.unused_units
    ]
    used_counts = sum_by_stratum(used_tables)
    if not unused_tables:
        return used_counts, used_counts
    return used_counts, sum_by_stratum(used_tables + unused_tables)[used_counts.index]
