"""ELF on the public Sudoku benchmark, with no download: see docs/sudoku.md.

python -m fixedpoint_flow.main --config=experiments/sudoku.py[:smoke|quick]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import presets

CELLS, DIGITS = 81, 9


def get_config(preset: str = "quick") -> ConfigDict:
    """Builds this experiment's settings.

    Args:
      preset: "smoke" or "quick". "gpu" and "paper" are the same as "quick".

    Returns:
      The config, which flags may then override.
    """
    is_smoke = presets.choose(preset, smoke={"is_smoke": True}).get("is_smoke", False)
    data = dict(validation="sudoku-hard:validation", test="sudoku-hard:test")
    config = presets.task(
        "smoke" if is_smoke else "quick",
        "teacher",
        source="sudoku-hard:trial" if is_smoke else "sudoku-hard",
        packing="aligned",
        length=CELLS,
        blanks="0.",
        **({} if is_smoke else data),
    )
    teacher = config.teacher
    teacher.latents = dict(kind="one_hot", dim=DIGITS)
    teacher.network.update(mixing=CELLS, broadcast=True, reads_evidence=True, window=0)
    teacher.loss.update(self_cond_share=0.75, max_iterate=4, start_share=0.5)
    teacher.update(eval_steps=(1, 2, 4, 8, 16))
    if is_smoke:
        teacher.update(steps=50, eval_steps=(1, 4))
        return config
    teacher.network.update(depth=6, width=96, heads=4, mlp_width=192, bottleneck=32)
    teacher.update(steps=7000, batch_size=32, group_size=16, muon_rate=0.015)
    return config
