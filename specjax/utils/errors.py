"""The errors a user can cause, and the checks that raise them."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np


class SpecjaxError(Exception):
    """Bad input. The message says what arrived, what was expected and what to do."""


class OptionError(SpecjaxError, ValueError):
    """An option is misspelt, out of range or at odds with another."""


class NoRoomError(OptionError):
    """The weights or the KV cache do not fit in memory."""


class PromptError(SpecjaxError, ValueError):
    """A prompt cannot be run."""


class CheckpointError(SpecjaxError):
    """A checkpoint is out of reach, damaged or unsupported."""


_brief = reprlib.Repr()
_brief.maxstring = 100
_brief.maxother = 100


def show(value: object) -> str:
    """Formats a value for an error message: shortened, with control characters escaped."""
    try:
        return _brief.repr(value)
    except ValueError:  # Python limits the digits of an integer that it prints
        return "a number too long to print"


def show_some(names: Collection[str], limit: int = 4) -> str:
    """Formats the first `limit` names in sorted order, and counts the rest."""
    shown = ", ".join(show(name) for name in sorted(names)[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def summary(error: BaseException) -> str:
    """The first line of another library's error."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def check_integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if not is_integer(value) or not low <= value <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise OptionError(f"{name} must be an integer {bounds}, but got {show(value)}.")
    return int(value)


def check_number(name: str, value: Any, low: float, high: float) -> float:
    if not is_number(value) or not low <= value <= high:
        raise OptionError(
            f"{name} must be a number from {low:g} to {high:g}, but got {show(value)}."
        )
    return float(value)


def check_layers(name: str, value: Any, depth: int) -> tuple[int, ...]:
    """Checks a list of distinct layer ids from 0 to `depth`, and returns it sorted."""
    if not isinstance(value, list | tuple | range) or not value:
        raise OptionError(f"{name} must be a list of layer numbers, but got {show(value)}.")
    layers = [check_integer(f"For this model, each of {name}", each, 0, depth) for each in value]
    if len(set(layers)) < len(layers):
        raise OptionError(f"{name} must name each layer once, but got {show(value)}.")
    return tuple(sorted(layers))


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise OptionError(f"{name} must be True or False, but got {show(value)}.")
    return bool(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(
            f"{name} must be one of {', '.join(map(repr, choices))}, but got {show(value)}."
        )
    return value


def check_names(given: Iterable[str], known: Collection[str], owner: str) -> None:
    """Refuses an option that the function `owner` does not know, and suggests a close one."""
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise OptionError(
                f"{show(name)} is not an option of {owner}.{hint} "
                f"The options are: {', '.join(known) or 'none'}."
            )
