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
    short = dict(reuse=1, loss=dict(student_start=True, max_evals=2))
    long = dict(reuse=4, loss=dict(student_start=False, max_evals=4))
    student = presets.online(preset)
    student.update(presets.choose(preset, long, smoke=short, quick=short), steps=student.steps // 2)
    student.loss.update(diagonal_share=0.25, full_jump_share=0.4, edge_share=0.3)
    return presets.experiment(preset, presets.teacher, online_fast=student)
