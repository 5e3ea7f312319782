"""Size limits, checked before an allocation can exhaust memory."""

from pplglm.core.errors import DataError

MAX_FACTORIZATION_SIZE = 10_000
"""The maximum dimension of a square matrix that a fit factorizes."""

MAX_FORMULA_COLUMNS = 5_000_000
"""The maximum number of columns that a formula may expand to."""

MAX_GROUP_TERMS = 20
"""The maximum number of terms that may vary by one grouping factor."""

MAX_ARRAY_SIZE = 625_000_000
"""The maximum number of elements (5 GB of float64) in one array that pplglm allocates."""


def check_array_size(description: str, row_count: int, column_count: int, remedy: str) -> None:
    size = row_count * column_count
    if size > MAX_ARRAY_SIZE:
        raise DataError(
            f"{description} would have {row_count:,} x {column_count:,} elements "
            f"({size * 8e-9:,.1f} GB); the limit is {MAX_ARRAY_SIZE * 8e-9:.0f} GB. {remedy}"
        )


def check_factorization_size(column_count: int, remedy: str) -> None:
    if column_count > MAX_FACTORIZATION_SIZE:
        raise DataError(
            f"The factorization needs a {column_count:,} x {column_count:,} matrix "
            f"({column_count**2 * 8e-9:,.1f} GB per copy); "
            f"the limit is {MAX_FACTORIZATION_SIZE:,} columns. {remedy}"
        )
