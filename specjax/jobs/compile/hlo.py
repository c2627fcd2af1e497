"""Parses the text of a compiled XLA program, as far as counting its work needs."""

import math
import re
from dataclasses import dataclass

_COMPUTATION = re.compile(r"(ENTRY )?%([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_NAME = re.compile(r"%([\w.-]+)")
_ARRAY = re.compile(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLEES = re.compile(
    r"\b(?:calls|to_apply|body|condition|true_computation|false_computation|branch_computations)="
    r"(\{[^}]*\}|%[\w.-]+)"
)


@dataclass(frozen=True)
class Instruction:
    """`elements` and `size`, in bytes, are those of all its results together."""

    name: str
    opcode: str
    operands: tuple[str, ...]
    elements: int
    size: int
    attributes: str

    @property
    def callees(self) -> list[str]:
        """The names of the computations that it calls."""
        return _NAME.findall(" ".join(_CALLEES.findall(self.attributes)))

    def quoted(self, attribute: str) -> str:
        """The value of an attribute that is a string, or "" if it has none."""
        match = re.search(rf'\b{attribute}="([^"]*)"', self.attributes)
        return match[1] if match else ""


Computation = dict[str, Instruction]  # by name; an instruction comes after its operands


@dataclass(frozen=True)
class Module:
    computations: dict[str, Computation]
    entry: str


def parse(text: str) -> Module:
    computations: dict[str, Computation] = {}
    current: Computation = {}
    entry = ""
    for line in text.split("\n"):
        if header := _COMPUTATION.match(line):
            current = computations.setdefault(header[2], {})
            if header[1]:
                entry = header[2]
        elif match := _INSTRUCTION.match(line):
            current[match[1]] = _instruction(*match.groups(""))
    if not entry:
        raise ValueError("The text is no compiled XLA program: it has no entry computation.")
    return Module(computations, entry)


def _instruction(name: str, result: str, opcode: str, operands: str, rest: str) -> Instruction:
    elements = 0
    bits = 0
    for width, dimensions in _ARRAY.findall(result):
        count = math.prod(int(size) for size in dimensions.split(",") if size)
        elements += count
        bits += count * int(width or 8)  # a `pred` takes a byte
    return Instruction(name, opcode, tuple(_NAME.findall(operands)), elements, bits // 8, rest)
