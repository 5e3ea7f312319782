"""The public functions. Each reads its arguments and calls the stages in order."""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pplglm.core import checks
from pplglm.core.errors import DataError
from pplglm.core.types import Array
from pplglm.families import resolve_family
from pplglm.families.arguments import Variant
from pplglm.fitting import FitOptions, fit_design
from pplglm.inputs.build import SPECIAL_TERM_REMEDIES, build_design, get_caller_variables
from pplglm.inputs.predictors import bind_family
from pplglm.inputs.problems import ColumnProblems, GroupProblems, Problems
from pplglm.many import fit_problems
from pplglm.marginal.fitting import MarginalOptions
from pplglm.objectives.user_model.model import UserModel
from pplglm.priors.penalised import Lasso, Ridge
from pplglm.results.collection import FitCollection
from pplglm.results.fit import Fit
from pplglm.results.model_fit import ModelFit
from pplglm.results.model_posterior import create_model_target, sample_model_posterior
from pplglm.results.path import LassoPath, RidgePath
from pplglm.results.posterior import OutputGroups
from pplglm.sampling.dispatch import check_sampling_options
from pplglm.sampling.nuts import sample_nuts
from pplglm.sampling.target import DEFAULT_NUTS, NUTSSettings
from pplglm.selection.lasso import LassoPathSolver
from pplglm.selection.path import create_ridge_path_solver
from pplglm.solvers.model_modes import estimate_model
from pplglm.solvers.solver import StoppingRule

if TYPE_CHECKING:  # slow to import
    from xarray import DataTree


def glm(
    formula_or_X: Any,
    data_or_y: Any = None,
    *,
    family: Any = "linear",
    link: str | None = None,
    parameters: Any = None,
    columns: Any = None,
    left_censored: Any = None,
    right_censored: Any = None,
    prior: Any = None,
    sigma: Any = None,
    group_prior: Any = None,
    reml: bool | None = None,
    quadrature: int | None = None,
    event: Any = None,
    intercept: bool = True,
    weights: Any = None,
    freq_weights: Any = None,
    sampling_weights: Any = None,
    offset: Any = None,
    missing: str = "raise",
    collinear: str = "raise",
    cov: str | None = None,
    cluster: Any = None,
    strata: Any = None,
    optimizer: Any = None,
    max_steps: int | None = None,
    tol: float | None = None,
    data: Any = None,
) -> Fit:
    """Fit any likelihood by SVI, from ``(formula, data)`` or ``(X, y)``.

    ``family`` is ``"linear"``, ``"logistic"``, ``"probit"``, ``"poisson"``,
    ``"negative_binomial"``, ``"gamma"``, ``"student_t"``, ``"multinomial"``, ``"ordinal"``,
    ``"beta"``, ``"tweedie"``, ``"weibull"`` or ``"lognormal"``; ``"zero_inflated_"`` or
    ``"hurdle_"`` before the name of a count's; or your own NumPyro function from the linear
    predictor to the response's distribution, which may sample auxiliary parameters.

    The keywords are those of ``linear`` and ``logistic``. ``sigma`` is for a family with a site of
    that name. A dict as ``prior`` may also name a built-in family's ``concentration`` or ``shape``.
    ``columns`` lists the columns that your own function takes as keywords; a dict may give arrays.

    ``weights`` are precisions for Gamma, Student's t, lognormal and Tweedie, trials for two labels,
    and exposures for Poisson, with y the rate. Otherwise a weight multiplies its row's
    log-likelihood, and errors are robust by default; so they are for a Poisson response that is
    not a count.
    """
    return _fit_regression(**locals(), caller=get_caller_variables())


def linear(
    formula_or_X: Any,
    data_or_y: Any = None,
    *,
    parameters: Any = None,
    left_censored: Any = None,
    right_censored: Any = None,
    prior: Any = None,
    sigma: Any = None,
    group_prior: Any = None,
    reml: bool | None = None,
    intercept: bool = True,
    weights: Any = None,
    freq_weights: Any = None,
    sampling_weights: Any = None,
    offset: Any = None,
    missing: str = "raise",
    collinear: str = "raise",
    cov: str | None = None,
    cluster: Any = None,
    strata: Any = None,
    optimizer: Any = None,
    max_steps: int | None = None,
    tol: float | None = None,
    data: Any = None,
) -> Fit:
    """Fit ``y ~ Normal(X @ coef, sigma)`` by SVI, from ``(formula, data)`` or ``(X, y)``.

    - ``parameters``: a formula for an auxiliary parameter, such as ``{"sigma": "~ x"}``.
    - ``left_censored``, ``right_censored``: True where y is only an upper, or a lower, bound.
    - ``prior``: ``None`` (the MLE), ``Ridge``, ``Lasso``, ``WeaklyInformative()``, a NumPyro
      distribution for the slopes, or a dict from term to distribution.
    - ``sigma``: ``None`` (estimated), a number (known), or a NumPyro distribution (its prior).
    - ``group_prior``: the prior on the sds of random effects, for ``sample()`` and ``fit.model``:
      a NumPyro distribution, or a dict from grouping factor to distribution.
    - ``reml``: with random effects such as ``(1 | g)``, ``False`` gives maximum likelihood.
    - ``intercept``: for ``(X, y)`` only; a formula says ``0 +``.
    - ``weights``: precisions. ``freq_weights``: how many times each row was seen.
    - ``sampling_weights``, ``strata``: a survey's design, with ``cluster`` as the sampling unit.
    - ``offset``: added to the linear predictor.
    - ``missing``: ``"raise"`` or ``"drop"``.
    - ``collinear``: ``"raise"``, or ``"drop"`` for NaN in place of redundant columns, as in R.
    - ``cov``: ``"model"``, ``"quasi"``, or ``"HC0"`` to ``"HC3"``.
    - ``cluster``: labels for clustered errors, or a list of two
      for two-way ones. With ``Lasso("cv")`` it sets the folds instead.
    - ``optimizer``: ``GradientDescent``, or one from ``numpyro.optim`` or Optax.
    - ``max_steps``, ``tol``: raise after so many steps; stop within ``tol`` standard errors
      of the optimum (default 1e-6).

    The weights, censoring, ``offset``, ``cluster`` and ``strata`` take an array or a column's name.
    """
    return _fit_regression(**locals(), family="linear", caller=get_caller_variables())


def logistic(
    formula_or_X: Any,
    data_or_y: Any = None,
    *,
    link: str | None = None,
    prior: Any = None,
    group_prior: Any = None,
    quadrature: int | None = None,
    event: Any = None,
    intercept: bool = True,
    weights: Any = None,
    freq_weights: Any = None,
    sampling_weights: Any = None,
    offset: Any = None,
    missing: str = "raise",
    collinear: str = "raise",
    cov: str | None = None,
    cluster: Any = None,
    strata: Any = None,
    optimizer: Any = None,
    max_steps: int | None = None,
    tol: float | None = None,
    data: Any = None,
) -> Fit:
    """Fit ``y ~ Bernoulli(sigmoid(X @ coef))`` by SVI, from ``(formula, data)`` or ``(X, y)``.

    The keywords are those of ``linear``, less those for sigma, ``reml`` and censoring, and:

    - ``link``: ``"logit"``, ``"probit"``, ``"cloglog"``, ``"log"`` or ``"identity"``.
    - ``prior`` may also be ``Jeffreys()``.
    - ``event``: the label whose probability is modelled. By default it is the later category,
      else the larger label.
    - ``weights``: numbers of trials, with y the proportion of events. Labels with fractional
      weights get ``cov="HC1"`` by default; with integer weights they are ambiguous, and raise.
    - ``quadrature``: with random effects, the points per dimension of adaptive Gauss-Hermite
      quadrature. 1 is Laplace's method. By default there are as many as the fit needs.
    """
    return _fit_regression(**locals(), family="logistic", caller=get_caller_variables())


def fit_many(
    formula_or_X: Any,
    data_or_Y: Any = None,
    *,
    by: Any = None,
    family: Any = "linear",
    link: str | None = None,
    parameters: Any = None,
    columns: Any = None,
    left_censored: Any = None,
    right_censored: Any = None,
    prior: Any = None,
    sigma: Any = None,
    event: Any = None,
    intercept: bool = True,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    missing: str = "raise",
    collinear: str = "raise",
    cov: str | None = None,
    cluster: Any = None,
    data: Any = None,
) -> FitCollection:
    """Fit one model for each level of ``by``; or, with no ``by``, for each column of ``Y``.

    ``by`` is a column's name, a list of names, or a label for each row. The other keywords are
    those of ``glm``. The formula is evaluated once, on all the rows, so that every fit has the same
    terms. A fit that fails is NaN, and has its exception in ``errors``.
    """
    censoring = {"left_censored": left_censored, "right_censored": right_censored}
    family = resolve_family(family, Variant.from_arguments(link, parameters, columns, censoring))
    data = _get_data_argument(data_or_Y, data)
    options = FitOptions(prior, sigma, cov, _check_collinear(collinear))
    keywords = {"event": event, "intercept": intercept, "missing": missing, "weights": weights}
    keywords |= {"freq_weights": freq_weights, "offset": offset, "cluster": cluster}
    keywords |= {"parameters": parameters, "columns": columns, "is_penalised": _is_penalty(prior)}
    keywords |= censoring
    problems: Problems
    if by is None:
        problems = ColumnProblems.from_arguments(formula_or_X, data, family, keywords)
    else:
        caller = get_caller_variables()
        problems = GroupProblems.from_arguments(formula_or_X, data, by, caller, family, keywords)
    return fit_problems(problems, options)


def ridge_path(
    formula_or_X: Any,
    data_or_y: Any = None,
    *,
    family: Any = "linear",
    link: str | None = None,
    parameters: Any = None,
    columns: Any = None,
    left_censored: Any = None,
    right_censored: Any = None,
    lams: Any = None,
    standardize: bool = False,
    exclude: Any = (),
    event: Any = None,
    intercept: bool = True,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    missing: str = "raise",
    data: Any = None,
) -> RidgePath:
    """Ridge for each of ``lams``, with its leave-one-out loss and evidence.

    ``family`` is as for ``glm``. The default 50 values come from the data's
    spectrum, and run from nearly unpenalised to nearly null. The rest is as for the fits.
    """
    censoring = {"left_censored": left_censored, "right_censored": right_censored}
    family = resolve_family(family, Variant.from_arguments(link, parameters, columns, censoring))
    lams = _check_lams(lams)
    design = build_design(
        formula_or_X,
        _get_data_argument(data_or_y, data),
        get_caller_variables(),
        family=family,
        parameters=parameters,
        columns=columns,
        is_penalised=True,
        event=event,
        intercept=intercept,
        missing=missing,
        weights=weights,
        freq_weights=freq_weights,
        offset=offset,
        **censoring,
    )
    family = bind_family(family, design)
    with design.hold_resources():
        path = create_ridge_path_solver(design, family, Ridge(1.0, standardize, exclude))
        lams = path.create_grid() if lams is None else lams
        columns = path.solve_path(lams)._asdict()
        coef = pd.DataFrame(
            path.to_user(columns.pop("coef")), pd.Index(lams, name="lam"), design.terms
        )
    return RidgePath(coef, pd.DataFrame({"lam": lams} | columns))


def lasso_path(
    formula_or_X: Any,
    data_or_y: Any = None,
    *,
    family: Any = "linear",
    link: str | None = None,
    parameters: Any = None,
    columns: Any = None,
    left_censored: Any = None,
    right_censored: Any = None,
    lams: Any = None,
    l1_ratio: float = 1.0,
    standardize: bool = False,
    exclude: Any = (),
    seed: int = 0,
    event: Any = None,
    intercept: bool = True,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    cluster: Any = None,
    missing: str = "raise",
    tol: float | None = None,
    data: Any = None,
) -> LassoPath:
    """The lasso for each of ``lams``, with its loss by ten-fold cross-validation.

    The default 50 values run from the lam at which every slope is zero down to a thousandth of
    it, or a hundredth for wide data; they end early if an auxiliary parameter loses its
    estimate. The folds keep each ``cluster`` together. The rest is as for ``Lasso`` and the fits.
    """
    censoring = {"left_censored": left_censored, "right_censored": right_censored}
    family = resolve_family(family, Variant.from_arguments(link, parameters, columns, censoring))
    lams = _check_lams(lams)
    spec = Lasso(1.0, l1_ratio, standardize, exclude, seed)
    stopping = StoppingRule.from_arguments(None, tol)
    design = build_design(
        formula_or_X,
        _get_data_argument(data_or_y, data),
        get_caller_variables(),
        family=family,
        parameters=parameters,
        columns=columns,
        is_penalised=True,
        event=event,
        intercept=intercept,
        missing=missing,
        weights=weights,
        freq_weights=freq_weights,
        offset=offset,
        cluster=cluster,
        **censoring,
    )
    family = bind_family(family, design)
    with design.hold_resources():
        solver = LassoPathSolver(design, family, spec, lams=lams)
        grid = solver.create_grid() if lams is None else lams
        return LassoPath(solver, solver.solve_path(grid, stopping, allow_early_stop=lams is None))


def fit_model(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> ModelFit:
    """Find the mode of your own NumPyro model, called as ``model(*args, **kwargs)``.

    Its latent sites must be continuous and smooth. There is nothing to tune: the result has
    converged, or ``ConvergenceError`` is raised. It tries several starts and keeps the highest
    mode, which is no proof that none is higher.
    """
    return ModelFit(estimate_model(UserModel(model, args, kwargs)))


def sample_model(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "DataTree":
    """Draw from the posterior of a NumPyro model by NUTS, into ArviZ. It need have no mode.

    The keywords of ``ModelFit.sample``, except ``method``, set the sampler's options, unless the
    model has a parameter of that name. Other keywords go to the model.
    """
    model_parameters = inspect.signature(model).parameters if callable(model) else ()

    def pop_options(defaults: Mapping[str, object]) -> list[Any]:
        return [
            default if name in model_parameters else kwargs.pop(name, default)
            for name, default in defaults.items()
        ]

    draws, chains, seed = pop_options({"draws": 1000, "chains": 4, "seed": 0})
    nuts = NUTSSettings(*pop_options(DEFAULT_NUTS._asdict()))
    sampling = check_sampling_options(draws, chains, seed, "nuts", nuts)
    outputs = OutputGroups.from_arguments(*pop_options(dict.fromkeys(OutputGroups._fields, False)))
    bound = UserModel(model, args, kwargs)
    bound.compute_site_values(start := bound.create_start())  # checks the data's support
    target = create_model_target(bound, start, np.ones(bound.size))
    return sample_model_posterior(bound, sampling, outputs, lambda: sample_nuts(target, sampling))


def _fit_regression(
    formula_or_X: Any,
    data_or_y: Any,
    data: Any,
    caller: Mapping[str, Any],
    family: Any,
    prior: Any,
    collinear: str,
    cov: str | None,
    optimizer: Any,
    max_steps: int | None,
    tol: float | None,
    sigma: Any = None,
    group_prior: Any = None,
    reml: bool | None = None,
    quadrature: int | None = None,
    link: str | None = None,
    parameters: Any = None,
    columns: Any = None,
    **row_arguments: Any,
) -> Fit:
    family = resolve_family(
        family, Variant.from_arguments(link, parameters, columns, row_arguments)
    )
    drops_collinear = _check_collinear(collinear)
    stopping = StoppingRule.from_arguments(max_steps, tol)
    data = _get_data_argument(data_or_y, data)
    design = build_design(
        formula_or_X,
        data,
        caller,
        family=family,
        allowed_terms=SPECIAL_TERM_REMEDIES,
        parameters=parameters,
        columns=columns,
        is_penalised=_is_penalty(prior),
        **row_arguments,
    )
    marginal = MarginalOptions.from_arguments(reml, quadrature, group_prior, design, family)
    options = FitOptions(prior, sigma, cov, drops_collinear, stopping, optimizer, marginal)
    return fit_design(design, family, options)


def _is_penalty(prior: Any) -> bool:
    return isinstance(prior, Ridge | Lasso) and prior.lam != 0


def _check_collinear(collinear: str) -> bool:
    """Return whether redundant columns are dropped."""
    checks.check_choice("collinear", collinear, ("raise", "drop"))
    return collinear == "drop"


def _check_lams(lams: Any) -> Array | None:
    if lams is None:
        return None
    if not (lams := np.array(lams, object)).size:
        raise DataError("lams is empty. Give some values of lam, or omit it.")
    return np.array([checks.check_positive("Each of lams", lam) for lam in np.ravel(lams).tolist()])


def _get_data_argument(positional: Any, data: Any) -> Any:
    if positional is not None and data is not None:
        raise DataError("The data was given twice: as the second argument and as data=. Omit one.")
    return positional if data is None else data
