"""Counts what a compiled program launches on its device, and the bytes that each launch reads."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax

from specjax.jobs.compile.hlo import Computation, Instruction, Module, parse

_PALLAS_TARGET = re.compile(r"mosaic_gpu|tpu_custom_call|triton")
# Pallas's `cost_estimate`. A GPU's program writes the quotation mark after the key as \22.
_STATED_BYTES = re.compile(r'bytes_accessed(?:\\22|")\s*:\s*"?(\d+)')
_UPDATED_OPERAND = re.compile(r"\{[\d,]*\}: \((\d+), \{\}\)")  # in `output_to_operand_aliasing`

_CONTROL_FLOW = ("call", "conditional", "while")
# These only name memory or order other instructions, so the device does nothing for them.
_NO_WORK = (
    "add-dependency",
    "after-all",
    "bitcast",
    "constant",
    "get-tuple-element",
    "opt-barrier",
    "parameter",
    "tuple",
)
_READS_PART = ("slice", "dynamic-slice", "gather")  # of the first operand
_UPDATES_IN_PLACE = ("dynamic-update-slice", "scatter")  # the first operand


class Launch(NamedTuple):
    """A "kernel" is written in Pallas, and a "library" call is one such as cuBLAS's.

    `bytes_read` is an upper bound, but it leaves attention's reads out: they follow the context.
    """

    name: str  # a kernel's own, a library call's target, or XLA's name without its number
    kind: Literal["kernel", "library", "fusion", "copy", "other"]
    bytes_read: int


@dataclass(frozen=True)
class Launches:
    """Each launch in a branch or in a loop's body is counted once."""

    launches: tuple[Launch, ...]  # in the order in which they run
    conditionals: int
    whiles: int

    def __len__(self) -> int:
        return len(self.launches)

    @property
    def by_name(self) -> Counter[str]:
        return Counter(launch.name for launch in self.launches)

    @property
    def bytes_read(self) -> int:
        return sum(launch.bytes_read for launch in self.launches)


def count_launches(compiled: jax.stages.Compiled) -> Launches:
    module = parse(compiled.as_text() or "")
    launches = []
    opcodes: Counter[str] = Counter()
    for instruction, computation in _walk(module, module.entry):
        opcodes[instruction.opcode] += 1
        if _is_launch(instruction):
            launches.append(_describe(instruction, computation, module))
    return Launches(tuple(launches), opcodes["conditional"], opcodes["while"])


def _walk(module: Module, name: str) -> Iterator[tuple[Instruction, Computation]]:
    """A computation's instructions, with those of its calls, branches and loops."""
    computation = module.computations[name]
    for instruction in computation.values():
        yield instruction, computation
        if instruction.opcode in _CONTROL_FLOW:
            for callee in instruction.callees:
                yield from _walk(module, callee)


def _is_launch(instruction: Instruction) -> bool:
    if instruction.opcode in (*_NO_WORK, *_CONTROL_FLOW):
        return False
    if instruction.opcode.endswith("-done"):  # its "-start" is the launch
        return False
    return instruction.quoted("custom_call_target") != "AllocateBuffer"


def _describe(instruction: Instruction, computation: Computation, module: Module) -> Launch:
    operands = [computation[name] for name in instruction.operands]
    name = re.sub(r"(\.\d+|\.clone)+$", "", instruction.name)
    if instruction.opcode == "fusion":
        fused = module.computations[instruction.callees[0]]
        return Launch(name, "fusion", _fusion_reads(fused))

    target = instruction.quoted("custom_call_target")
    if _PALLAS_TARGET.search(target):
        return _describe_kernel(instruction, operands)
    size = sum(
        operand.size
        * _elements_read(instruction, index, operand, instruction.elements)
        // max(operand.elements, 1)
        for index, operand in enumerate(operands)
    )
    if target:
        return Launch(target, "library", size)
    return Launch(name, "copy" if instruction.opcode.startswith("copy") else "other", size)


def _describe_kernel(instruction: Instruction, operands: list[Instruction]) -> Launch:
    """A kernel takes whole arrays, such as all experts, of which it may read only a part."""
    scopes = instruction.quoted("op_name").split("/")
    name = scopes[-2] if len(scopes) > 1 else instruction.name  # the last is Pallas's primitive
    if stated := _STATED_BYTES.search(instruction.attributes):
        return Launch(name, "kernel", int(stated[1]))
    if name.startswith("attend"):
        return Launch(name, "kernel", 0)
    updated = {int(index) for index in _UPDATED_OPERAND.findall(instruction.attributes)}
    size = sum(operand.size for index, operand in enumerate(operands) if index not in updated)
    return Launch(name, "kernel", size)


def _fusion_reads(fused: Computation) -> int:
    """Works back from the results, since a fusion computes only the elements that they need."""
    needed: Counter[str] = Counter()
    size = 0
    for instruction in reversed(fused.values()):
        elements = min(needed.get(instruction.name, instruction.elements), instruction.elements)
        if instruction.opcode == "parameter":
            size += instruction.size * elements // max(instruction.elements, 1)
        for index, name in enumerate(instruction.operands):
            needed[name] += _elements_read(instruction, index, fused[name], elements)
    return size


def _elements_read(user: Instruction, index: int, operand: Instruction, produced: int) -> int:
    """How much of its operand number `index` the `user` reads to produce some of its elements."""
    if index == 0 and user.opcode in _UPDATES_IN_PLACE:
        return 0
    if index == 0 and user.opcode in _READS_PART:
        return produced
    if operand.elements == user.elements:  # such as an elementwise operation or a transpose
        return produced
    return operand.elements
