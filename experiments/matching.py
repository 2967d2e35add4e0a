"""ELF, FMLM*, then distribution matching. This goes beyond the paper: see docs/matching.md.

In the short presets all three have the posterior head.

python -m fixedpoint_flow.main --config=experiments/matching.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import presets


def get_config(preset: str = "quick") -> ConfigDict:
    config = presets.experiment(preset, presets.teacher, presets.online, presets.matching)
    teacher, online = config.teacher, config.online
    if preset in ("smoke", "quick"):
        teacher.network.update(decoder="posterior", window=2)
        teacher.sample.update(temperature=1.0, churn=0.0, random_grid=False)
        online.loss.max_evals = 3
        config.matching.loss.temperature = 0.8
    if preset == "quick":
        teacher.update(steps=2000, batch_size=32, eval_steps=(32,))
        config.matching.loss.temperature = 0.85
        teacher.latents.dim = 16
        teacher.flow.update(time_loc=-0.3, time_scale=0.5)
        online.update(steps=300, muon_rate=3e-3, adam_rate=1.5e-3, eval_steps=(4,))
    return config
