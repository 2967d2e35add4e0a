"""A student of the teacher that comes with the package. Copy this file to try your own idea.

Its `smoke` is a short `quick`, and downloads distilgpt2.

python -m fixedpoint_flow.main --config=experiments/distil_sotu.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import configs, presets


def get_config(preset: str = "quick") -> ConfigDict:
    """`gpu` and `paper` have the updates that made `sotu`."""
    recipe = configs.read("scaling:quick")
    teacher, online, matching = recipe.teacher, recipe.online, recipe.matching
    teacher.run = "sotu-teacher"
    online.eval_steps = matching.eval_steps = (4,)
    config = presets.experiment("quick", teacher=teacher, online=online, matching=matching)
    config.data.source = "sotu"
    if preset in ("smoke", "quick"):
        # With minutes to spend, they go to matching, in many small and bold updates.
        config.online.steps = 10
        config.matching.update(steps=300, batch_size=16, group_size=8, ema=0.9)
        config.matching.update(muon_rate=3e-3, adam_rate=1.5e-3, critic=dict(head_start=10))
        config.matching.loss.frequency_penalty = 0.6
        config.compute.watch.times, config.eval.num_samples = 0, 128
    if preset == "smoke":
        config.online.steps, config.eval.num_samples = 2, 8
        config.matching.update(steps=2, critic=dict(head_start=1))
    return config
