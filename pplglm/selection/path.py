"""Select the solver of a ridge path, which gives coefficients, leave-one-out loss and evidence."""

from pplglm.design.design import Design
from pplglm.families.family import Family
from pplglm.priors.penalised import Ridge
from pplglm.selection.descent_path import DescentPathSolver
from pplglm.selection.least_squares_path import LeastSquaresPathSolver
from pplglm.selection.ridge_solver import RidgePathSolver


def create_ridge_path_solver(
    design: Design, family: Family, spec: Ridge, sigma: float | None = None
) -> RidgePathSolver:
    if family.dispersion_model == "profiled":
        return LeastSquaresPathSolver(design, family, spec, sigma)
    return DescentPathSolver(design, family, spec, sigma)
