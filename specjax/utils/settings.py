"""Describes the settings of a user's object, so that a change of them is noticed."""

import hashlib
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np


def settings_of(value: object, base: type) -> dict[str, Any]:
    """The attributes of `value`, and those of its classes below `base` that are not methods."""
    found: dict[str, Any] = {}
    for owner in reversed(type(value).__mro__):
        if owner not in base.__mro__:
            found |= {
                name: each
                for name, each in vars(owner).items()
                if not name.startswith("_") and not hasattr(each, "__get__")
            }
    return {name: described(each) for name, each in (found | vars(value)).items()}


def described(value: Any) -> Any:
    """Unlike `repr`, it has all of an array's entries, and no function's address."""
    if isinstance(value, Mapping):
        return {repr(key): described(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(described, value))
    if inspect.isroutine(value) or inspect.isclass(value):
        return f"{value.__module__}:{value.__qualname__}"
    if getattr(value, "ndim", 0):
        array = np.asarray(value)
        return f"{array.dtype}{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"
    return repr(value)
