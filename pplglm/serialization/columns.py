"""Serialize a ``FormulaEncoder``: its factors, column layout and group codings."""

from collections.abc import Hashable, Mapping
from contextlib import suppress

import numpy as np
import pandas as pd

from pplglm.design.groups import Grouping
from pplglm.formulas.coding import (
    CategoricalCoding,
    Coding,
    ColumnLayout,
    NumericCoding,
    SmoothCoding,
)
from pplglm.formulas.encoder import ColumnDtype, FormulaEncoder
from pplglm.formulas.expressions import Expression
from pplglm.formulas.fixed_factors import FixedFactor
from pplglm.formulas.groups import GroupCoding, create_level_names
from pplglm.serialization.expressions import read_expression, write_expression
from pplglm.serialization.smooths import read_basis, write_basis
from pplglm.serialization.values import (
    Json,
    SerializationError,
    read_numbers,
    read_value,
    write_numbers,
    write_value,
)


def write_formula(
    encoder: FormulaEncoder, variables: dict[str, pd.Series] | None, row_count: int
) -> Json:
    """Serialize ``encoder``, without the code of cross-row factors, which cannot predict."""
    factors = []
    for factor in encoder.expressions:
        series = {name: variables[name] for name in factor.columns} if variables else None
        if series is None and factor.name in encoder.reference_samples:
            series = encoder.reference_samples[factor.name].series
        if factor.name in encoder.cross_row_factors:
            factor = Expression(factor.name, factor.columns)
        factors.append(write_expression(factor, series, row_count))
    response = None
    with suppress(SerializationError):  # only score() uses the response, and it accepts y= instead
        response = encoder.response and write_expression(encoder.response, None, row_count)
    uses_codes = any(".codes" in factor.get("code", "") for factor in factors)
    return {
        "response": None if not response or response.get("functions") else response,
        "factors": factors,
        "depend_on_other_rows": encoder.cross_row_factors,
        "column_types": {
            name: _write_dtype(dtype, uses_codes) for name, dtype in encoder.dtypes.items()
        },
        "terms": _write_layout(encoder.fixed_layout),
        "groups": [_write_group(group) for group in encoder.groups],
        "absorbed": [_write_fixed_factor(factor) for factor in encoder.fixed_factors],
    }


def read_formula(serialized: Json, functions: Mapping[str, object]) -> FormulaEncoder:
    return FormulaEncoder(
        fixed_layout=_read_layout(serialized["terms"]),
        groups=tuple(map(_read_group, serialized["groups"])),
        response=serialized["response"] and read_expression(serialized["response"], {}),
        expressions=[read_expression(factor, functions) for factor in serialized["factors"]],
        cross_row_factors=serialized["depend_on_other_rows"],
        dtypes={name: _read_dtype(dtype) for name, dtype in serialized["column_types"].items()},
        fixed_factors=tuple(map(_read_fixed_factor, serialized["absorbed"])),
        discrete=set(),
        reference_samples={},
    )


def _write_dtype(dtype: ColumnDtype, uses_codes: bool) -> Json:
    """Serialize ``dtype``. Categories may be personal data: keep them only if order matters."""
    if isinstance(dtype, pd.CategoricalDtype) and (dtype.ordered or uses_codes):
        return {
            "categories": write_value(dtype.categories.tolist()),
            "ordered": bool(dtype.ordered),
        }
    return "number" if dtype.kind in "fiub" else "other"


def _read_dtype(serialized: Json) -> ColumnDtype:
    if isinstance(serialized, dict):
        return pd.CategoricalDtype(read_value(serialized["categories"]), serialized["ordered"])
    return np.dtype(float if serialized == "number" else object)


def _write_layout(layout: ColumnLayout) -> Json:
    terms = [
        {"factors": list(term), "blocks": [[*map(_write_block_item, block)] for block in blocks]}
        for term, blocks in layout.blocks_by_term.items()
    ]
    return {"intercept": layout.has_intercept, "terms": terms}


def _read_layout(serialized: Json) -> ColumnLayout:
    blocks_by_term = {
        tuple(term["factors"]): [[*map(_read_block_item, block)] for block in term["blocks"]]
        for term in serialized["terms"]
    }
    return ColumnLayout(serialized["intercept"], blocks_by_term)


def _write_block_item(coding: Coding | SmoothCoding) -> Json:
    if not isinstance(coding, SmoothCoding):
        return _write_coding(coding)
    return {
        "factor": coding.factor,
        "variables": list(coding.margins),
        "by": coding.by and _write_coding(coding.by),
        "spline": write_basis(coding.basis),
    }


def _read_block_item(serialized: Json) -> Coding | SmoothCoding:
    if "spline" not in serialized:
        return _read_coding(serialized)
    basis, by = (
        read_basis(serialized["spline"]),
        serialized["by"] and _read_coding(serialized["by"]),
    )
    return SmoothCoding(serialized["factor"], basis, tuple(serialized["variables"]), by)


def _write_coding(coding: Coding) -> Json:
    serialized = {"factor": coding.factor, "names": list(coding.names)}
    if isinstance(coding, NumericCoding):
        return serialized | {
            "skipped": coding.skipped_count,
            "false_and_true": coding.has_both_levels,
        }
    contrasts = None if coding.contrast_matrix is None else write_numbers(coding.contrast_matrix)
    levels = write_value(list(coding.levels))
    return serialized | {"levels": levels, "baseline": coding.baseline, "contrasts": contrasts}


def _read_coding(serialized: Json) -> Coding:
    factor = serialized["factor"]
    names = tuple(serialized["names"])
    if "levels" not in serialized:
        return NumericCoding(factor, names, serialized["skipped"], serialized["false_and_true"])
    levels = _read_level_codes(serialized["levels"])
    contrasts = serialized["contrasts"]
    contrast_matrix = contrasts and read_numbers(contrasts, len(levels), len(names))
    return CategoricalCoding(factor, names, levels, serialized["baseline"], contrast_matrix)


def _read_level_codes(serialized: Json) -> dict[Hashable, int]:
    return {level: code for code, level in enumerate(read_value(serialized))}


def _write_factor_codings(codings: tuple[CategoricalCoding, ...]) -> Json:
    return [{"factor": c.factor, "levels": write_value(list(c.levels))} for c in codings]


def _read_factor_codings(serialized: Json) -> tuple[CategoricalCoding, ...]:
    return tuple(
        CategoricalCoding(c["factor"], (), _read_level_codes(c["levels"])) for c in serialized
    )


def _write_fixed_factor(factor: FixedFactor) -> Json:
    keys = None if factor.keys is None else factor.keys.tolist()
    return {"by": _write_factor_codings(factor.codings), "combinations": keys}


def _read_fixed_factor(serialized: Json) -> FixedFactor:
    keys = serialized["combinations"] and np.array(serialized["combinations"], np.intp)
    return FixedFactor(_read_factor_codings(serialized["by"]), keys)


def _write_group(group: GroupCoding) -> Json:
    return {
        "name": group.grouping.name,
        "by": _write_factor_codings(group.factor_codings),
        "combinations": group.keys.tolist() if len(group.factor_codings) > 1 else None,
        "terms": [*map(_write_layout, group.layouts)],
        "correlated_runs": list(group.grouping.block_sizes),
        "basis": write_numbers(group.grouping.basis),
        "components": list(group.grouping.components),
        "predictor": group.grouping.predictor,
    }


def _read_group(serialized: Json) -> GroupCoding:
    factor_codings = _read_factor_codings(serialized["by"])
    keys = np.array(serialized["combinations"] or range(len(factor_codings[0].levels)), np.intp)
    layouts = tuple(map(_read_layout, serialized["terms"]))
    terms = tuple(name for layout in layouts for name in layout.names)
    grouping = Grouping(
        serialized["name"],
        create_level_names(factor_codings, keys),
        terms,
        tuple(serialized["correlated_runs"]),
        read_numbers(serialized["basis"], len(terms), len(terms)),
        tuple(serialized.get("components", ())),
        serialized["predictor"],
    )
    return GroupCoding(grouping, factor_codings, keys, layouts)
