"""Classify and encode the response: numeric, binary, a proportion or a class."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pandas.api.types import is_list_like

from pplglm.core.devices import get_namespace
from pplglm.core.errors import DataError, format_values
from pplglm.core.types import Array
from pplglm.data import text
from pplglm.data.columns import (
    Column,
    Labels,
    check_no_infinite_values,
    convert_to_labels,
    convert_to_numbers,
)
from pplglm.data.levels import Levels

type ResponseType = Literal["number", "binary", "nominal", "ordinal"]

_MAX_INTERIOR_VALUES = 12

_MAX_CLASS_COUNTS = {"nominal": 100, "ordinal": 31}


@dataclass(frozen=True)
class Response:
    name: str
    mean: float
    """The weighted mean; for labels, the fraction of events."""
    labels: tuple[Hashable, Hashable] | None = None
    """The non-event label and the event label."""
    classes: tuple[Hashable, ...] = ()
    """Of a multinomial or ordinal response, which is encoded as an index in them."""
    class_fractions: tuple[float, ...] = ()

    def encode_values(self, y: Column) -> Array:
        if self.classes:
            labels, codes = convert_to_labels(y), {label: k for k, label in enumerate(self.classes)}
            class_codes = [codes.get(level, np.nan) for level in labels.levels]
            return get_namespace(labels.codes).array(class_codes, float)[labels.codes]
        if self.labels is None:
            return convert_to_numbers(y, self.name).astype(float)
        if isinstance(y, Labels):
            return np.array([level == self.labels[1] for level in y.levels], float)[y.codes]
        return (y == self.labels[1]).astype(float)


@dataclass(frozen=True)
class ResponseSummary:
    """Statistics of the response over a set of rows, additive across partitions."""

    levels: Levels
    weighted_sum: float
    """The weighted sum of a numeric response."""
    label_weights: Counter[Hashable]
    """The total weight of each label of a categorical response."""

    @classmethod
    def from_column(
        cls, y: Column, name: str, weights: Array | None, response_type: ResponseType
    ) -> "ResponseSummary":
        is_binary = response_type == "binary"
        y = convert_to_labels(y) if response_type in _MAX_CLASS_COUNTS else y
        if response_type != "number" and isinstance(y, Labels):
            sums = np.asarray(get_namespace(y.codes).bincount(y.codes, weights))
            label_weights = Counter(dict(zip(y.levels, sums)))
            return cls(Levels.from_labels(y), 0.0, label_weights)
        y = convert_to_numbers(y, name, '. Or fit family="logistic", "multinomial" or "ordinal"')
        weighted_sum = float(y.sum(dtype=float) if weights is None else y @ weights)
        if not np.isfinite(weighted_sum):
            check_no_infinite_values(y, name)
        levels = Levels(_sample_distinct_values(y) if is_binary else frozenset())
        return cls(levels, weighted_sum, Counter())

    def __add__(self, other: "ResponseSummary") -> "ResponseSummary":
        return ResponseSummary(
            self.levels + other.levels,
            self.weighted_sum + other.weighted_sum,
            self.label_weights + other.label_weights,
        )

    def create_response(
        self,
        name: str,
        response_type: ResponseType,
        weight_sum: float,
        event: object,
        has_trials: bool,
    ) -> Response:
        if response_type == "binary":
            return self.create_binary_response(name, weight_sum, event, has_trials)
        if response_type == "number":
            return Response(name, self.weighted_sum / weight_sum)
        classes = self._order_classes(name, response_type)
        fractions = tuple(float(self.label_weights[label] / weight_sum) for label in classes)
        mean = float(np.arange(len(classes)) @ fractions)
        return Response(name, mean, classes=classes, class_fractions=fractions)

    def _order_classes(self, name: str, response_type: ResponseType) -> tuple[Hashable, ...]:
        class_count, max_count = len(self.levels.observed), _MAX_CLASS_COUNTS[response_type]
        if not 2 <= class_count <= max_count:
            remedy = (
                "Add rows of another." if class_count < 2 else "Merge them, or fit it as a number."
            )
            raise DataError(
                f"{name!r} has {class_count:,} class(es); 2 to {max_count} are supported. {remedy}"
            )
        classes = self.levels.get_ordered_levels()
        if text.find_spelling_variants(classes):
            raise DataError(
                f"{name!r} has labels that differ only in case, spaces or encoding, among "
                f"{format_values(classes)}. Spell each class one way."
            )
        if all(isinstance(label, int | float) and label % 1 == 0 for label in classes):
            classes = tuple(int(x) if isinstance(x, float) else x for x in classes)
            is_sorted = response_type == "ordinal" and not self.levels.is_ordered
            return text.sort_levels(classes) if is_sorted else classes
        if response_type == "ordinal" and not self.levels.is_ordered:
            raise DataError(
                f"{name!r} has the labels {format_values(classes)}, with no declared order. List "
                f"them from lowest to highest: pd.Categorical(data[{name!r}], [...], ordered=True)."
            )
        return classes

    def create_binary_response(
        self, name: str, weight_sum: float, event: object, has_trials: bool
    ) -> Response:
        labels = self.levels.get_ordered_levels()
        if self.levels.declared_order is None:
            labels = text.sort_levels(labels, casefold=True)  # "Yes" sorts after "no"
        numbers = [label for label in labels if isinstance(label, int | float | np.floating)]
        is_in_unit_interval = not self.label_weights and numbers[0] >= 0 and numbers[-1] <= 1
        if is_in_unit_interval and any(0 < number < 1 for number in numbers):
            return self._create_proportion_response(name, weight_sum, event, has_trials)
        if len(labels) == 1:
            raise DataError(
                f"{name!r} has only one class, {format_values(labels)}. "
                "Logistic regression needs rows of both."
            )
        if len(labels) > 2:
            raise DataError(
                f"{name!r} must have two labels, but has {format_values(labels)}. Recode it to "
                "two. For counts of successes, give their proportion and weights=trials."
            )
        if text.find_spelling_variants(labels):
            raise DataError(
                f"{name!r} has labels that differ only in case, spaces or encoding: "
                f"{format_values(labels)}. That is one class; rows of both are needed."
            )
        if event is not None and (is_list_like(event) or event not in labels):
            raise DataError(
                f"event={event!r} is not a label of {name!r}: use {format_values(labels)}."
            )
        step = -1 if event is not None and event == labels[0] else 1
        non_event, event = labels[::step]
        if self.label_weights:
            event_weight: float = self.label_weights[event]
        else:
            non_event_value, event_value = numbers[::step]
            shifted_sum = self.weighted_sum - weight_sum * non_event_value
            event_weight = float(shifted_sum / (event_value - non_event_value))
        return Response(name, event_weight / weight_sum, labels=(non_event, event))

    def _create_proportion_response(
        self, name: str, weight_sum: float, event: object, has_trials: bool
    ) -> Response:
        if not has_trials:
            examples = format_values(self.levels.get_ordered_levels(), 4)
            raise DataError(
                f"{name!r} contains proportions, such as {examples}. "
                "Give each row's number of trials as weights=, or recode it to two labels."
            )
        if event is not None:
            raise DataError(
                f"event={event!r} selects a label, but {name!r} contains proportions. Omit it."
            )
        return Response(name, self.weighted_sum / weight_sum)


def _sample_distinct_values(y: Array) -> frozenset[float]:
    """Return the minimum, the maximum and up to ``_MAX_INTERIOR_VALUES`` values between them."""
    minimum, maximum = y.min(), y.max()
    is_interior, interior = (y != minimum) & (y != maximum), []
    if is_interior.any():
        interior = sorted(set(y[get_namespace(y).flatnonzero(is_interior)[:1000]].tolist()))
    return frozenset([minimum.item(), maximum.item(), *interior[:_MAX_INTERIOR_VALUES]])
