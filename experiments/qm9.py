"""Molecules in one to four passes, on the public QM9 benchmark or your own: see docs/molecules.md.

It needs the extra `chem`. QM9 is streamed from `yairschiff/qm9` on the Hugging Face Hub, which also
needs the extra `hf`. `smoke` uses made-up molecules, and downloads nothing.

python -m fixedpoint_flow.main --config=experiments/qm9.py[:smoke|quick|gpu|paper]
python -m fixedpoint_flow.main --config=qm9 --config.data.source=FILE --config.data.column=smiles
"""

import random
from collections.abc import Iterator

from ml_collections import ConfigDict

from fixedpoint_flow import presets
from fixedpoint_flow.tasks import molecules


def made_up() -> Iterator[str]:
    """Yields short chains of atoms, some of which have a branch or a ring."""
    draw = random.Random(0)
    for _ in range(2000):
        parts = draw.choices(["C", "C", "N", "O", "C(C)", "C(=O)"], k=draw.randint(2, 4))
        yield draw.choice(["C{}", "N{}", "C1{}C1"]).format("".join(parts))


def get_config(preset: str = "quick") -> ConfigDict:
    """Builds this experiment's settings.

    Args:
      preset: "smoke", "quick", "gpu" or "paper".

    Returns:
      The config, which flags may then override.
    """
    pick, size = presets.chooser(preset), "smoke" if preset == "smoke" else "quick"
    data = dict(source="hf:yairschiff/qm9", column="canonical_smiles")
    data = dict(source=made_up) if preset == "smoke" else data
    methods = "online", "token_matching"
    config = presets.task(
        size, *methods, packing="molecules", length=24, tokenizer=molecules.TOKENIZER, **data
    )
    teacher, online, student = config.teacher, config.online, config.token_matching
    teacher.steps, online.steps = pick(300, 4000, 14_000, 14_000), pick(20, 2200, 5600, 5600)
    student.steps = pick(60, 1000, 2500, 2500)
    student.loss.time_shift = 0.35
    online.eval_steps = student.eval_steps = (1, 2, 3, 4)
    if preset != "smoke":
        teacher.network.update(depth=8, width=64, heads=4, mlp_width=128)
        teacher.update(batch_size=32, muon_rate=0.015, adam_rate=0.005, eval_steps=(4, 32))
        online.batch_size, online.sample.renoise = 32, 1.0
        config.eval.num_samples = 1024
    return config
