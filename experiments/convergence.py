"""Fig. 2a: the distance to the fixed point by iteration, the residual, and the contraction.

python -m fixedpoint_flow.main --config=experiments/convergence.py[:smoke|quick|gpu|paper]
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
    settings = presets.choose(
        preset,
        dict(examples=256, damping=0.3, max_evals=200, compared_max_evals=200),
        smoke=dict(examples=8, compared_max_evals=20),
        quick=dict(compared_max_evals=40),
    )
    settings |= dict(models=("teacher", "langflow"), times=tuple(i / 10 for i in range(10)))
    return presets.study(preset, "convergence", presets.teacher, presets.langflow, **settings)
