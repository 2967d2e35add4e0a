"""Times a pass, each stage's update, generation and scoring, and prints a JSON object for each.

  python benchmarks/speed.py [--peer=DIR] [--size=small] [--case=pass,generate_1] [--rounds=3]

All weights are random, so nothing is downloaded. Each measurement has a process of its own, so its
peak memory is its own. With a peer, the two sides take turns, and each figure is the median over
the rounds. On an accelerator the defaults are the paper's size, one round and 8 minutes at most.
"""

import dataclasses
import itertools
import json
import platform
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cases
from absl import app, flags
from cases import Shape, Trunk
from workers import Workers

from fixedpoint_flow.support.options import Json

_LARGE = Trunk(36, 1280, 20)
# fmt: off
_SHAPES = {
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
_ACCELERATOR_ROWS, _ACCELERATOR_MINUTES = 16, 8.0
# MKL asks these before it uses its fast kernels, and on another maker's CPU they would say no.
_ANY_VENDOR = "int mkl_serv_intel_cpu_true(){return 1;} int mkl_serv_intel_cpu(){return 1;}"

_PEER = flags.DEFINE_string("peer", "", "A checkout of the official code, to time beside ours.")
_SIZE = flags.DEFINE_list("size", [], "tiny, small or paper. Default on a CPU: small,paper.")
_CASE = flags.DEFINE_list("case", list(cases.CASES), "The cases to time.")
_ROUNDS = flags.DEFINE_integer("rounds", None, "Turns a side. Default on a CPU: 3.", lower_bound=1)
_SECONDS = flags.DEFINE_float("seconds", 3.0, "A turn repeats its case for this long.")
_MINUTES = flags.DEFINE_float("minutes", None, "Skip what is not done by then.", lower_bound=0)
_SAMPLES = flags.DEFINE_integer("samples", None, "Texts to write or score.", lower_bound=1)
_ROWS = flags.DEFINE_integer("rows", None, "Rows in an update.", lower_bound=3)
flags.register_validator(_SIZE, lambda v: set(v) <= set(_SHAPES), f"must be in {list(_SHAPES)}")
flags.register_validator(_CASE, lambda v: set(v) <= set(cases.CASES), f"must be in {cases.CASES}")
flags.register_validator(
    _PEER,
    lambda v: not v or (Path(v) / "pytorch_lightning" / "lightning_module.py").is_file(),
    "must be a checkout of Ugness/self-conditioned-fmlm",
)

Figures = Json


class _Setting(NamedTuple):
    """How the peer runs: through `torch.compile` or not, and with which library preloaded."""

    compiled: bool
    preload: str


def _vendor_overrides(folder: str) -> list[str]:
    """The library that gives an x86 CPU of another maker MKL's fast kernels; else nothing."""
    is_x86_linux = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    if not is_x86_linux or "GenuineIntel" in Path("/proc/cpuinfo").read_text():
        return []
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/any_vendor.so"]
    subprocess.run(command, input=_ANY_VENDOR, text=True, check=True)
    return command[-1:]


def _median(turns: list[Figures]) -> Figures:
    """Only the first turn compiles from nothing."""
    numbers = {key for key, value in turns[0].items() if isinstance(value, float)}
    return turns[0] | {
        key: statistics.median(turn[key] for turn in turns) for key in numbers - {"compile_seconds"}
    }


class _Benchmark:
    def __init__(self, shape: Shape, workers: Workers, on_cpu: bool):
        self._shape, self._workers, self._on_cpu = shape, workers, on_cpu
        self._peer_turns: dict[str, list[Figures]] = {}
        self._best: _Setting | None = None

    def _theirs(self, case: str, setting: _Setting) -> Figures:
        arguments = case, self._shape, _SECONDS.value, Path(_PEER.value).resolve(), setting.compiled
        found = self._workers.call("official", "measure", *arguments, preload=setting.preload)
        return found | {"compiled": setting.compiled, "vendor_override": bool(setting.preload)}

    def _best_setting(self) -> _Setting:
        """The one with the fastest pass."""
        if self._best is None:
            preloads = ["", *(_vendor_overrides(self._shape.folder) if self._on_cpu else [])]
            settings = itertools.starmap(_Setting, itertools.product((True, False), preloads))
            self._best = min(settings, key=lambda s: self._theirs("pass", s)["seconds"])
        return self._best

    def measure(self, case: str) -> Figures:
        """The official code has no reuse, so that case stands beside its online update."""
        turns, twin = [], "update_online" if case == cases.REUSE else case
        known, peer_turns = twin in self._peer_turns, self._peer_turns.get(twin, [])
        for _ in range(_ROUNDS.value or (3 if self._on_cpu else 1)):
            turns.append(self._workers.call("ours", "measure", case, self._shape, _SECONDS.value))
            if _PEER.value and not known:
                peer_turns.append(self._theirs(twin, self._best_setting()))
        line, self._peer_turns[twin] = _median(turns), peer_turns
        if peer_turns:
            line |= {f"peer_{key}": value for key, value in _median(peer_turns).items()}
            ratios = [a["seconds"] / b["seconds"] for a, b in zip(peer_turns, turns, strict=True)]
            line |= {"speedup": statistics.median(ratios)}
            line |= {"least_speedup": min(ratios), "most_speedup": max(ratios)}
        return line


def _shape(size: str, folder: str, on_cpu: bool) -> Shape:
    changes: Json = {} if on_cpu else {"groups": 1}
    if size == "paper" and not on_cpu:
        changes |= {"samples": _ACCELERATOR_ROWS, "rows": _ACCELERATOR_ROWS}
    for flag in (_SAMPLES, _ROWS):
        changes |= {flag.name: flag.value, "groups": 1} if flag.value else {}
    return dataclasses.replace(_SHAPES[size], folder=folder, **changes)


def _print(**line: object) -> None:
    rounded = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in line.items()}
    print(json.dumps(rounded), flush=True)


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"stray argument {argv[1]!r}")
    workers = Workers()
    on_cpu = workers.call("ours", "machine")["on_cpu"]
    if _MINUTES.value is not None or not on_cpu:
        workers.limit(_ACCELERATOR_MINUTES if _MINUTES.value is None else _MINUTES.value)
    for size in _SIZE.value or (["small", "paper"] if on_cpu else ["paper"]):
        left = list(_CASE.value)
        with tempfile.TemporaryDirectory() as folder:
            shape = _shape(size, folder, on_cpu)
            try:
                workers.call("ours", "write_gpt2s", shape)
                benchmark = _Benchmark(shape, workers, on_cpu)
                while left:
                    _print(case=left[0], size=size, **benchmark.measure(left[0]))
                    del left[0]
            except TimeoutError:
                _print(size=size, out_of_time=left)


if __name__ == "__main__":
    app.run(main)
