"""A regression's joint density, as a sampling target."""

from functools import partial

from pplglm.core.types import Array
from pplglm.objectives.joint_density import JointDensity
from pplglm.sampling.target import Target

ROW_DENSITY_COST = 16
"""The approximate cost of one row's log density, in multiplications."""


def create_joint_target(density: JointDensity, centre: Array, covariance_factor: Array) -> Target:
    design = density.design
    row_count = design.row_count
    if density.data.is_quadratic:  # the R factor replaces the rows
        row_count = min(design.coef_count, row_count)
    cost = row_count * max(design.coef_count, ROW_DENSITY_COST)
    create_traced_loss = partial(density.create_traced_loss, centre, "Sampling by NUTS", True)
    return Target(centre, covariance_factor, cost, density.compute_losses, create_traced_loss)
