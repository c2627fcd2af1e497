"""Turns the settings of vLLM's transformers-neuronx loader into an engine's options."""

from collections.abc import Mapping
from typing import Any

from specjax.core.tree_shape import DynamicTree
from specjax.engine.policy.tree_notation import parse_tree, read_shape
from specjax.models.loading.precision import type_name
from specjax.utils.errors import OptionError, check_names, is_integer, show
from specjax_neuron import buckets, overrides

_TREE = "speculative_token_tree"
OPTIONS = overrides.NAME, _TREE, buckets.PROMPTS, buckets.TOKENS


def own_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Checks `platform_options`, and returns those that are set."""
    neuron_options = options.get("platform_options") or {}
    misplaced = [name for name in neuron_options if name in overrides.KEYS]
    if misplaced:
        name = misplaced[0]
        raise OptionError(
            f"{name!r} is a key of {overrides.NAME}. Write "
            f"platform_options={{{overrides.NAME!r}: {{{name!r}: ...}}}}."
        )
    check_names(map(str, neuron_options), OPTIONS, "the Neuron platform")
    return {overrides.NAME: {}} | {
        name: value for name, value in neuron_options.items() if value is not None
    }


def translate(options: Mapping[str, Any]) -> dict[str, Any]:
    """Expands `platform_options` into the engine options that they imply. Idempotent."""
    resolved = dict(options)
    neuron_options = own_options(options)
    for name, value, origin in overrides.implied_options(neuron_options[overrides.NAME]):
        _set(resolved, name, value, origin)
    neuron_options[overrides.NAME] = overrides.without_implied(neuron_options[overrides.NAME])
    if _TREE in neuron_options:
        _set_tree(resolved, neuron_options.pop(_TREE))
    if isinstance(resolved.get("dtype"), str) and resolved["dtype"] == "auto":
        resolved["dtype"] = "float32"
    # One replica is the default, since cores that are not connected cannot form a mesh.
    if resolved.get("data_parallel") is None:
        resolved["data_parallel"] = 1

    length: Any = resolved.get("max_model_len")
    largest = max(buckets.read_buckets(neuron_options, buckets.TOKENS), default=None)
    if largest is not None and is_integer(length) and length > largest:
        raise OptionError(
            f"Sequences of up to {length} tokens are asked for, but the largest bucket of "
            f"{buckets.source(neuron_options, buckets.TOKENS)} holds {largest}. Add a larger one, "
            "or lower max_model_len."
        )
    return resolved | {"platform_options": neuron_options}


def _set(options: dict[str, Any], name: str, value: Any, origin: str) -> None:
    """Sets an option as the key `origin` asks, unless the user has given it another value."""
    given = options.get(name)
    if name == "kv_dtype":
        given = type_name(name, given, "int8")
    elif name == "dtype":
        given = type_name(name, given)
    if given is not None and given != value:
        raise OptionError(
            f"{origin} asks for {name}={show(value)}, but that is set to {show(given)}. Give one."
        )
    options[name] = value


def _set_tree(options: dict[str, Any], tree: Any) -> None:
    """Sets `tree` from `speculative_token_tree`.

    vLLM required `num_speculative_tokens` beside a tree, so a value that describes the tree is
    accepted.
    """
    if isinstance(read_shape(None, tree), DynamicTree):
        raise OptionError(f"{_TREE} is a static tree. Give {show(tree)} as the option `tree`.")
    shape = parse_tree(tree)
    length = options.get("num_speculative_tokens")
    if options.get("tree") is not None:
        raise OptionError(f"Both tree and {_TREE} set the draft's shape. Give one.")
    fitting = shape.depth, shape.depth + 1, shape.size - 1, shape.size
    if length is not None and not (is_integer(length) and length in fitting):
        raise OptionError(
            f"{_TREE} drafts {shape.size - 1} tokens in {shape.depth} levels, but "
            f"num_speculative_tokens is {show(length)}. Leave that out."
        )
    options |= {"tree": tree, "num_speculative_tokens": None}
