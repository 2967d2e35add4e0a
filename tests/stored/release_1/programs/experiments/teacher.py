"""ELF: a self-conditioned flow model, trained on the text.

python -m fixedpoint_flow.main --config=experiments/teacher.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import presets


def get_config(preset: str = "quick") -> ConfigDict:
    return presets.experiment(preset, presets.teacher)
