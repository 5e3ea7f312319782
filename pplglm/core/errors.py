"""The errors that pplglm raises. Each message names a cause and a remedy."""

from collections.abc import Iterable


class Error(Exception):
    """The base class of every pplglm error."""


class DataError(Error, ValueError):
    """The data or the arguments are invalid."""


class CollinearityError(Error):
    """Some columns are linearly dependent, so their coefficients are not identifiable."""


class SeparationError(Error):
    """Some terms separate the classes perfectly, so no finite estimate exists."""


class ConvergenceError(Error):
    """The optimizer did not converge to a mode."""

    status = "no_mode"


def format_values(items: Iterable[object], max_count: int = 12) -> str:
    """Format ``items`` for an error message, truncating the list after ``max_count`` values."""
    values = [item.item() if hasattr(item, "item") else item for item in items]
    formatted = ", ".join(map(repr, values[:max_count]))
    omitted_count = len(values) - max_count
    return f"{formatted} and {omitted_count:,} more" if omitted_count > 0 else formatted
