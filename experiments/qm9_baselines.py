"""The other methods on QM9, with the trunk and training time of `qm9.py`: see docs/molecules.md.

python -m fixedpoint_flow.main --config=experiments/qm9_baselines.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import configs, presets

TEACHERS = dict(autoregressive=0.5, mdlm=2.0, duo=2.0)
"""The updates of each, for one update of our teacher. The left-to-right model needs less time."""

STUDENTS = dict(sdtt=2.0, dcd=2.0, online=0.8, matching=0.64)
"""The updates of each, for one of token matching. `online` and `matching` share that time."""


def get_config(preset: str = "quick") -> ConfigDict:
    """Builds this experiment's settings.

    Args:
      preset: "smoke", "quick", "gpu" or "paper".

    Returns:
      The config, which flags may then override.
    """
    ours, size = configs.read(f"qm9:{preset}"), presets.chooser(preset)("smoke", *["quick"] * 3)
    config = presets.task(size, *TEACHERS, *STUDENTS, **ours.data)
    config.teacher, config.online, config.eval = ours.teacher, ours.online, ours.eval
    for name, ratio in TEACHERS.items():
        stage = config[name]
        stage.steps = int(ratio * ours.teacher.steps)
        stage.update({key: ours.teacher[key] for key in ("batch_size", "muon_rate", "adam_rate")})
        stage.network.update(
            {key: ours.teacher.network[key] for key in ("depth", "width", "heads")}
        )
        stage.network.update(dropout=0.0, positions=not stage.network.get("causal", False))
    for name, ratio in STUDENTS.items():
        steps = int(ratio * ours.token_matching.steps)
        config[name].update(steps=steps, eval_steps=ours.token_matching.eval_steps)
    for name in ("sdtt", "dcd"):
        config[config[name].parent].eval_steps = ours.teacher.eval_steps
        config[name].update(muon_rate=1e-3, adam_rate=5e-4)
    return config
