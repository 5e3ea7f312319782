"""The arguments of a call that modify its family."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from pplglm.core import checks
from pplglm.core.errors import DataError
from pplglm.families.links import LINKS


class Variant(NamedTuple):
    """How a family differs from its plain form. A saved fit stores this."""

    link: str | None = None
    modelled_sites: tuple[str, ...] = ()
    censored_sides: tuple[str, ...] = ()
    column_names: tuple[str, ...] = ()
    class_count: int = 0
    """It is 0 until the response has been read."""
    has_first_class: bool = False
    """Whether the first of a multinomial's classes has a predictor too, as under a penalty."""

    @classmethod
    def from_arguments(
        cls, link: Any, parameters: Any, columns: Any, row_arguments: Mapping[str, object]
    ) -> Self:
        if not isinstance(parameters, Mapping | None):
            raise DataError(
                "parameters= takes a dict from a parameter's name to its formula, such as "
                f'{{"sigma": "~ x"}}; got {parameters!r}.'
            )
        checks.check_choice("link", link, (None, *LINKS))
        sides = [s for s in ("left", "right") if row_arguments.get(f"{s}_censored") is not None]
        names = tuple(read_family_columns(columns))
        return cls(link, tuple(map(str, parameters or ())), tuple(sides), names)


def read_family_columns(columns: Any) -> dict[str, object]:
    """Return, for each keyword of the family's function, a column's name or its values."""
    if isinstance(columns, Mapping):
        return {str(name): values for name, values in columns.items()}
    names = [columns] if isinstance(columns, str) else () if columns is None else columns
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise DataError(
            'columns= takes names of columns, such as ["se"], or a dict such as {"se": values}; '
            f"got a {type(columns).__name__}."
        )
    return {name: name for name in names}
