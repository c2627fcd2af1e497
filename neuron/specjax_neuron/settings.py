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
    """Those that are set."""
    own = options.get("platform_options") or {}
    for name in own.keys() & overrides.KEYS:
        raise OptionError(
            f"{name!r} is a key of {overrides.NAME}. Write "
            f"platform_options={{{overrides.NAME!r}: {{{name!r}: ...}}}}."
        )
    check_names(map(str, own), OPTIONS, "the Neuron platform")
    return {overrides.NAME: {}} | {name: value for name, value in own.items() if value is not None}


def translate(options: Mapping[str, Any]) -> dict[str, Any]:
    settled, own = dict(options), own_options(options)
    for name, value, origin in overrides.implied_options(own[overrides.NAME]):
        _set(settled, name, value, origin)
    own[overrides.NAME] = overrides.without_implied(own[overrides.NAME])
    if _TREE in own:
        _set_tree(settled, own.pop(_TREE))
    if isinstance(settled.get("dtype"), str) and settled["dtype"] == "auto":
        settled["dtype"] = "float32"
    if settled.get("data_parallel") is None:  # cores that are not connected cannot form a mesh
        settled["data_parallel"] = 1

    length: Any = settled.get("max_model_len")
    largest = buckets.read_buckets(own, buckets.TOKENS)[-1:]
    if largest and is_integer(length) and length > largest[0]:
        raise OptionError(
            f"Sequences of up to {length} tokens are asked for, but the largest bucket of "
            f"{buckets.source(own, buckets.TOKENS)} holds {largest[0]}. Add a larger one, or lower "
            "max_model_len."
        )
    return settled | {"platform_options": own}


def _set(options: dict[str, Any], name: str, value: Any, origin: str) -> None:
    given = options.get(name)
    if name.endswith("dtype"):
        given = type_name(name, given, *["int8"] * (name == "kv_dtype"))
    if given is not None and given != value:
        raise OptionError(
            f"{origin} asks for {name}={show(value)}, but that is set to {show(given)}. Give one."
        )
    options[name] = value


def _set_tree(options: dict[str, Any], tree: Any) -> None:
    """vLLM wanted `num_speculative_tokens` beside a tree, so one that describes it is accepted."""
    if isinstance(read_shape(None, tree), DynamicTree):
        raise OptionError(f"{_TREE} is a static tree. Give {show(tree)} as the option `tree`.")
    shape, length = parse_tree(tree), options.get("num_speculative_tokens")
    if options.get("tree") is not None:
        raise OptionError(f"Both tree and {_TREE} set the draft's shape. Give one.")
    fitting = shape.depth, shape.depth + 1, shape.size - 1, shape.size
    if length is not None and not (is_integer(length) and length in fitting):
        raise OptionError(
            f"{_TREE} drafts {shape.size - 1} tokens in {shape.depth} levels, but "
            f"num_speculative_tokens is {show(length)}. Leave that out."
        )
    options |= {"tree": tree, "num_speculative_tokens": None}
