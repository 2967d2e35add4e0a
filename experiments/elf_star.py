"""ELF*: the teacher's fixed point in one call.

It is distilled by CDEQ, or by plain regression with --config.elf_star.objective=regression.

python -m fixedpoint_flow.main --config=experiments/elf_star.py[:smoke|quick|gpu|paper]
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
    return presets.experiment(preset, presets.teacher, presets.elf_star)
