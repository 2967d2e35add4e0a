"""What is timed, in terms that both implementations can follow."""

import contextlib
import dataclasses
import itertools
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fixedpoint_flow.support.options import Json

Call = Callable[[], float | None]
"""Does a case's work once and waits for it. Our updates return their loss."""

GENERATION = {"generate_1": 1, "generate_2": 2, "generate_4": 4, "teacher_32": 32}
UPDATES = {f"update_{stage}": stage for stage in ("online", "teacher", "offline", "elf_star")}
REUSE = "update_online_reuse"
# Those that matter most come first, since a time limit cuts the list short.
CASES = ("pass", *UPDATES, *GENERATION, "score", REUSE)
DECODER_SHARE = 0.125
_LONG_SECONDS = 30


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


class Stopwatch:
    """Times a case. What happens under `compiling` is kept apart."""

    def __init__(self) -> None:
        self.figures: Json = {"compile_seconds": 0.0}

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.figures["compile_seconds"] += time.perf_counter() - start

    def measure(self, call: Call, seconds: float) -> Json:
        """The median of as many calls as start within `seconds`, and the process's peak memory.

        A first call can cost seconds more than the rest, so it counts only if it is long.
        """
        times: list[float] = []
        for number in itertools.count():
            start = time.perf_counter()
            loss = call()
            taken = time.perf_counter() - start
            times += [taken] if number or taken > _LONG_SECONDS else []
            if times and sum(times) >= seconds:
                break
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        found = {"seconds": statistics.median(times), "peak_gb": peak / 1e9}
        return self.figures | found | ({} if loss is None else {"loss": loss})
