"""Table 1 from the authors' checkpoints, scored by the paper's protocol. It trains nothing.

python -m fixedpoint_flow.main --config=experiments/reproduce.py[:smoke|quick|gpu|paper]

It needs the torch extra, and downloads the checkpoints and GPT-2 Large. `quick` and `gpu` score
fewer samples, and `quick` only the flow map. `smoke` downloads nothing, and scores its own toy.
"""

from ml_collections import ConfigDict

from fixedpoint_flow import presets

RELEASED = "wonjKim/self-conditioned-fmlm"


def get_config(preset: str = "paper") -> ConfigDict:
    """Builds this experiment's settings.

    Args:
      preset: "smoke", "quick", "gpu" or "paper".

    Returns:
      The config, which flags may then override.
    """
    files = dict(teacher="elf.ckpt", elf_star="elf_star.ckpt", offline="fmlm_star.ckpt")
    released = {kind: f"{RELEASED}/{name}" for kind, name in files.items()}
    checkpoints = presets.choose(
        preset, released, smoke=dict.fromkeys(files, ""), quick=dict(teacher="", elf_star="")
    )
    settings = dict(checkpoints=checkpoints, length=1024)
    if preset == "smoke":
        stages = presets.teacher, presets.online
        return presets.study(preset, "reproduce", *stages, models=("online",), **settings)
    config = presets.study("paper", "reproduce", **settings)
    config.eval.update(
        presets.choose(
            preset, dict(num_samples=1024), quick=dict(num_samples=16), gpu=dict(num_samples=256)
        )
    )
    return config
