"""A fit's smooths: their table, and their values with intervals."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd

from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.data.table import create_unknown_name_error
from pplglm.design.design import Design
from pplglm.design.matrices import stack_columns
from pplglm.design.smooths import Smooth
from pplglm.inference.inference import Inference, UntestableError
from pplglm.results.contrasts import compute_term_test
from pplglm.results.intervals import compute_critical_value

if TYPE_CHECKING:  # formulaic is slow to import
    from pplglm.formulas.encoder import FormulaEncoder


def create_smooth_table(inference: Inference) -> pd.DataFrame:
    """A tensor product's further margins have ``lam2`` and so on."""
    estimate, rows = inference.estimate, {}
    fits = estimate.prior.smoothing.fits if estimate.prior.smoothing else ()
    for smooth, fit in zip(estimate.design.smooths, fits):
        lams = {f"lam{k}" if k > 1 else "lam": lam for k, lam in enumerate(fit.lams, 1)}
        rows[smooth.name] = {"edf": fit.edf, **lams, "p": _compute_p(inference, smooth)}
    lam_names = dict.fromkeys(["lam", *(n for row in rows.values() for n in row if "lam" in n)])
    return pd.DataFrame(rows.values(), list(rows), ["edf", *lam_names, "p"], float)


def _compute_p(inference: Inference, smooth: Smooth) -> float:
    if inference.estimate.prior.is_mle:
        with suppress(UntestableError):
            return compute_term_test(inference, smooth.indices).p
    return np.nan


def find_smooths(design: Design, name: object) -> list[Smooth]:
    """Return the smooths of a term, or one of them. ``name`` may omit the term's options."""
    if not (smooths := design.smooths):
        raise DataError("This fit has no smooths. Add a term such as s(x) to its formula.")
    text = "".join(str(smooths[0].term if name is None else name).split())
    for get_name in (operator.attrgetter("term"), operator.attrgetter("name"), _get_short_name):
        if matches := [smooth for smooth in smooths if "".join(get_name(smooth).split()) == text]:
            return [smooth for smooth in matches if smooth.term == matches[0].term]
    raise create_unknown_name_error("smooth", str(name), dict.fromkeys(s.term for s in smooths))


def _get_short_name(smooth: Smooth) -> str:
    return f"{smooth.term.partition('(')[0]}({', '.join(smooth.margins)})"


def evaluate_smooth(
    inference: Inference, smooth: Smooth, points: Array, level: float
) -> tuple[Array, Array]:
    """Return its values on the linear predictor's scale, and the margins of their intervals."""
    basis = stack_columns([smooth.basis.create_columns(list(points.T))], len(points))[:]
    gradients = np.zeros((len(points), inference.estimate.design.coef_count))
    gradients[:, smooth.indices] = basis
    stderr = inference.add_lam_uncertainty().compute_delta_stderr(gradients)
    critical_value = compute_critical_value(level, inference.compute_delta_df(gradients))
    return gradients @ inference.coef, critical_value * stderr


def read_smooth_rows(
    design: Design, smooths: Sequence[Smooth]
) -> Iterator[tuple[Array, Array, Array]]:
    """See ``FormulaEncoder.read_smooth_inputs``. A saved fit yields nothing."""
    if design.metadata.variables is not None:
        encoder = cast("FormulaEncoder", design.encoder)
        yield from encoder.read_smooth_inputs(smooths, design.metadata.variables)
