"""A user's model, bound to its arguments and to private copies of the arrays that it references.

JAX caches, for each array object, the precision at which it was first converted. An array shared
with the user's single-precision code would be rounded in the fit, or break that code afterwards.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jax.sharding import Mesh, NamedSharding, get_abstract_mesh
from numpyro.distributions import Distribution
from numpyro.handlers import Messenger

from pplglm.core.devices import is_on_device, use_devices
from pplglm.core.snapshot import resolve_import
from pplglm.core.types import Array
from pplglm.data.columns import convert_to_series

type ModelFunction = Callable[..., object]
type ModelCall = tuple[ModelFunction, Sequence[object], Mapping[str, object]]
"""A model, with its positional and keyword arguments."""

_LIBRARY_NAMES = {"jax", "jaxlib", "numpy", "numpyro", "pandas", "pplglm", "scipy"}
_LIBRARY_NAMES |= sys.stdlib_module_names - {"__main__"}
_JITTED_FUNCTION_TYPE = type(jax.jit(abs))
_MAX_DEPTH = 12
"""Data is within a few references of its model; deeper objects are other libraries' internals."""

_MAX_ITEMS = 100
"""A larger dict, tuple or table is a lookup structure, and not a set of variables."""


class BoundModel:
    """Takes no arguments, so JAX does not trace the bound ones, and plain Python can use them."""

    def __init__(
        self, model: ModelFunction, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        self.original_model = model
        args = [*map(_convert_argument, args)]
        kwargs = {key: _convert_argument(value) for key, value in kwargs.items()}
        copier = _ArrayCopier({}, _MAX_DEPTH)
        self._model, (self._args, self._kwargs) = copier.copy_value((model, (args, kwargs)))

    @property
    def constructor_arguments(self) -> ModelCall:
        """The arguments to pickle. Pickle resolves a function by name, so it needs the original."""
        return self.original_model, self._args, self._kwargs

    def iterate_data_arguments(self) -> Iterator[tuple[str, Array | pd.Series]]:
        """Yield numbers, numeric arrays and columns. An item is named as in ``data.age``."""
        try:
            signature = inspect.signature(self.original_model)
            arguments = signature.bind(*self._args, **self._kwargs).arguments
        except (TypeError, ValueError):  # the callable has no signature, or a misleading one
            arguments = {"args": tuple(self._args), **self._kwargs}
        for name, argument in arguments.items():
            items = [(name, argument)]
            if isinstance(argument, Mapping | pd.DataFrame | tuple):
                pairs = enumerate(argument) if isinstance(argument, tuple) else argument.items()
                items = [(f"{name}.{key}", item) for key, item in islice(pairs, _MAX_ITEMS + 1)]
            if len(items) <= _MAX_ITEMS:
                yield from _select_data(items)

    def __call__(self) -> object:
        return self._model(*self._args, **self._kwargs)

    def __reduce__(self) -> tuple[type["BoundModel"], ModelCall]:
        return BoundModel, self.constructor_arguments


def _select_data(items: Iterable[tuple[str, object]]) -> Iterator[tuple[str, Array | pd.Series]]:
    for name, value in items:
        if isinstance(value, pd.Series):
            yield name, value
        elif isinstance(value, np.ndarray | np.generic | jax.Array | int | float):
            with suppress(TypeError):  # a PRNG key, or a traced array
                if (array := np.asarray(value)).dtype.kind in "fiub":
                    yield name, array


def _convert_argument(value: object) -> object:
    """Convert a numeric Series to a NumPy array."""
    value = convert_to_series(value)
    if isinstance(value, pd.Series) and value.dtype.kind in "fiub":
        return value.to_numpy()
    return value


class _ArrayCopier(NamedTuple):
    """Copies arrays, and only those objects from which an array is reachable."""

    memo: dict[int, tuple[object, Any]]
    """By id: a user's object, kept alive so that its id is not reused, and its copy."""
    remaining_depth: int

    def copy_value[Value](self, value: Value) -> Value:
        """Return a copy of ``value`` with new arrays, or ``value`` itself if it references none."""
        key = id(value)
        if key not in self.memo:
            if not self.remaining_depth or isinstance(value, str | int | float):
                return value
            self.memo[key] = value, value  # terminates reference cycles
            with suppress(TypeError, AttributeError):  # it cannot be copied
                copier = _ArrayCopier(self.memo, self.remaining_depth - 1)
                self.memo[key] = value, _rebuild_value(value, copier)
        return self.memo[key][1]

    def copy_items[Key, Value](self, items: Iterable[tuple[Key, Value]]) -> dict[Key, Value]:
        """Return the copies of the values that reference an array, by key."""
        return {
            key: copied for key, value in items if (copied := self.copy_value(value)) is not value
        }


def _rebuild_value(value: object, copier: _ArrayCopier) -> object:
    """Rebuild ``value`` from copies of its parts. Return it unchanged if no part is copied."""
    if isinstance(value, np.ndarray | pd.Series | pd.DataFrame):
        return value.copy()
    if isinstance(value, jax.Array) and is_on_device(value):
        return _make_sharding_automatic(value)
    if isinstance(value, FunctionType):
        is_library = _is_library(value.__globals__.get("__name__"))
        return value if is_library else _rebuild_function(value, copier)
    if isinstance(value, _JITTED_FUNCTION_TYPE):  # the copy needs no jit: the model is compiled
        wrapped = getattr(value, "__wrapped__", value)
        return value if (copied := copier.copy_value(wrapped)) is wrapped else copied
    if isinstance(value, MethodType):
        method_parts = value.__func__, value.__self__
        copied_parts = copier.copy_value(method_parts)
        return value if copied_parts is method_parts else MethodType(*copied_parts)
    if isinstance(value, partial):
        call = value.func, value.args, value.keywords
        function, args, kwargs = copied_call = copier.copy_value(call)
        return value if copied_call is call else partial(function, *args, **kwargs)
    if isinstance(value, list | tuple):
        if not (copies := copier.copy_items(enumerate(value))):
            return value
        create_sequence = getattr(value, "_make", type(value))  # a named tuple has _make
        return create_sequence([copies.get(k, item) for k, item in enumerate(value)])
    if isinstance(value, type | ModuleType):
        return _rebuild_namespace(value, copier)
    return _rebuild_instance(value, copier)


def _rebuild_namespace(namespace: type | ModuleType, copier: _ArrayCopier) -> object:
    """Rebuild a class or module that holds data. Only its direct array attributes are copied."""
    attributes = vars(namespace)
    copies = copier.copy_items(
        item for item in attributes.items() if isinstance(item[1], np.ndarray)
    )
    if not copies:
        return namespace
    if isinstance(namespace, type):
        return type(namespace.__name__, (namespace,), copies)
    return SimpleNamespace(**{**attributes, **copies})


def _rebuild_instance(instance: object, copier: _ArrayCopier) -> object:
    """Rebuild a dict from its items, or any other object from its attributes."""
    items = instance.items() if isinstance(instance, dict) else _list_attributes(instance)
    copies = copier.copy_items(items)
    if not copies or (rebuilt := copy.copy(instance)) is instance:
        return instance
    for key, value in copies.items():
        if isinstance(rebuilt, dict):
            rebuilt[key] = value
        else:
            object.__setattr__(rebuilt, key, value)  # a frozen dataclass rejects setattr
    return rebuilt


def _list_attributes(instance: object) -> list[tuple[str, object]]:
    can_hold_data = isinstance(instance, SimpleNamespace | Messenger | Distribution)
    if not can_hold_data and _is_library(type(instance).__module__):
        return []
    slots = [(name, getattr(instance, name, None)) for name in getattr(instance, "__slots__", ())]
    return [*getattr(instance, "__dict__", {}).items(), *slots]


def _make_sharding_automatic(array: jax.Array) -> jax.Array:
    """Under explicit axes, most products are errors unless the caller has set the mesh."""
    sharding = array.sharding
    if not (isinstance(sharding, NamedSharding) and get_abstract_mesh().empty):
        return array
    mesh = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
    with use_devices():
        return jax.device_put(array, NamedSharding(mesh, sharding.spec))


def _rebuild_function(function: FunctionType, copier: _ArrayCopier) -> FunctionType:
    """Bind the same code to copies of its globals, closure and defaults."""
    scope, code = function.__globals__, function.__code__
    global_copies = copier.copy_items(
        (name, resolve_import(scope[name])) for name in _collect_names(code) if name in scope
    )
    cells, cell_values = dict(enumerate(function.__closure__ or ())), {}
    for k, cell in cells.items():
        with suppress(ValueError):  # the variable is not yet assigned
            cell_values[k] = cell.cell_contents
    cell_copies = copier.copy_items(cell_values.items())
    defaults = {key: getattr(function, key) for key in ("__defaults__", "__kwdefaults__")}
    default_copies = copier.copy_items(defaults.items())
    if not (global_copies or cell_copies or default_copies):
        return function
    cells |= {k: CellType(value) for k, value in cell_copies.items()}
    rebuilt = FunctionType(code, scope | global_copies, closure=tuple(cells.values()))
    for key, value in (vars(function) | defaults | default_copies).items():
        setattr(rebuilt, key, value)
    return rebuilt


def _collect_names(code: CodeType) -> set[str]:
    """Return the global and attribute names in ``code`` and in its nested functions."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_collect_names, nested))


def _is_library(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARY_NAMES
