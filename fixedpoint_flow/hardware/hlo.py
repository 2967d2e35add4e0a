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
    """Describes one array of a compiled program.

    Attributes:
      dtype: the element type as HLO spells it, such as `bf16`.
      dims: the dimensions.
    """

    dtype: str
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        """Returns the number of elements."""
        return math.prod(self.dims)

    @property
    def bytes(self) -> float:
        """Returns the array's size in bytes."""
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) / 8 if bits else 1)


class Instruction(NamedTuple):
    """Holds one line of HLO: `name = shapes opcode(operands), attributes`.

    Attributes:
      name: the name, without its `%`.
      shapes: the shape of the result. A tuple has several shapes.
      opcode: the operation, such as `dot`.
      operands: the instructions whose results are the inputs.
      attributes: the rest of the line, unparsed.
    """

    name: str
    shapes: list[Shape]
    opcode: str
    operands: list["Instruction"]
    attributes: str

    @property
    def bytes(self) -> float:
        """Returns the size of the instruction's results in bytes."""
        return sum(shape.bytes for shape in self.shapes)

    def attribute(self, pattern: str) -> str:
        """Searches the instruction's attributes.

        Args:
          pattern: a regular expression with a group.

        Returns:
          The first group of the first match, or an empty string if nothing matches.
        """
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


class Program:
    """Parses an optimised HLO module into its computations.

    Args:
      text: the result of `Compiled.as_text()`.
    """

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
        """Looks inside a fusion.

        Args:
          fusion: an instruction whose opcode is `fusion`.

        Returns:
          The fused instructions, with the result last.
        """
        return list(self._computations[fusion.attribute(r"calls=%([^\s,]+)")].values())

    def steps(self, computation: str = "", times: int = 1) -> Iterator[tuple[Instruction, int]]:
        """Walks through the instructions that run, following loops, calls and all branches.

        A loop whose trip count is not known counts once.

        Args:
          computation: the name of the computation to walk, by default the entry.
          times: how often that computation runs.

        Yields:
          Each instruction, and how often it runs.
        """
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
