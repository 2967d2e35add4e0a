"""Scores of written targets against the true ones."""

from collections.abc import Sequence

import numpy as np

_ROUGES = ("rouge1", "rouge2", "rougeL")


def score(written: Sequence[str], targets: Sequence[str]) -> dict[str, float]:
    """In percent: exact matches; sacreBLEU's corpus score, lower-cased; ROUGE's stemmed mean F."""
    import sacrebleu  # These take a second to import.
    from rouge_score import rouge_scorer, tokenizers

    pairs = [(ours.strip(), true.strip()) for ours, true in zip(written, targets, strict=True)]
    scorer = rouge_scorer.RougeScorer(_ROUGES, tokenizer=tokenizers.DefaultTokenizer(True))
    rouges = [scorer.score(true, ours) for ours, true in pairs]
    return {
        "exact_match": 100 * float(np.mean([ours == true for ours, true in pairs])),
        "bleu": sacrebleu.corpus_bleu(list(written), [list(targets)], lowercase=True).score,
        **{name: 100 * float(np.mean([r[name].fmeasure for r in rouges])) for name in _ROUGES},
    }
