"""Give each of a family's linear predictors its name and its columns."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from pplglm.core.devices import Compilable
from pplglm.core.errors import CollinearityError, DataError, format_values
from pplglm.core.types import Array
from pplglm.data.response import Response
from pplglm.design.design import Design, Encoder
from pplglm.design.predictors import PredictorLayout
from pplglm.design.rows import Rows
from pplglm.families.family import Family
from pplglm.families.variants import bind_classes, get_plain_family


def read_parameter_formulas(parameters: Mapping[Any, Any] | None) -> dict[str, str]:
    """Return the right side of each formula in ``parameters=``."""
    formulas = {}
    for name, formula in (parameters or {}).items():
        lhs, tilde, rhs = formula.partition("~") if isinstance(formula, str) else ("", "", "")
        if not (tilde and rhs.strip() and lhs.strip() in ("", name)):
            raise DataError(
                f'parameters[{name!r}] must be a formula such as "~ x"; got {formula!r}.'
            )
        if "offset(" in rhs:
            raise DataError(
                f"parameters[{name!r}] has an offset; only the main formula may. Remove it."
            )
        formulas[str(name)] = rhs.strip()
    return formulas


def list_predictors(family: Family, response: Response) -> list[tuple[str, str]]:
    """Return each predictor's prefix, and the key of its formula."""
    predictors = [("", "")]
    if family.class_type == "nominal":
        predictors = [(f"{label}~", "") for label in response.classes[-family.signature.eta_size :]]
    for name, shape in family.signature.modelled_sites:
        suffixes = [f"[{k}]" for k in range(math.prod(shape))] if shape else [""]
        predictors += [(f"{name}{suffix}~", name) for suffix in suffixes]
    return predictors


def create_predictor_layout(
    encoder: Encoder, family: Family, response: Response
) -> PredictorLayout | None:
    """Return ``None`` if the coefficients are simply the encoder's."""
    if family.predictor_count == 1 and not family.class_type:
        return None
    predictors = list_predictors(family, response)
    all_columns = np.arange(len(encoder.terms)) + (not encoder.intercept)
    columns = [encoder.formula_columns.get(key, all_columns) for _, key in predictors]
    # Cutpoints replace an intercept. Only the differences of the classes' intercepts matter.
    if family.class_type == "ordinal" or family.has_first_class:
        columns[0] = columns[0][columns[0] > 0]
    if family.class_type == "ordinal" and len(columns) > 1:
        _check_distinct_columns(np.array(encoder.terms, object), columns, not encoder.intercept)
    return PredictorLayout(tuple(prefix for prefix, _ in predictors), tuple(columns))


def _check_distinct_columns(terms: Array, columns: list[Array], shift: int) -> None:
    main, cutpoints = (terms[indices[indices > 0] - shift] for indices in columns[:2])
    if shared := sorted({*main} & {*cutpoints}):
        raise CollinearityError(
            f"{format_values(shared)} are in both the formula and parameters['cutpoints'], which "
            "already shifts every cutpoint. Remove them from the main formula."
        )


def bind_family(family: Family, design: Design) -> Family:
    """Return the family for the classes of the design's response, and check any censoring."""
    _check_censoring(design, family)
    class_count = len(design.response.classes)
    return bind_classes(family, class_count, design.centring.predictor_count == class_count)


def _check_censoring(design: Design, family: Family) -> None:
    if not family.signature.censored_sides:
        return
    if "weights" in design.metadata.keywords and get_plain_family(family).has_exposures:
        raise DataError(
            "A censored count takes no weights=, which would be exposures. Pass their logs as "
            "offset=, with the counts as the response; or pass freq_weights=."
        )
    if not design.sum_rows(Compilable(_count_uncensored)):
        raise DataError(
            f"Every row of {design.response.name!r} is censored, so none gives its value. Check "
            "that True marks the censored rows, and not the observed events."
        )


def _count_uncensored(rows: Rows) -> np.integer:
    assert rows.columns is not None
    return (rows.columns[:, 0] == 0).sum()
