"""Fig. 2a: the distance to the fixed point by iteration, the residual, and the contraction.

python -m fixedpoint_flow.main --config=experiments/convergence.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import presets


def get_config(preset: str = "quick") -> ConfigDict:
    by = presets.chooser(preset)
    return presets.study(
        preset,
        "convergence",
        presets.teacher,
        presets.langflow,
        models=("teacher", "langflow"),
        examples=by(8, 256, 256, 256),
        times=tuple(i / 10 for i in range(10)),
        damping=0.3,
        max_evals=200,
        compared_max_evals=by(20, 40, 200, 200),
    )
