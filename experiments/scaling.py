"""What more compute buys: the best pipeline and a left-to-right model, at three budgets.

`quick` reads all of the State of the Union addresses. docs/studies.md has its cost.

python -m fixedpoint_flow.main --config=experiments/scaling.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import configs, presets


def get_config(preset: str = "quick") -> ConfigDict:
    """Builds this experiment's settings.

    Args:
      preset: "smoke", "quick", "gpu" or "paper".

    Returns:
      The config, which flags may then override.
    """
    best, yardstick = configs.read(f"prompted:{preset}"), presets.autoregressive(preset)
    teacher, online, matching = best.teacher, best.online, best.prompted
    if preset == "quick":
        trunk = dict(depth=4, width=128, heads=4, shortlist=1536)
        teacher.update(steps=8000, batch_size=64, group_size=16, muon_rate=0.01, ema=0.98)
        teacher.network.update(trunk, mlp_width=256)
        teacher.update(latents=dict(dim=32), flow=dict(time_loc=-0.6), prompts=dict(share=0.3))
        online.update(steps=480)
        matching.update(steps=1120, group_size=16, muon_rate=1.5e-3, adam_rate=7.5e-4)
        controls = dict(temperature=0.65, rarity=0.3, frequency_penalty=0.45)
        matching.loss.update(controls)
        teacher.update(sample=controls, eval_steps=(4, 16))
        yardstick.update(steps=1600, batch_size=64, group_size=16, muon_rate=0.02, adam_rate=0.01)
        yardstick.network.update(trunk)
    models = ("teacher", "matching", "autoregressive")
    study = ConfigDict(dict(name="scaling", models=models, shares=(1 / 16, 1 / 4, 1.0)))
    study.trials = presets.chooser(preset)(0, 12, 12, 12)
    stages = dict(teacher=teacher, online=online, matching=matching, autoregressive=yardstick)
    config = presets.experiment(preset, **stages, study=study)
    if preset == "quick":
        config.data.source, config.eval.num_samples = "sotu", 128
    return config
