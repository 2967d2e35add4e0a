"""A student of the teacher that comes with the package. Copy this file to try your own idea.

Its `smoke` is a short `quick`, and downloads distilgpt2.

python -m fixedpoint_flow.main --config=experiments/distil_sotu.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import configs, presets

# The few minutes go to matching, in many small updates at high learning rates.
QUICK = dict(
    online=dict(steps=10),
    matching=dict(
        steps=300,
        batch_size=16,
        group_size=8,
        muon_rate=3e-3,
        adam_rate=1.5e-3,
        ema=0.9,
        loss=dict(frequency_penalty=0.6),
        critic=dict(head_start=10),
    ),
    compute=dict(watch=dict(times=0)),
    eval=dict(num_samples=128),
)
SMOKE = dict(
    online=dict(steps=2),
    matching=dict(steps=2, critic=dict(head_start=1)),
    eval=dict(num_samples=8),
)


def get_config(preset: str = "quick") -> ConfigDict:
    """Builds this experiment's settings.

    `gpu` and `paper` have the updates that made `sotu`.

    Args:
      preset: "smoke", "quick", "gpu" or "paper".

    Returns:
      The config, which flags may then override.
    """
    recipe = configs.read("scaling:quick")
    teacher, online, matching = recipe.teacher, recipe.online, recipe.matching
    teacher.run = "sotu-teacher"
    online.eval_steps = matching.eval_steps = (4,)
    config = presets.experiment("quick", teacher=teacher, online=online, matching=matching)
    config.data.source = "sotu"
    config.update(presets.choose(preset, smoke=QUICK, quick=QUICK))
    config.update(presets.choose(preset, smoke=SMOKE))
    return config
