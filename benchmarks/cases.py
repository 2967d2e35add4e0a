"""What is timed, in terms that both implementations can follow."""

import contextlib
import dataclasses
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

Call = Callable[[], float | None]
"""Does a case's work once and waits for it. Our updates return their loss."""

GENERATION = {"generate_1": 1, "generate_2": 2, "generate_4": 4, "teacher_32": 32}
UPDATES = {f"update_{stage}": stage for stage in ("teacher", "elf_star", "offline", "online")}
REUSE = "update_online_reuse"
CASES = ("pass", *GENERATION, *UPDATES, REUSE, "score")
DECODER_SHARE = 0.125


@dataclasses.dataclass(frozen=True)
class Shape:
    """The sizes of a benchmark. `samples` are written or scored, and `rows` make an update.

    With `remat` our updates recompute each block, as the `paper` preset does.
    """

    length: int
    depth: int
    width: int
    heads: int
    bottleneck: int
    latent_dim: int
    vocab_size: int
    encoder: str
    judge: str
    samples: int
    rows: int
    remat: bool = False

    @property
    def decoder_rows(self) -> int:
        return max(1, round(DECODER_SHARE * self.rows))

    @property
    def diagonal_rows(self) -> int:
        return (self.rows - self.decoder_rows) // 2

    @property
    def reuse(self) -> int:
        return max(n for n in (1, 2, 3, 4) if self.rows % n == 0)

    def texts(self) -> list[str]:
        """Texts of `length` GPT-2 tokens."""
        return [" one two three four" * (self.length // 4)] * self.samples


class Stopwatch:
    """Times a case. What happens under `compiling` is kept apart."""

    def __init__(self) -> None:
        self.figures: dict[str, Any] = {"compile_seconds": 0.0}

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.figures["compile_seconds"] += time.perf_counter() - start

    def measure(self, call: Call, seconds: float) -> dict[str, Any]:
        """The median of as many calls as start within `seconds`, and the process's peak memory."""
        times: list[float] = []
        while not times or sum(times) < seconds:
            start = time.perf_counter()
            loss = call()
            times.append(time.perf_counter() - start)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        found = {"seconds": statistics.median(times), "peak_gb": peak / 1e9}
        return self.figures | found | ({} if loss is None else {"loss": loss})
