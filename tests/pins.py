"""Stores what a release does, for the tests of later ones. Run it once, on that release's commit.

python tests/pins.py tests/stored/release_N
"""

import json
import os
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
from train_only import pipeline

import fixedpoint_flow as fpf
from fixedpoint_flow import main, presets
from fixedpoint_flow.config.overrides import load
from fixedpoint_flow.config.stamps import as_json
from fixedpoint_flow.data import markov
from fixedpoint_flow.networks import gpt2, untrained

ROOT = Path(__file__).resolve().parent.parent
STEPS = 12
TEXT = ("data.source=store", "data.length=8", f"compute.checkpoint_every={STEPS // 2}")
SIZE = ("network.width=8", "network.heads=2", "network.depth=2")
ELF = (*SIZE, "network.bottleneck=4", "latents.dim=4")
CONTEXTUAL = (*ELF, "latents.kind=contextual", "latents.encoder=encoder", "reuse=2")
# A name, its experiment, and the settings of that experiment's first stage.
TRAINED = {
    "teacher": ("teacher", ELF),
    "elf_star": ("elf_star", ELF),
    "offline": ("offline", ELF),
    "online": ("online", ELF),
    "online_fast": ("online_fast", ELF),
    "langflow": ("langflow", SIZE),
    "langflow_online": ("langflow_online", SIZE),
    "contextual": ("teacher", (*CONTEXTUAL, "full_vocabulary=True")),
    "unfinished": ("online", ELF),
}


def overrides(name):
    experiment, first = TRAINED[name]
    stages = load(f"{experiment}:smoke")["stages"]
    own = [f"{stages[0]}.{setting}" for setting in first]
    seed = ["online.seed=1"] * (name == "unfinished")
    return [*TEXT, *own, *seed, *(f"{stage}.steps={STEPS}" for stage in stages)]


def outputs(run):
    """The run's tokens, and its network's values for one fixed input."""
    x = np.linspace(-1, 1, 4 * run.model.network.latent_dim, dtype=np.float32).reshape(1, 4, -1)
    model = run.model.replace(params=run.model.params)  # Which lets a teacher be asked to jump.
    call = jax.jit(lambda model: (model.denoise(x, 0.3, -x), model.two_time(x, 0.2, 0.7)))
    return {
        "tokens": fpf.generate(jax.random.key(0), run, 4, num_steps=2).tolist(),
        "values": np.ravel(call(model)).round(6).tolist(),
    }


def pin_runs():
    untrained.write_gpt2(gpt2.GPT2(markov.tokenizer().size, 16, 2, 8, 2), Path("encoder"), 0.2)
    shutil.copytree(ROOT / "tests/stored/format_1/store", "store")
    runs = {}
    for name, (experiment, _) in TRAINED.items():
        stages = pipeline(f"{experiment}:smoke", ".", *overrides(name))
        folder = stages.run(stages.experiment.order[-1]).path
        runs[name] = {"folder": folder.name, "experiment": experiment, "settings": overrides(name)}
        shutil.rmtree(folder / "events")
        if name == "unfinished":
            runs[name]["finished"] = outputs(fpf.load_run(folder))
            manifest = json.loads((folder / "manifest.json").read_text())
            (folder / "manifest.json").write_text(json.dumps(manifest | {"digest": None}))
            shutil.rmtree(folder / "weights")
        shutil.rmtree(folder / "checkpoints" / (str(STEPS) if name == "unfinished" else ""))
        (folder / ".lock").unlink(missing_ok=True)
    source = f"--checkpoint={ROOT / 'tests/reference/online.safetensors'}"
    main.main(["", "--mode=import", source, "--kind=online", "--length=8", "--run=imported"])
    runs["imported"] = {"folder": "imported"}
    return {name: run | outputs(fpf.load_run(run["folder"])) for name, run in runs.items()}


def pin_experiments():
    files = sorted((ROOT / "experiments").glob("[!_]*.py"))
    configs = [f"{file.stem}:{preset}" for file in files for preset in presets.PRESETS]
    return {c: {"settings": as_json(load(c))} for c in configs}


def pin_sources(workdir):
    stages = [pipeline(f"teacher:{preset}", workdir) for preset in ("smoke", "quick", "gpu")]
    found = {s.experiment.data.source: s.corpus.identity()["digest"] for s in stages}
    shutil.rmtree(workdir)
    return found


def write_lines(file, records):
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in records.items())
    Path(file).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    os.makedirs(sys.argv[1], exist_ok=True)
    os.chdir(sys.argv[1])
    write_lines("experiments.json", pin_experiments())
    write_lines("sources.json", pin_sources("prepared"))
    write_lines("runs.json", pin_runs())
