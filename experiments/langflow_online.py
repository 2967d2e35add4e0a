"""A flow map distilled online from LangFlow, which the paper does not try.

python -m fixedpoint_flow.main --config=experiments/langflow_online.py[:smoke|quick|gpu|paper]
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
    student = presets.online(preset, parent="langflow")
    return presets.experiment(preset, presets.langflow, langflow_online=student)
