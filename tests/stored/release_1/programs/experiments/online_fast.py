"""The online route in half the updates, each of them cheaper. This is not the paper's method.

More rows jump, and more of those end at t = 1. A frozen encoder reads each text once for four
noise draws. In the short presets the teacher makes two calls from the student's prediction. That
loses entropy as a run grows longer, so the long presets make four calls from a cold start.
Only the quick preset's quality has been measured: see docs/speed.md.

python -m fixedpoint_flow.main --config=experiments/online_fast.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import presets


def get_config(preset: str = "quick") -> ConfigDict:
    by, student = presets.chooser(preset), presets.online(preset)
    student.update(steps=student.steps // 2, reuse=by(1, 1, 4, 4))
    student.loss.update(student_start=by(True, True, False, False), max_evals=by(2, 2, 4, 4))
    student.loss.update(diagonal_share=0.25, full_jump_share=0.4, edge_share=0.3)
    return presets.experiment(preset, presets.teacher, online_fast=student)
