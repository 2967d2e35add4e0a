"""A floor under the time that a compiled program takes on a card, and the bytes it exchanges.

Matrix products and attention are charged their FLOPs, and every other kernel the bytes that it
reads and writes. Launching kernels and communication are free, so a real card takes longer.
"""

import collections
import math
import re
from typing import NamedTuple

from fixedpoint_flow.core.chips import STAND_IN
from fixedpoint_flow.hardware.cards import Card
from fixedpoint_flow.hardware.hlo import Instruction, Program

_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")
_PARTIAL_READS = ("slice", "dynamic-slice", "gather")
_ATTENTION_BACKWARD = 2.5


class Roofline(NamedTuple):
    """Holds a lower bound on a program's time on each device, by kind of work.

    Attributes:
      products: the seconds in matrix products.
      attention: the seconds in fused attention.
      memory_bound: the seconds in all other kernels.
      exchanged: the bytes of each kind of collective, such as `all-reduce`.
    """

    products: float
    attention: float
    memory_bound: float
    exchanged: dict[str, float]

    @property
    def seconds(self) -> float:
        """Returns the total time of the three kinds of work."""
        return self.products + self.attention + self.memory_bound


def _product_seconds(product: Instruction, card: Card) -> float:
    left = product.operands[0].shapes[0]
    axes = product.attribute(r"lhs_contracting_dim\w*\W+?([\d\",]+)")
    inner = math.prod(left.dims[int(axis)] for axis in re.findall(r"\d+", axes))
    if left.dtype != "f32":
        tflops = card.bfloat16_tflops
    elif product.attribute(r"(?i)operand_precision\W+(highest)"):
        tflops = card.float32_tflops
    else:
        tflops = card.tf32_tflops
    return 2 * product.shapes[0].size * inner / (tflops * 1e12)


def _attention_seconds(call: Instruction, card: Card) -> float:
    queries, keys = (operand.shapes[0] for operand in call.operands[:2])
    flops = 4.0 * queries.size * keys.dims[-3]
    if call.attribute(r'custom_call_target="\S*(causal)'):
        flops /= 2
    if call.attribute(r'custom_call_target="\S*(backward)'):
        flops *= _ATTENTION_BACKWARD
    return flops / (card.attention_tflops * 1e12)


def _source(instruction: Instruction) -> Instruction:
    return _source(instruction.operands[0]) if instruction.opcode == "bitcast" else instruction


def _bytes_moved(body: list[Instruction]) -> float:
    """Returns the bytes that a kernel reads and writes, given its instructions, the result last.

    A kernel reads only the parts that it slices, and updates slices in place.
    """
    inside = {i.name for i in body if i.opcode != "parameter"}
    read: dict[str, float] = collections.defaultdict(float)
    for user in (i for i in body if i.opcode != "bitcast"):
        for place, operand in enumerate(map(_source, user.operands)):
            if operand.name in inside or (place, user.opcode) == (0, "dynamic-update-slice"):
                continue
            part = user.bytes if place == 0 and user.opcode in _PARTIAL_READS else operand.bytes
            read[operand.name] = min(read[operand.name] + part, operand.bytes)
    results = map(_source, body[-1].operands if body[-1].opcode == "tuple" else body[-1:])
    written = (r.operands[1] if r.opcode == "dynamic-update-slice" else r for r in results)
    return sum(read.values()) + sum(part.bytes for part in written)


def charge(program: Program, instruction: Instruction, card: Card) -> tuple[str, float]:
    """Computes the cost of running one instruction once.

    Args:
      program: the program that holds the instruction.
      instruction: the instruction to charge.
      card: the GPU whose rates apply.

    Returns:
      The name of a time field of `Roofline` and the seconds; or a collective's name and its bytes.
    """
    collective = instruction.opcode.removesuffix("-start")
    if collective in _COLLECTIVES:
        sizes = [shape.bytes for shape in instruction.shapes]
        given = sum(operand.bytes for operand in instruction.operands)
        # The start of a gather lists its operands before its results.
        gathered = sum(sizes[-len(instruction.operands) :])
        return collective, gathered if collective == "all-gather" else given
    if instruction.opcode in _FREE or instruction.opcode.endswith("-done"):
        return "memory_bound", 0.0
    library = instruction.attribute(r'custom_call_target="([^"]+)"')
    if library.startswith(STAND_IN):
        return "attention", _attention_seconds(instruction, card)
    body = program.fused(instruction) if instruction.opcode == "fusion" else [instruction]
    products = [i for i in body if i.opcode == "dot" or i.attribute(r'target="(__cublas)')]
    if products:
        return "products", sum(_product_seconds(product, card) for product in products)
    return "memory_bound", _bytes_moved(body) / (card.memory_tbps * 1e12)


def estimate(text: str, card: Card) -> Roofline:
    """Computes the roofline of a compiled program.

    Args:
      text: the result of `Compiled.as_text()`.
      card: the GPU whose rates apply.

    Returns:
      The time and the exchanged bytes of one call, on each device.
    """
    program = Program(text)
    totals: dict[str, float] = collections.defaultdict(float)
    for instruction, times in program.steps():
        kind, amount = charge(program, instruction, card)
        totals[kind] += times * amount
    exchanged = {kind: totals[kind] for kind in _COLLECTIVES if totals[kind]}
    return Roofline(totals["products"], totals["attention"], totals["memory_bound"], exchanged)
