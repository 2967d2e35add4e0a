"""ELF, FMLM*, then distribution matching. This goes beyond the paper: see docs/matching.md.

All three have the posterior head, except in `paper`. `gpu` is the largest pipeline of scaling.py,
with more parameters and more tokens.

python -m fixedpoint_flow.main --config=experiments/matching.py[:smoke|quick|gpu|paper]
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
    base = "quick" if preset == "gpu" else preset
    teacher, online, matching = presets.teacher(base), presets.online(base), presets.matching(base)
    if preset != "paper":
        teacher.network.update(decoder="posterior", window=2)
        teacher.sample.update(temperature=1.0, churn=0.0, random_grid=False)
        online.loss.max_evals = 3
        matching.loss.temperature = 0.8
    if base == "quick":
        teacher.update(steps=3200, batch_size=32, eval_steps=(32,))
        matching.loss.temperature = 0.85
        teacher.latents.dim = 16
        teacher.flow.update(time_loc=-0.3, time_scale=0.5)
        online.update(steps=300, muon_rate=3e-3, adam_rate=1.5e-3, eval_steps=(4,))
    if preset == "gpu":
        teacher.update(steps=8000, batch_size=64, group_size=8, muon_rate=0.01)
        teacher.network.update(depth=6, width=256, heads=4, mlp_width=512, shortlist=4096)
        teacher.update(latents=dict(dim=32), flow=dict(time_loc=-0.6), full_vocabulary=True)
        online.update(steps=1000)
        matching.update(steps=2240, group_size=16, muon_rate=1.5e-3, adam_rate=7.5e-4)
        # A row is four times as long as in scaling.py, so each token's count is four times as high.
        controls = dict(temperature=0.65, rarity=0.3, frequency_penalty=0.45 / 4)
        matching.loss.update(controls)
        teacher.sample.update(controls)
    return presets.experiment(preset, teacher=teacher, online=online, matching=matching)
