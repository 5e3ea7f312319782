"""The zero-inflated and hurdle families, from the Poisson and the negative binomial."""

from dataclasses import replace
from functools import partial

import numpyro.distributions as dist

from pplglm.families import negative_binomial, poisson
from pplglm.families.family import Family
from pplglm.families.zero_modified import ZERO_SITE, modify_zeros


def _create_family(counts: Family, is_hurdle: bool) -> Family:
    kind = "hurdle" if is_hurdle else "zero_inflated"
    return replace(
        counts,
        name=f"{kind}_{counts.name}",
        function=partial(modify_zeros, counts.function, is_hurdle),
        has_exact_link=not is_hurdle,
        has_exposures=False,
        is_regular=False,
        adjusts_auxiliary=False,
        zero_site=ZERO_SITE,
        is_mixture=not is_hurdle,
        boundary_remedy=f'The counts are not overdispersed: use family="{kind}_poisson".',
        boundary_families=(
            *[counts.name] * (not is_hurdle),
            *(f"{kind}_{name}" for name in counts.boundary_families),
        ),
        create_sampling_priors=lambda: (
            counts.create_sampling_priors() | {ZERO_SITE: dist.Uniform()}
        ),
    )


FAMILIES = [
    _create_family(module.FAMILY, is_hurdle)
    for is_hurdle in (False, True)
    for module in (poisson, negative_binomial)
]
