"""How an option is declared.

A set of options is a `TypedDict`, so that an editor shows them as the keywords of a call. Each
one's annotation carries a `Spec`, from which its check and its command-line flag derive.
"""

import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from specjax.utils.errors import check_choice, check_integer, check_number

Check = Callable[[str, Any], Any]  # takes the option's name and value, and returns the value


@dataclass(frozen=True)
class Spec:
    help: str
    check: Check | None = None  # None if it is checked where it is used, against the model
    metavar: str | None = None


class Declared(NamedTuple):
    type: Any
    spec: Spec


def declared_options(options: type) -> dict[str, Declared]:
    hints = typing.get_type_hints(options, include_extras=True)
    return {name: Declared(*typing.get_args(hint)) for name, hint in hints.items()}


def integer(low: int, high: float = float("inf")) -> Check:
    return partial(check_integer, low=low, high=high)


def number(low: float, high: float) -> Check:
    return partial(check_number, low=low, high=high)


def one_of(*choices: str) -> Check:
    return partial(check_choice, choices=choices)
