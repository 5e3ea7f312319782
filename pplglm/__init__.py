"""Regression as NumPyro models: exact, fast, with no tuning."""

from pplglm import closed_form, models
from pplglm.api import (
    fit_many,
    fit_model,
    glm,
    lasso_path,
    linear,
    logistic,
    ridge_path,
    sample_model,
)
from pplglm.core.errors import (
    CollinearityError,
    ConvergenceError,
    DataError,
    Error,
    SeparationError,
)
from pplglm.priors.jeffreys import Jeffreys
from pplglm.priors.penalised import Lasso, Ridge
from pplglm.priors.penalty import convert_penalty
from pplglm.priors.weakly_informative import WeaklyInformative
from pplglm.results import plots
from pplglm.results.anova import anova
from pplglm.results.collection import FitCollection
from pplglm.results.fit import Fit
from pplglm.results.model_fit import ModelFit
from pplglm.results.path import LassoPath, RidgePath
from pplglm.results.saved import load
from pplglm.results.table import table
from pplglm.solvers.optimizers import GradientDescent

__version__ = "0.4.0"

__all__ = [
    "CollinearityError",
    "ConvergenceError",
    "DataError",
    "Error",
    "Fit",
    "FitCollection",
    "GradientDescent",
    "Jeffreys",
    "Lasso",
    "LassoPath",
    "ModelFit",
    "Ridge",
    "RidgePath",
    "SeparationError",
    "WeaklyInformative",
    "anova",
    "closed_form",
    "convert_penalty",
    "fit_many",
    "fit_model",
    "glm",
    "lasso_path",
    "linear",
    "load",
    "logistic",
    "models",
    "plots",
    "ridge_path",
    "sample_model",
    "table",
]
