"""The online route in half the updates, each of them cheaper. This is not the paper's method.

More rows jump, and more of those end at t = 1. The teacher makes four calls in place of eight. A
frozen encoder reads each text once for four noise draws. `smoke` also tries `loss.student_start`.
Only the quick preset's quality has been measured: see docs/speed.md.

python -m fixedpoint_flow.main --config=experiments/online_fast.py[:smoke|quick|gpu|paper]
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
    cheaper = presets.choose(
        preset,
        dict(reuse=4, loss=dict(max_evals=4)),
        smoke=dict(reuse=1, loss=dict(student_start=True, max_evals=2)),
        quick=dict(reuse=1),
    )
    student = presets.online(preset)
    student.update(cheaper, steps=student.steps // 2)
    if "epoch_limit" in student:
        student.epoch_limit.update(epochs=student.epoch_limit.epochs / 2, if_steps=student.steps)
    student.loss.update(diagonal_share=0.25, full_jump_share=0.4, edge_share=0.3)
    return presets.experiment(preset, presets.teacher, online_fast=student)
