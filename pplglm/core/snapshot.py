"""Copy a caller's function or object, so that later mutation of it cannot affect a fit."""

import io
import pickle
import site
import sys
import sysconfig
import types
from pathlib import Path
from typing import NamedTuple

import cloudpickle

_LIBRARY_PATHS = (
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
    str(Path(__file__).parents[1]),
    "<frozen",
)
_LAZY_IMPORT_TYPE = getattr(types, "LazyImportType", ())


class Serialized(NamedTuple):
    payload: bytes
    references: list[object]
    """The user's classes and modules. They are not copied, so their state can still change."""


class _Pickler(cloudpickle.Pickler):
    """Pickles user-defined functions by value, with the globals they read, even if importable."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.references: list[object] = []

    def persistent_id(self, obj: object) -> int | None:
        # Unpickling a class by value would overwrite the methods of the original.
        if isinstance(obj, type | types.ModuleType) and _is_user_defined(obj):
            self.references.append(obj)
            return len(self.references) - 1
        return None

    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, _LAZY_IMPORT_TYPE):
            return resolve_import, (resolve_import(obj),)
        if isinstance(obj, types.FunctionType) and _is_user_defined(obj):
            clone = types.FunctionType(obj.__code__, obj.__globals__, None, None, obj.__closure__)
            clone.__defaults__, clone.__kwdefaults__ = obj.__defaults__, obj.__kwdefaults__
            vars(clone).update(vars(obj))
            obj = clone  # not importable, so it is pickled by value
        return super().reducer_override(obj)


def _is_user_defined(obj: type | types.ModuleType | types.FunctionType) -> bool:
    if isinstance(obj, types.FunctionType):
        return not obj.__code__.co_filename.startswith(_LIBRARY_PATHS)
    name = obj.__module__ if isinstance(obj, type) else obj.__name__
    package = sys.modules.get(str(name).partition(".")[0])
    path = getattr(package, "__file__", None) or ""
    return name not in sys.builtin_module_names and not path.startswith(_LIBRARY_PATHS)


def resolve_import(value: object) -> object:
    """Return the target of a ``lazy import``, which a namespace holds as a proxy until its use."""
    return value.resolve() if isinstance(value, _LAZY_IMPORT_TYPE) else value


def serialize_value(value: object) -> Serialized | None:
    """Pickle ``value``, or return ``None`` on failure, e.g. if it contains a lock or a socket."""
    pickler = _Pickler(buffer := io.BytesIO())
    try:
        pickler.dump(value)
    except Exception:
        return None
    return Serialized(buffer.getvalue(), pickler.references)


def create_snapshot[Value](value: Value) -> Value:
    """Return a deep copy of ``value``, or ``value`` itself if it cannot be pickled."""
    if (serialized := serialize_value(value)) is None:
        return value
    unpickler = pickle.Unpickler(io.BytesIO(serialized.payload))
    unpickler.persistent_load = serialized.references.__getitem__  # type: ignore[method-assign, assignment]
    try:
        return unpickler.load()
    except Exception:
        return value
