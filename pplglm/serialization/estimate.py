"""Serialize an estimate and its covariances."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pplglm.core.errors import DataError, Error, format_values
from pplglm.core.types import Array
from pplglm.data.observations import ComputedColumn
from pplglm.data.response import Response
from pplglm.design.centring import Centring
from pplglm.design.design import Design, DesignMetadata, Encoder, RowTotals
from pplglm.design.predictors import PredictorLayout
from pplglm.design.sources import EmptySource
from pplglm.families import FAMILIES
from pplglm.families.arguments import Variant
from pplglm.families.family import Family
from pplglm.families.likelihood import Likelihood
from pplglm.families.variants import create_variant, get_variant
from pplglm.inference.inference import Inference
from pplglm.inputs.arrays import ArrayReader
from pplglm.priors.gaussian import GaussianPrior
from pplglm.priors.jeffreys import JeffreysPrior
from pplglm.priors.nonsmooth import NonsmoothPrior
from pplglm.priors.prior import Aliasing, Prior
from pplglm.serialization.covariance import convert_for_storage, read_covariance, write_covariance
from pplglm.serialization.groups import read_groups, write_groups
from pplglm.serialization.smooths import read_smoothing, write_smoothing
from pplglm.serialization.values import Json, read_numbers, read_value, write_numbers, write_value
from pplglm.solvers.estimate import Estimate, Mode
from pplglm.solvers.fixed_effects import FixedEffects
from pplglm.solvers.sigma_posterior import SigmaPosterior
from pplglm.solvers.solver import Convergence

_NONSMOOTH_KEYS = "weight", "kink", "low", "high"
"""The JSON keys of the fields of ``NonsmoothPrior``, in order."""


def write_inference(inference: Inference, has_covariance: bool = True) -> Json:
    estimate, design = inference.estimate, inference.estimate.design
    residual_df = sigma_posterior = covariance = None
    with suppress(Error):  # a fit may have coefficients but no covariance
        residual_df = float(estimate.residual_df)
        sigma_posterior = estimate.sigma_posterior
        covariance = inference.model_covariance if has_covariance else None
    return {
        "family": _write_family(estimate),
        "terms": list(design.terms),
        "coef": write_numbers(inference.coef),
        "own": write_numbers(estimate.auxiliary),
        "centring": _write_centring(design.centring, estimate.coef),
        "data": _write_data_summary(design),
        "loss": float(estimate.loss),
        "residual_df": residual_df,
        "sigma_posterior": sigma_posterior and [*map(float, sigma_posterior)],
        "convergence": _write_convergence(estimate.convergence),
        "prior": _write_prior(estimate.prior),
        "columns": _write_encoder(design),
        "covariance": covariance and write_covariance(convert_for_storage(covariance, estimate)),
        "robust_covariance": inference.robust_covariance
        and write_covariance(inference.robust_covariance),
        "group_effects": estimate.groups and write_groups(estimate.groups),
        "fixed_effects": estimate.fixed_effects and _write_fixed_effects(estimate.fixed_effects),
    }


def list_required_functions(serialized: Json) -> list[str]:
    """Return the names of the user-defined functions that the formula, offset and family call."""
    expressions = *serialized["columns"].get("factors", ()), serialized["data"].get("offset") or {}
    names = {name for expression in expressions for name in expression.get("functions", ())}
    if serialized["family"]["trial"]:
        names.add(serialized["family"]["name"])
    return sorted(names)


def read_inference(serialized: Json, functions: Mapping[str, object]) -> Inference:
    if missing_names := [
        name for name in list_required_functions(serialized) if name not in functions
    ]:
        arguments = ", ".join(f"{name!r}: {name}" for name in missing_names)
        raise DataError(
            f"This fit calls the user-defined {format_values(missing_names)}, and a saved fit "
            f"contains no code. Pass functions={{{arguments}}}."
        )
    estimate = _read_estimate(serialized, functions)
    centring = estimate.design.centring
    model_covariance = robust_covariance = None
    if fields := serialized["covariance"]:
        model_covariance = read_covariance(fields, centring)
    if fields := serialized["robust_covariance"]:
        robust_covariance = read_covariance(fields, centring, model_covariance)
    return Inference(estimate, robust_covariance, model_covariance)


def _read_estimate(serialized: Json, functions: Mapping[str, object]) -> Estimate:
    design = _read_design(serialized, functions)
    coef = read_numbers(serialized["coef"], len(design.terms))
    coef[:1] = serialized["centring"]["first_coef"]  # only the intercept depends on the centring
    auxiliary = read_numbers(serialized["own"])
    groups, sigma_posterior = serialized["group_effects"], serialized.get("sigma_posterior")
    return Estimate(
        design,
        _read_family(serialized["family"], auxiliary, functions),
        _read_prior(serialized["prior"], len(coef)),
        Mode(coef, auxiliary, serialized["loss"], _read_convergence(serialized["convergence"])),
        groups=groups
        and replace(
            read_groups(groups, design.encoder.groupings),
            predictor_count=design.centring.predictor_count,
        ),
        fixed_effects=serialized["fixed_effects"]
        and _read_fixed_effects(serialized["fixed_effects"], design),
        known_sigma_posterior=sigma_posterior and SigmaPosterior(*sigma_posterior),
        known_residual_df=serialized["residual_df"],
    )


def _write_fixed_effects(effects: FixedEffects) -> Json:
    return {"values": write_numbers(effects.values), "null": write_numbers(effects.null_vectors)}


def _read_fixed_effects(serialized: Json, design: Design) -> FixedEffects:
    counts = tuple(factor.level_count for factor in design.encoder.fixed_factors)
    null_vectors = read_numbers(serialized["null"], -1, design.coef_count + sum(counts))
    return FixedEffects(
        counts, read_numbers(serialized["values"], sum(counts)), known_null_vectors=null_vectors
    )


def _write_centring(centring: Centring, working_coef: Array) -> Json:
    predictors = centring.predictors
    return {
        "intercept": bool(centring.has_intercept),
        "centre": write_numbers(centring.centre),
        "level": float(centring.response_level),
        "first_coef": float(working_coef[:1].sum()),
        "is_far": bool(centring.has_large_means),
        "predictors": predictors
        and {
            "prefixes": list(predictors.prefixes),
            "columns": [c.tolist() for c in predictors.columns],
        },
    }


def _read_centring(serialized: Json, coef_count: int) -> Centring:
    has_intercept = serialized["intercept"]
    centre = read_numbers(serialized["centre"], coef_count - has_intercept)
    predictors = None
    if fields := serialized["predictors"]:
        columns = tuple(np.array(indices, int) for indices in fields["columns"])
        predictors = PredictorLayout(tuple(fields["prefixes"]), columns)
    return Centring(has_intercept, centre, serialized["level"], serialized["is_far"], predictors)


def _write_data_summary(design: Design) -> Json:
    return {
        "title": design.metadata.title,
        "response": design.response.name,
        "labels": write_value(design.response.labels),
        "classes": write_value(design.response.classes),
        "mean": float(design.response.mean),
        "rows": design.row_count,
        "nobs": write_value(design.nobs),
        "weight": float(design.weight_sum),
        "absorbed": design.totals.absorbed_count,
        "keywords": design.metadata.keywords,
        "offset": _write_offset(design),
    }


def _read_design(serialized: Json, functions: Mapping[str, object]) -> Design:
    terms, summary = tuple(serialized["terms"]), serialized["data"]
    centring = _read_centring(serialized["centring"], len(terms))
    encoder = _read_encoder(serialized["columns"], terms, centring.has_intercept, functions)
    response = Response(
        summary["response"],
        summary["mean"],
        read_value(summary["labels"]),
        tuple(read_value(summary["classes"])),
    )
    totals = RowTotals(summary["rows"], summary["nobs"], summary["weight"])
    totals = totals._replace(absorbed_count=summary["absorbed"])
    keywords = summary["keywords"] | _read_offset(summary.get("offset"), functions)
    metadata = DesignMetadata(summary["title"], keywords)
    return Design(EmptySource(), encoder, terms, response, centring, totals, metadata)


def _write_convergence(convergence: Convergence) -> Json:
    return {
        "converged": bool(convergence.converged),
        "steps": convergence.steps,
        "gradient_norm": write_numbers(convergence.gradient_norm),
        "losses": write_numbers(convergence.losses),
    }


def _read_convergence(serialized: Json) -> Convergence:
    return Convergence(
        serialized["converged"],
        serialized["steps"],
        float(serialized["gradient_norm"]),
        read_numbers(serialized["losses"]),
    )


def _write_family(estimate: Estimate) -> Json:
    """Serialize the family's name, and a test vector that verifies a user-defined function."""
    family, design = estimate.family, estimate.design
    fields = get_variant(family)._asdict().items()
    variant = {key: list(value) if isinstance(value, tuple) else value for key, value in fields}
    serialized: Json = {"name": family.name, "trial": None, "variant": variant}
    if family.is_builtin:
        return serialized
    eta = design.totals.typical_eta + np.array([-0.3, 0, 0.2])
    y = np.round(design.response.mean) if family.traits.discrete_bounds else design.response.mean
    losses = _compute_test_losses(family, estimate.auxiliary, eta, y)
    test_vector = {"eta": write_numbers(eta), "y": float(y), "gave": write_numbers(losses)}
    return serialized | {"trial": test_vector}


def _read_family(serialized: Json, auxiliary: Array, functions: Mapping[str, object]) -> Family:
    name, test_vector = serialized["name"], serialized["trial"]
    fields: Json = {
        k: tuple(v) if isinstance(v, list) else v for k, v in serialized["variant"].items()
    }
    variant = Variant(**fields)
    if not test_vector:
        if name not in FAMILIES:
            raise DataError(f"This version of pplglm has no {name!r} family. Upgrade pplglm.")
        family = create_variant(FAMILIES[name], variant)
        is_migrated = serialized.get("has_likelihood_weights") and family.weight_type == "precision"
        return replace(family, precision_power=0.0) if is_migrated else family
    function = functions[name]
    if callable(function):
        family = create_variant(replace(Family.from_function(function), name=name), variant)
        if _is_test_vector_reproduced(family, auxiliary, test_vector):
            return family
    raise DataError(
        f"functions[{name!r}] is not the likelihood that was fitted. Pass that function."
    )


def _is_test_vector_reproduced(family: Family, auxiliary: Array, test_vector: Json) -> bool:
    if len(family.traits.auxiliary_names) != len(auxiliary):
        return False
    eta, expected_losses = read_numbers(test_vector["eta"]), read_numbers(test_vector["gave"])
    losses = _compute_test_losses(family, auxiliary, eta, test_vector["y"])
    return np.allclose(losses, expected_losses, rtol=1e-6, equal_nan=True)


def _compute_test_losses(family: Family, auxiliary: Array, eta: Array, y: float) -> Array:
    return (
        Likelihood(family, auxiliary)
        .compute_derivatives(family.signature.expand_eta(eta), np.full(len(eta), y))
        .loss
    )


def _write_prior(prior: Prior) -> Json:
    """Serialize only what tables and tests depend on. The saved summary describes the rest."""
    aliasing, nonsmooth = prior.aliasing, prior.nonsmooth
    return {
        "has_prior": "".join("0" if is_improper else "1" for is_improper in prior.improper_mask),
        "jeffreys": prior.is_bias_reducing,
        "scales_with_sigma": bool(prior.is_sigma_scaled),
        "known_sigma": prior.known_sigma,
        "corners": nonsmooth and dict(zip(_NONSMOOTH_KEYS, map(write_numbers, nonsmooth))),
        "collinear": aliasing and _write_aliasing(aliasing),
        "smoothing": prior.smoothing and write_smoothing(prior.smoothing),
    }


def _read_prior(serialized: Json, coef_count: int) -> Prior:
    nonsmooth = aliasing = None
    if fields := serialized["corners"]:
        arrays = (read_numbers(fields[key], coef_count) for key in _NONSMOOTH_KEYS)
        nonsmooth = NonsmoothPrior(*arrays)
    if fields := serialized["collinear"]:
        aliasing = _read_aliasing(fields, coef_count)
    precision = read_numbers(list(serialized["has_prior"]), coef_count)
    is_jeffreys = serialized["jeffreys"]
    return Prior(
        GaussianPrior(precision, np.zeros(coef_count)),
        is_sigma_scaled=serialized["scales_with_sigma"],
        non_gaussian_terms=(JeffreysPrior(np.arange(coef_count)),) if is_jeffreys else (),
        sigma=serialized["known_sigma"],
        aliasing=aliasing,
        nonsmooth=nonsmooth,
        smoothing=serialized["smoothing"] and read_smoothing(serialized["smoothing"]),
    )


def _write_aliasing(aliasing: Aliasing) -> Json:
    return {
        "dropped": aliasing.dropped_indices.tolist(),
        "empty": aliasing.zero_indices.tolist(),
        "null": write_numbers(aliasing.null_basis),
        "lengths": write_numbers(aliasing.column_norms),
    }


def _read_aliasing(serialized: Json, coef_count: int) -> Aliasing:
    return Aliasing(
        np.array(serialized["dropped"], int),
        np.array(serialized["empty"], int),
        read_numbers(serialized["null"]),
        read_numbers(serialized["lengths"], coef_count),
    )


# The functions below import lazily, so that a fit to arrays does not import formulaic.


def _write_offset(design: Design) -> Json:
    if not isinstance(offset := design.metadata.keywords.get("offset"), ComputedColumn):
        return None
    from pplglm.formulas.offsets import ComputedOffset
    from pplglm.serialization.expressions import write_expression

    assert isinstance(offset, ComputedOffset)
    variables = design.metadata.variables
    series = variables and {name: variables[name] for name in offset.columns}
    return write_expression(offset.expression, series, design.row_count)


def _read_offset(serialized: Json, functions: Mapping[str, object]) -> dict[str, str]:
    if not serialized:
        return {}
    from pplglm.formulas.offsets import ComputedOffset
    from pplglm.serialization.expressions import read_expression

    return {"offset": ComputedOffset.from_expression(read_expression(serialized, functions))}


def _write_encoder(design: Design) -> Json:
    if isinstance(encoder := design.encoder, ArrayReader):
        columns = {"intercept": encoder.intercept, "names": list(encoder.terms)}
        return {"named": encoder.has_column_names} | (columns if design.centring.predictors else {})
    from pplglm.formulas.encoder import FormulaEncoder
    from pplglm.serialization.columns import write_formula

    assert isinstance(encoder, FormulaEncoder)
    return write_formula(encoder, design.metadata.variables, design.row_count)


def _read_encoder(
    serialized: Json, terms: tuple[str, ...], has_intercept: bool, functions: Mapping[str, object]
) -> Encoder:
    if "named" in serialized:
        has_intercept, terms = (
            serialized.get("intercept", has_intercept),
            tuple(serialized.get("names", terms)),
        )
        return ArrayReader(has_intercept, terms, serialized["named"], scans_missing=False)
    from pplglm.serialization.columns import read_formula

    return read_formula(serialized, functions)
