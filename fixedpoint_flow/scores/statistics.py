"""The scores that count tokens and n-grams."""

import numpy as np

from fixedpoint_flow.data.tokenizer import BROKEN
from fixedpoint_flow.scores import metrics
from fixedpoint_flow.scores.base import Limit, Samples, Score


class Repetition(Score):
    """The mean share of a sample's 4-grams that are repeats."""

    name, label = "rep4", "rep-4"
    limit = Limit("repetition: {:.0%} of a sample's 4-grams are repeats", 0.1, 0.2)

    def measure(self, samples: Samples) -> float:
        return float(np.mean([metrics.repetition(row) for row in samples.rows]))


class SelfBleu(Score):
    """How much of each sample's 1- to 4-grams the other samples have too."""

    name, label = "self_bleu", "self-BLEU"

    def measure(self, samples: Samples) -> float:
        return metrics.self_bleu(samples.rows)


class Shared(Score):
    """The mean share of a sample's 8-grams that another sample has too."""

    name, column = "shared", ""
    limit = Limit("collapse: {:.0%} of a sample's 8-grams are in other samples too", 0.15, 0.25)

    def measure(self, samples: Samples) -> float:
        return metrics.shared(samples.rows)


class Distinct(Score):
    """The number of different tokens in all the samples."""

    name, column = "distinct", "main"

    def measure(self, samples: Samples) -> int:
        return len({token for row in samples.rows for token in row})


class Copied(Score):
    """The share of the samples' 12-grams that are in the training data."""

    name = "copied"
    limit = Limit("copying: {:.0%} of the 12-grams are in the training text", 0.2, 0.25)

    def measure(self, samples: Samples) -> float | None:
        return samples.training.copied(samples.texts) if samples.training else None


class Recited(Score):
    """The share of the samples that is near to a passage of the training data.

    Over few tokens, such as characters, much real text is that near too. So this score warns only
    beside a reference.
    """

    name = "recited"
    limit = Limit(
        "copying: {:.0%} of the text is near to training passages, and {:.0%} of real text",
        margin=0.15,
        without_data=1.0,
        factor=2.0,
    )

    def measure(self, samples: Samples) -> float | None:
        return samples.training.recited(samples.texts) if samples.training else None


class Broken(Score):
    """The share of the samples that have bytes which are no character."""

    name = "broken"
    limit = Limit("broken bytes: {:.1%} of the samples have some that are no character", 0.0, 0.0)

    def measure(self, samples: Samples) -> float:
        return sum(BROKEN in text for text in samples.texts) / len(samples.rows)
