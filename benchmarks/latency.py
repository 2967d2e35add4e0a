"""Times writing whole texts with a flow map, and with the left-to-right model and its cache.

  python benchmarks/latency.py [--size=paper] [--length=32,256,1024] [--texts=1,8] [--rounds=5]

The two networks have the same depth, width, heads and vocabulary, and random weights. Both are
timed through `generate`, and the flow map's time includes its decoding pass. A JSON object is
printed for each length and count of texts.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import cases
import turns
from absl import app, flags
from worker import Worker

_SIZE = flags.DEFINE_enum("size", "paper", list(cases.SHAPES), "The size of the two networks.")
_LENGTH = flags.DEFINE_list("length", ["32", "256", "1024"], "The tokens in a text.")
_TEXTS = flags.DEFINE_list("texts", ["1", "8"], "The texts that are written at once.")
_STEPS = flags.DEFINE_enum("num_steps", "1", ["1", "2", "4"], "The flow map's steps.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "The turns of each side.", lower_bound=1)
_PRECISION = flags.DEFINE_enum("precision", "auto", ["auto", "float32", "bfloat16"], "Of both.")
_CORES = flags.DEFINE_integer("cores", None, "Pin both sides to this many cores.", lower_bound=1)
_TURN_SECONDS = 0.2


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"stray argument {argv[1]!r}")
    turns.pin(_CORES.value)
    names = {"flow_map": f"generate_{_STEPS.value}", "left_to_right": "left_to_right"}
    for length, texts in itertools.product(map(int, _LENGTH.value), map(int, _TEXTS.value)):
        shape = dataclasses.replace(
            cases.SHAPES[_SIZE.value], length=length, samples=texts, precision=_PRECISION.value
        )
        with Worker() as worker:
            ready = {
                name: worker.call("ours", "prepare", case, shape) for name, case in names.items()
            }
            sides = {name: turns.side(worker, case, _TURN_SECONDS) for name, case in ready.items()}
            taken = turns.take_turns(sides, _ROUNDS.value)
        cases.print_line(
            length=length,
            texts=texts,
            dtype=ready["flow_map"]["dtype"],
            **{f"{name}_seconds": turns.median_seconds(found) for name, found in taken.items()},
            **turns.speedup(taken["flow_map"], taken["left_to_right"]),
        )


if __name__ == "__main__":
    app.run(main)
