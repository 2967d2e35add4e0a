"""Fig. 3: warm and cold frontiers, at 1 iteration a step and at 100 damped ones.

The small presets take fewer steps, and end a solve once it has converged.

python -m fixedpoint_flow.main --config=experiments/warm_start.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from fixedpoint_flow import presets


def get_config(preset: str = "quick") -> ConfigDict:
    by = presets.chooser(preset)
    return presets.study(
        preset,
        "warm_start",
        presets.teacher,
        presets.langflow,
        models=("teacher", "langflow"),
        num_steps=by(4, 8, placeholder(int), placeholder(int)),
        max_evals=100,
        damping=0.3,
        tol=by(1e-2, 1e-3, 1e-3, placeholder(float)),
        guidance=by((1.0, 3.0), (0.5, 1.0, 3.0), *[(1.0, 1.5, 2.0, 3.0, 5.0)] * 2),
        temperature=by((1.0, 0.7), (1.4, 1.0, 0.7), *[(1.2, 1.1, 1.0, 0.9, 0.8)] * 2),
    )
