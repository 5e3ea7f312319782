"""Build a ``Design`` from the arguments of ``pg.glm``."""

import sys
from collections import ChainMap
from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import pandas as pd

from pplglm.core import checks
from pplglm.core.devices import use_devices
from pplglm.core.errors import DataError
from pplglm.core.snapshot import resolve_import
from pplglm.core.types import Array
from pplglm.data.observations import COLUMN_PREFIX, RowArguments
from pplglm.data.table import Table, is_table
from pplglm.design.design import Design
from pplglm.design.device_matrix import DeviceMatrix
from pplglm.design.device_source import create_source
from pplglm.families.arguments import read_family_columns
from pplglm.families.family import Family
from pplglm.inputs.arrays import ArrayReader, convert_predictors
from pplglm.inputs.inspection import describe_all_issues
from pplglm.inputs.predictors import read_parameter_formulas
from pplglm.inputs.summary import DataSummary, DesignRequest, Reader, ReaderInput, encode_rows

SPECIAL_TERM_REMEDIES = {
    "random effects": "Remove them, or fit them with pg.glm, under no prior or pg.Ridge(lam).",
    "smooths": "Write a regression spline such as ns(x, df=4), or fit them with pg.glm.",
    "fixed effects": "Write them as C(firm) with no bar, or fit them with pg.glm.",
}

_MAX_CLUSTER_LIST_LENGTH = 3
"""A longer ``cluster=`` list is read as one label for each row, not as a list of columns."""


def build_design(
    formula_or_X: Any,
    data_or_y: Any,
    namespace: Mapping[str, object],
    *,
    family: Family,
    intercept: bool = True,
    missing: str = "raise",
    event: object = None,
    allowed_terms: Collection[str] = (),
    parameters: Mapping[Any, Any] | None = None,
    columns: Any = None,
    is_penalised: bool = False,
    **row_arguments: Any,
) -> Design:
    """Validate and encode the data. ``namespace`` has the variables that a formula may read."""
    checks.check_choice("missing", missing, ("raise", "drop"))
    if event is not None and not family.is_binary:
        raise DataError(
            f'event={event!r} requires a binary family. Pass family="logistic" with it.'
        )
    formula = formula_or_X if isinstance(formula_or_X, str) else ""
    if data_or_y is None or isinstance(data_or_y, str):
        raise DataError(
            f"The second argument must be data or y; got {data_or_y!r}. Pass (formula, data), "
            "such as ('y ~ x', table), or (X, y)."
        )
    if not checks.check_boolean("intercept", intercept) and formula:
        raise DataError(
            "intercept=False applies only to the (X, y) form. In a formula, write 'y ~ 0 + x'."
        )
    row_arguments |= _split_cluster_argument(row_arguments.get("cluster"))
    row_arguments = {key: values for key, values in row_arguments.items() if values is not None}
    if "freq_weights" in row_arguments and row_arguments.keys() & {"sampling_weights", "strata"}:
        raise DataError(
            "freq_weights= does not combine with sampling_weights= or strata=. Repeat each row "
            "by its frequency, and omit freq_weights=."
        )
    if family.class_type == "nominal" and ("offset" in row_arguments or "offset(" in formula):
        raise DataError(
            "The multinomial family takes no offset: one number cannot shift several classes. "
            "Make that column a predictor."
        )
    row_arguments |= {COLUMN_PREFIX + name: v for name, v in read_family_columns(columns).items()}
    formulas = read_parameter_formulas(parameters)
    request = DesignRequest(formula, family, event, missing, row_arguments, formulas, is_penalised)
    is_lazy = is_dask(data_or_y if isinstance(formula_or_X, str) else formula_or_X)
    if not is_lazy and any(map(is_dask, (data_or_y, *row_arguments.values()))):
        raise DataError("Some arguments are Dask data and X is not. Compute them, or make X Dask.")

    if not isinstance(formula_or_X, str):
        X = convert_predictors(_create_empty_like(formula_or_X) if is_lazy else formula_or_X)
        if isinstance(X, Table):
            _resolve_offset("", X, namespace, row_arguments)
        scans_missing = missing == "drop" or is_lazy
        array_reader = ArrayReader.from_predictors(X, row_arguments, bool(intercept), scans_missing)
        array_reader = array_reader.add_formulas(formulas)
        data = (formula_or_X if is_lazy else X, data_or_y)
        with use_devices() if isinstance(X, DeviceMatrix) else nullcontext():
            return _read_design(array_reader, data, request, is_lazy)

    from pplglm.formulas.reader import FormulaReader  # formulaic is slow to import

    table = Table(data_or_y._meta if is_lazy else data_or_y)
    formula_without_offsets = _resolve_offset(formula, table, namespace, row_arguments)
    reader = FormulaReader.from_formula(
        formula_without_offsets, table, namespace, row_arguments, is_lazy, formulas
    )
    if family.class_type == "ordinal" or reader.syntax.fixed_terms:  # they span the constant
        reader = reader.add_intercept()
    _check_special_terms(reader.syntax.special_terms, allowed_terms, formula, family)
    return _read_design(reader, data_or_y if is_lazy else table, request, is_lazy)


def _check_special_terms(
    kinds: list[str], allowed_kinds: Collection[str], formula: str, family: Family
) -> None:
    for kind in kinds:
        if kind not in allowed_kinds:
            raise DataError(
                f"The formula {formula!r} has {kind}; this function takes no {kind}. "
                f"{SPECIAL_TERM_REMEDIES[kind]}"
            )
    if "fixed effects" in kinds and "random effects" in kinds:
        raise DataError(
            "Random effects do not combine with fixed effects after a bar. Write those as C(firm)."
        )
    if "fixed effects" in kinds and (
        family.class_type == "nominal" or family.signature.modelled_sites
    ):
        raise DataError(
            "Fixed effects after a bar need one linear predictor, and the multinomial family and "
            "parameters= have several. Write them as C(firm)."
        )


def _read_design[Predictors](
    reader: Reader[Predictors], data: ReaderInput, request: DesignRequest, is_lazy: bool
) -> Design:
    if is_lazy:
        from pplglm.inputs.partitions import build_partitioned_design

        return build_partitioned_design(reader, data, request)

    try:
        observations = reader.read_observations(data, request.row_arguments)
        summary = DataSummary.from_observations(observations, reader, request.family.response_type)
        summary.check_usable(request, observations)
        encoder, response = summary.create_encoders(reader, observations, request)
    except DataError as error:
        message = str(error)
        with suppress(DataError):  # unreadable data cannot be inspected for other issues
            message = describe_all_issues(error, reader, data, request)
        raise DataError(message) from None
    rows = encode_rows(observations, encoder, response)
    return summary.create_design(
        create_source(rows), encoder, response, rows, request, observations
    )


def _resolve_offset(
    formula: str, table: Table, namespace: Mapping[str, object], row_arguments: RowArguments
) -> str:
    """Merge all offsets into ``row_arguments``, and return ``formula`` without ``offset()``."""
    offset = row_arguments.get("offset")
    if "offset" in formula or (isinstance(offset, str) and offset not in table):
        from pplglm.formulas.offsets import merge_offsets, parse_offset  # imports formulaic

        if formula and not callable(namespace.get("offset")):
            formula, offset = merge_offsets(formula, offset, table)
        if isinstance(offset, str):
            row_arguments["offset"] = parse_offset(offset, table, namespace)
    return formula


def _split_cluster_argument(cluster: Any) -> RowArguments:
    """Split a list of names or columns, or a table, into one argument per cluster variable."""
    if isinstance(cluster, np.ndarray) and cluster.ndim == 2:
        cluster = list(cluster.T)
    elif isinstance(cluster, pd.DataFrame):
        cluster = [column for _, column in cluster.items()]
    elif is_dask(cluster) and hasattr(cluster, "columns"):
        cluster = [cluster[name] for name in cluster.columns]
    elif is_table(cluster):  # a non-pandas table has no index to compare with the data's
        table = Table(cluster)
        cluster = [table[name].array for name in table.names]
    if not isinstance(cluster, list | tuple) or not 0 < len(cluster) <= _MAX_CLUSTER_LIST_LENGTH:
        return {}
    if not all(isinstance(item, str) or is_dask(item) or np.ndim(item) for item in cluster):
        return {}
    if len(cluster) > 2:
        raise DataError(
            f"cluster= takes one column or two; got {len(cluster)}. Combine or omit the others."
        )
    return dict(zip(("cluster", "second cluster"), cluster))


def get_caller_variables(depth: int = 1) -> Mapping[str, object]:
    """Return the locals and globals of the frame ``depth`` levels above the calling function."""
    frame = sys._getframe(depth + 1)
    return _CallerNamespace(frame.f_locals, frame.f_globals)


class _CallerNamespace(ChainMap[str, object]):
    def __getitem__(self, name: str) -> object:
        return resolve_import(super().__getitem__(name))


def is_dask(data: object) -> bool:
    return type(data).__module__.startswith("dask")


def _create_empty_like(X: Any) -> Array | pd.DataFrame:
    """Return an array or frame with no rows and the columns of the Dask collection ``X``."""
    return np.empty((0, *X.shape[1:]), X.dtype) if hasattr(X, "chunks") else X._meta
