"""Times a pass, each stage's update, generation and scoring, and prints a JSON object for each.

  python benchmarks/speed.py [--peer=DIR] [--size=quick,small] [--case=pass] [--rounds=30]

All weights are random, so nothing is downloaded. Our case, a large matrix product and any peer's
case take short turns, and each ratio is the median over the rounds. `--peer=self` times our case
against a second copy of itself, which shows how small a difference the host can resolve.
"""

import contextlib
import dataclasses
import functools
import platform
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cases
import turns
from absl import app, flags
from cases import Shape
from turns import Turn
from worker import Worker

from fixedpoint_flow.support.options import Json

_QUICK, _SELF = "quick", "self"
_SIZES, _CASES = (_QUICK, *cases.SHAPES), tuple(dict.fromkeys((*cases.CASES, *cases.QUICK)))
_ACCELERATOR_ROWS, _ACCELERATOR_MINUTES, _ROUNDS_OF_A_TRIAL = 16, 8.0, 3
# MKL asks these before it uses its fast kernels, and on another maker's CPU they would say no.
_ANY_VENDOR = "int mkl_serv_intel_cpu_true(){return 1;} int mkl_serv_intel_cpu(){return 1;}"

_PEER = flags.DEFINE_string("peer", "", "A checkout of the official code, or self.")
_SIZE = flags.DEFINE_list("size", [], f"Of {', '.join(_SIZES)}. Default on a CPU: all but tiny.")
_CASE = flags.DEFINE_list("case", list(_CASES), "The cases to time.")
_ROUNDS = flags.DEFINE_integer("rounds", None, "Default: 30; on a CPU 3 for paper.", lower_bound=1)
_SECONDS = flags.DEFINE_float("seconds", 0.2, "A turn repeats its case for this long.")
_CORES = flags.DEFINE_integer("cores", None, "Pin all sides to this many cores.", lower_bound=1)
_PRECISION = flags.DEFINE_enum("precision", "auto", ["auto", "float32", "bfloat16"], "Our own.")
_MINUTES = flags.DEFINE_float("minutes", None, "Skip what is not done by then.", lower_bound=0)
_SAMPLES = flags.DEFINE_integer("samples", None, "Texts to write or score.", lower_bound=1)
_ROWS = flags.DEFINE_integer("rows", None, "Rows in an update.", lower_bound=3)
flags.register_validator(_SIZE, lambda v: set(v) <= set(_SIZES), f"must be in {_SIZES}")
flags.register_validator(_CASE, lambda v: set(v) <= set(_CASES), f"must be in {_CASES}")
flags.register_validator(
    _PEER,
    lambda v: v in ("", _SELF) or (Path(v) / "pytorch_lightning" / "lightning_module.py").is_file(),
    "must be self, or a checkout of Ugness/self-conditioned-fmlm",
)


class _Setting(NamedTuple):
    """How the official code runs: compiled or not, its precision, and a library to preload."""

    compiled: bool = True
    bfloat16: bool = False
    preload: str = ""


def _vendor_override(folder: str) -> str:
    """Builds the library that gives another maker's x86 CPU MKL's fast kernels, if it needs one."""
    is_x86_linux = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    if not is_x86_linux or "GenuineIntel" in Path("/proc/cpuinfo").read_text():
        return ""
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/any_vendor.so"]
    subprocess.run(command, input=_ANY_VENDOR, text=True, check=True)
    return command[-1]


class _Benchmark:
    """The cases of one size. `folder` holds its GPT-2s and a fresh compilation cache."""

    def __init__(self, size: str, folder: str, machine: Json, deadline: float | None):
        self._size, self._folder, self._machine, self._deadline = size, folder, machine, deadline
        self._is_long = size == "paper" and machine["on_cpu"]
        if size != _QUICK:
            self._shape = _shape(size, folder, machine["on_cpu"])
            with Worker(deadline) as worker:
                worker.call("ours", "write_gpt2s", self._shape)

    @contextlib.contextmanager
    def _ours(self, case: str) -> Iterator[tuple[Worker, Json]]:
        with Worker(self._deadline, JAX_COMPILATION_CACHE_DIR=f"{self._folder}/cache") as worker:
            if self._size == _QUICK:
                yield worker, worker.call("ours", "quick", *cases.QUICK[case], _PRECISION.value)
            else:
                yield worker, worker.call("ours", "prepare", case, self._shape)

    @contextlib.contextmanager
    def _official(self, case: str, setting: _Setting) -> Iterator[tuple[Worker, Json]]:
        """The official code has no reuse, so that case stands beside its online update."""
        case, peer = "update_online" if case == cases.REUSE else case, Path(_PEER.value).resolve()
        with Worker(self._deadline, LD_PRELOAD=setting.preload) as worker:
            arguments = case, self._shape, peer, setting.compiled, setting.bfloat16
            prepared = worker.call("official", "prepare", *arguments)
            yield worker, prepared | {"vendor_override": bool(setting.preload)}

    def _faster(self, *settings: _Setting) -> _Setting:
        with contextlib.ExitStack() as stack:
            ready = {str(s): stack.enter_context(self._official("pass", s)) for s in settings}
            sides = {name: turns.side(*side, _SECONDS.value) for name, side in ready.items()}
            taken = turns.take_turns(sides, _ROUNDS_OF_A_TRIAL)
        return min(settings, key=lambda setting: turns.median_seconds(taken[str(setting)]))

    @functools.cached_property
    def _settings(self) -> list[_Setting]:
        """The settings in which the official code takes its turns. Its fastest one counts.

        Its pass decides whether it is compiled. On a CPU the best precision differs from case to
        case, so both take part, unless the cases are too long for that.
        """
        settings = [_Setting(bfloat16=True)]
        if self._machine["on_cpu"]:
            settings.append(_Setting(preload=_vendor_override(self._folder)))
        best = self._faster(*settings)
        compiled = self._faster(best, best._replace(compiled=False)).compiled
        return [s._replace(compiled=compiled) for s in ([best] if self._is_long else settings)]

    def measure(self, case: str) -> Json:
        """Times one case beside the matrix product and the peer, and returns all its figures."""
        peers = [self._ours(case)] * (_PEER.value == _SELF)
        if _PEER.value not in ("", _SELF):
            peers = [self._official(case, setting) for setting in self._settings]
        with contextlib.ExitStack() as stack:
            worker, line = stack.enter_context(self._ours(case))
            product = worker.call("ours", "product", line["dtype"])
            sides: dict[str, Turn] = {
                "ours": turns.side(worker, line, _SECONDS.value),
                "product": turns.side(worker, product, _SECONDS.value / 2),
            }
            of_peers = {}
            for number, peer in enumerate(peers):
                peer_worker, of_peers[f"peer {number}"] = stack.enter_context(peer)
                sides[f"peer {number}"] = turns.side(
                    peer_worker, of_peers[f"peer {number}"], _SECONDS.value
                )
            taken = turns.take_turns(sides, _ROUNDS.value or (3 if self._is_long else 30))
        ours = taken["ours"]
        line |= ours[-1] | {"seconds": turns.median_seconds(ours)}
        if flops := line["flops"]:
            rates = [product["flops"] / turn["seconds"] for turn in taken["product"]]
            line["multiply_rate"] = statistics.median(rates)
            ratio = turns.speedup(ours, taken["product"])["speedup"]
            line["share_of_multiply_rate"] = ratio * flops / product["flops"]
            if peak := self._machine["peak"]:
                line["share_of_peak"] = flops / line["seconds"] / peak
        if of_peers:
            fastest = min(of_peers, key=lambda name: turns.median_seconds(taken[name]))
            theirs = taken[fastest]
            of_peer = of_peers[fastest] | theirs[-1] | {"seconds": turns.median_seconds(theirs)}
            line |= {f"peer_{key}": value for key, value in of_peer.items()}
            line |= turns.speedup(ours, theirs)
        return line | {"device": self._machine["device"]}


def _shape(size: str, folder: str, on_cpu: bool) -> Shape:
    changes: Json = {} if on_cpu else {"groups": 1}
    if size == "paper" and not on_cpu:
        changes |= {"samples": _ACCELERATOR_ROWS, "rows": _ACCELERATOR_ROWS}
    for flag in (_SAMPLES, _ROWS):
        changes |= {flag.name: flag.value, "groups": 1} if flag.value else {}
    shape = cases.SHAPES[size]
    return dataclasses.replace(shape, folder=folder, precision=_PRECISION.value, **changes)


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"stray argument {argv[1]!r}")
    is_official = _PEER.value not in ("", _SELF)
    if _QUICK in _SIZE.value and (is_official or _SAMPLES.value or _ROWS.value):
        raise app.UsageError("--size=quick takes no official --peer, --samples or --rows")
    start = time.monotonic()
    turns.pin(_CORES.value)
    with Worker() as worker:
        machine = worker.call("ours", "machine")
    minutes = _MINUTES.value
    if minutes is None and not machine["on_cpu"]:
        minutes = _ACCELERATOR_MINUTES
    deadline = None if minutes is None else start + 60 * minutes
    usual = [_QUICK] * (not is_official) + ["small", "paper"] if machine["on_cpu"] else ["paper"]
    for size in _SIZE.value or usual:
        left = [c for c in _CASE.value if c in (cases.QUICK if size == _QUICK else cases.CASES)]
        with tempfile.TemporaryDirectory() as folder:
            try:
                benchmark = _Benchmark(size, folder, machine, deadline)
                while left:
                    cases.print_line(case=left[0], size=size, **benchmark.measure(left[0]))
                    del left[0]
            except TimeoutError:
                cases.print_line(size=size, out_of_time=left)


if __name__ == "__main__":
    app.run(main)
