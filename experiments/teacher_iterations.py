"""Table 3: online distillation with 1 to 16 teacher calls against offline, with training time.

It adds our ablation, which is not the published FMLM: a teacher with no self-conditioning.

python -m fixedpoint_flow.main --config=experiments/teacher_iterations.py[:smoke|quick|gpu|paper]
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
    config = presets.study(
        preset,
        "teacher_iterations",
        presets.teacher,
        presets.elf_star,
        presets.offline,
        presets.online,
        iterations=(1, 2, 4, 8, 16),
        offline=True,
        ablation=True,
    )
    config.eval.num_samples = dict(smoke=16, quick=256, gpu=512, paper=1024)[preset]
    return config
