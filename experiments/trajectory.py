"""Fig. 6: the decoded text by iteration at a fixed state, with the changes marked.

python -m fixedpoint_flow.main --config=experiments/trajectory.py[:smoke|quick|gpu|paper]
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
    examples = 8 if preset == "smoke" else 256
    return presets.study(
        preset,
        "trajectory",
        presets.teacher,
        presets.langflow,
        models=("teacher", "langflow"),
        time=0.25,
        max_evals=6,
        examples=examples,
        shown=2,
    )
