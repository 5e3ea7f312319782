"""Descend from several starts, for an objective that may have several modes."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from pplglm.core.errors import Error
from pplglm.core.types import Array
from pplglm.solvers.solver import SolverResult

WEAK_PRIOR_STRENGTH = 1e-4
"""Multiplies the log prior, to find a start on the data's side of a conflict with the prior."""

_MAX_ROUNDS = 100

_TIE_TOLERANCE = 1e-6
"""The best mode is replaced only by one whose loss is lower by more, so rounding cannot choose."""


class MultiStart[Details]:
    """Collects distinct modes in ``modes``, by increasing loss."""

    def __init__(
        self,
        find_mode: Callable[[Array], SolverResult[Details] | None],
        are_distinct: Callable[[SolverResult[Details], SolverResult[Details]], bool],
    ) -> None:
        """A start is skipped if ``find_mode`` raises, or returns ``None`` or a failure."""
        self.find_mode, self.are_distinct = find_mode, are_distinct
        self.modes: list[SolverResult[Details]] = []

    @classmethod
    def from_mode(
        cls,
        first: SolverResult[Details],
        find_mode: Callable[[Array], SolverResult[Details]],
        tol: float,
    ) -> "MultiStart[Details]":
        """Begin with one mode, and tell modes apart by their losses."""
        min_gap = _TIE_TOLERANCE + 1e-10 * abs(first.loss) + tol
        search = cls(find_mode, lambda new, known: abs(new.loss - known.loss) > min_gap)
        search.add_mode(first)
        return search

    def is_new(self, mode: SolverResult[Details]) -> bool:
        return all(self.are_distinct(mode, known) for known in self.modes)

    def add_mode(self, mode: SolverResult[Details]) -> None:
        if mode.status == "success" and self.is_new(mode):
            is_best = not self.modes or mode.loss < self.modes[0].loss - _TIE_TOLERANCE
            self.modes.insert(0 if is_best else 1, mode)
            self.modes[1:] = sorted(self.modes[1:], key=lambda known: known.loss)

    def try_starts(self, starts: Iterable[Array]) -> None:
        for start in starts:
            with suppress(Error):
                if (mode := self.find_mode(start)) is not None:
                    self.add_mode(mode)

    def search_neighbours(
        self, propose_starts: Callable[[SolverResult[Details]], Iterable[Array]]
    ) -> None:
        """Try starts near the best mode, until none of them leads to a better one."""
        for _ in range(_MAX_ROUNDS):
            best = self.modes[0]
            for start in propose_starts(best):
                self.try_starts([start])
                if self.modes[0] is not best:
                    break
            else:
                return
