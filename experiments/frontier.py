"""Figs. 4 and 5 and Table 1: ELF, ELF* and both FMLM* over steps and guidance, with timings.

python -m fixedpoint_flow.main --config=experiments/frontier.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import presets


def get_config(preset: str = "quick") -> ConfigDict:
    """Builds this experiment's settings.

    Args:
      preset: "smoke", "quick", "gpu" or "paper".

    Returns:
      The config, which flags may then override.
    """
    steps = presets.choose(
        preset,
        dict(flow_steps=(1, 2, 4, 8, 16, 32), map_steps=(1, 2, 4, 8)),
        smoke=dict(flow_steps=(4,), map_steps=(1, 4)),
        quick=dict(flow_steps=(1, 2, 4, 8, 32)),
    )
    controls = presets.choose(
        preset,
        dict(guidance=(1.0, 2.0, 3.0, 4.0, 5.0), temperature=(1.4, 1.0, 0.7)),
        smoke=dict(guidance=(1.0, 3.0)),
        quick=dict(guidance=(0.5, 1.0, 3.0)),
    )
    stages = presets.teacher, presets.elf_star, presets.offline, presets.online
    models = ("teacher", "elf_star", "offline", "online")
    config = presets.study(preset, "frontier", *stages, models=models, **steps, **controls)
    config.eval.update(
        presets.choose(preset, gpu=dict(num_samples=512), paper=dict(num_samples=1024))
    )
    return config
