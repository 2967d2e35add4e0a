"""Figs. 4 and 5 and Table 1: ELF, ELF* and both FMLM* over steps and guidance, with timings.

python -m fixedpoint_flow.main --config=experiments/frontier.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import presets


def get_config(preset: str = "quick") -> ConfigDict:
    by = presets.chooser(preset)
    config = presets.study(
        preset,
        "frontier",
        presets.teacher,
        presets.elf_star,
        presets.offline,
        presets.online,
        models=("teacher", "elf_star", "offline", "online"),
        flow_steps=by((4,), (1, 2, 4, 8, 32), *[(1, 2, 4, 8, 16, 32)] * 2),
        map_steps=by((1, 4), *[(1, 2, 4, 8)] * 3),
        guidance=by((1.0, 3.0), (0.5, 1.0, 3.0), *[(1.0, 2.0, 3.0, 4.0, 5.0)] * 2),
        temperature=(1.4, 1.0, 0.7),
    )
    config.eval.num_samples = by(16, 128, 512, 1024)
    return config
