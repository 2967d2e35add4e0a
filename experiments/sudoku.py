"""ELF, ELF* and FMLM* on the public Sudoku benchmark, with no download: see docs/sudoku.md.

`quick` takes under 15 minutes on two cores. `gpu` and `paper` are both the recipe of the records.

python -m fixedpoint_flow.main --config=experiments/sudoku.py[:smoke|quick|gpu|paper]
"""

from ml_collections import ConfigDict

from fixedpoint_flow import presets

CELLS, DIGITS = 81, 9


def get_config(preset: str = "quick") -> ConfigDict:
    """Builds this experiment's settings.

    Args:
      preset: "smoke", "quick", "gpu" or "paper".

    Returns:
      The config, which flags may then override.
    """
    pick, size = presets.chooser(preset), "smoke" if preset == "smoke" else "quick"
    data = dict(source="sudoku-hard", validation="sudoku-hard:validation", test="sudoku-hard:test")
    data = dict(source="sudoku-hard:trial") if preset == "smoke" else data
    config = presets.task(
        size, "search", "elf_star", "online", packing="aligned", length=CELLS, blanks="0.", **data
    )
    config.teacher = config.search
    del config.search
    config.stages = ("teacher", "elf_star", "online")
    teacher = config.teacher
    teacher.latents = dict(kind="one_hot", dim=DIGITS)
    teacher.network.update(mixing=CELLS, tied=True, broadcast=True, reads_evidence=True, window=0)
    teacher.network.update(
        presets.choose(
            size,
            smoke=dict(depth=2),
            quick=dict(depth=8, width=64, heads=4, mlp_width=128, bottleneck=32),
        )
    )
    teacher.update(steps=pick(50, 3000, 12_000, 12_000), muon_rate=0.015, adam_rate=0.005)
    config.elf_star.update(objective="cross_entropy", steps=pick(10, 500, 1500, 1500))
    config.elf_star.loss = dict(max_evals=4, solver="picard", start_share=0.75)
    config.online.update(steps=pick(10, 500, 1500, 1500))
    config.online.loss.max_evals = 4
    for name in config.stages:
        config[name].update(batch_size=16, group_size=8)
        config[name].eval_steps = (1, 4) if preset == "smoke" else (1, 2, 4, 8, 16)
    return config
