"""Profiles one stage's update on a CPU, and prints a JSON object for each kind of kernel.

  python benchmarks/by_kernel.py --config=matching --stage=teacher [--config.KEY=VALUE ...]

The parameters and the text are random, and the vocabulary has 2,048 tokens. With several devices,
a time is the sum over them, so one core gives the clearest profile: `taskset -c 0 python ...`.
"""

import collections
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import cases
import jax
import ours
from absl import app, flags

_CONFIG = flags.DEFINE_string("config", "matching", "The experiment, as FILE or NAME[:PRESET].")
_STAGE = flags.DEFINE_string("stage", "teacher", "The stage whose update is profiled.")
_CALLS = flags.DEFINE_integer("calls", 5, "The calls to average over.", lower_bound=1)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.\-]+) = (.*)$", re.MULTILINE)
_CONTROL_FLOW = ("while", "call", "cond")


def _kind(name: str, definition: str) -> str:
    """Sorts a kernel by its name in the HLO, and by the line of JAX's trace that it came from."""
    origin = "".join(re.findall(r'op_name="([^"]*)"', definition))
    if origin.endswith("dot_general") and name.startswith(("ynn", "dot")):
        if "orthogonalise" in origin:
            return "products of Muon"
        return "products of attention" if "BTNH" in origin or "BNTS" in origin else "products"
    if name.startswith(("all-", "all_", "psum")):
        return "waiting for other devices"
    if "reduce" in name or "reduce_" in origin:
        return "reductions"
    if name.startswith(("copy", "transpose", "bitcast_bitcast")):
        return "copies and transpositions"
    return "element-wise"


def main(argv: Sequence[str]) -> None:
    # Otherwise a cached program could bring the names of an earlier version of the source.
    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
    case = ours.quick(_CONFIG.value, _STAGE.value, flags=argv[1:])
    definitions = dict(_INSTRUCTION.findall(case.program() or ""))
    case.call()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(_CALLS.value):
                case.call()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    times: dict[str, list[float]] = collections.defaultdict(list)
    for event in (e for plane in profile.planes for line in plane.lines for e in line.events):
        if event.name in definitions and not event.name.startswith(_CONTROL_FLOW):
            times[_kind(event.name, definitions[event.name])].append(event.duration_ns / 1e6)
    updates, total = _CALLS.value * case.repeats, sum(map(sum, times.values()))
    for kind, found in sorted(times.items(), key=lambda item: -sum(item[1])):
        figures = {"ms": sum(found) / updates, "share": sum(found) / total}
        cases.print_line(kind=kind, kernels=len(found) // updates, **figures)


if __name__ == "__main__":
    app.run(main, flags_parser=lambda argv: flags.FLAGS(argv, known_only=True))
