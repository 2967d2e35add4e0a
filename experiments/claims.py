"""The paper's claims about samplers and students, on the best teacher and over three seeds.

python -m fixedpoint_flow.main --config=experiments/claims.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import configs, presets

SAMPLERS = dict(
    elf_32=dict(model="teacher", num_steps=32),
    elf_4=dict(model="teacher", num_steps=4),
    warm_8=dict(model="teacher", num_steps=8),
    cold_8=dict(model="teacher", num_steps=8, warm_start=False),
    warm_8_by_8=dict(model="teacher", num_steps=8, max_evals=8),
    cold_8_by_8=dict(model="teacher", num_steps=8, max_evals=8, warm_start=False),
    elf_star_32=dict(model="elf_star", num_steps=32),
    fmlm_4=dict(model="online", num_steps=4),
    fmlm_8=dict(model="online", num_steps=8),
)
PAIRS = (
    ("warm_8_by_8", "warm_8"),
    ("warm_8", "cold_8"),
    ("warm_8_by_8", "cold_8_by_8"),
    ("fmlm_4", "elf_4"),
    ("fmlm_8", "elf_32"),
    ("elf_star_32", "elf_32"),
)


def get_config(preset: str = "quick") -> ConfigDict:
    """Builds this experiment's settings.

    Args:
      preset: "smoke", "quick", "gpu" or "paper".

    Returns:
      The config, which flags may then override.
    """
    best, elf_star = configs.read(f"matching:{preset}"), presets.elf_star(preset)
    elf_star.sample.update(churn=0.0, random_grid=best.teacher.sample.random_grid)
    if preset == "quick":
        best.online.steps = 1600
        elf_star.update(steps=600, loss=dict(max_evals=8))
    stages = dict(teacher=best.teacher, elf_star=elf_star, online=best.online)
    study = ConfigDict(
        dict(
            name="claims",
            seeds=(0, 1, 2),
            samplers=SAMPLERS,
            pairs=PAIRS,
            trials=presets.chooser(preset)(2, 12, 12, 12),
        )
    )
    config = presets.experiment(preset, **stages, study=study)
    if preset == "quick":
        config.eval.num_samples = 128
    return config
