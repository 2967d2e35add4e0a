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
    data = dict(source="", length=64, tokenizer="bpe:4000", drop_long=True)
    data = dict(source=made_up, length=16, tokenizer="bpe:400") if preset == "smoke" else data
    config = presets.task(
        size, "autoregressive", "online", "token_matching", packing="pairs", **data
    )
    yardstick, teacher = config.autoregressive, config.teacher
    yardstick.sample.temperature = 0.01  # Translation is scored on the likeliest words.
    yardstick.steps = pick(200, 2000, 10_000, 10_000)
    teacher.update(steps=pick(300, 2000, 10_000, 10_000), eval_steps=(1, 4))
    for stage in (yardstick, teacher) if preset != "smoke" else ():
        stage.network.update(depth=4, width=128, heads=4)
        stage.update(batch_size=32, muon_rate=0.01, adam_rate=0.005)
    teacher.network.update(reads_tokens=True, aligns_prompt=True)
    return config
