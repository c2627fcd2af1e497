"""Reads the buckets: the prompt and context lengths that programs are compiled for."""

import os
from collections.abc import Mapping
from typing import Any

from specjax.engine.scheduling.cache_sizing import MAX_CONTEXT
from specjax.utils.errors import OptionError, is_integer, show

PROMPTS = "context_length_buckets"
TOKENS = "token_gen_buckets"
MAX_BUCKETS = 64


def source(options: Mapping[str, Any], name: str) -> str:
    """Where the buckets come from: the option `name` if it is set, or its environment variable."""
    return f"NEURON_{name.upper()}" if options.get(name) is None else name


def read_buckets(options: Mapping[str, Any], name: str) -> tuple[int, ...]:
    """The sizes in ascending order. There are none if the setting is unset or blank."""
    origin = source(options, name)
    given = options[name] if origin == name else os.environ.get(origin, "")
    listed = given
    if isinstance(given, str):
        words = filter(None, map(str.strip, given.split(",")))
        listed = [int(word) if word.isdecimal() and len(word) < 10 else word for word in words]
    if not isinstance(listed, list | tuple) or not all(
        is_integer(size) and 2 <= size <= MAX_CONTEXT for size in listed
    ):
        raise OptionError(
            f"{origin} must list whole numbers of tokens from 2 to {MAX_CONTEXT}, as in "
            f"'128,512,2048', but is {show(given)}."
        )
    sizes = set(map(int, listed))
    if len(sizes) > MAX_BUCKETS:
        raise OptionError(
            f"{origin} has {len(sizes)} buckets, but the limit is {MAX_BUCKETS}. Each is a "
            "program to compile, so give fewer."
        )
    return tuple(sorted(sizes))
