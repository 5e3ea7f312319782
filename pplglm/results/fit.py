"""The result of ``pg.glm``, ``pg.linear`` and ``pg.logistic``. Every member only delegates."""

import os
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from pplglm.core.types import Array
from pplglm.inference.inference import Inference
from pplglm.results import contrasts, diagnostics, export, fit_prediction, parameters
from pplglm.results import groups as group_tables
from pplglm.results.comparisons import compute_average_predictions
from pplglm.results.contrasts import NestedTest
from pplglm.results.derived import DerivedValues
from pplglm.results.effects import compute_marginal_effects
from pplglm.results.fit_prediction import Predictions
from pplglm.results.fit_sampling import sample_fit
from pplglm.results.fixed_effects import create_fixed_effect_tables
from pplglm.results.proportional_odds import compute_proportional_odds_tests
from pplglm.results.report import Report, create_report
from pplglm.results.residuals import compute_residuals
from pplglm.results.save import save_fit
from pplglm.results.smooths import create_smooth_table
from pplglm.results.statistics import compute_log_loss, count_effective_coefficients
from pplglm.results.summary import create_odds_ratio_table, create_summary
from pplglm.sampling.target import DEFAULT_NUTS, NUTSSettings
from pplglm.solvers.estimate import Estimate
from pplglm.solvers.solver import Convergence

if TYPE_CHECKING:  # slow to import
    from xarray import DataTree


@dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """A fitted regression. It is immutable; ``print`` it for a report."""

    _inference: Inference
    _note: str = ""
    """How ``lam`` was selected, for the report."""
    _is_robust_requested: bool = False

    @property
    def coef(self) -> pd.Series:
        """The coefficient estimates, indexed by term: the location of the Delta guide."""
        return parameters.create_coef_series(self._inference)

    @property
    def stderr(self) -> pd.Series:
        """Standard errors; under a prior, approximate posterior sds; NaN for a lasso."""
        return self._derived.stderr

    @property
    def cov(self) -> pd.DataFrame:
        """The covariance matrix of the coefficient estimates."""
        return parameters.create_covariance_table(self._inference)

    @property
    def sigma(self) -> float | None:
        """The family's sigma, if it has one. A linear fit's is on N - edf df, with any prior."""
        return parameters.get_reported_sigma(self._estimate)

    @property
    def mode(self) -> dict[str, Array | float]:
        """The guide's point for each site: ``coef``, and auxiliary parameters such as ``sigma``."""
        return parameters.compute_site_modes(self._inference)

    @property
    def lam(self) -> float | None:
        """The ridge or lasso penalty equivalent to the prior, if any: 0 for a flat prior."""
        return self._derived.lam

    @property
    def prior_sd(self) -> float | None:
        """The sd of the normal or Laplace prior equivalent to the penalty: infinite if flat."""
        return self._derived.prior_sd

    @property
    def group_sd(self) -> pd.Series:
        """The sds of the random effects, indexed by grouping factor and term."""
        return group_tables.compute_group_sds(self._estimate)

    @property
    def group_lam(self) -> pd.Series:
        """The ridge penalty on a grouping factor's dummies equivalent to each ``group_sd``."""
        return group_tables.compute_group_lams(self._estimate)

    @property
    def group_corr(self) -> dict[str, pd.DataFrame]:
        """For each grouping factor, the correlation matrix of its random effects."""
        return group_tables.create_correlation_tables(self._estimate)

    @property
    def group_effects(self) -> dict[str, pd.DataFrame]:
        """For each grouping factor, the modes of its random effects: levels by terms."""
        return group_tables.create_effect_tables(self._estimate)

    @property
    def group_effects_sd(self) -> dict[str, pd.DataFrame]:
        """The random effects' sds given the data and ``group_sd``, with the error of ``coef``."""
        return group_tables.create_effect_sd_tables(self._inference)

    @property
    def fixed_effects(self) -> dict[str, pd.Series]:
        """For each factor after the formula's bar, the effect of each level that was fitted."""
        return create_fixed_effect_tables(self._estimate)

    @property
    def smooths(self) -> pd.DataFrame:
        """Each smooth's ``edf``, its penalty ``lam``, and ``p`` for its being zero everywhere."""
        return create_smooth_table(self._inference)

    @property
    def nobs(self) -> float:
        """The number of rows used, or the sum of ``freq_weights``."""
        return self._estimate.design.nobs

    @property
    def edf(self) -> float:
        """The effective number of coefficients. Under a prior, it is less than their count."""
        return count_effective_coefficients(self._estimate)

    @property
    def loglik(self) -> float:
        """The log-likelihood at the estimates, with no prior term; marginal over random effects."""
        return self._derived.loglik

    @property
    def aic(self) -> float:
        """Akaike's criterion, counting ``edf`` and the family's estimated auxiliary parameters."""
        return self._derived.aic

    @property
    def bic(self) -> float:
        """Schwarz's criterion, with the same parameter count as ``aic``."""
        return self._derived.bic

    @property
    def r_squared(self) -> float | None:
        """The fraction of variance explained; uncentred unless the columns span a constant.

        It is defined for a linear fit with no random effects.
        """
        return self._derived.r_squared

    @property
    def log_loss(self) -> float | None:
        """The mean log loss on the fitted data. Only for a binary or proportion response."""
        return compute_log_loss(self._estimate)

    @property
    def statistics(self) -> pd.Series:
        """``df_residual``, ``deviance``, ``null_deviance`` and the family's other statistics."""
        return self._derived.statistics.copy()

    @property
    def event(self) -> Hashable | None:
        """The label whose probability is modelled, if the response has labels."""
        return parameters.get_event_label(self._estimate)

    @property
    def convergence(self) -> Convergence:
        """``converged``, ``steps``, ``gradient_norm`` and ``losses``."""
        return self._estimate.convergence

    @property
    def fitted(self) -> pd.Series | pd.DataFrame:
        """The mean or probability of each row that was used; for classes, a column for each."""
        return fit_prediction.compute_fitted_values(self._estimate)

    def residuals(self, kind: str = "response", seed: int = 0) -> pd.Series:
        """Return each row's residual, as in R: ``"response"``, ``"pearson"`` or ``"deviance"``.

        ``"quantile"`` residuals are standard normal if the model holds. For counts, ordered
        classes and censored rows they are randomized, by ``seed``.
        """
        return compute_residuals(self._estimate, kind, seed)

    def summary(
        self, level: float = 0.95, intervals: str | None = None, exponentiate: bool = False
    ) -> pd.DataFrame:
        """Return the coefficient table. Under a prior: approximate posterior intervals, no tests.

        ``intervals`` is ``"wald"`` or ``"profile"``. ``"profile"`` is R's ``confint``, with
        likelihood-ratio tests; it is for the MLE, and is the default under ``Jeffreys()``.

        A lasso or a bounded prior has no intervals: its table marks the estimates that are
        ``zero``. ``exponentiate`` gives each ``ratio``, such as of odds or of rates, with its
        interval. A smooth has no rows here, and one in ``smooths``.
        """
        return create_summary(self._derived, level, intervals, exponentiate)

    def odds_ratios(self, level: float = 0.95, intervals: str | None = None) -> pd.DataFrame:
        """Exponentiate each coefficient and its interval, with any p-value. For a logit link."""
        return create_odds_ratio_table(self._derived, level, intervals)

    def contrast(
        self, combination: Any, level: float = 0.95, exponentiate: bool = False
    ) -> pd.DataFrame:
        """Return a table like ``summary()`` for linear combinations of the coefficients.

        ``combination`` is a string such as ``"a + a:b"``, a dict from coefficient to weight, or a
        list of either. ``exponentiate`` shows each as an odds or rate ratio.
        """
        return contrasts.compute_contrasts(self._inference, combination, level, exponentiate)

    def test(self, hypothesis: Any) -> NestedTest:
        """Run a joint Wald test of constraints such as ``"a = b, c = 0"``, or of terms by name."""
        return contrasts.compute_joint_test(self._inference, hypothesis)

    def test_proportional_odds(self) -> pd.DataFrame:
        """For an ordinal fit, test by the score that each term has one slope at all cutpoints."""
        return compute_proportional_odds_tests(self._inference)

    def average_predictions(
        self,
        at: Any = None,
        by: Any = None,
        compare: str | None = None,
        level: float = 0.95,
        *,
        adjust: str | None = None,
        groups: str = "average",
    ) -> pd.DataFrame:
        """Average the predictions over rows, for each combination of ``at`` and group of ``by``.

        ``at`` is a dict from variable to values, which are assigned to all rows in turn. ``by`` is
        a variable, a Series or a list of them. ``compare="difference"`` or ``"ratio"`` compares
        each combination with the first, within each group; with no ``at``, it compares the groups.
        ``compare="pairwise"`` gives every pair's difference, the earlier minus the later.

        ``adjust`` corrects the p-values and intervals within each group: ``"tukey"`` (the default
        for pairs), ``"holm"`` or ``"none"``. ``groups`` is for random effects: ``"average"``
        integrates over their distribution, ``"zero"`` sets them to zero, and ``"fitted"`` to their
        modes.
        """
        return compute_average_predictions(self._inference, at, by, compare, level, adjust, groups)

    def influence(self) -> pd.DataFrame:
        """Return each row's ``leverage``, ``studentized`` residual and ``cooks_distance``."""
        return diagnostics.compute_influence(self._inference)

    def vif(self) -> pd.Series:
        """Return each term's variance inflation factor, generalised for a multi-column term."""
        return diagnostics.compute_vif(self._estimate)

    def design(self, new: Any = None) -> pd.DataFrame:
        """Return the design matrix of ``new`` or of the fitted rows, in the order of ``coef``."""
        return export.create_design_table(self._estimate, new)

    def score(
        self, new: Any = None, y: Any = None, *, offset: Any = None, weights: Any = None
    ) -> pd.Series:
        """Return ``log_loss``, with ``auc`` and ``brier`` for labels, or else ``rmse`` and
        ``r_squared``. Classes have ``accuracy`` and ``brier``, and censored rows neither.

        A formula reads the response from ``new``; otherwise pass ``y``. Rows with missing values
        are excluded.
        """
        return fit_prediction.score_predictions(self._estimate, new, y, offset, weights)

    def marginal_effects(
        self,
        level: float = 0.95,
        *,
        variables: Any = None,
        at: Any = None,
        by: Any = None,
        groups: str = "average",
    ) -> pd.DataFrame:
        """Return each variable's effect on the mean or probability, averaged over the rows.

        A numeric variable's effect is a derivative, through every term that uses it. That of a
        categorical or 0/1 variable is the change from its first level. It is NaN where a term is
        discontinuous. ``variables`` selects the variables. ``at``, ``by`` and ``groups`` are as for
        ``average_predictions``.
        """
        return compute_marginal_effects(self._inference, variables, at, by, level, groups)

    def predict(
        self,
        new: Any = None,
        interval: str | None = None,
        level: float = 0.95,
        *,
        offset: Any = None,
        weights: Any = None,
        scale: str = "response",
        unseen: str = "raise",
        groups: str = "fitted",
        parameter: str | None = None,
    ) -> Predictions:
        """Return the mean or probability of each new row (by default, each fitted row) as a Series.

        With ``interval="mean"`` or ``"observation"``, return a DataFrame of ``mean``, ``lower`` and
        ``upper``. A row with a missing value gets NaN. Dask data gives a lazy result.
        ``offset`` and ``weights`` are required if the fit received them other than by name;
        weights affect only an observation's interval. ``scale="link"`` gives the linear
        predictor. ``unseen="nan"`` gives NaN for a new level, or outside a spline's range.
        A new level of a grouping factor has an effect of zero, and a wider interval.
        ``groups="average"`` or ``"zero"`` is as for ``average_predictions``, and needs no levels.

        A response of classes gives a DataFrame with a column for each. ``parameter`` names one that
        has a formula in ``parameters=``, to predict it instead of the mean.
        """
        return fit_prediction.predict_rows(
            self._inference, new, interval, level, offset, weights, scale, unseen, groups, parameter
        )

    def classify(
        self,
        new: Any = None,
        *,
        false_positive_cost: float = 1.0,
        false_negative_cost: float = 1.0,
        offset: Any = None,
    ) -> Predictions:
        """Return the Bayes decision for each row, as one of the response's labels.

        The decision is the event where its probability exceeds ``false_positive_cost`` divided by
        the sum of the costs. Of a multinomial's or an ordinal's classes, it is the likeliest.
        """
        return fit_prediction.classify_rows(
            self._estimate, new, false_positive_cost, false_negative_cost, offset
        )

    def compare_closed_form(self) -> pd.DataFrame:
        """Compare SVI's estimates with the exact solution: ``svi``, ``closed_form``,
        ``difference``.

        A normal prior with sigma estimated is solved at ``mode["sigma"]``.
        """
        return diagnostics.compare_closed_form(self._inference)

    def sample(
        self,
        draws: int = 1000,
        chains: int = 4,
        seed: int = 0,
        method: str = "auto",
        log_likelihood: bool = False,
        predictive: Any = False,
        prior: bool = False,
        *,
        offset: Any = None,
        weights: Any = None,
        warmup: int = DEFAULT_NUTS.warmup,
        target_accept: float = DEFAULT_NUTS.target_accept,
        max_tree_depth: int = DEFAULT_NUTS.max_tree_depth,
    ) -> "DataTree":
        """Draw from the posterior, and return a ``DataTree`` for ArviZ.

        ``method="auto"`` samples the true posterior by the cheapest valid method; ``"nuts"`` and
        ``"laplace"`` (an approximation) force a method. ``posterior.attrs["method"]`` records it.

        ``predictive=True`` simulates the response of the fitted rows. New rows as ``predictive``
        give the group ``predictions``, with ``offset`` and ``weights`` as for ``predict``.
        ``prior=True`` adds ``prior``, ``prior_predictive`` and ``log_prior``.

        ``warmup``, ``target_accept`` and ``max_tree_depth`` are NUTS's settings, wherever it runs.
        """
        return sample_fit(
            self._inference,
            self._is_robust_requested,
            draws=draws,
            chains=chains,
            seed=seed,
            method=method,
            log_likelihood=log_likelihood,
            predictive=predictive,
            prior=prior,
            offset=offset,
            weights=weights,
            nuts=NUTSSettings(warmup, target_accept, max_tree_depth),
        )

    def model(self, new: Any = None, *, offset: Any = None, weights: Any = None) -> None:
        """Run the fit as a NumPyro model, with sites ``coef``, the auxiliary parameters and ``y``.

        It is conditioned on the fitted rows. For ``new`` rows, ``y`` is not observed.
        """
        export.run_numpyro_model(self._estimate, new, offset, weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file that ``pg.load`` opens in this and every later release.

        It contains no rows and no code. A warning names any functions that ``load`` will need.
        """
        save_fit(self._derived, self._note, path)

    def __repr__(self) -> str:
        return self._create_report().to_text()

    def _repr_html_(self) -> str:
        return self._create_report().to_html()

    def _create_report(self) -> Report:
        return create_report(self._derived, self._note)

    @property
    def _estimate(self) -> Estimate:
        return self._inference.estimate

    @cached_property
    def _derived(self) -> DerivedValues:
        return DerivedValues(self._inference)
