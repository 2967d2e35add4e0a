"""Translation in one to four passes, beside a left-to-right model: see docs/translation.md.

Give it your own pairs, or the public Multi30k files from github.com/multi30k/dataset. `smoke` uses
made-up sentences, and downloads nothing.

python -m fixedpoint_flow.main --config=experiments/translation.py[:PRESET] \
  --config.data.source=train.en --config.data.target_source=train.de
"""

import itertools
from collections.abc import Iterator

from ml_collections import ConfigDict

from fixedpoint_flow import presets

SUBJECTS = {"A man": "Ein Mann", "A woman": "Eine Frau", "A child": "Ein Kind", "He": "Er"}
VERBS = {"sees": "sieht", "paints": "malt", "buys": "kauft", "seeks": "sucht", "has": "hat"}
ADJECTIVES = {"red": "rotes", "blue": "blaues", "old": "altes", "new": "neues", "big": "großes"}
THINGS = {"house": "Haus", "car": "Auto", "boat": "Boot", "book": "Buch", "tent": "Zelt"}


def made_up() -> Iterator[tuple[str, str]]:
    """Yields 500 English sentences of one form, each with its German."""
    for words in itertools.product(*(own.items() for own in (SUBJECTS, VERBS, ADJECTIVES, THINGS))):
        english, german = zip(*words, strict=True)
        yield "{} {} one {} {}.".format(*english), "{} {} ein {} {}.".format(*german)


def get_config(preset: str = "quick") -> ConfigDict:
    """Builds this experiment's settings.

    Args:
      preset: "smoke", "quick", "gpu" or "paper".

    Returns:
      The config, which flags may then override.
    """
    pick, size = presets.chooser(preset), "smoke" if preset == "smoke" else "quick"
    data = dict(source="", length=56, tokenizer="bpe:4000", drop_long=True)
    data = dict(source=made_up, length=16, tokenizer="bpe:400") if preset == "smoke" else data
    config = presets.task(size, "autoregressive", "online", packing="pairs", **data)
    yardstick, teacher, student = config.autoregressive, config.teacher, config.online
    yardstick.steps = pick(200, 1800, 3600, 3600)
    teacher.update(steps=pick(300, 1600, 6500, 6500), eval_steps=pick((4,), *[(1, 4, 16)] * 3))
    student.update(steps=pick(20, 300, 1000, 1000), eval_steps=(1, 2, 4))
    teacher.network.reads_tokens, teacher.flow.time_loc = True, -1.5
    teacher.loss.update(plain=False, start_share=0.25)
    # BLEU rewards the likeliest translation, so every model samples with almost no noise.
    yardstick.sample.temperature = teacher.sample.noise_factor = student.sample.noise_factor = 0.01
    student.sample.renoise, config.eval.timed = 1.0, pick(2, 32, 32, 32)
    if preset != "smoke":
        for stage in (yardstick, teacher):
            stage.network.update(depth=4, width=128, heads=4, shortlist=512)
        teacher.network.mlp_width = 256
        yardstick.update(batch_size=32, muon_rate=0.01, adam_rate=0.005)
        teacher.update(batch_size=32, muon_rate=0.02, adam_rate=0.01)
        student.batch_size = 32
    return config
