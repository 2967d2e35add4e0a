"""What is timed, in terms that both implementations can follow."""

import dataclasses
import json
import time
from collections.abc import Callable
from typing import NamedTuple

from fixedpoint_flow.support.options import Json

Call = Callable[[], float | None]
"""Does a case's work once and waits for it. Our updates return their loss."""

GENERATION = {"generate_1": 1, "generate_2": 2, "generate_4": 4, "teacher_32": 32}
UPDATES = {f"update_{stage}": stage for stage in ("online", "teacher", "offline", "elf_star")}
REUSE = "update_online_reuse"
# Those that matter most come first, since a time limit cuts the list short.
CASES = ("pass", *UPDATES, *GENERATION, "score", REUSE)
QUICK = {
    "update_teacher": ("matching", "teacher"),
    "update_online": ("matching", "online"),
    "update_matching": ("matching", "matching"),
    "update_paper_teacher": ("online", "teacher"),
    "update_paper_online": ("online", "online"),
}
"""The cases of the size `quick`: an experiment and its stage, as that preset trains it."""
DECODER_SHARE = 0.125


class Trunk(NamedTuple):
    """The size of a transformer."""

    depth: int
    width: int
    heads: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shape:
    """The sizes of a benchmark.

    Attributes:
      samples: the texts that are written or scored.
      rows, groups: the rows of an update, and the groups that we cut them into. On a CPU each group
        has a device of its own, as in the `quick` preset.
      folder: holds the GPT-2s, with random weights.
      precision: our setting of that name.
    """

    length: int
    network: Trunk
    bottleneck: int
    vocab_size: int
    encoder: Trunk
    judge: Trunk
    judge_vocab_size: int
    samples: int
    rows: int
    groups: int = 1
    folder: str = ""
    precision: str = "auto"

    @property
    def latent_dim(self) -> int:
        return self.encoder.width

    @property
    def group_size(self) -> int:
        return self.rows // self.groups

    @property
    def decoder_rows(self) -> int:
        return self.groups * max(1, round(DECODER_SHARE * self.group_size))

    @property
    def diagonal_rows(self) -> int:
        return self.groups * ((self.rows - self.decoder_rows) // self.groups // 2)

    @property
    def reuse(self) -> int:
        return max(n for n in (1, 2, 3, 4) if self.group_size % n == 0)

    @property
    def encoder_folder(self) -> str:
        return self._gpt2_folder(self.encoder, self.vocab_size)

    @property
    def judge_folder(self) -> str:
        return self._gpt2_folder(self.judge, self.judge_vocab_size)

    def _gpt2_folder(self, trunk: Trunk, vocab_size: int) -> str:
        return f"{self.folder}/{trunk.depth}x{trunk.width}-{vocab_size}"

    def texts(self) -> list[str]:
        """Texts of `length` tokens, for a tokenizer whose words are the numbers."""
        return [" ".join(str(i % 10) for i in range(self.length))] * self.samples


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A case that is compiled and ready to be timed.

    Attributes:
      call: does the case's work.
      figures: what is known without timing it, such as its `flops` and `compile_seconds`.
      repeats: how many times one call does the work.
      peak_bytes: gives the peak memory of an accelerator, or 0 on a CPU.
      needs_warming: whether each turn starts with a call that does not count. After a large case,
        the first call of a small one waits for fresh pages of memory.
      program: gives the compiled HLO of an update, whose kernels a profile names.
    """

    call: Call
    figures: Json
    repeats: int = 1
    peak_bytes: Callable[[], int] = int
    program: Callable[[], str | None] = str
    needs_warming: bool = False


def seconds_of(work: Callable[[], object]) -> float:
    """Does some work once, and returns the time that it took."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def print_line(**figures: object) -> None:
    """Prints figures as one line of JSON, with floats rounded to four digits."""
    rounded = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in figures.items()}
    print(json.dumps(rounded), flush=True)


_LARGE = Trunk(36, 1280, 20)
# fmt: off
SHAPES = {
    "tiny": Shape(length=8, network=Trunk(1, 16, 2), bottleneck=8, vocab_size=32,
                  encoder=Trunk(1, 8, 2), judge=Trunk(1, 8, 2), judge_vocab_size=32,
                  samples=2, rows=4),
    "small": Shape(length=32, network=Trunk(3, 96, 3), bottleneck=64, vocab_size=2048,
                   encoder=Trunk(2, 64, 2), judge=Trunk(6, 768, 12), judge_vocab_size=50257,
                   samples=32, rows=32, groups=2),
    "paper": Shape(length=1024, network=Trunk(12, 768, 12), bottleneck=128, vocab_size=50257,
                   encoder=_LARGE, judge=_LARGE, judge_vocab_size=50257, samples=1, rows=3),
}
# fmt: on
