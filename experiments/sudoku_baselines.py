"""Every baseline on the easy Sudoku puzzles, with our trunk and training time: see docs/sudoku.md.

python -m fixedpoint_flow.main --config=experiments/sudoku_baselines.py[:smoke|quick]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import configs, presets

TEACHER_STEPS = dict(mdlm=6000, duo=6000, flm=6000, dfm=6000)
STUDENT_STEPS = dict(
    sdtt=1600, mdlm_di4c=400, dcd=1600, duo_di4c=400, fmlm=1600, dfm_psd=1600, dfm_esd=1600
)
"""The updates of each stage, which give it the training time of our teacher or of our students."""

_TRUNK = ("depth", "width", "heads", "mixing", "tied")


def get_config(preset: str = "quick") -> ConfigDict:
    """Builds this experiment's settings.

    Args:
      preset: "smoke" or "quick". "gpu" and "paper" are the same as "quick".

    Returns:
      The config, which flags may then override.
    """
    is_smoke = presets.chooser(preset)(True, False, False, False)
    size, steps = "smoke" if is_smoke else "quick", TEACHER_STEPS | STUDENT_STEPS
    ours = configs.read(f"sudoku:{size}")
    data = {key: ours.data[key] for key in ("source", "validation", "test", "packing", "length")}
    data |= {key: data[key].replace("hard", "easy") for key in ("source", "validation", "test")}
    config = presets.task(size, *steps, blanks=ours.data.blanks, **data)
    for name in config.stages:
        stage = config[name]
        stage.update(
            steps=8 if is_smoke else steps[name], eval_steps=(1,) if is_smoke else (1, 2, 4)
        )
        if "di4c" not in name:  # Di4C makes four passes for each row, and keeps its smaller batch.
            stage.update(batch_size=ours.teacher.batch_size, group_size=ours.teacher.group_size)
        if name in TEACHER_STEPS:
            stage.network.update({key: ours.teacher.network[key] for key in _TRUNK}, dropout=0.0)
            stage.update(muon_rate=ours.teacher.muon_rate, adam_rate=ours.teacher.adam_rate)
            stage.eval_steps += () if is_smoke else (128,)
        else:
            rate = 3e-4 if "di4c" in name else 1e-3
            stage.update(muon_rate=rate, adam_rate=rate / 2)
    return config
