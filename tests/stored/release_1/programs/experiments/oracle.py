"""A teacher and its student on a Markov chain, where the right answers are known exactly.

The preset chooses the network and the length of training. The text and the latents are fixed.

python -m fixedpoint_flow.main --config=experiments/oracle.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import presets


def get_config(preset: str = "quick") -> ConfigDict:
    by = presets.chooser(preset)
    config = presets.study(
        preset,
        "oracle",
        presets.teacher,
        presets.online,
        examples=by(16, 256, 256, 256),
        times=(0.1, 0.3, 0.5, 0.7, 0.9),
        max_evals=by(8, 32, 32, 32),
        guidance=1.0,
        flow_steps=by((1, 32), *[(1, 2, 4, 8, 32)] * 3),
        fine_steps=by(16, 64, 128, 128),
        fine_evals=8,
    )
    config.data.update(source="markov", packing="windows")
    config.eval.update(judge="markov", num_samples=by(64, 1024, 1024, 1024))
    config.teacher.full_vocabulary = False
    config.teacher.latents.update(kind="random", dim=8)
    config.teacher.flow.update(presets.teacher("smoke").flow)
    if preset == "quick":
        config.teacher.steps, config.online.steps = 600, 400
    return config
