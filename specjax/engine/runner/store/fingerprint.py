"""A digest of everything that tracing could read from a value.

Code is identified by its name, which is sound only where the rest of a key covers the code itself:
specjax's by its sources, and a few libraries' by their versions. Any other code could read any
file or global, so a value that holds some has no fingerprint.
"""

import enum
import functools
import hashlib
import sys
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import PyTreeDef

from specjax.ops.pallas.trials import Trials
from specjax.utils.sources import PACKAGES

# Their functions and types may be named. Their objects may hold state that cannot be seen.
_LIBRARIES = ("builtins", "flax", "jax", "ml_dtypes", "numpy")
_BY_REPR = (type(None), bool, int, float, str, bytes, range)
_CONTAINERS = (tuple, list, dict, set, frozenset)
# Every NNX module has these: the trace that may change it, and which attributes are its children.
_FLAX_BOOKKEEPING = ("PytreeState", "HashableMapping")


class OpaqueError(Exception):
    """A value has no fingerprint. The message names the part that is in the way."""


class Fingerprint:
    """Reads a value once. Of all that it holds, only the verdicts of trials change later.

    Arrays count with their values. Use `without_values` for those that are arguments.
    """

    def __init__(self, value: Any) -> None:
        walk = _Walk()
        try:
            self._lasting = walk.digest(value)
        except RecursionError as error:
            raise OpaqueError("a value that holds itself") from error
        self._trials = walk.trials

    def current(self) -> str:
        return hashlib.sha256(repr((self._lasting, self._trials)).encode()).hexdigest()


def fingerprint(value: Any) -> str:
    return Fingerprint(value).current()


def without_values(modules: Any) -> Any:
    """What a program knows of modules that are its arguments: all but their weights' values."""
    weights, structure = jax.tree.flatten(modules)
    return structure, [f"{jax.typeof(each)!r} {getattr(each, 'format', '')}" for each in weights]


class _Walk:
    def __init__(self) -> None:
        # By id, since every layer holds the same config. Keeping the value keeps its id unique.
        self._seen: dict[int, tuple[Any, str]] = {}
        self.trials: list[Trials] = []

    def digest(self, value: Any) -> str:
        if type(value) in _BY_REPR:
            return repr(value)
        if id(value) not in self._seen:
            text = repr(self._describe(value))
            self._seen[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
        return self._seen[id(value)][1]

    def _describe(self, value: Any) -> Any:
        if type(value) is Trials:
            self.trials.append(value)
            return "trials", len(self.trials)
        if isinstance(value, np.dtype):
            return "dtype", repr(value)
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return _describe_array(value)
        if isinstance(value, PyTreeDef):
            return "pytree", self.digest(value.node_data()), self._items(value.children())
        if isinstance(value, jax.Device):
            return "device", repr(value), value.device_kind, value.client.platform_version
        if isinstance(value, Mesh):
            return "mesh", repr(value), self.digest(value.devices.tolist())
        if type(value) is functools.partial:
            return "partial", self.digest((value.func, value.args, value.keywords))
        if value is type(None):  # which `builtins` does not name
            return "NoneType"
        if isinstance(value, ModuleType) or hasattr(value, "__qualname__"):
            return "code", _name_of(value, (*PACKAGES, *_LIBRARIES))
        if type(value) in _CONTAINERS:
            return type(value).__name__, self._items(value)
        if type(value).__module__.startswith("flax.") and type(value).__name__ in _FLAX_BOOKKEEPING:
            return "flax"

        name = _name_of(type(value), PACKAGES)
        if isinstance(value, enum.Enum):
            return name, value.name
        if isinstance(value, _CONTAINERS):
            return name, self._items(value), self.digest(_attributes(value))
        if not hasattr(value, "__dict__") or type(value).__new__ is not object.__new__:
            raise OpaqueError(f"{name}, whose state is not all in its attributes")
        return name, self.digest(_attributes(value))

    def _items(self, container: Any) -> list[Any]:
        if isinstance(container, dict):
            return [(self.digest(key), self.digest(item)) for key, item in container.items()]
        digests = [self.digest(item) for item in container]
        return sorted(digests) if isinstance(container, set | frozenset) else digests


def _describe_array(array: Any) -> Any:
    values = np.asarray(array)
    if values.dtype.hasobject:
        raise OpaqueError("an array of objects")
    is_weak = getattr(array, "weak_type", False)
    content = hashlib.sha256(values.tobytes()).hexdigest()
    return type(array).__name__, repr(values.dtype), values.shape, is_weak, content


def _attributes(value: Any) -> dict[str, Any]:
    """Leaves out cached properties, which follow from the rest and appear only on use."""
    return {
        name: attribute
        for name, attribute in sorted(getattr(value, "__dict__", {}).items())
        if not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


def _name_of(code: Any, packages: tuple[str, ...]) -> str:
    """The name under which one of `packages` holds this very module, class or function.

    A closure, a lambda, a bound method or a wrapper that has borrowed a name has no such name.
    """
    if isinstance(code, ModuleType):
        module, path = code.__name__, []
    else:
        module, path = str(getattr(code, "__module__", "")), code.__qualname__.split(".")
    found = sys.modules.get(module)
    for part in path:
        found = getattr(found, part, None)
    name = ".".join([module, *path])
    if found is not code or module.partition(".")[0] not in packages:
        raise OpaqueError(name)
    return name
