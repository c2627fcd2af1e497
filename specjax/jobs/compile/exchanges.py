"""Finds what a program exchanges with other devices, in its lowered form."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from specjax.core.arrays import size_in_bytes
from specjax.core.parallel.message import Message

_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "collective_permute")


class Collective(NamedTuple):
    """An exchange among the shards of one stage."""

    name: str
    size: int  # of its result, in bytes


class Sent(NamedTuple):
    """What a stage's shards send to the next stage, together."""

    activation_bytes: int  # with the taps
    num_taps: int
    index_bytes: int  # the tokens' positions, masks and pages


def find_collectives(lowered: jax.stages.Lowered) -> tuple[Collective, ...]:
    """In the order in which they run. One inside a loop counts once."""
    module: Any = lowered.compiler_ir("stablehlo")
    functions = {op.name.value: op for op in module.body if op.operation.name == "func.func"}
    return tuple(_collectives_in(functions["main"].operation, functions, {}))


def _collectives_in(
    op: Any, functions: dict[str, Any], by_function: dict[str, list[Collective]]
) -> Iterator[Collective]:
    name = op.name.removeprefix("stablehlo.")
    if name in _COLLECTIVES:
        yield Collective(name, sum(_size(result.type) for result in op.results))
    elif name == "func.call":
        callee = op.attributes["callee"].value
        if callee not in by_function:
            found = _collectives_in(functions[callee].operation, functions, by_function)
            by_function[callee] = list(found)
        yield from by_function[callee]
    else:
        for block in (block for region in op.regions for block in region):
            for inner in block:
                yield from _collectives_in(inner.operation, functions, by_function)


def _size(tensor: Any) -> int:
    bits = int(re.findall(r"\d+", str(tensor.element_type))[0])
    return math.prod(tensor.shape) * max(bits // 8, 1)


def find_sent(results: Any) -> Sent | None:
    """Takes the shapes of a program's results."""
    for leaf in jax.tree.leaves(results, is_leaf=lambda each: isinstance(each, Message)):
        if isinstance(leaf, Message):
            activations, metadata = leaf.content_shapes
            return Sent(size_in_bytes(activations), len(activations.taps), size_in_bytes(metadata))
    return None
