"""Express the separation of several classes as that of a binary response, which has a test."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.centring import Centring
from pplglm.design.design import Design
from pplglm.design.rows import Rows
from pplglm.design.sources import RowSource, create_block
from pplglm.design.threads import add_summaries
from pplglm.families.family import Family


def create_margin_design(design: Design, family: Family) -> Design:
    """Return a design whose rows are margins: a class is likelier where they are larger.

    An ordinal response adds a column for each cutpoint.
    """
    class_count, is_ordinal = len(design.response.classes), family.class_type == "ordinal"
    terms = design.terms + ("cutpoints",) * (class_count - 1) * is_ordinal
    source = _MarginSource(design.source, design.centring, class_count, is_ordinal)
    centring = Centring(False, np.zeros(len(terms)))
    return replace(
        design, source=source, terms=terms, centring=centring, largest_factor_indices=None
    )


def find_separated_classes(design: Design, terms: list[str]) -> list[object]:
    """A multinomial's first class is separated if all the others' coefficients diverge together."""
    first, *others = design.response.classes
    classes = [label for label in others if any(term.startswith(f"{label}~") for term in terms)]
    return [first] if len(classes) == len(others) else [*classes]


@dataclass(frozen=True)
class _MarginSource(RowSource):
    source: RowSource
    source_centring: Centring
    class_count: int
    is_ordinal: bool

    def reduce[Summary](
        self,
        summarize: Callable[[RowBlock], Summary],
        centring: Centring,
        combine: Callable[[Summary, Summary], Summary] = add_summaries,
        dense: bool = False,
    ) -> Summary:
        class_count = self.class_count
        compute_margins = _compute_ordinal_margins if self.is_ordinal else _compute_class_margins

        def summarize_margins(block: RowBlock) -> Summary:
            X = compute_margins(block.to_dense(), block.y.astype(int), class_count)
            return summarize(create_block(Rows(X, np.ones(len(X))), centring))

        return self.source.reduce(summarize_margins, self.source_centring, combine, dense=True)


def _compute_class_margins(A: Array, codes: Array, class_count: int) -> Array:
    """Return the observed class's predictor less each other's."""
    A = A.reshape(len(codes), -1, A.shape[1])
    A = np.pad(A, ((0, 0), (class_count - A.shape[1], 0), (0, 0)))
    margins = A[np.arange(len(codes)), codes, None] - A
    return margins[codes[:, None] != np.arange(class_count)]


def _compute_ordinal_margins(A: Array, codes: Array, class_count: int) -> Array:
    """Return the distances from eta up to its class's cutpoint, and down to the one before."""
    cutpoints = np.eye(class_count, class_count - 1)
    upper = np.hstack([-A, cutpoints[codes]])[codes < class_count - 1]
    return np.vstack([upper, np.hstack([A, -cutpoints[codes - 1]])[codes > 0]])
