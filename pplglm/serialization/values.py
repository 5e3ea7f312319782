"""Serialize numbers, labels and constants. A non-JSON type becomes ``{type_tag: content}``."""

import datetime
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import scipy.sparse
from numpy.typing import ArrayLike

from pplglm.core.errors import DataError
from pplglm.core.types import Array, Operand

Json = Any
"""Unvalidated JSON from or for a file. ``load`` converts type errors in it to ``DataError``."""


class SerializationError(DataError):
    """A value or a term's code cannot be represented in the file format."""


def write_numbers(values: ArrayLike) -> Json:
    """Serialize ``values`` as nested lists, with non-finite numbers as strings."""
    array = np.asarray(values, float)
    if not (is_finite := np.isfinite(array)).all():
        array = np.where(is_finite, array.astype(object), array.astype(str))
    return array.tolist()


def read_numbers(serialized: Json, *shape: int) -> Array:
    return np.array(serialized, float).reshape(shape or np.shape(serialized))


def write_sparse(matrix: Operand) -> Json:
    entries = scipy.sparse.coo_array(matrix)
    indices = {"rows": entries.row.tolist(), "columns": entries.col.tolist()}
    return {
        "shape": list(map(int, entries.shape)),
        **indices,
        "values": write_numbers(entries.data),
    }


def read_sparse(serialized: Json) -> Operand:
    indices = (np.array(serialized[key], int) for key in ("rows", "columns"))
    entries = read_numbers(serialized["values"]), tuple(indices)
    return scipy.sparse.coo_array(entries, tuple(serialized["shape"])).tocsr()


def write_value(value: object) -> Json:
    match value:
        case np.datetime64():
            return write_value(pd.Timestamp(value))
        case np.timedelta64():
            return write_value(pd.Timedelta(value))
        case np.generic():
            return write_value(value.item())
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case _ if value is None or type(value) in (bool, int, float, str):
            return value
        case list():
            return [*map(write_value, value)]
        case tuple() | range():
            return {"tuple": write_value(list(value))}
        case set() | frozenset():
            return {"set": write_value(sorted(value, key=repr))}
        case dict() if not hasattr(value, "__missing__"):
            return {"dict": [write_value([*pair]) for pair in value.items()]}
        case np.ndarray() if value.dtype.kind in "fiubUO":
            return {"array": [write_value(value.tolist()), value.dtype.str]}
        case np.ndarray() if value.dtype.kind in "mM":
            return {"array": [value.astype(np.int64).tolist(), value.dtype.str]}
        case pd.Index():
            return {"index": write_value(value.tolist())}
        case pd.Series():
            return {"series": write_value([value.index.tolist(), value.tolist()])}
        case pd.Interval():
            return {"interval": write_value([value.left, value.right, value.closed])}
        case pd.Period():
            return {"period": [str(value), value.freqstr]}
        case datetime.datetime():
            zone = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
            timestamp = value.isoformat()
            return {"zoned": [timestamp, zone]} if zone else {"timestamp": timestamp}
        case datetime.date() | datetime.time():
            return {type(value).__name__: value.isoformat()}
        case datetime.timedelta():
            return {"timedelta": pd.Timedelta(value).isoformat()}
        case Decimal() | UUID():
            return {type(value).__name__.lower(): str(value)}
        case bytes():
            return {"bytes": value.hex()}
    raise SerializationError(
        f"A saved fit cannot hold {value!r}, of type {type(value).__name__}. Convert such labels "
        "to strings."
    )


_DESERIALIZERS: dict[str, Callable[[Json], object]] = {
    "float": float,
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "array": lambda fields: np.array(*fields),
    "index": pd.Index,
    "series": lambda fields: pd.Series(fields[1], fields[0]),
    "interval": lambda fields: pd.Interval(*fields),
    "period": lambda fields: pd.Period(*fields),
    "timestamp": pd.Timestamp,
    "zoned": lambda fields: pd.Timestamp(fields[0]).tz_convert(fields[1]),
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": pd.Timedelta,
    "decimal": Decimal,
    "uuid": UUID,
    "bytes": bytes.fromhex,
}


def read_value(serialized: Json) -> Json:
    """Invert ``write_value``. The result is as unvalidated as ``serialized``."""
    if isinstance(serialized, dict):
        ((type_tag, content),) = serialized.items()
        return _DESERIALIZERS[type_tag](read_value(content))
    return [*map(read_value, serialized)] if isinstance(serialized, list) else serialized
