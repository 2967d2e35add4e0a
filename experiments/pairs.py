"""From a source to its target in one step. See docs/tasks.md.

python -m fixedpoint_flow.main --config=experiments/pairs.py[:PRESET] --config.data.source=FILE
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
    config = presets.experiment(preset, presets.teacher, presets.online)
    config.data.update(source="", column="source", target_column="target", packing="pairs")
    config.data.split = "auto"
    config.compute.watch.samples, config.eval.judge = 0, ""
    teacher, online = config.teacher, config.online
    teacher.prompts = dict(masks=("source",), share=1.0, drop=0.1)
    teacher.sample.update(churn=0.0, prompt_guidance=1.0)
    online.prompt_guidance = 2.0
    if preset in ("smoke", "quick"):
        teacher.network.update(decoder="posterior", window=2)
        teacher.sample.update(temperature=1.0, random_grid=False)
        online.loss.max_evals = 2
    if preset == "quick":
        config.data.length = 16
        teacher.update(steps=2000, batch_size=64, eval_steps=(1, 8))
        teacher.latents.update(kind="random", dim=16)
        teacher.flow.update(time_loc=-1.5, time_scale=0.8)
        online.update(steps=600, batch_size=64, muon_rate=3e-3, adam_rate=1.5e-3)
    return config
