"""scikit-learn estimators. Each keeps its underlying ``Fit`` as ``fit_``.

``offset`` is added to the linear predictor: one value for each row, or one number for all. An
estimator predicts and scores with exactly those of ``offset`` and ``exposure`` that ``fit``
received, and raises ``DataError`` otherwise. Metadata routing can pass both.
"""

import copy
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from pplglm import api
from pplglm.core.errors import DataError, Error
from pplglm.core.types import Array, Operand
from pplglm.data.columns import convert_to_numbers, read_column
from pplglm.data.table import check_same_rows
from pplglm.families import resolve_family
from pplglm.families.family import Family
from pplglm.families.likelihood import Likelihood
from pplglm.results.fit import Fit
from pplglm.results.saved import drop_rows

__all__ = ["GLMRegressor", "LinearRegressor", "LogisticClassifier"]

_NEUTRAL_VALUES = {"offset": 0, "exposure": 1}
"""For each keyword, the value that leaves the linear predictor unchanged."""


class _Estimator(BaseEstimator):
    coef_: Array
    intercept_: float | Array
    _offset_keywords: tuple[str, ...] = ()
    """Those of ``offset`` and ``exposure`` that ``fit`` received."""

    def __init__(self, prior: Any = None, fit_intercept: bool = True) -> None:
        self.prior = prior
        self.fit_intercept = fit_intercept

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, object]:
        """Omit the training rows, as the pickles of other scikit-learn estimators do."""
        state = super().__getstate__()
        return state | {"fit_": drop_rows(self.fit_)} if "fit_" in state else state

    def __copy__(self) -> Self:
        copied = type(self).__new__(type(self))
        copied.__dict__.update(self.__dict__)
        return copied

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Copy the estimator with its training rows, which ``__getstate__`` would omit."""
        copied = self.__copy__()
        copied.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return copied

    def _fit_coefficients(
        self, fit_function: Callable[..., Fit], X: Operand, y: Array, **offsets: object
    ) -> Array:
        """Fit the validated ``X`` and ``y``. Return each predictor's intercept and slopes."""
        offset = _sum_offsets(len(y), **offsets)
        if hasattr(self, "feature_names_in_") and isinstance(X, np.ndarray):
            X = pd.DataFrame(X, columns=self.feature_names_in_, copy=False)
        try:
            self.fit_ = fit_function(
                X, y, prior=self.prior, intercept=self.fit_intercept, offset=offset
            )
        except Error as error:
            raise type(error)(_translate_keywords(str(error))) from None
        self._offset_keywords = tuple(name for name in offsets if offsets[name] is not None)
        coef, predictors = self.fit_.mode["coef"], self.fit_._estimate.design.centring.predictors
        if predictors is None:
            return np.append([0.0] * (not self.fit_intercept), coef)[None]
        coefs = np.zeros((len(predictors.columns), 1 + X.shape[1]))
        coefs[predictors.coef_predictors, predictors.coef_columns] = coef
        return coefs

    def _fit_regressor(
        self, family: object, X: object, y: object, sample_weight: object, **offsets: object
    ) -> Self:
        _check_fit_row_order(X, y, sample_weight, **offsets)
        matrix, response = validate_data(
            self, X, y, accept_sparse="csr", y_numeric=True, ensure_min_samples=2
        )
        weights = _read_sample_weight(sample_weight, len(response))
        cov = "model" if _is_frequency(weights) and resolve_family(family).is_binary else None
        fit_function = partial(api.glm, family=family, weights=weights, cov=cov)
        if resolve_family(family).class_type:
            raise DataError(
                f"family={family!r} predicts classes, not a mean. Use LogisticClassifier or pg.glm."
            )
        (coef,) = self._fit_coefficients(fit_function, matrix, response, **offsets)
        self.coef_, self.intercept_ = coef[1:], coef[0]
        return self

    def _compute_eta(self, X: object, **offsets: object) -> Array:
        check_is_fitted(self)
        for name, values in offsets.items():
            self._check_offset_matches_fit(name, is_given=values is not None)
        _check_row_order(X, **offsets)
        matrix = validate_data(self, X, accept_sparse="csr", reset=False)
        slopes = self.coef_.T if np.size(self.intercept_) > 1 else self.coef_.ravel()
        eta = matrix @ slopes + self.intercept_
        offset = _sum_offsets(len(eta), **offsets)
        return eta if offset is None else eta + offset

    def _compute_score(
        self, X: object, y: object, sample_weight: object, **offsets: object
    ) -> float:
        _check_row_order(y, **offsets)
        metric = accuracy_score if is_classifier(self) else r2_score
        return metric(y, self.predict(X, **offsets), sample_weight=sample_weight)

    def _check_offset_matches_fit(self, name: str, is_given: bool) -> None:
        if is_given == (name in self._offset_keywords):
            return
        estimator_name, neutral = type(self).__name__, f"{name}={_NEUTRAL_VALUES[name]}"
        if is_given:
            raise DataError(
                f"{estimator_name} was fitted without {name}=, so it cannot predict with it. Omit "
                f"{name}=, or pass it to fit too: {neutral} if the training rows have none."
            )
        raise DataError(
            f"{estimator_name} was fitted with {name}=, so it requires {name}= to predict or "
            f"score. Pass one value for each row, or {neutral} for none. In cross-validation or a "
            f"search, enable metadata routing, call set_score_request({name}=True), and keep "
            "scoring=None. After a search, predict with best_estimator_."
        )


class LinearRegressor(RegressorMixin, _Estimator):
    """``pg.linear`` as an estimator. ``sample_weight`` is its ``weights``."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> Self:
        return self._fit_regressor("linear", X, y, sample_weight, offset=offset)

    def predict(self, X: Any, *, offset: Any = None) -> Array:
        return self._compute_eta(X, offset=offset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Return the R-squared of ``predict``."""
        return self._compute_score(X, y, sample_weight, offset=offset)


class GLMRegressor(RegressorMixin, _Estimator):
    """``pg.glm`` as an estimator. It predicts the mean. ``sample_weight`` is its ``weights``.

    ``exposure`` multiplies the mean, so y is a total and not a rate. It must be positive, and the
    family must have a log link. Its log is added to any ``offset``.
    """

    def __init__(
        self, family: Any = "linear", prior: Any = None, fit_intercept: bool = True
    ) -> None:
        super().__init__(prior, fit_intercept)
        self.family = family

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        with suppress(Error, TypeError):  # an invalid or unhashable family keeps the default
            tags.target_tags.positive_only = _is_positive_only(self.family)
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
    ) -> Self:
        if exposure is not None:
            _check_log_link(resolve_family(self.family))
        return self._fit_regressor(
            self.family, X, y, sample_weight, offset=offset, exposure=exposure
        )

    def predict(self, X: Any, *, offset: Any = None, exposure: Any = None) -> Array:
        eta = self._compute_eta(X, offset=offset, exposure=exposure)
        return self.fit_._estimate.likelihood.compute_mean(eta.astype(float))

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
    ) -> float:
        """Return the R-squared of ``predict``."""
        return self._compute_score(X, y, sample_weight, offset=offset, exposure=exposure)


class LogisticClassifier(ClassifierMixin, _Estimator):
    """``pg.logistic`` as an estimator; for more classes, the multinomial family.

    ``sample_weight`` is its ``weights``.

    ``class_weight`` is ``"balanced"`` or a dict from label to weight, and multiplies
    ``sample_weight`` as in ``LogisticRegression``. Class weights are not frequencies, so with no
    prior ``fit_`` has robust (HC1) standard errors. With a prior it has the posterior sds of the
    weighted likelihood, which depend on the weights' scale and are not sampling errors.
    """

    def __init__(
        self, prior: Any = None, fit_intercept: bool = True, *, class_weight: Any = None
    ) -> None:
        super().__init__(prior, fit_intercept)
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> Self:
        _check_fit_row_order(X, y, sample_weight, offset=offset)
        X, y = validate_data(self, X, y, accept_sparse="csr", ensure_min_samples=2)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        arguments = self._create_weight_arguments(y, sample_weight)
        if len(self.classes_) <= 2:
            fit_function = partial(api.logistic, event=self.classes_[-1], **arguments)
        else:
            fit_function = partial(api.glm, family="multinomial", **arguments)
            y = pd.Categorical(y, self.classes_)
        coefs = self._fit_coefficients(fit_function, X, y, offset=offset)
        if len(self.classes_) > 2:
            coefs = self._complete_classes(coefs)
        self.coef_, self.intercept_ = coefs[:, 1:], coefs[:, 0]
        return self

    def decision_function(self, X: Any, *, offset: Any = None) -> Array:
        return self._compute_eta(X, offset=offset)

    def predict_log_proba(self, X: Any, *, offset: Any = None) -> Array:
        eta = self._compute_eta(X, offset=offset)
        return log_softmax(eta if eta.ndim > 1 else np.outer(eta, [0, 1]), axis=1)

    def predict_proba(self, X: Any, *, offset: Any = None) -> Array:
        return np.exp(self.predict_log_proba(X, offset=offset))

    def predict(self, X: Any, *, offset: Any = None) -> Array:
        eta = self._compute_eta(X, offset=offset)
        return self.classes_[eta.argmax(axis=1) if eta.ndim > 1 else (eta > 0).astype(int)]

    def _complete_classes(self, coefs: Array) -> Array:
        """Add zeros for a first class with no predictor. A class of no weight never occurs."""
        classes = self.fit_._estimate.design.response.classes
        completed = np.zeros((len(self.classes_), coefs.shape[1]))
        is_fitted = np.array([label in classes for label in self.classes_])
        completed[np.flatnonzero(is_fitted)[-len(coefs) :]], completed[~is_fitted, 0] = (
            coefs,
            -np.inf,
        )
        return completed

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Return the accuracy of ``predict``."""
        return self._compute_score(X, y, sample_weight, offset=offset)

    def _create_weight_arguments(self, y: Array, sample_weight: object) -> dict[str, Any]:
        """Return the arguments of ``pg.logistic`` that set the weights and their covariance."""
        weights = _read_sample_weight(sample_weight, len(y))
        if self.class_weight is None:
            return {"weights": weights, "cov": "model" if _is_frequency(weights) else None}
        class_indices = self.classes_.searchsorted(y)
        class_weights = self._compute_class_weights(y, weights)[class_indices]
        cov = "HC1" if self.prior is None else "model"
        if weights is None or _is_frequency(weights):
            return {"weights": class_weights, "freq_weights": weights, "cov": cov}
        return {"weights": class_weights * weights, "cov": cov}

    def _compute_class_weights(self, y: Array, sample_weight: Array | None) -> Array:
        """Return the weight of each of ``classes_``."""
        message = (
            'class_weight must be None, "balanced", or a dict from the labels '
            f"{self.classes_.tolist()} to positive finite numbers; got {self.class_weight!r}."
        )
        if sample_weight is not None and len(labels := np.unique(y[sample_weight > 0])) == 1:
            raise DataError(
                f"sample_weight is positive only where y is {labels.tolist()[0]!r}. Give rows of "
                "both classes a positive weight."
            )
        try:
            weights = compute_class_weight(
                self.class_weight, classes=self.classes_, y=y, sample_weight=sample_weight
            )
        except (TypeError, ValueError) as error:
            raise DataError(message) from error
        if not (np.isfinite(weights) & (weights > 0)).all():
            raise DataError(message)
        return weights


@lru_cache(16)  # scikit-learn reads the tags in each ``predict``, and tracing a function is slow
def _is_positive_only(family: object) -> bool:
    """Return whether negative responses are invalid. A binary family accepts the label -1."""
    traits = resolve_family(family).traits
    return traits.is_nonnegative and not traits.is_binary


def _check_log_link(family: Family) -> None:
    """Raise unless the mean is proportional to exp(eta), so that an exposure multiplies it."""
    eta = np.linspace(-6, 6, 13)
    likelihood = Likelihood(family, np.zeros(len(family.traits.auxiliary_names)))
    ratios = likelihood.compute_mean(eta) / np.exp(eta)
    if not (ratios[0] and np.allclose(ratios, ratios[0], rtol=1e-9, atol=0)):
        raise DataError(
            f"exposure= requires a log link, which the {family.name} family does not have. Use a "
            'family such as "poisson" or "gamma", or pass offset= on the scale of the linear '
            "predictor."
        )


def _read_row_values(values: object, name: str, row_count: int) -> Array:
    """Return one finite number for each row. A scalar is repeated."""
    if isinstance(values, str):
        raise DataError(f"{name}= takes numbers, not a column name; got {values!r}.")
    column = read_column(np.full(row_count, values) if np.isscalar(values) else values, name)
    check_same_rows(numbers := convert_to_numbers(column, name), name, row_count, None)
    _check_each_row(numbers, np.isfinite(numbers), f"{name} must be finite")
    return numbers.astype(float)


def _check_each_row(values: Array, is_valid: Array, constraint: str) -> None:
    if not is_valid.all():
        raise DataError(
            f"{constraint}, but is not in {np.count_nonzero(~is_valid):,} row(s); the first is "
            f"{values[is_valid.argmin()]:g}, at position {is_valid.argmin()}. Correct or remove "
            "those rows."
        )


def _read_sample_weight(sample_weight: object, row_count: int) -> Array | None:
    if sample_weight is None:
        return None
    weights = _read_row_values(sample_weight, "sample_weight", row_count)
    _check_each_row(weights, weights >= 0, "sample_weight must be nonnegative")
    if not weights.any():
        raise DataError("sample_weight is zero in every row. Give some rows a positive weight.")
    return weights


def _is_frequency(weights: Array | None) -> bool:
    """In scikit-learn, an integer weight is a frequency weight."""
    return weights is not None and not (weights % 1).any()


def _sum_offsets(row_count: int, offset: object = None, exposure: object = None) -> Array | None:
    """Return ``offset + log(exposure)``, or None if neither is given."""
    total = None if offset is None else _read_row_values(offset, "offset", row_count)
    if exposure is None:
        return total
    exposures = _read_row_values(exposure, "exposure", row_count)
    _check_each_row(exposures, exposures > 0, "exposure must be positive")
    return np.log(exposures) + (0 if total is None else total)


def _translate_keywords(message: str) -> str:
    """Use the estimators' keyword names in ``message``, and omit remedies that they lack."""
    message = re.sub(r"\bintercept=", "fit_intercept=", message)
    message = re.sub(r"\bweights=", "sample_weight=", message)
    message = re.sub(r" With prior= or sigma=, omit cov=.*", "", message)
    return re.sub(r' [^.]*collinear="drop".*', "", message)


def _check_fit_row_order(X: object, y: object, sample_weight: object, **offsets: object) -> None:
    _check_row_order(X, y=y, sample_weight=sample_weight, **offsets)
    _check_row_order(y, **offsets)  # a transformer may have dropped the index of X


def _check_row_order(reference: object, **vectors: object) -> None:
    """Reject only the same index labels in another order, since pipelines may renumber rows."""
    if not isinstance(reference, pd.Series | pd.DataFrame):
        return
    index = reference.index
    for name, values in vectors.items():
        if not isinstance(values, pd.Series | pd.DataFrame) or values.index.equals(index):
            continue
        if values.index.isin(index).all():
            check_same_rows(values, name, len(index), index)
