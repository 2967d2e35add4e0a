"""Times a pass, generation, each stage's update and scoring, and prints a JSON object for each.

  python benchmarks/speed.py [--peer=DIR] [--size=small] [--case=pass,generate_1] [--rounds=3]

Each measurement has a process of its own, so its peak memory is its own. With a peer, the two sides
take turns, and each figure is the median over the rounds.
"""

import concurrent.futures
import dataclasses
import importlib
import json
import multiprocessing
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cases
from absl import app, flags

_LARGE = "openai-community/gpt2-large"
_SHAPES = {
    "small": cases.Shape(32, 3, 96, 3, 64, 64, 2048, "", "distilbert/distilgpt2", 32, 32),
    "paper": cases.Shape(1024, 12, 768, 12, 128, 1280, 50257, _LARGE, _LARGE, 1, 3, remat=True),
}
_PEER = flags.DEFINE_string("peer", "", "A checkout of the official code, to time beside ours.")
_SIZE = flags.DEFINE_list("size", list(_SHAPES), "small, paper or both.")
_CASE = flags.DEFINE_list("case", list(cases.CASES), "The cases to time.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Turns for each side.", lower_bound=1)
_SECONDS = flags.DEFINE_float("seconds", 3.0, "A turn repeats its case for this long.")
_SAMPLES = flags.DEFINE_integer("samples", None, "Texts to write or score.", lower_bound=1)
_ROWS = flags.DEFINE_integer("rows", None, "Rows in an update. Try 16 on a GPU.", lower_bound=3)
flags.register_validator(_SIZE, lambda v: set(v) <= set(_SHAPES), "must be small or paper")
flags.register_validator(_CASE, lambda v: set(v) <= set(cases.CASES), f"must be in {cases.CASES}")
flags.register_validator(
    _PEER,
    lambda v: not v or (Path(v) / "pytorch_lightning" / "lightning_module.py").is_file(),
    "must be a checkout of Ugness/self-conditioned-fmlm",
)


def _call(module: str, function: str, *arguments: Any) -> Any:
    return getattr(importlib.import_module(module), function)(*arguments)


def _apart(*call: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, *call).result()


def _median(turns: list[dict[str, Any]]) -> dict[str, Any]:
    numbers = [key for key, value in turns[0].items() if isinstance(value, float)]
    return turns[0] | {key: statistics.median(turn[key] for turn in turns) for key in numbers}


def _rounded(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _benchmark(size: str, shape: cases.Shape) -> None:
    def ours(case: str) -> dict[str, Any]:
        # A shared machine's speed drifts, so each turn measures the multiply rate afresh.
        unit, found = (
            _apart("ours", "measure", name, shape, _SECONDS.value) for name in ("multiply", case)
        )
        return found | {"multiply_flops_per_second": unit["flops"] / unit["seconds"]}

    def theirs(case: str, compiled: bool) -> dict[str, Any]:
        peer = Path(_PEER.value).resolve()
        found = _apart("official", "measure", case, shape, _SECONDS.value, peer, compiled)
        return found | {"compiled": compiled}

    peers: dict[str, list[dict[str, Any]]] = {}
    compiles = bool(_PEER.value) and min((True, False), key=lambda c: theirs("pass", c)["seconds"])
    for case in _CASE.value:
        # The official code has no reuse, so that case stands beside its online update.
        turns, twin = [], "update_online" if case == cases.REUSE else case
        known, peer_turns = twin in peers, peers.setdefault(twin, [])
        for _ in range(_ROUNDS.value):
            turns.append(ours(case))
            if _PEER.value and not known:
                peer_turns.append(theirs(twin, compiles))
        line = {"case": case, "size": size, **_median(turns)}
        rate = line["multiply_flops_per_second"]
        line["share_of_multiply_rate"] = line["flops"] / line["seconds"] / rate
        if peer_turns:
            line |= {f"peer_{key}": value for key, value in _median(peer_turns).items()}
            line["speedup"] = line["peer_seconds"] / line["seconds"]
        print(json.dumps({key: _rounded(value) for key, value in line.items()}), flush=True)


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"stray argument {argv[1]!r}")
    for size in _SIZE.value:
        given: Any = {flag.name: flag.value for flag in (_SAMPLES, _ROWS) if flag.value}
        shape = dataclasses.replace(_SHAPES[size], **given)
        with tempfile.TemporaryDirectory() as folder:
            if not shape.encoder:
                shape = dataclasses.replace(shape, encoder=folder)
                _apart("ours", "write_small_encoder", shape)
            _benchmark(size, shape)


if __name__ == "__main__":
    app.run(main)
