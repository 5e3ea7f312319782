"""Average predictions, and comparisons among them."""

import numpy as np
import pandas as pd

from pplglm.core import checks
from pplglm.core.errors import DataError
from pplglm.core.limits import check_array_size
from pplglm.core.types import Array
from pplglm.families.likelihood import Likelihood
from pplglm.inference.inference import Inference
from pplglm.results.averages import Averages, Scenario, create_index, tabulate_by_class
from pplglm.results.intervals import create_wald_table, exponentiate_table
from pplglm.results.multiplicity import adjust_table

_ROUNDING_TOLERANCE = 1e-11


def compute_average_predictions(
    inference: Inference,
    at: object,
    by: object,
    compare: str | None,
    level: float,
    adjust: str | None,
    group_mode: str,
) -> pd.DataFrame:
    adjust = _resolve_adjustment(compare, adjust)

    def create_table(class_code: int | None) -> pd.DataFrame:
        averages = Averages(inference.estimate, by, "average_predictions()", group_mode, class_code)
        return _tabulate_averages(inference, averages, at, compare, level, adjust)

    return tabulate_by_class(inference.estimate.design, create_table)


def _tabulate_averages(
    inference: Inference,
    averages: Averages,
    at: object,
    compare: str | None,
    level: float,
    adjust: str,
) -> pd.DataFrame:
    scenarios, subgroups = averages.create_scenarios(at), averages.subgroups
    if common_names := scenarios[0].keys() & subgroups[0].keys():
        raise DataError(f"{common_names.pop()!r} is in both at= and by=. Remove it from one.")
    results = np.array(
        [
            averages.compute_averages(averages.assign_values(averages.data, scenario))
            for scenario in scenarios
        ]
    )
    if compare is None:
        labels = [scenario | subgroup for scenario in scenarios for subgroup in subgroups]
    elif len(scenarios) > 1:
        results, labels = _compare_scenarios(results, scenarios, subgroups, compare)
    elif len(subgroups) > 1:  # the subgroups are compared instead
        fixed_values = scenarios[0]
        scenarios, subgroups = subgroups, scenarios
        results, labels = _compare_scenarios(results.swapaxes(0, 1), scenarios, subgroups, compare)
        if compare != "pairwise":  # the index levels of at= come first
            labels = [fixed_values | label for label in labels]
    else:
        raise DataError(
            f"compare={compare!r} requires two or more values in at=, or groups in by=."
        )

    results = results.reshape(len(labels), -1)
    values, gradients = results[:, 0], results[:, 1:]
    is_population_mean = averages.group_mode == "average"
    stderr = np.where(
        np.isnan(values), np.nan, inference.add_lam_uncertainty().compute_delta_stderr(gradients)
    )
    df = inference.compute_delta_df(gradients, is_population_mean)
    index = create_index(labels) if labels[0] else pd.Index(["all"])
    if compare is None:
        table = create_wald_table(index, values, stderr, level, df, False, "mean")
        family = inference.estimate.family
        if is_population_mean and family.is_mean_function_of_eta and not family.zero_site:
            table = _compute_link_scale_intervals(table, inference.estimate.likelihood)
        return table
    is_mle = inference.estimate.prior.is_mle
    table = create_wald_table(index, values, stderr, level, df, is_mle, "difference")
    if adjust != "none" and len(table) > len(subgroups):
        table = adjust_table(table, adjust, len(scenarios), len(subgroups), df, level)
    return exponentiate_table(table, "ratio") if compare == "ratio" else table


def _resolve_adjustment(compare: str | None, adjust: str | None) -> str:
    """Validate both arguments, and return the multiplicity adjustment."""
    checks.check_choice("compare", compare, (None, "difference", "ratio", "pairwise"))
    checks.check_choice("adjust", adjust, (None, "tukey", "holm", "none"))
    adjust = adjust or ("tukey" if compare == "pairwise" else "none")
    if (adjust == "tukey" and compare != "pairwise") or (adjust == "holm" and compare is None):
        raise DataError(
            f'adjust={adjust!r} is not supported with compare={compare!r}. Pass compare="pairwise".'
        )
    return adjust


def _compare_scenarios(
    results: Array, scenarios: list[Scenario], subgroups: list[Scenario], compare: str
) -> tuple[Array, list[Scenario]]:
    """Return the differences between scenarios within each subgroup, and their labels.

    The first two axes of ``results`` are the scenarios and the subgroups. Ratios are logarithms.
    """
    if compare == "ratio":
        results = _compute_logarithms(results)
    if compare == "pairwise":
        first, second = np.triu_indices(len(scenarios), 1)
        remedy = "Compare fewer values."
        check_array_size("The pairwise gradients", len(first), results[0].size, remedy)
        comparisons = [_label_pair(scenarios[i], scenarios[k]) for i, k in zip(first, second)]
    else:
        first, second = np.arange(1, len(scenarios)), np.zeros(len(scenarios) - 1, int)
        comparisons = scenarios[1:]
    labels = [comparison | subgroup for comparison in comparisons for subgroup in subgroups]
    return _subtract_averages(results[first], results[second]), labels


def _compute_link_scale_intervals(table: pd.DataFrame, likelihood: Likelihood) -> pd.DataFrame:
    """Make the intervals symmetric in eta: the error of the group sds skews a population mean's."""
    means = table["mean"].to_numpy()
    family, targets = likelihood.family, np.nan_to_num(means)
    with np.errstate(all="ignore"):  # any eta near the mean's serves, as the bounds are shifted
        eta = (
            family.link_function(targets)
            if family.link_function
            else family.find_best_eta(likelihood.auxiliary, targets, 0.0)
        )
    centres, slopes, _ = likelihood.compute_mean_derivatives(eta)
    margins = (table["upper"].to_numpy() - means) / abs(slopes)
    bounds = likelihood.compute_mean(eta + np.outer([-1, 1], margins)) + means - centres
    return table.assign(lower=bounds.min(axis=0), upper=bounds.max(axis=0))


def _label_pair(first: Scenario, second: Scenario) -> Scenario:
    labels = (" ".join(map(str, scenario.values())) for scenario in (first, second))
    operands = (f"({label})" if "-" in label else label for label in labels)
    return {", ".join(first): " - ".join(operands)}


def _subtract_averages(first: Array, second: Array) -> Array:
    """Subtract, and zero any difference that is only rounding error, lest it test significant."""
    difference = first - second
    gradient_tolerance = _ROUNDING_TOLERANCE * abs(first[..., 1:]).max(axis=-1)
    is_equal = abs(difference[..., 1:]).max(axis=-1) <= gradient_tolerance
    is_equal &= abs(difference[..., 0]) <= _ROUNDING_TOLERANCE * abs(first).max(axis=-1)
    return np.where(is_equal[..., None], 0.0, difference)


def _compute_logarithms(results: Array) -> Array:
    """Return the logarithm of each average, followed by its gradient."""
    means = results[..., :1]
    if (means <= 0).any():
        raise DataError(
            f'compare="ratio" requires positive means; got {np.nanmin(means):g}. '
            'Use compare="difference".'
        )
    return np.concatenate([np.log(means), results[..., 1:] / means], axis=-1)
