"""The instructions of a compiled program, read from its text, and how often each runs."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*)?$")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([^\s,(){}]+)")


class Shape(NamedTuple):
    """One array's element type, such as `bf16`, and dimensions."""

    dtype: str
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) / 8 if bits else 1)


class Instruction(NamedTuple):
    """`name = shapes opcode(operands), attributes`. A tuple has several shapes."""

    name: str
    shapes: list[Shape]
    opcode: str
    operands: list["Instruction"]
    attributes: str

    @property
    def bytes(self) -> float:
        return sum(shape.bytes for shape in self.shapes)

    def attribute(self, pattern: str) -> str:
        """The first group of `pattern` in the attributes; empty if it is not there."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


class Program:
    """The text of an optimised HLO module, by computation."""

    def __init__(self, text: str):
        self._computations: dict[str, dict[str, Instruction]] = {}
        for line in text.splitlines():
            if opened := _COMPUTATION.match(line):
                known = self._computations[opened[2]] = {}
                if opened[1]:
                    self._entry = opened[2]
            elif found := _INSTRUCTION.match(line):
                name, result, opcode, operands, attributes = found.groups("")
                shapes = [
                    Shape(dtype, tuple(int(n) for n in dims.split(",") if n))
                    for dtype, dims in _ARRAY.findall(result)
                ]
                inputs = [known[operand] for operand in _NAME.findall(operands)]
                known[name] = Instruction(name, shapes, opcode, inputs, attributes)

    def fused(self, fusion: Instruction) -> list[Instruction]:
        """The instructions inside a fusion, its result last."""
        return list(self._computations[fusion.attribute(r"calls=%([^\s,]+)")].values())

    def steps(self, computation: str = "", times: int = 1) -> Iterator[tuple[Instruction, int]]:
        """Each instruction that runs, and how often. A loop that may end early counts once."""
        for instruction in self._computations[computation or self._entry].values():
            if instruction.opcode == "while":
                trips = int(instruction.attribute(r'"known_trip_count":\{"n":"(\d+)"') or 1)
                yield from self.steps(instruction.attribute(r"body=%([^\s,]+)"), times * trips)
            elif instruction.opcode in ("call", "conditional", "async-start"):
                callees = instruction.attribute(r"(?:to_apply|calls|computations)=(\{.*?\}|\S+)")
                for callee in _NAME.findall(callees):
                    yield from self.steps(callee, times)
            else:
                yield instruction, times
