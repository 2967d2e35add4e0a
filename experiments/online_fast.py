"""The online route in half the updates, each of them cheaper. This is not the paper's method.

The teacher's iteration starts from the student's prediction, so two calls do the work of eight.
More rows jump, and more of those end at t = 1. A frozen encoder reads each text once for four
noise draws. The values were chosen in the quick preset.

python -m fixedpoint_flow.main --config=experiments/online_fast.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import presets


def get_config(preset: str = "quick") -> ConfigDict:
    student = presets.online(preset)
    student.update(steps=student.steps // 2, reuse=presets.chooser(preset)(1, 1, 4, 4))
    student.loss.update(student_start=True, max_evals=2)
    student.loss.update(diagonal_share=0.25, full_jump_share=0.4, edge_share=0.3)
    return presets.experiment(preset, presets.teacher, online_fast=student)
