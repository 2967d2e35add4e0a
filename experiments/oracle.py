"""A teacher and its student on a Markov chain, where the right answers are known exactly.

The preset chooses the network and the length of training. The text and the latents are fixed.

python -m fixedpoint_flow.main --config=experiments/oracle.py[:smoke|quick|gpu|paper]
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
        dict(examples=256, max_evals=32, flow_steps=(1, 2, 4, 8, 32), fine_steps=128),
        smoke=dict(examples=16, max_evals=8, flow_steps=(1, 32), fine_steps=16),
        quick=dict(fine_steps=64),
    )
    settings |= dict(times=(0.1, 0.3, 0.5, 0.7, 0.9), guidance=1.0, fine_evals=8)
    config = presets.study(preset, "oracle", presets.teacher, presets.online, **settings)
    config.data.update(source="markov", packing="windows")
    config.eval.update(judge="markov", num_samples=64 if preset == "smoke" else 1024)
    config.teacher.full_vocabulary = False
    config.teacher.latents.update(kind="random", dim=8)
    config.teacher.flow.update(presets.teacher("smoke").flow)
    if preset == "quick":
        config.teacher.steps, config.online.steps = 600, 400
    return config
