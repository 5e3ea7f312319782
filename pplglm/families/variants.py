"""Derive a family from the arguments of a call, and from the classes of its response."""

import math
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from pplglm.core import checks
from pplglm.core.errors import DataError, format_values
from pplglm.data.table import create_unknown_name_error
from pplglm.families.arguments import Variant
from pplglm.families.family import Family
from pplglm.families.links import CUMULATIVE_LINKS, LINKS, apply_link


def create_variant(family: Family, variant: Variant) -> Family:
    """``family`` is plain. Its ``function`` may not run until it is given the columns."""
    if variant == Variant() or variant == Variant(family.link):
        return family
    return (_create_cached_variant if family.is_builtin else _create_variant)(family, variant)


def bind_classes(family: Family, class_count: int, is_penalised: bool) -> Family:
    """A penalty on contrasts with the first class would depend on which class that is."""
    if not family.class_type:
        return family
    has_first_class = is_penalised and family.class_type == "nominal"
    plain, variant = get_plain_family(family), get_variant(family)
    return create_variant(
        plain, variant._replace(class_count=class_count, has_first_class=has_first_class)
    )


def create_constant_family(family: Family) -> Family:
    """Return the family without the formulas of ``parameters=``."""
    return create_variant(get_plain_family(family), get_variant(family)._replace(modelled_sites=()))


def get_plain_family(family: Family) -> Family:
    return family.origin[0] if family.origin else family


def get_variant(family: Family) -> Variant:
    return family.origin[1] if family.origin else Variant()


def _create_variant(plain: Family, variant: Variant) -> Family:
    if variant.column_names:
        if plain.is_builtin:
            raise DataError(
                f"columns= passes data to your own family's function; the {plain.name} family "
                "takes none. Omit columns=, or pass such a function as family=."
            )
        plain = plain.replace_signature(column_names=variant.column_names)
    family = replace(plain, origin=(plain, variant))
    if variant.link is not None:
        family = _change_link(family, variant.link)
    if variant.class_count:
        family = _set_class_count(family, variant)
    if family.precision_power:
        family = family.replace_signature(weighted_site=family.traits.auxiliary_names[0])
    if variant.modelled_sites:
        family = _model_sites(family, variant.modelled_sites)
    return _censor_response(family, variant.censored_sides) if variant.censored_sides else family


_create_cached_variant = lru_cache(64)(_create_variant)  # each one would be traced again


def _change_link(family: Family, link: str) -> Family:
    if not family.links:
        raise DataError(
            f"link={link!r} applies to built-in families. Omit it, and apply the inverse link to "
            "eta in your function."
        )
    checks.check_choice(f"For the {family.name} family, link", link, family.links)
    if link == family.link:
        return family
    if family.class_type:
        return replace(family, function=partial(family.function, link=link), chosen_link=link)
    return replace(
        family,
        function=partial(apply_link, family.function, family.links[0], link),
        link_function=LINKS[link].function,
        chosen_link=link,
        has_dispersion=family.has_dispersion and not family.traits.is_quadratic,
        is_regular=family.is_regular and link in CUMULATIVE_LINKS,
        entry_point="",
    )


def _set_class_count(family: Family, variant: Variant) -> Family:
    function = partial(family.function, class_count=variant.class_count)
    eta_size = variant.class_count - (not variant.has_first_class)
    family = replace(family, function=function)
    return family.replace_signature(eta_size=eta_size) if family.class_type == "nominal" else family


def _model_sites(family: Family, names: tuple[str, ...]) -> Family:
    shapes = family.traits.site_shapes
    for name in names:
        if not shapes:
            raise DataError(
                f"parameters= names {format_values(names)}, but the {family.name} family has no "
                "parameter beside its linear predictor. Omit parameters=."
            )
        if name not in shapes:
            raise create_unknown_name_error("parameter", name, shapes)
    family = family.replace_signature(
        modelled_sites=tuple((name, shapes[name]) for name in names),
        positive_sites=tuple(n for n in names if family.traits.site_bounds[n] == (0, math.inf)),
    )
    return replace(family, has_dispersion=False, is_regular=False, adjusts_auxiliary=False)


def _censor_response(family: Family, sides: tuple[str, ...]) -> Family:
    if family.is_binary or family.class_type:
        raise DataError(
            f"{sides[0]}_censored= needs a numeric response, and that of the {family.name} family "
            "is a class. Omit it."
        )
    family = replace(
        family.replace_signature(censored_sides=sides),
        has_dispersion=False,
        has_exposures=False,
        is_regular=False,
        adjusts_auxiliary=False,
    )
    if not family.is_builtin:
        _check_differentiable_cdf(family)
    return family


def _check_differentiable_cdf(family: Family) -> None:
    try:
        auxiliary, y = np.zeros(len(family.traits.auxiliary_names)), np.ones(1)
        family.compute_derivatives(family.signature.expand_eta(y), auxiliary, y)
    except (DataError, NotImplementedError, ValueError) as error:
        raise DataError(
            f"{family.signature.censored_sides[0]}_censored= needs a cdf that JAX can differentiate"
            " twice. Subclass the family's distribution, and give it such a method."
        ) from error
