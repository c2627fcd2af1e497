"""Checks StableHLO against what AWS documents for the Neuron compiler and its JAX plugin.

The sources are the compiler's release notes with their operator table, its error codes, "Data
Types" and "JAX NeuronX Known Issues". An operation that they do not mention counts as unsupported.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from specjax.utils.errors import OptionError

# The operations that are supported without restriction.
_LISTED = set(
    """
    abs add all_gather and atan2 bitcast_convert broadcast broadcast_in_dim ceil clamp compare
    concatenate cosine divide exponential floor get_tuple_element iota log maximum
    minimum multiply negate not pad reshape reverse rsqrt select shift_right_logical sign sine slice
    sqrt subtract tanh transpose tuple
    """.split()  # noqa: SIM905
)
# The table lacks this one. The notes on the compiler's release 2.27 extend it to complex numbers,
# along with the other slices.
_LISTED.add("dynamic_slice")
# These only contain or place other operations, and are gone before the compiler sees the program.
_STRUCTURE = {"func.func", "func.call", "func.return", "stablehlo.return"}
_STRUCTURE |= {"sdy.mesh", "sdy.manual_computation", "sdy.return", "sdy.sharding_constraint"}
_TYPES = {"ui8", "i32", "ui32", "f16", "bf16", "f32"}
# "Data Types" lacks these two. But comparisons give flags, and AWS documents weights in int8.
_TYPES |= {"i1", "i8"}
_SUMMARIES = {"add", "multiply", "minimum", "maximum"}
_REDUCTIONS = "reduce", "reduce_window"
_INFINITIES = {"f32": np.uint32(0x7F800000), "bf16": np.uint16(0x7F80), "f16": np.uint16(0x7C00)}
_PLAIN_NAMES = {"case": "a conditional", "if": "a conditional", "rng": "a random generator"}
_PLAIN_NAMES["rng_bit_generator"] = _PLAIN_NAMES["rng"]

Operation = Any
Rule = Callable[[Operation], str | None]  # returns what is wrong with an operation, if anything


def _name(op: Operation) -> str:
    return op.name.removeprefix("stablehlo.")


def _element(value: Any) -> str:
    return str(value.type.element_type)


def _is_float(value: Any) -> bool:
    return "f" in _element(value)


def _producer(value: Any) -> Operation | None:
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def _made_by(value: Any, *names: str) -> bool:
    return (producer := _producer(value)) is not None and _name(producer) in names


def _is_constant(value: Any) -> bool:
    if _made_by(value, "broadcast_in_dim", "convert"):
        return _is_constant(value.owner.operands[0])
    return _made_by(value, "constant")


def _body(op: Operation, region: int = 0) -> list[Operation]:
    """The operations in one of its regions. The last is the return."""
    return [inner.operation for inner in op.regions[region].blocks[0]]


def _reduction(op: Operation) -> str | None:
    if len(op.results) > 1:
        return "over several operands, as argmax is"
    if not _is_constant(op.operands[1]):
        return "from a value that is not constant"
    combine = " and ".join(map(_name, _body(op)[:-1]))
    return None if combine in _SUMMARIES else f"with {combine!r}"


def _window(op: Operation) -> str | None:
    stated = [name for name in ("base_dilations", "window_dilations") if name in op.attributes]
    dilated = any(step != 1 for name in stated for step in op.attributes[name])
    return "that is dilated" if dilated else _reduction(op)


def _of_floats(op: Operation) -> str | None:
    return None if all(map(_is_float, (op.operands[0], *op.results))) else "of integers"


def _product(op: Operation) -> str | None:
    return "with an algorithm of its own" if "algorithm" in op.attributes else _of_floats(op)


def _scatter(op: Operation) -> str | None:
    """Neuron combines scattered values in float32, which would round integers."""
    if not (combine := " and ".join(map(_name, _body(op)[:-1]))):
        return None
    return _of_floats(op) if combine in _SUMMARIES else f"with {combine!r}"


def _gather(op: Operation) -> str | None:
    axes = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    sliced = set(axes.start_index_map) - set(axes.collapsed_slice_dims)
    return "of slices from a variable start" if sliced else None


def _update(op: Operation) -> str | None:
    return None if all(map(_is_constant, op.operands[2:])) else "at a variable index"


def _convert(op: Operation) -> str | None:
    """Neuron rounds where XLA truncates."""
    (given,) = op.operands
    (result,) = op.results
    to_integer = _is_float(given) and not _is_float(result) and _element(result) != "i1"
    return "of a fraction to an integer" if to_integer and not _made_by(given, "floor") else None


def _constant(op: Operation) -> str | None:
    """An infinity may start a reduction, but arithmetic on it can give NaN."""
    value = op.attributes["value"]
    (result,) = op.results
    if not _is_float(result) or all(_name(u.owner.operation) in _REDUCTIONS for u in result.uses):
        return None
    if value.is_splat:
        infinite = np.isinf(value.get_splat_value().value)
    else:  # MLIR prints a long constant as bytes, and an infinity in a short one as its bits
        infinite = _spells_infinity(str(value), _INFINITIES[_element(result)])
    return "that is infinite" if infinite else None


def _spells_infinity(text: str, infinity: Any) -> bool:
    if raw := re.search(r'"0x(\w+)"', text):
        bits = np.frombuffer(bytes.fromhex(raw[1]), infinity.dtype)
    else:
        bits = np.array([int(word, 16) for word in re.findall(r"\b0x\w+", text)], infinity.dtype)
    return bool((bits << 1 == infinity << 1).any())  # of either sign


def _loop(op: Operation) -> str | None:
    """A loop's counter must go from a constant to a constant, in constant steps."""
    test = _producer(_body(op)[-1].operands[0])
    if test is not None and _name(test) == "compare" and _is_constant(test.operands[1]):
        for number, counter in enumerate(op.regions[0].blocks[0].arguments):
            following = _body(op, 1)[-1].operands[number]
            if test.operands[0] == counter and _made_by(following, "add"):
                before, stride = following.owner.operands
                counts = before == op.regions[1].blocks[0].arguments[number]
                if counts and _is_constant(stride) and _is_constant(op.operands[number]):
                    return None
    return "whose length is not known beforehand"


def _custom_call(op: Operation) -> str | None:
    return f"to {op.attributes['call_target_name'].value!r}, a kernel or a callback"


_RESTRICTED: dict[str, Rule] = {
    "all_reduce": _of_floats,
    "constant": _constant,
    "convert": _convert,
    "custom_call": _custom_call,
    "dot_general": _product,
    "dynamic_update_slice": _update,
    "gather": _gather,
    "reduce": _reduction,
    "reduce_window": _window,
    "scatter": _scatter,
    "while": _loop,
}


def _walk(op: Operation) -> Iterator[Operation]:
    for region in op.regions:
        for block in region:
            for inner in block:
                yield inner.operation
                if _name(inner.operation) not in (*_REDUCTIONS, "sort"):
                    yield from _walk(inner.operation)


def _fault(op: Operation) -> str | None:
    name = _name(op)
    if name not in _LISTED and name not in _RESTRICTED and op.name not in _STRUCTURE:
        return f"{name!r} ({_PLAIN_NAMES[name]})" if name in _PLAIN_NAMES else repr(name)
    for value in (*op.operands, *op.results):
        if isinstance(value.type, ir.RankedTensorType):
            if _element(value) not in _TYPES:
                return f"the type {_element(value)}"
            if not value.type.has_static_shape:
                return "a dynamic shape"
    if name in _RESTRICTED and (reason := _RESTRICTED[name](op)):
        return f"{name!r} {reason}"
    return None


def unsupported(lowered: jax.stages.Lowered) -> dict[str, str]:
    """Maps each unsupported operation to its first place in the source, or to "" if unknown."""
    module: Any = lowered.compiler_ir("stablehlo")
    found: dict[str, str] = {}
    with module.context:
        for op in _walk(module.operation):
            if (fault := _fault(op)) and fault not in found:
                place = re.search(r'"([^"]+\.py)":(\d+)', str(op.location))
                found[fault] = f"{Path(place[1]).name}:{place[2]}" if place else ""
    return found


def check(name: str, lowered: jax.stages.Lowered) -> None:
    if found := unsupported(lowered):
        faults = "; ".join(f"{fault} at {at}" if at else fault for fault, at in found.items())
        raise OptionError(
            f"The program {name} cannot run on Neuron, since it uses {faults}. Choose another "
            "drafter or model: docs/neuron.md lists those that pass."
        )
