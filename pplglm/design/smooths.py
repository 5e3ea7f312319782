"""A smooth term's basis, and the coefficients that it has in a design."""

from dataclasses import dataclass, replace
from typing import Self

from pplglm.core.types import Array
from pplglm.design.splines import SplineBasis


@dataclass(frozen=True)
class Smooth:
    """One curve or surface. A term with a factor as ``by`` has one for each level."""

    name: str
    term: str
    indices: Array
    """Of its coefficients."""
    basis: SplineBasis
    margins: tuple[str, ...]
    """The name of each margin's variable."""
    by: str | None
    by_column: int
    """Which column of ``by`` multiplies the basis."""

    def move_to_term(self, term: str, prefix: str, shift: int) -> Self:
        """Return this smooth in a predictor that has ``prefix`` before its terms' names."""
        return replace(self, name=prefix + self.name, term=term, indices=self.indices + shift)
