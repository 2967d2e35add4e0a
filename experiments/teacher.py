"""ELF: a self-conditioned flow model, trained on the text.

python -m fixedpoint_flow.main --config=experiments/teacher.py[:smoke|quick|gpu|paper]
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
    return presets.experiment(preset, presets.teacher)
