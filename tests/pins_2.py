"""Stores tiny runs of the kinds that release 2 added. It was run once, on commit 7ab9698.

python tests/pins_2.py tests/stored/release_2
"""

import json
import os
import shutil
import sys
from pathlib import Path

import jax
import pins

import fixedpoint_flow as fpf
from fixedpoint_flow import main
from fixedpoint_flow.data import markov

STEPS = 12
TEXT = {"data.source": "store", "data.length": 8, "compute.checkpoint_every": STEPS // 2}
PAIRS = TEXT | {"data.source": "pairs.csv", "data.tokenizer": "markov"}
SIZE = {"network.width": 8, "network.heads": 2, "network.depth": 2}
ELF = SIZE | {"network.bottleneck": 4, "latents.dim": 4}
CRITIC = {"critic.head_start": 2}
OWN_METHOD, OWN_NETWORK = "programs/own_method.py", "programs/own_network.py"
# A name, its experiment, its text, and the settings of each stage.
TRAINED = {
    "matching": ("matching", TEXT, dict(teacher=ELF, online={}, matching=CRITIC)),
    "prompted": ("prompted", TEXT, dict(teacher=ELF, online={}, prompted=CRITIC)),
    "pairs": ("pairs", PAIRS, dict(teacher=ELF, online={})),
    "autoregressive": ("autoregressive", TEXT, dict(autoregressive=SIZE)),
    "sdtt": ("sdtt", TEXT, dict(mdlm=SIZE, sdtt={})),
    "flm": ("flm", TEXT, dict(flm=SIZE)),
    "own_method": (OWN_METHOD, TEXT, dict(teacher=ELF, consistency={})),
    "own_network": (
        OWN_NETWORK,
        TEXT,
        dict(teacher={"network.width": 8}, student={"network.width": 4}),
    ),
    "unfinished": ("matching", TEXT, dict(teacher=ELF, online={}, matching=CRITIC | {"seed": 1})),
    "unfinished_own": (OWN_METHOD, TEXT, dict(teacher=ELF, consistency={"seed": 1})),
}
PROMPTS = {
    "prompted": {"prompt": "ba ke", "suffix": "mo"},
    "pairs": {"prompt": "ba ke"},
    "autoregressive": {"prompt": "ba ke"},
    "sdtt": {"prompt": "ba ke"},
}


def tokens(run, **options):
    return fpf.generate(jax.random.key(0), run, 4, **options).tolist()


def _train(name):
    experiment, text, stages = TRAINED[name]
    overrides = text | {"compute.watch.times": 0}
    for stage, settings in stages.items():
        overrides |= {f"{stage}.{k}": v for k, v in (settings | {"steps": STEPS}).items()}
    run = fpf.train(f"{experiment}:smoke", overrides, workdir=".")
    record = {"folder": run.path.name, "config": f"{experiment}:smoke", "overrides": overrides}
    record |= {"code": experiment * experiment.endswith(".py"), "options": PROMPTS.get(name, {})}
    if name.startswith("unfinished"):
        record["finished"] = tokens(run)
        manifest = json.loads((run.path / "manifest.json").read_text())
        (run.path / "manifest.json").write_text(json.dumps(manifest | {"digest": None}))
        shutil.rmtree(run.path / "weights")
        shutil.rmtree(run.path / "checkpoints" / str(STEPS))
    return record


def _tidy():
    """Removes what no test reads, and the full paths that Orbax writes."""
    for manifest in Path().glob("*/manifest.json"):
        is_finished = json.loads(manifest.read_text())["digest"]
        for name in ["events", "checkpoints"] if is_finished else ["events"]:
            shutil.rmtree(manifest.parent / name, ignore_errors=True)
    for lock in Path().glob("*/.lock"):
        lock.unlink()
    for mark in Path().rglob("commit_success.txt"):
        mark.write_bytes(b"")


def pin_runs():
    shutil.copytree(pins.ROOT / "tests/stored/format_1/store", "store")
    Path("programs").mkdir()
    for program in (OWN_METHOD, OWN_NETWORK):
        shutil.copy(pins.ROOT / "examples" / Path(program).name, program)
    lines = (f"{a} {b},{b} {a}\n" for a in markov.WORDS[:8] for b in markov.WORDS[:12])
    Path("pairs.csv").write_text("source,target\n" + "".join(lines))
    runs = {name: _train(name) for name in TRAINED}
    for name, source, flags in [("shared", "own_method", []), ("rounded", "flm", ["--rounded"])]:
        folder = runs[source]["folder"]
        main.main(["", "--mode=share", f"--run={folder}", f"--output={name}", *flags])
        runs[name] = {"folder": name, "code": runs[source]["code"], "options": {}}
    _tidy()
    for record in runs.values():
        run = fpf.load_run(record["folder"], config=record["code"])
        record["tokens"] = tokens(run, **record["options"])
    return runs


if __name__ == "__main__":
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    pins.write_lines("experiments.json", pins.pin_experiments())
    pins.write_lines("runs.json", pin_runs())
