"""The task of writing a target for each source, as in translation."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from fixedpoint_flow.core.types import Array
from fixedpoint_flow.data import formats, packing
from fixedpoint_flow.data.vocabulary import Vocabulary
from fixedpoint_flow.support.errors import UserError
from fixedpoint_flow.tasks.base import Task
from fixedpoint_flow.tasks.prompting import Ends, Prompting

_ROUGES = ("rouge1", "rouge2", "rougeL")


def _source(key: Array | None, ids: Array) -> Array:
    """Marks the positions up to the first end-of-text, the token that a row also ends with."""
    is_end = ids == ids[:, -1:]
    return jnp.cumsum(is_end, axis=1) == is_end


class _Sources(Prompting):
    """The prompting rules where a prompt is a whole source, and the model writes its target."""

    needs_prompt = True
    separator = "\n"
    can_lengthen = False

    def mask_for(self, prompt: str, suffix: str) -> str:
        return "gap" if suffix else "source"

    def _read(self, prompt: str, suffix: str) -> Ends:
        if suffix:
            return super()._read(prompt, suffix)
        if not prompt.strip():
            raise UserError("this run was trained on pairs, so give each source as a prompt")
        text = formats.as_text(prompt, "the prompt").strip()
        source = self.vocabulary.speller.spell(text, may_add_space=True)
        ids = self.vocabulary.ids(np.array(source.tokens, int)).tolist()
        return Ends([*ids, self.vocabulary.end], [], source.lost)

    def within_a_row(self, ends: Ends) -> Ends:
        return ends

    def finished(self, ids: np.ndarray, known: np.ndarray) -> np.ndarray:
        end = self.vocabulary.end
        return np.where(np.cumsum((ids == end) & ~known, axis=1), end, ids)

    def is_glued(self, prompt: str, token: int) -> bool:
        return False

    def written(self, tokens: np.ndarray, prompt: str, suffix: str) -> str:
        target = tokens[len(self.ends(prompt, suffix).before) :]
        return self.vocabulary.tokenizer.decode([target])[0]


class Pairs(Task):
    """The task whose rows hold a source, end-of-text and the target. The source is the prompt."""

    name = "pairs"
    rows = packing.Pairs
    masks = {**Task.masks, "source": _source}
    has_targets = True

    def check_masks(self, key: str, names: Sequence[str]) -> None:
        super().check_masks(key, names)
        if "source" not in names:
            raise UserError(
                f"{key} must contain 'source' when data.packing is 'pairs'; got {tuple(names)}"
            )

    def prompting(self, vocabulary: Vocabulary, length: int, masks: Sequence[str]) -> Prompting:
        """Treats prompts as sources if the model was trained so, and otherwise as plain text."""
        return (_Sources if "source" in masks else Prompting)(vocabulary, length, self.has_edges)

    def source_mask(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(_source(None, jnp.asarray(rows)))

    def score(self, written: Sequence[str], targets: Sequence[str]) -> dict[str, float]:
        """Computes exact match, sacreBLEU's lower-case corpus score, and stemmed ROUGE F-scores."""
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
