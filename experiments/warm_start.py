"""Fig. 3: warm and cold frontiers, at 1 iteration a step and at 100 damped ones.

The small presets take fewer steps, and end a solve once it has converged.

python -m fixedpoint_flow.main --config=experiments/warm_start.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from fixedpoint_flow import presets


def get_config(preset: str = "quick") -> ConfigDict:
    """Builds this experiment's settings.

    Args:
      preset: "smoke", "quick", "gpu" or "paper".

    Returns:
      The config, which flags may then override.
    """
    solve = presets.choose(
        preset,
        dict(num_steps=placeholder(int), max_evals=100, damping=0.3, tol=1e-3),
        smoke=dict(num_steps=4, tol=1e-2),
        quick=dict(num_steps=8),
        paper=dict(tol=placeholder(float)),
    )
    controls = presets.choose(
        preset,
        dict(guidance=(1.0, 1.5, 2.0, 3.0, 5.0), temperature=(1.2, 1.1, 1.0, 0.9, 0.8)),
        smoke=dict(guidance=(1.0, 3.0), temperature=(1.0, 0.7)),
        quick=dict(guidance=(0.5, 1.0, 3.0), temperature=(1.4, 1.0, 0.7)),
    )
    stages, models = (presets.teacher, presets.langflow), ("teacher", "langflow")
    return presets.study(preset, "warm_start", *stages, models=models, **solve, **controls)
