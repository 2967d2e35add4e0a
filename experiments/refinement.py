"""Table 2: gPPL, entropy and passes with 1 to 5 warm iterations in each step.

python -m fixedpoint_flow.main --config=experiments/refinement.py[:smoke|quick|gpu|paper]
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
    return presets.study(
        preset,
        "refinement",
        presets.teacher,
        presets.langflow,
        models=("teacher", "langflow"),
        iterations=(1, 2, 3, 4, 5),
    )
