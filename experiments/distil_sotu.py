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
    online.update(presets.choose(preset, smoke=dict(steps=2), quick=dict(steps=60)))
    matching.update(presets.choose(preset, smoke=dict(steps=2), quick=dict(steps=120)))
    matching.critic.update(presets.choose(preset, smoke=dict(head_start=1)))
    online.eval_steps = matching.eval_steps = (4,)
    config = presets.experiment("quick", teacher=teacher, online=online, matching=matching)
    config.data.source = "sotu"
    config.compute.watch.update(presets.choose(preset, smoke=dict(times=0), quick=dict(times=0)))
    config.eval.update(
        presets.choose(preset, smoke=dict(num_samples=8), quick=dict(num_samples=128))
    )
    return config
